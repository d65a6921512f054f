"""Record builders, and the invariants that the decoder must satisfy for any record."""

import struct
from typing import NamedTuple
from unittest import mock

import crc32c
import numpy as np
from hypothesis import HealthCheck, settings
from kafka.record.default_records import DefaultRecordBatchBuilder

from sidstream.kafka.compat import _Batch
from sidstream.limits import MAX_ID_BYTES
from sidstream.serde.dead_letters import build_dead_letter, extract_input_message
from sidstream.serde.decoder import Decoder
from sidstream.serde.input.format import DEFAULT_FORMAT
from sidstream.serde.input.vector_scan import scan_vectors
from sidstream.serde.packed import PackedRecords

DIMENSION = 4
MODEL = "mini"
quick_settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


class Record(NamedTuple):
    key: bytes | None = None
    value: bytes | None = None
    headers: tuple = ()
    partition: int = 0
    offset: int = 0
    timestamp: int = 0


class _FailingParser:
    def parse(self, _):
        raise ValueError


def build_record_batch(records, codec=0, base=0, offset_step=1, producer_id=-1, flags=0):
    """Encode `records`, tuples of timestamp, key, value and headers, with kafka-python."""
    builder = DefaultRecordBatchBuilder(2, codec, producer_id >= 0, producer_id, *[min(producer_id, 0)] * 2, 1 << 30)
    for index, record in enumerate(records):
        builder.append(index * offset_step, *record)
    data = builder.build()
    data[22] |= flags
    struct.pack_into(">qiibI", data, 0, base, len(data) - 12, -1, 2, crc32c.crc32c(data[21:]))
    return bytes(data)


def read_record_batch(batch, partition=0):
    return PackedRecords(chunk for chunk, _ in _Batch(memoryview(batch)).iter_chunks(partition))


def _scan_raw_vectors(data, value_spans, vectors, list_spans):
    scan_vectors(data, value_spans, vectors, list_spans)
    list_spans[:, list_spans[1] > 0] = 0


def _serialize_columns(batch):
    return [column.tolist() if column.dtype == object else column.tobytes() for column in batch._columns]


def assert_decoders_agree(records, dimension=DIMENSION, input_format=DEFAULT_FORMAT):
    """Packed records must give the same bits and the same dead letters as record objects that simdjson parses."""
    batch, rejections = Decoder(dimension, MODEL, input_format).decode(records)
    with mock.patch("sidstream.serde.decoder.scan_vectors", _scan_raw_vectors):
        expected, expected_rejections = Decoder(dimension, MODEL, input_format).decode(list(records))
    assert (batch.item_ids, rejections) == (expected.item_ids, expected_rejections)
    assert _serialize_columns(batch) == _serialize_columns(expected)
    return batch


def decode_record(record, fallback=False, input_format=DEFAULT_FORMAT):
    """Return the rejection reason, or the id and its vector (None for a delete). `fallback` disables simdjson."""
    decoder = Decoder(DIMENSION, MODEL, input_format)
    if fallback:
        decoder._rows._parser._simdjson = _FailingParser()
    batch, rejections = decoder.decode([record])
    assert len(batch.item_ids) + len(rejections) == 1
    if rejections:
        return rejections[0].reason.value
    assert 0 < len(batch.item_ids[0].encode()) <= MAX_ID_BYTES
    if batch.is_delete[0]:
        return batch.item_ids[0], None
    assert abs(np.linalg.norm(batch.vectors[0].astype(np.float32)) - 1) < 2e-3
    return batch.item_ids[0], batch.vectors[0].tolist()


def decode_and_cross_check(record, input_format=DEFAULT_FORMAT):
    """Like `decode_record`, but assert the same outcome from both JSON parsers, packed input and the dead letter."""
    outcome = decode_record(record, input_format=input_format)
    assert decode_record(record, fallback=True, input_format=input_format) == outcome
    assert_decoders_agree(
        read_record_batch(build_record_batch([(0, record.key, record.value, list(record.headers))])),
        input_format=input_format,
    )
    Decoder(DIMENSION, MODEL, input_format).find_item_id(record)
    for rejection in Decoder(DIMENSION, MODEL, input_format).decode([record])[1]:
        dead_letter = build_dead_letter("input", *rejection)
        assert dict(dead_letter.headers)["reason"] == outcome.encode()
        if "truncated" not in dict(dead_letter.headers) and _has_plain_headers(record):
            assert decode_record(Record(*extract_input_message(dead_letter)), input_format=input_format) == outcome
    return outcome


def _has_plain_headers(record):
    """A dead letter deduplicates and reorders the headers."""
    names = [name.lower() for name, _ in record.headers]
    return len(set(names)) == len(names) and "sidstream-fault" not in names
