"""Faults of brokers and of topics."""

import ast
import json
import re
from contextlib import suppress

from confluent_kafka import OFFSET_END, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from sidstream.storage import segments
from tests.faults.harness import PARTITIONS
from tests.faults.liveness import define_fault
from tests.subscriber import check_invariant

_FOREIGN_VALUES = [b"hello", None, b"\xff\0", b'{"type": "epoch"}', b'{"type": "assigned", "seq": 1}', b"[]"]
_FOREIGN_HEADERS = [("format", b"1"), ("uuid", b"another"), ("epoch", b"999999")]


@define_fault(stall="Kafka", requires="one broker")
def broker_restarted(harness):
    harness.kafka.cluster.brokers[0].kill()
    yield
    harness.kafka.cluster.recover_brokers()


@define_fault(stall="Kafka")
def broker_unreachable(harness):
    harness.kafka.block_connections()
    yield
    harness.prolong_outage()
    harness.kafka.allow_connections()


@define_fault(publishing=True, requires="three brokers")
def one_broker_frozen(harness):
    _choose_partition_leader(harness).suspend_process()
    yield
    # A daemon that starts now has the frozen broker among its addresses.
    writer = harness.wait_for_leader()
    standby = harness.restart_service(next(daemon for daemon in harness.daemons if daemon is not writer))
    harness.wait_until(lambda: "metrics=" in standby.log or standby.process.poll() is not None, "a daemon to start")
    check_invariant(standby.process.poll() is None, f"a daemon could not start:\n{standby.log}")
    harness.kafka.cluster.recover_brokers()


@define_fault(publishing=True, requires="three brokers")
def one_broker_killed(harness):
    _choose_partition_leader(harness).kill()
    yield
    harness.kafka.cluster.recover_brokers()


@define_fault(publishing=True)
def quota_during_remap(harness):
    """The next remap takes seconds of the quota. The workload alone, at a reduced rate, stays within it."""
    checker = harness.checker
    with harness.workload.reduce_rate(), harness.kafka.limit_produce_rate(15_000):
        version = 1 + max(map(int, harness.redis_group.primary.client.hkeys(harness.get_key("versions"))))
        throttle_count = harness.kafka.throttle_count
        harness.wait_until(lambda: checker.remap_begin_counts[version], "a remap to begin")
        yield
        harness.wait_until(lambda: version in checker.view.remaps, "the remap to end")
        harness.wait_until(lambda: harness.kafka.throttle_count > throttle_count, "the broker to throttle")
    check_invariant(
        checker.remap_begin_counts[version] == 1, f"a remap was begun {checker.remap_begin_counts[version]} times"
    )


@define_fault(publishing=True)
def foreign_record(harness):
    """Another program writes to the SID topic. The writer reads its record, and so may the next writer."""
    view = harness.checker.view
    producer = Producer({"bootstrap.servers": harness.bootstrap_servers, "log_level": 0})
    foreign_count = view.foreign_record_count
    producer.produce(
        harness.get_topic("sids"),
        harness.rng.choice(_FOREIGN_VALUES),
        headers=harness.rng.choice([[], _FOREIGN_HEADERS]),
    )
    assert not producer.flush(60)
    if harness.rng.random() < 0.5:
        harness.wait_for_leader().kill()
    yield
    harness.wait_until(lambda: view.foreign_record_count > foreign_count, "the foreign record")


@define_fault(stall="accept-loss", requires="one broker")
def sid_topic_truncated(harness):
    """A power failure loses the last batch, which subscribers have read. It may also kill the writer."""
    checker = harness.checker
    writer = harness.wait_for_leader()
    with harness.suspend_compactor(), harness.connect_backends() as backends:
        harness.drain_input()
        # Until Redis has this, a new writer sees no loss, and just sends the events again.
        harness.wait_until(
            lambda: backends.store.get_header().progress.cursor.seq >= len(checker.view.events), "the writer's report"
        )
        harness.kafka.block_connections()
        if harness.rng.random() < 0.5:
            writer.kill()
        harness.wait_until(checker.has_read_all, "the subscriber to catch up")
        end_offset, lost = harness.kafka.truncate_log(harness.get_topic("sids"), 0, batch_count=1)
        checker.reread_from(end_offset)
        harness.resume_workload()
        harness.kafka.allow_connections()
    yield
    with harness.connect_backends() as backends:
        stored_seq = segments.read_manifest(backends.storage).published.seq
    seqs = {json.loads(value).get("seq", 0) for value in lost}
    harness.run("accept-loss")
    harness.wait_for_new_sids()
    if min(seqs) > stored_seq:
        # The log in Redis had them still, so a subscriber that was behind misses nothing.
        check_invariant(seqs <= checker.reread_seqs, "events that were still in the log were not sent again")


@define_fault(stall="cut short", requires="one broker")
def input_truncated_and_refilled(harness):
    """A power failure loses consumed input, and new records reuse its offsets before the writer reconnects."""
    partition = harness.rng.randrange(harness.partitions)
    writer = harness.wait_for_leader()
    harness.drain_input()
    harness.kafka.block_connections()
    if harness.rng.random() < 0.5:
        writer.kill()
    _, lost = harness.kafka.truncate_log(harness.get_topic("embeddings"), partition, batch_count=2)
    harness.workload.create_producer(harness.partitions)
    harness.workload.add(len(lost) + 20, partition)
    harness.kafka.allow_connections()
    yield
    harness.allow_reused_offsets()
    # Nothing is sent again: all that Kafka has now must be read.
    harness.run("accept-loss")
    harness.resume_workload()


@define_fault(publishing=True)
def partition_added(harness):
    topic = harness.get_topic("embeddings")
    admin = harness.kafka_admin
    harness.partitions += 1
    _wait_for_results(admin.create_partitions([NewPartitions(topic, harness.partitions)]))
    harness.pause_workload()
    harness.resume_workload()
    yield


@define_fault(stall="re-created")
def input_recreated(harness):
    topic = NewTopic(harness.get_topic("embeddings"), PARTITIONS, len(harness.kafka.cluster.brokers))

    def try_create_topic():
        with suppress(KafkaException):
            return _wait_for_results(harness.kafka_admin.create_topics([topic]))

    harness.pause_workload()
    _wait_for_results(harness.kafka_admin.delete_topics([topic.topic]))
    harness.wait_until(try_create_topic, "the new topic")
    yield
    harness.allow_reused_offsets()
    harness.partitions = PARTITIONS
    old_offsets, _ = _accept_loss(harness)
    harness.resume_workload(is_lost=lambda partition, offset: offset >= old_offsets.get(partition, 0))


@define_fault(stall="no longer has the next offset")
def input_expired(harness):
    with harness.suspend_services(*harness.daemons):
        sent = harness.workload.sent_count
        harness.wait_seconds(0.3)
        harness.wait_until(lambda: harness.workload.sent_count > sent + 200, "unread input")
        harness.pause_workload()
        end_offsets = [
            TopicPartition(harness.get_topic("embeddings"), p, OFFSET_END) for p in range(harness.partitions)
        ]
        _wait_for_results(harness.kafka_admin.delete_records(end_offsets))
    yield
    old_offsets, new_offsets = _accept_loss(harness)
    harness.resume_workload(is_lost=lambda partition, offset: old_offsets[partition] <= offset < new_offsets[partition])


def _accept_loss(harness):
    """Return the old and new input offsets that the command prints. They determine which input is resent."""
    match = re.search(r"were (\{.*?\}) and are now (\{.*?\})", harness.run("accept-loss"))
    return map(ast.literal_eval, match.groups())


def _choose_partition_leader(harness):
    return harness.kafka.cluster.get_leader(harness.get_topic(harness.rng.choice(["sids", "embeddings"])))


def _wait_for_results(futures):
    return [future.result(60) for future in futures.values()]
