"""The record batch encoder and decoder, compared with kafka-python's."""

import random
import struct
import time
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import TopicPartition
from kafka.consumer.fetcher import Fetcher, IsolationLevel
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatch
from kafka.record.legacy_records import LegacyRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords
from kafka.record.util import encode_varint

from sidstream.errors import Unavailable
from sidstream.kafka.compat import _Fetcher
from sidstream.kafka.record_batch import encode_batch
from sidstream.serde.packed import PackedRecords
from tests.fuzz import run_fuzzer
from tests.serde.records import build_record_batch, quick_settings, read_record_batch

fields = st.none() | st.binary(max_size=8) | st.integers(0, 70_000).map(bytes)
headers = st.lists(st.tuples(st.text(max_size=4), fields), max_size=2)


@quick_settings
@given(
    st.integers(0, 4),
    st.lists(st.tuples(st.integers(0, 2**62), fields, fields, headers), min_size=1, max_size=4),
)
def test_batch_round_trips_in_every_codec(codec, records):
    data = build_record_batch(records, codec)
    for actual in (read_record_batch(data), DefaultRecordBatch(data)):
        assert [(r.offset, (r.timestamp, r.key, r.value, r.headers)) for r in actual] == list(enumerate(records))


@quick_settings
@given(st.lists(st.tuples(fields, fields, headers), min_size=1, max_size=4), st.sampled_from([1, 40]))
def test_encode_batch_matches_kafka_python_byte_for_byte(messages, repeat_count):
    messages = [message for message in messages for _ in range(repeat_count)]
    data = encode_batch(messages)
    timestamp = DefaultRecordBatch(data).first_timestamp
    assert abs(timestamp / 1000 - time.time()) < 60
    assert data == build_record_batch([(timestamp, *message) for message in messages])


@pytest.mark.parametrize("seed", range(40))
def test_fetch_matches_kafka_python_at_any_offset_and_limit(seed):
    rng = random.Random(seed)
    data = b""
    offset = 0
    aborted = []
    for _ in range(12):
        kind = rng.choice(["plain", "gaps", "committed", "aborted"])
        records = [(5, b"%d" % rng.random(), rng.randbytes(9), []) for _ in range(rng.randint(1, 5))]
        step = 1 + (kind == "gaps")
        producer = 7 if kind in ("committed", "aborted") else -1
        data += build_record_batch(records, rng.randrange(5), offset, step, producer)
        if kind == "aborted":
            aborted.append(SimpleNamespace(first_offset=offset, producer_id=producer))
        offset += step * len(records)
        if producer >= 0:
            marker = struct.pack(">hh", 0, kind == "committed")
            data += build_record_batch(
                [(5, marker, b"", [])], 0, offset, 1, producer, flags=DefaultRecordBatch.CONTROL_MASK
            )
            offset += 1
    start = rng.randrange(offset // 2)
    data = data[: len(data) - rng.choice([0, 3])]
    reference, bounded = (create_partition_records(kind, data, start, aborted) for kind in (Fetcher, _Fetcher))
    expected = reference.take(1000)
    actual = []
    while bounded:
        limit = rng.randint(1, 7)
        actual += (chunk_records := PackedRecords(bounded.take(limit)))
        assert len(chunk_records) == limit or not bounded
        assert not bounded or bounded.next_fetch_offset == actual[-1].offset + 1
    assert [(r.offset, r.value) for r in actual] == [(r.offset, r.value) for r in expected]
    assert bounded.next_fetch_offset == reference.next_fetch_offset


@pytest.mark.parametrize("magic", [0, 1])
def test_a_batch_from_before_kafka_0_11_is_read(magic):
    builder = LegacyRecordBatchBuilder(magic, 0, 1000)
    for offset in range(3):
        builder.append(offset, 5, b"key", b"%d" % offset)
    actual = create_partition_records(_Fetcher, bytes(builder.build()), 1).take(10)
    assert [(r.offset, r.timestamp, r.value) for r in actual] == [(n, 5 if magic else -1, b"%d" % n) for n in (1, 2)]


def test_the_records_before_a_bad_checksum_are_delivered_first():
    valid, corrupt = (build_record_batch([(5, b"key", b"value", [])], base=base_offset) for base_offset in (0, 1))
    partition_records = create_partition_records(_Fetcher, valid + corrupt.replace(b"value", b"VALUE"), 0)
    assert len(PackedRecords(partition_records.take(10))) == partition_records.next_fetch_offset == 1
    with pytest.raises(CorruptRecordError, match="checksum"):
        partition_records.take(10)
    # It must be drained, so that the batch is fetched again.
    assert (partition_records.take(10), bool(partition_records), partition_records.next_fetch_offset) == ([], False, 1)


def create_partition_records(fetcher, data, start, aborted=()):
    partition_records = fetcher.PartitionRecords(
        start,
        TopicPartition("topic", 0),
        MemoryRecords(data),
        isolation_level=IsolationLevel.READ_COMMITTED,
        aborted_transactions=aborted,
    )
    partition_records.byte_budget = 1 << 20
    return partition_records


@pytest.mark.parametrize("length", [-5, 1000, 2**62])
def test_invalid_record_length_is_reported_as_corruption(length):
    data = build_record_batch([(0, b"key", b"value", [])])
    size = DefaultRecordBatch.HEADER_STRUCT.size
    corrupt = bytearray(data[:size])
    encode_varint(length, corrupt.append)
    with pytest.raises(Unavailable, match="does not fit"):
        list(read_record_batch(corrupt + data[size + 1 :]))


def test_short_fuzz_run_reaches_the_success_path_of_every_decoder():
    outcomes = set(islice(run_fuzzer(0), 3000))
    assert {target for target, result in outcomes if result == "accepted"} == {target for target, _ in outcomes}
