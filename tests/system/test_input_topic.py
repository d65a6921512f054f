"""Where a new index starts on the input topic, and what the cleaner does to a compacted one."""

import time
from datetime import UTC, datetime

import confluent_kafka
import pytest
from kafka.admin import ConfigResource, ConfigResourceType
from kafka.record import MemoryRecords

from sidstream.kafka.broker import OffsetOutOfRange, read_range
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

VECTORS, _ = make_blobs(100)
AGGRESSIVE_COMPACTION = {
    "cleanup.policy": "compact",
    "delete.retention.ms": "1000",
    "segment.ms": "50",
    "min.cleanable.dirty.ratio": "0",
}


def clean_until(index, is_clean):
    """The log cleaner skips the active segment, and only a new record rolls it."""

    def roll_segment_and_check():
        index.producer.send(["filler"], VECTORS[:1])
        time.sleep(0.1)
        return is_clean()

    wait_until(roll_segment_and_check, description="the cleaner")


def read_input_keys(index):
    broker = index._backends.broker
    topic = index.get_topic("embeddings")
    return {record.key for record in read_range(broker, topic, {0: 0}, broker.describe_topic(topic).end_offsets)}


def test_deletes_that_were_compacted_before_consumption_cause_a_stall(index):
    topic = index.get_topic("embeddings")
    index.open_backends().broker.create_topic(topic, 1, AGGRESSIVE_COMPACTION)
    index.load(make_item_ids(20), VECTORS[:20])
    index.producer.delete(["item3"])
    index.producer.send(["late"], VECTORS[20:21])
    clean_until(index, lambda: b"item3" not in read_input_keys(index))
    with pytest.raises(OffsetOutOfRange, match=r"delete\.retention\.ms of 1000, so deletes may be missing"):
        index.write_and_crash()

    # A longer retention hides the evidence, but the deletes are still lost.
    longer_retention = ConfigResource(ConfigResourceType.TOPIC, topic, {"delete.retention.ms": "86400000"})
    index.admin.alter_configs([longer_retention])
    wait_until(lambda: index._backends.broker.get_topic_config(topic)["delete.retention.ms"] == "86400000")
    with pytest.raises(OffsetOutOfRange, match="deletes may be missing"):
        index.write_and_crash()
    assert "late" not in index.read_sids()
    index.run("accept-loss")
    index.write_and_crash()
    assert "late" in index.read_sids()


def test_an_empty_control_batch_is_skipped(index, servers):
    topic = index.get_topic("embeddings")
    index.open_backends().broker.create_topic(topic, 1, AGGRESSIVE_COMPACTION)
    config = {"bootstrap.servers": index.bootstrap_servers, "transactional.id": index.name, "log_level": 0}
    producer = confluent_kafka.Producer(config)
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, b"aborted", b"aborted")
    assert producer.flush(30) == 0
    # It restarts in the middle of the transaction.
    confluent_kafka.Producer(config).init_transactions(60)

    def has_empty_control_batch():
        try:
            log = MemoryRecords((servers.kafka.data_directory / f"{topic}-0" / f"{0:020}.log").read_bytes())
        except FileNotFoundError:
            return False
        return any(b.is_control_batch and not b.records_count for b in iter(log.next_batch, None))

    clean_until(index, has_empty_control_batch)
    assert read_input_keys(index) == {b"filler"}


@pytest.mark.parametrize("start", ["earliest", "latest", "a time"])
def test_a_new_index_reads_an_earlier_ones_input_only_if_asked(index, start):
    index.producer.send(["old"], VECTORS[:1])
    index.load(["first"], VECTORS[1:2])
    index.write_and_crash()
    assert set(index.read_sids()) == {"old", "first"}
    # A consumer group offset is the only trace that an earlier writer leaves.
    index.open_backends().broker.commit_group_offsets(
        index.settings.consumer_group, index.get_topic("embeddings"), {0: 1}
    )
    index.run("drop", "--confirm", index.name)
    wait_until(lambda: not any(map(index._backends.broker.describe_topic, map(index.get_topic, ("sids", "remaps")))))
    start_time = datetime.now(UTC).isoformat()
    index.producer.send(["since"], VECTORS[2:3])

    file = index.write_embeddings(["second"], VECTORS[3:4])
    assert "set kafka.start_from" in index.run("load", file, exit_code=1)
    index.run("load", file, kafka__start_from=start_time if start == "a time" else start)
    index.producer.send(["new"], VECTORS[4:5])
    index.write_and_crash()
    expected = {"earliest": {"old", "since"}, "latest": set(), "a time": {"since"}}[start]
    assert set(index.read_sids()) == {"second", "new", *expected}
