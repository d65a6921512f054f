"""Any input record gives a valid item or a dead letter with the correct reason."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidstream.core.index.item_table import NOT_SYNC
from sidstream.serde.dead_letters import Reason, build_dead_letter, extract_input_message
from sidstream.serde.decoder import Decoder
from sidstream.serde.records import BINARY_CONTENT_TYPE, EXACT_BINARY_CONTENT_TYPE
from tests.serde.records import (
    DIMENSION,
    MODEL,
    Record,
    assert_decoders_agree,
    build_record_batch,
    decode_and_cross_check,
    decode_record,
    quick_settings,
    read_record_batch,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EXPECTED_ITEM = ("a", [0.5] * 4)
any_text = st.text(st.characters(exclude_categories=()), max_size=6)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(any_text, inner, max_size=2),
    max_leaves=6,
)
numbers = st.floats() | st.floats(width=32) | st.integers(-(2**70), 2**70)
events = st.fixed_dictionaries(
    {"embedding": st.lists(numbers, min_size=4, max_size=4) | any_json},
    optional={
        "item_id": any_text | st.integers() | any_json,
        "op": st.sampled_from(["upsert", "update", "delete"]) | any_json,
        "model": st.just(MODEL) | any_json,
        "extra": any_json,
    },
).map(lambda event: json.dumps(event).encode())
header_names = st.sampled_from(
    [
        "content-type",
        "Content-Type",
        "model",
        "MODEL",
        "sidstream-fault",
        "sidstream-op",
        "sidstream-as-of",
        "x",
    ]
)
header_values = st.sampled_from([BINARY_CONTENT_TYPE, MODEL.encode(), b"update", b"17", b"", None]) | st.binary(
    max_size=8
)
records = st.builds(
    Record,
    key=st.sampled_from([None, b"key"]) | st.binary(max_size=4),
    value=events | st.none() | st.binary(min_size=16, max_size=16) | st.binary(),
    headers=st.lists(st.tuples(header_names, header_values), max_size=2),
    # The ranges of Kafka's own fields.
    partition=st.integers(0, 2**31 - 1),
    offset=st.integers(0, 2**63 - 1),
    timestamp=st.integers(-1, 2**63 - 1),
)


@quick_settings
@given(records)
def test_any_record_is_an_item_or_a_dead_letter(record):
    decode_and_cross_check(record)


@quick_settings
@given(events)
def test_the_two_json_parsers_agree(value):
    decode_and_cross_check(Record(None, value))
    decode_and_cross_check(Record(b"key", value))


@quick_settings
@given(st.lists(records, max_size=5))
def test_outcome_is_independent_of_other_records_in_the_batch(batch_records):
    numbered = [record._replace(offset=offset) for offset, record in enumerate(batch_records)]
    batch, rejections = Decoder(DIMENSION, MODEL).decode(numbered)
    actual = {rejection.record.offset: rejection.reason for rejection in rejections}
    for row, offset in enumerate(batch.offsets):
        actual[offset] = batch.item_ids[row], None if batch.is_delete[row] else batch.vectors[row].tolist()
    assert actual == dict(enumerate(map(decode_record, numbered)))


@quick_settings
@given(st.text(min_size=1, max_size=20), st.lists(st.floats(width=32), min_size=4, max_size=4))
def test_every_encoding_gives_the_same_vector_or_rejection_reason(item_id, values):
    raw = np.array(values, "<f4").tobytes()
    exact = np.array(values)
    encodings = [
        Record(None, json.dumps({"item_id": item_id, "embedding": values}).encode()),
        Record(None, json.dumps({"embedding": values, "item_id": item_id}, ensure_ascii=False).encode()),
        Record(item_id.encode(), raw, [("content-type", EXACT_BINARY_CONTENT_TYPE)]),
    ]
    # Other producers' keys and packed values are rejected if they resemble another format.
    if item_id.isalnum() and 1e-9 < np.abs(exact).max() < 1e7:
        encodings += [
            Record(item_id.encode(), json.dumps({"embedding": base64.b64encode(raw).decode()}).encode()),
            Record(item_id.encode(), raw, [("Content-Type", b"Application/X-Float32; v=1")]),
        ]
    for actual in map(decode_and_cross_check, encodings):
        if np.isnan(exact).any():
            assert actual == "nan_value"
        elif np.isinf(exact).any():
            assert actual == "infinite_value"
        elif not exact.any():
            assert actual == "zero_vector"
        else:
            assert actual[0] == item_id
            assert actual[1] == pytest.approx(exact / np.linalg.norm(exact), abs=1e-3)


def encode_event(item_id='"a"', embedding="[1,1,1,1]", extra_fields=""):
    return f'{{"item_id":{item_id},"embedding":{embedding}{extra_fields}}}'.encode()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"\xef\xbb\xbf" + encode_event(), EXPECTED_ITEM),
        (b"\xef\xbb\xbf" + encode_event(embedding="[NaN,1,1,1]"), "nan_value"),
        (encode_event().decode().encode("utf-16"), "invalid_json"),
        (encode_event() + b"\0", "invalid_json"),
        (encode_event() + encode_event(), "invalid_json"),
        (b"", "invalid_json"),
        (b"null", "invalid_json"),
        (b"[1,1,1,1]", "invalid_json"),
        (encode_event(extra_fields=',"item_id":"b"'), "invalid_json"),
        (encode_event(extra_fields=',"\\u0069tem_id":"b"'), "invalid_json"),
        (encode_event(extra_fields=',"op":"upsert","op":"delete"'), "invalid_json"),
        (encode_event(extra_fields=',"item_id\\u0000":"b"'), EXPECTED_ITEM),
        (encode_event(extra_fields=',"note":"\\ud800","count":1e999,"tags":[[],{"a":1,"a":2}]'), EXPECTED_ITEM),
        (encode_event('"\\ud800"'), "invalid_id"),
        (encode_event('"\\ud83d\\ude00"'), ("\U0001f600", EXPECTED_ITEM[1])),
        (encode_event('"a\\u0000b"'), ("a\0b", EXPECTED_ITEM[1])),
        (encode_event('"[{"'), ("[{", EXPECTED_ITEM[1])),
        (encode_event("1" + "0" * 30), ("1" + "0" * 30, EXPECTED_ITEM[1])),
        (encode_event("true"), "invalid_id"),
        (encode_event("7.0"), "invalid_id"),
        (encode_event('""'), "invalid_id"),
        (encode_event(embedding="[true,1,1,1]"), "invalid_embedding"),
        (encode_event(embedding="[null,1,1,1]"), "invalid_embedding"),
        (encode_event(embedding='["one",1,1,1]'), "invalid_embedding"),
        (encode_event(embedding="[[1,1],[1,1]]"), "invalid_embedding"),
        (encode_event(embedding="[[1],[1],[1],[1]]"), "invalid_embedding"),
        (encode_event(embedding='{"0":1}'), "wrong_dimension"),
        (encode_event(embedding='"\\ud800"'), "invalid_embedding"),
        (encode_event(embedding="[]"), "wrong_dimension"),
        (encode_event(embedding=str([10**30] * 4)), EXPECTED_ITEM),
        (encode_event(embedding="[1e39,1,1,1]"), "infinite_value"),
        (encode_event(embedding="[1e999,1,1,1]"), "infinite_value"),
        (encode_event(embedding=str([10**400] * 4)), "infinite_value"),
        (encode_event(embedding="[1e-99,0,-0.0,0]"), "zero_vector"),
        (encode_event(extra_fields=',"op":"remove"'), "unknown_op"),
        (encode_event(extra_fields=',"op":false'), "unknown_op"),
        (encode_event(extra_fields=',"model":["mini"]'), "wrong_model"),
        (encode_event(embedding="null", extra_fields=',"op":"delete"'), ("a", None)),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_json_edge_cases(value, expected):
    assert decode_and_cross_check(Record(None, value)) == expected


def test_signaling_nan_is_a_dead_letter_without_a_warning():
    assert (
        decode_and_cross_check(Record(b"a", b"\x01\x00\x80\x7f" * 4, [("content-type", BINARY_CONTENT_TYPE)]))
        == "nan_value"
    )


RAW_VECTOR = np.ones(4, "<f4").tobytes()
JSON_VECTOR = b'{"embedding":[1,1,1,1]}'


@pytest.mark.parametrize(
    ("value", "headers", "is_update", "as_of"),
    [
        (JSON_VECTOR, [], False, NOT_SYNC),
        (b'{"embedding":[1,1,1,1],"op":"update"}', [], True, NOT_SYNC),
        (b'{"embedding":"AACAPwAAgD8AAIA/AACAPw==","op":"update"}', [], True, NOT_SYNC),
        (JSON_VECTOR, [("sidstream-op", b"update")], True, NOT_SYNC),
        (RAW_VECTOR, [("content-type", BINARY_CONTENT_TYPE), ("Sidstream-Op", b"update")], True, NOT_SYNC),
        (RAW_VECTOR, [("content-type", BINARY_CONTENT_TYPE), ("sidstream-op", b"upsert")], False, NOT_SYNC),
        (RAW_VECTOR, [("content-type", EXACT_BINARY_CONTENT_TYPE), ("sidstream-as-of", b"1700")], False, 1700),
        (None, [("sidstream-as-of", b"0")], False, 0),
        (None, [("sidstream-op", b"update")], False, NOT_SYNC),
    ],
)
def test_update_and_sync_headers_are_decoded_and_kept_in_a_dead_letter(value, headers, is_update, as_of):
    dead_letter = build_dead_letter("input", Record(b"a", value, headers), Reason.WRONG_MODEL, "")
    batch = assert_decoders_agree(
        read_record_batch(build_record_batch([(0, b"a", value, headers), (0, *extract_input_message(dead_letter))]))
    )
    assert batch.is_update.tolist() == [is_update] * 2
    assert batch.as_of.tolist() == [as_of] * 2


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        (("sidstream-op", b"delete"), "unknown_op"),
        (("sidstream-as-of", b"-5"), "invalid_record"),
        (("sidstream-as-of", b"2030-05-17"), "invalid_record"),
        (("sidstream-as-of", b"9" * 19), "invalid_record"),
    ],
)
def test_a_malformed_update_or_sync_header_is_a_dead_letter(header, reason):
    assert decode_and_cross_check(Record(b"a", JSON_VECTOR, [header])) == reason
