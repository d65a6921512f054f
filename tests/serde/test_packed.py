"""Decoding packed records. `decode_and_cross_check` also packs every record of the other tests."""

import json
import random

import numpy as np
import pytest
from kafka.record.default_records import DefaultRecordBatch

from sidstream.errors import Unavailable
from sidstream.serde.decoder import Decoder, _BatchBuilder, compile_decoder
from sidstream.serde.input.format import InputFormat
from sidstream.serde.input.vector_scan import scan_vectors
from sidstream.serde.input.vectors import _has_many_tiny_values
from sidstream.serde.packed import MAX_RECORD_BYTES, PackedRecords
from sidstream.serde.record_scan import scan_records
from sidstream.serde.records import BINARY_CONTENT_TYPE, EXACT_BINARY_CONTENT_TYPE
from tests.fuzz import mutate_bytes
from tests.serde.records import DIMENSION, assert_decoders_agree, build_record_batch, read_record_batch

HEADERS = [
    [],
    [],
    [("content-type", BINARY_CONTENT_TYPE)],
    [("Content-Type", EXACT_BINARY_CONTENT_TYPE)],
    [("model", b"other")],
]
HEADERS += [
    [("content-type", BINARY_CONTENT_TYPE), ("sidstream-op", b"update")],
    [("sidstream-as-of", b"1700000000000")],
]
TEXTS = [
    '{"item_id":"k","embedding":LIST}',
    '{"embedding":LIST,"tags":["a[","b\\"["],"other":[4,3,2,1]}',
    '{"other":[4,3,2,1],"embedding":LIST}',
    '{"other":LIST,"embedding":[ ]}',
    '{"other":LIST,"embedding":"[]"}',
    '{"embedding":"LIST"}',
    '{"embedding":[LIST]}',
    '{"other":LIST,"embedding":{"list":[1]}}',
    '{"embedding":{"type":1,"values":LIST}}',
    '{"embedding":LIST,"op":"delete"}',
    '{"embedding":LIST,"op":"update"}',
    '{"embedding":LIST,"model":"other"}',
    '{"embedding":LIST,}',
    '{"op":"u","before":{"embedding":[4,3,2,1]},"after":{"embedding":LIST}}',
    '{"op":"c","before":null,"after":{"embedding":LIST}}',
]
INPUT_FORMATS = [
    InputFormat(),
    InputFormat(raw_vectors=True, byte_order="big"),
    InputFormat(envelope="debezium"),
    InputFormat(vector_field="other"),
]


def generate_mixed_records(rng, count):
    for _ in range(count):
        vector = np.float32([rng.choice([0, 1, rng.gauss(0, 1), 1e-33]) for _ in range(DIMENSION)])
        text = rng.choice(TEXTS).replace("LIST", json.dumps(vector.tolist(), indent=rng.choice([None, 1])))
        value = rng.choice([None, vector.tobytes(), text.encode(), text.encode()])
        if value and rng.random() < 0.3:
            value = mutate_bytes(value, rng)
        yield rng.randrange(1 << 41), rng.choice([b"k"] * 5 + [None, b"\0"]), value, rng.choice(HEADERS)


@pytest.mark.parametrize("seed", range(20))
def test_packed_and_unpacked_decoding_agree_on_mixed_records(seed):
    rng = random.Random(seed)
    slices = []
    for partition in range(6):
        flags = rng.choice([0, DefaultRecordBatch.TIMESTAMP_TYPE_MASK])
        data = build_record_batch(
            generate_mixed_records(rng, 80), rng.randrange(5), rng.randrange(1 << 40), flags=flags
        )
        (batch_slice,) = read_record_batch(data, partition).chunks
        slices.append(batch_slice._replace(start=rng.randrange(10), end=rng.randint(70, 80)))
    batch = assert_decoders_agree(PackedRecords(slices), input_format=INPUT_FORMATS[seed % len(INPUT_FORMATS)])
    assert 0 < batch.is_delete.sum() < len(batch)


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_batches_decode_consistently_or_raise(seed):
    rng = random.Random(seed)
    accepted_count = 0
    for _ in range(500):
        (batch_slice,) = read_record_batch(build_record_batch(generate_mixed_records(rng, 3))).chunks
        data = bytearray(batch_slice.data)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        records = PackedRecords(
            [batch_slice._replace(data=bytes(data[: rng.choice([None, None, rng.randrange(len(data))])]))]
        )
        try:
            list(records)
        except Unavailable:
            with pytest.raises(Unavailable):
                Decoder(DIMENSION, None).decode(records)
        else:
            accepted_count += bool(assert_decoders_agree(records))
    assert 100 < accepted_count < 450


def test_valid_records_are_decoded_without_an_object_for_each(monkeypatch):
    text = b'{"item_id":"b","embedding":[0,2,0,0]}'
    raw = np.float32([3, 0, 0, 0]).tobytes()
    # The second batch has gaps between its offsets, as after log compaction.
    batches = [
        build_record_batch([(7, b"a", raw, HEADERS[2]), (9, b"b", text, [])], base=10, offset_step=step)
        for step in (1, 5)
    ]
    records = PackedRecords(chunk for batch in batches for chunk in read_record_batch(batch).chunks)
    monkeypatch.delattr(PackedRecords, "_records")
    monkeypatch.delattr(_BatchBuilder, "set_vector")
    batch, _ = Decoder(DIMENSION, None).decode(records)
    assert batch.item_ids == ["a", "b"] * 2
    assert batch.offsets.tolist() == [10, 11, 10, 15]
    assert batch.timestamps.tolist() == [7, 9] * 2
    assert batch.vectors.tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]] * 2


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(("key_size", "value_size"), [(1, MAX_RECORD_BYTES), (MAX_RECORD_BYTES, 1), (1, 3 << 20)])
def test_an_oversized_record_is_truncated_and_the_next_is_read(key_size, value_size, step):
    oversized = (0, b"k" * key_size, b"v" * value_size, [])
    records = read_record_batch(build_record_batch([oversized, (0, b"next", None, [])], offset_step=step))
    assert assert_decoders_agree(records).item_ids == ["next"]
    ((record, reason, _),) = Decoder(DIMENSION, None).decode(records)[1]
    assert reason == "too_large"
    assert len(record.key) + len(record.value or b"") < MAX_RECORD_BYTES


@pytest.mark.parametrize(("base_timestamp", "is_valid"), [(2**63 - 11, True), (2**63 - 10, False)])
def test_a_timestamp_that_overflows_int64_is_a_dead_letter(base_timestamp, is_valid):
    (batch_slice,) = read_record_batch(build_record_batch([(0, b"a", None, []), (10, b"b", None, [])])).chunks
    records = PackedRecords([batch_slice._replace(header=batch_slice.header._replace(base_timestamp=base_timestamp))])
    assert assert_decoders_agree(records).timestamps.tolist() == [base_timestamp] + [2**63 - 1] * is_valid


def test_compile_decoder_compiles_every_kernel_that_a_batch_needs():
    compile_decoder()
    kernels = (scan_records, scan_vectors, _has_many_tiny_values)
    signatures = [list(kernel.signatures) for kernel in kernels]
    assert_decoders_agree(read_record_batch(build_record_batch(generate_mixed_records(random.Random(0), 80))))
    assert [kernel.signatures for kernel in kernels] == signatures
