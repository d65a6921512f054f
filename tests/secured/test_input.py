"""Input as other producers write it: compressed, in transactions, oversized or malformed."""

import json
import random
from contextlib import closing
from pathlib import Path
from unittest import mock

import confluent_kafka
from kafka.record.default_records import DefaultRecordBatchBuilder

from sidstream.kafka import client
from sidstream.serde.records import Message
from tests.deployment import make_item_ids, wait_until
from tests.secured.checks import VECTORS
from tests.subscriber import check_index

CODECS = ["gzip", "lz4", "snappy", "zstd"]


def encode_event(item_id, row=0, **extra_fields):
    return json.dumps({"item_id": item_id, "embedding": VECTORS[row].round(2).tolist(), **extra_fields}).encode()


def create_confluent_producer(index, **config):
    config = {name.replace("_", "."): value for name, value in config.items()}
    return confluent_kafka.Producer({"bootstrap.servers": index.bootstrap_servers, "linger.ms": 100, **config})


def read_dead_letters(index):
    return [(dead_letter, dict(dead_letter.headers)) for dead_letter in index.read_records("dead-letters")]


def append_unchecked_batch(index, messages, codec=DefaultRecordBatchBuilder.CODEC_NONE):
    """Send one batch that a producer's own checks would reject."""
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 30)
    for offset, message in enumerate(messages):
        builder.append(offset, None, *message)
    with (
        mock.patch.object(client, "encode_batch", return_value=bytes(builder.build())),
        closing(client.KafkaBroker(index.settings.kafka.model_copy(update={"timeout_seconds": 60}))) as broker,
    ):
        broker.append(index.get_topic("embeddings"), 0, messages)


def get_peak_rss_mb(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def test_every_codec_from_both_producers(index):
    # The writer's batches end inside a compressed record batch.
    index.start_daemon(writer__batch_size=37)
    expected = set()
    for codec in CODECS:
        python_ids = make_item_ids(100, f"python-{codec}")
        confluent_ids = make_item_ids(100, f"confluent-{codec}")
        records = [{"value": encode_event(item_id, row)} for row, item_id in enumerate(python_ids)]
        index.produce_records(records, compression_type=codec, batch_size=200_000)
        producer = create_confluent_producer(index, compression_type=codec)
        for row, item_id in enumerate(confluent_ids):
            producer.produce(index.get_topic("embeddings"), encode_event(item_id, 100 + row))
        assert producer.flush(30) == 0
        expected |= {*python_ids, *confluent_ids}
    index.wait_until_caught_up()
    assert check_index(index).live_items == expected
    assert not read_dead_letters(index)


def test_only_committed_transactions_are_consumed(index):
    daemon = index.start_daemon(kafka__input_partitions=2)
    producer = create_confluent_producer(index, transactional_id=index.name, compression_type="lz4")
    producer.init_transactions(60)

    def produce_in_transaction(prefix):
        producer.begin_transaction()
        for row, item_id in enumerate(make_item_ids(20, prefix)):
            producer.produce(index.get_topic("embeddings"), encode_event(item_id, row), partition=row % 2)
        assert producer.flush(30) == 0

    def is_caught_up(end):
        status = index.run_json("status")
        consumed = status["input_offsets"] == {"0": end, "1": end}
        return consumed and status["lag"] == daemon.get_metric("sidstream_consumer_lag_records") == 0

    produce_in_transaction("first")
    producer.abort_transaction(30)
    produce_in_transaction("kept")
    producer.commit_transaction(30)
    wait_until(lambda: is_caught_up(22))
    produce_in_transaction("last")
    assert index.run_json("status")["items"] == 20
    producer.abort_transaction(30)
    wait_until(lambda: is_caught_up(33))
    index.wait_until_caught_up()
    assert check_index(index).live_items == set(make_item_ids(20, "kept"))
    assert not read_dead_letters(index)


def test_batch_that_decompresses_to_500_mb_uses_bounded_memory(index):
    daemon = index.start_daemon()
    index.stream_items(["warm"], VECTORS[:1])
    before = get_peak_rss_mb(daemon)

    padded = [Message(None, encode_event(item_id).ljust(1_000_000)) for item_id in make_item_ids(300)]
    messages = [*padded, Message(b"huge", bytes(200_000_000)), Message(None, encode_event("last"))]
    append_unchecked_batch(index, messages, DefaultRecordBatchBuilder.CODEC_ZSTD)
    index.wait_until_caught_up()
    assert get_peak_rss_mb(daemon) - before < 120
    assert set(index.read_sids()) == {"warm", *make_item_ids(300), "last"}
    ((dead_letter, headers),) = read_dead_letters(index)
    assert (dead_letter.key, headers["reason"], headers["truncated"]) == (b"huge", b"too_large", b"true")


def test_a_record_that_the_library_cannot_parse_is_one_dead_letter(index):
    class BadName(str):
        def encode(self, *_):
            return b"\xff\xfe"

    index.start_daemon()
    messages = [
        Message(None, encode_event("first"), [("trace", None), ("", b"")]),
        Message(b"name", encode_event("name"), [(BadName("xx"), b"value")]),
        Message(b"many", encode_event("many"), [("a", None)] * 100_000),
        Message(None, encode_event("last")),
    ]
    append_unchecked_batch(index, messages)
    index.wait_until_caught_up()
    assert set(index.read_sids()) == {"first", "last"}
    dead_letters = read_dead_letters(index)
    assert [(dead_letter.value, headers["reason"]) for dead_letter, headers in dead_letters] == [
        (encode_event("name"), b"invalid_record"),
        (encode_event("many"), b"invalid_record"),
    ]
    assert dead_letters[0][1]["detail"] == b"a header's name is not UTF-8"


def test_topics_with_small_max_message_bytes(index):
    topic_options = {"num_partitions": 1, "configs": {"max.message.bytes": "2000"}}
    index.admin.create_topics({index.get_topic(kind): topic_options for kind in ("sids", "dead-letters")})
    index.start_daemon(index__model="mini")
    random_bytes = random.Random(0).randbytes(50_000)
    index.produce_records(
        [
            {"key": b"small", "value": b"bad"},
            {"key": b"value", "value": random_bytes},
            {"key": random_bytes, "value": None},
            {"key": b"header", "value": encode_event("header"), "headers": [("model", random_bytes)]},
        ]
    )
    index.stream_items(make_item_ids(700), VECTORS)
    assert check_index(index).live_items == set(make_item_ids(700))
    dead_letters = read_dead_letters(index)
    assert [headers["offset"] for _, headers in dead_letters] == [b"0", b"1", b"2", b"3"]
    assert ["truncated" in headers for _, headers in dead_letters] == [False, True, True, True]
    assert len(dead_letters[1][0].value) > 500
    assert random_bytes.startswith(dead_letters[1][0].value)
