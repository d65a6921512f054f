"""SIDs as text, the SID topic through an EventSequencer, and remap chunks."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.errors import InvalidInput, NeedsOperator
from sidstream.limits import MAX_ID_BYTES, MAX_LEVELS
from sidstream.serde import events, remap_chunks, remaps
from sidstream.serde.event_encoder import encode_neighbor_lists
from sidstream.serde.events import Cursor, EventSequencer
from sidstream.serde.records import build_index_headers
from sidstream.serde.sid import format_sid, parse_sid, parse_stored_sids
from sidstream.storage.tables import from_remap_rows
from tests.serde.records import Record, quick_settings

sids = st.lists(st.integers(0, 65_535), min_size=1, max_size=MAX_LEVELS).map(tuple)
item_ids = st.text(min_size=1)
versions = st.integers(1, 99)
first_seq = st.just(1)
item_fields = (first_seq, item_ids, st.dictionaries(versions, sids), st.tuples(versions, st.integers(0, 2**63 - 1)))
any_event = st.one_of(
    st.builds(events.Assigned, *item_fields),
    st.builds(events.Deleted, *item_fields),
    st.builds(events.Split, first_seq, versions, sids, sids, st.lists(item_ids)),
    st.builds(events.Moved, first_seq, versions, item_ids, sids, sids),
    st.builds(events.VersionChanged, first_seq, versions, st.sampled_from(["live", "active", "retired"])),
)


def build_record(value, offset=0, epoch=0):
    return Record(None, value, build_index_headers("uuid", epoch), offset=offset)


@quick_settings
@given(sids)
def test_sid_round_trips_in_every_notation(sid):
    for text in (format_sid(sid), str(list(sid)), ",".join(map(str, sid)), f" {format_sid(sid)}\n"):
        assert parse_sid(text) == sid
    tokens = [f"<{chr(ord('a') + level)}_{code}>" for level, code in enumerate(sid)]
    assert parse_sid("".join(tokens)) == parse_sid(str(tokens)) == sid
    onerec_tokens = "".join(tokens).replace("<", "<s_")
    assert parse_sid(onerec_tokens) == parse_sid(f"<|sid_begin|>{onerec_tokens}<|sid_end|>") == sid
    assert parse_stored_sids([format_sid(sid).encode()] * 2) == [sid, sid]


@quick_settings
@given(st.text("0123456789-,[]() +_.\n\x1c\u0663\u00b2") | st.text())
@example("1-\x1c2")
@example("9" * 5000)
def test_any_text_parses_or_raises_invalid_input(text):
    with suppress(InvalidInput):
        sid = parse_sid(text)
        assert min(sid) >= 0
        assert parse_sid(format_sid(sid)) == sid


@pytest.mark.parametrize(
    "text", ["", "[]", "-1-2", "1--2", "1-2-", "<b_1><a_2>", "<a_1>x", "1.5-2", "1_0-2", "+1-2", "\u0663-2"]
)
def test_malformed_sids_are_rejected(text):
    with pytest.raises(InvalidInput, match="is not an SID"):
        parse_sid(text)


@quick_settings
@given(any_event)
def test_event_round_trips(event):
    assert EventSequencer("uuid", Cursor()).accept(build_record(events.encode_event(event))) == event


@quick_settings
@given(any_event, st.integers(0, 200), st.binary(max_size=4), st.sampled_from(["format", "epoch", "uuid", None]))
def test_corrupt_record_leaves_the_cursor_consistent(event, offset, replacement, header):
    value = events.encode_event(event)
    record = build_record(value if header else value[:offset] + replacement + value[offset + 1 :], offset=7)
    if header:
        record = record._replace(headers=[*record.headers, (header, replacement)])
    sequencer = EventSequencer("uuid", Cursor())
    try:
        accepted = sequencer.accept(record)
    except NeedsOperator:
        assert sequencer.cursor == Cursor()
    else:
        assert (sequencer.seq, sequencer.offset) == (int(accepted is not None), 8)


@quick_settings
@given(st.lists(st.sampled_from(["next", "next", "repeat", "early", "stale", "epoch"]), max_size=30), st.data())
def test_sequencer_accepts_each_event_once_in_order(steps, data):
    sequencer = EventSequencer("uuid", Cursor())
    seq = 0
    epoch = 0
    for offset, step in enumerate(["epoch", *steps]):
        if step == "epoch":
            epoch = offset
            assert sequencer.accept(build_record(events.encode_event(events.Epoch()), offset, None)) is None
            continue
        event_seq = {"repeat": data.draw(st.integers(0, seq)), "early": seq + 2}.get(step, seq + 1)
        event = events.VersionChanged(event_seq, 1, "live")
        accepted = sequencer.accept(build_record(events.encode_event(event), offset, epoch - (step == "stale")))
        assert accepted == (event if step == "next" else None)
        seq += step == "next"
        # A consumer may restart from any cursor.
        sequencer = EventSequencer("uuid", sequencer.cursor)
    assert sequencer.cursor == Cursor(seq, len(steps) + 1, epoch)


def check_chunks(tables):
    values = list(
        remap_chunks.encode_remap_chunks(1, 2, [b for table in tables for b in from_remap_rows(table).to_batches()])
    )
    assert all(remaps.encode_message(remaps.decode_message(value)) == value for value in values)
    chunks = list(map(remaps.decode_message, values))
    assert [(chunk.old, chunk.new, chunk.number) for chunk in chunks] == [(1, 2, n) for n in range(len(chunks))]
    assert [entry for chunk in chunks for entry in chunk.items] == [entry for table in tables for entry in table]
    assert all(len(value) <= 500_000 for value in values)
    return chunks


@quick_settings
@given(st.lists(st.lists(st.tuples(item_ids, st.none() | sids, sids), max_size=4), max_size=3))
def test_remap_chunks_contain_every_row_in_order(tables):
    check_chunks(tables)


def test_remap_chunks_of_the_longest_rows_stay_under_the_size_limit():
    sid = (65_535,) * MAX_LEVELS
    assert len(check_chunks([[(str(n).ljust(MAX_ID_BYTES, "\0"), sid, sid) for n in range(1000)]])) > 6


def test_deeply_nested_record_is_skipped_as_foreign():
    sequencer = EventSequencer("uuid", Cursor())
    assert sequencer.accept(build_record(b'{"type":"epoch","x":' + b"[" * 100_000)) is None
    assert (sequencer.cursor, sequencer.foreign_record_count) == (Cursor(offset=1), 1)


@quick_settings
@given(st.lists(item_ids, min_size=1, max_size=5), st.integers(0, 99))
def test_neighbor_lists_match_the_json_encoder_byte_for_byte(ids, seed):
    rng = np.random.default_rng(seed)
    items = ItemTable.from_ids(ids)
    rows = rng.integers(-1, len(ids), (4, 8)) | -rng.integers(2, size=(4, 1))
    edges = KnnEdges.from_neighbors(np.arange(4), rows, rng.choice([-1, 0, 0.001, 0.25, 1], (4, 8)), 0)
    expected = [
        [(ids[row], value / 1000) for row, value in zip(*entry, strict=True) if row >= 0]
        for entry in zip(rows.tolist(), edges.similarities_permille.tolist(), strict=True)
    ]
    assert encode_neighbor_lists(edges, items) == [
        events.encode_event(pairs).decode() if pairs else "" for pairs in expected
    ]
