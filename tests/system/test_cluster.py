"""Three brokers: replicas, a suspended broker, a quota, and log truncation."""

import random
import shutil
import subprocess
from contextlib import closing, contextmanager
from unittest.mock import Mock

import pytest
from kafka.admin import ConfigResource, ConfigResourceType

from sidstream import Producer
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids, wait_until
from tests.servers import resolve_kafka_classpath
from tests.simulation.test_contracts import assert_truncated

VECTORS, _ = make_blobs(6000)


@pytest.fixture
def index(cluster, tmp_path):
    with Deployment(cluster.environment, tmp_path) as deployment:
        yield deployment


def get_topic_problems(index, **settings):
    return [problem for problem in index.run_json("status", **settings)["problems"] if "topic" in problem]


def test_topics_get_three_replicas_and_status_reports_under_replication(index):
    broker = index.open_backends().broker
    index.run("send", "--no-check", index.write_embeddings(["a"], VECTORS[:1]), kafka__replication_factor=1)
    index.load(make_item_ids(50), VECTORS[:50])
    for topic in map(index.get_topic, ("sids", "remaps", "dead-letters")):
        assert (
            broker.describe_topic(topic).replication_factor,
            broker.get_topic_config(topic)["min.insync.replicas"],
        ) == (
            3,
            "2",
        )
    index.admin.alter_configs(
        [ConfigResource(ConfigResourceType.TOPIC, index.get_topic("sids"), {"min.insync.replicas": "1"})]
    )
    wait_until(lambda: len(get_topic_problems(index)) == 2)
    assert get_topic_problems(index) == [
        f"topic {index.get_topic('embeddings')} has a replication factor of 1; raise it to 3",
        f"topic {index.get_topic('sids')} has min.insync.replicas=1; raise it to 2",
    ]
    assert not get_topic_problems(index, kafka__replication_factor=1)
    file = index.write_embeddings(["a"], VECTORS[:1])
    assert "too few brokers" in index.run("load", file, exit_code=1, index__name="other", kafka__replication_factor=4)


def test_daemons_and_producers_tolerate_a_suspended_broker(index, cluster, monkeypatch):
    kafka = index.settings.kafka.model_copy(update={"timeout_seconds": 4})
    connected_producer = index.enter_context(Producer.from_settings(index.settings.model_copy(update={"kafka": kafka})))
    connected_producer.send(["before"], VECTORS[:1])
    frozen = cluster.kafka.get_leader(index.get_topic("embeddings"))
    frozen.suspend_process()
    try:
        cluster.kafka.wait_until_fenced(frozen)
        daemon = index.start("run")
        connected_producer.send(["during"], VECTORS[1:2])
        # This producer tries the frozen broker first, and for as long as it may.
        tried_nodes = []

        def choose_node(nodes):
            tried_nodes.append(node := max(nodes, key=lambda node: node.port == frozen.port))
            return node

        monkeypatch.setattr("kafka.net.manager.random", Mock(wraps=random, choice=choose_node))
        with closing(Producer.from_settings(index.settings)) as producer:
            producer.send(["new"], VECTORS[2:3])
        assert [node.port for node in tried_nodes].count(frozen.port) == 1
        daemon.wait_until_ready()
        wait_until(lambda: set(index.read_sids()) == {"before", "during", "new"})
    finally:
        monkeypatch.undo()
        cluster.kafka.recover_brokers()
    assert index.open_backends().broker.describe_topic(index.get_topic("sids")).replication_factor == 3


@contextmanager
def limit_produce_rate(address, bytes_per_second):
    def alter_config(*change):
        tool = ["java", "-XX:TieredStopAtLevel=1", "-cp", resolve_kafka_classpath(), "kafka.admin.ConfigCommand"]
        target_options = ["--bootstrap-server", address, "--client", "sidstream"]
        subprocess.run([*tool, *target_options, "--alter", *change], check=True, capture_output=True)

    alter_config("--add-config", f"producer_byte_rate={bytes_per_second}")
    try:
        yield
    finally:
        alter_config("--delete-config", "producer_byte_rate")


def test_a_remap_finishes_under_a_produce_quota(index, cluster):
    ids = [item.ljust(200, "x") for item in make_item_ids(6000)]
    with limit_produce_rate(cluster.kafka.address, 100_000):
        index.load(ids, VECTORS)
    values = [record.value for record in index.read_records("remaps")]
    # The broker allows a burst of ten seconds' quota before it throttles.
    assert sum(map(len, values)) > 1_200_000
    assert [b'"begin"' in value for value in values].count(True) == 1
    assert b'"commit"' in values[-1]


def test_an_input_log_truncation_stalls_until_the_loss_is_accepted(index, cluster):
    topic = index.get_topic("embeddings")
    broker = index.open_backends().broker
    index.run(
        "send",
        "--no-check",
        index.write_embeddings(make_item_ids(500, "old"), VECTORS[:500]),
        kafka__replication_factor=1,
    )
    daemon = index.start_daemon()
    index.wait_until_caught_up()
    before = broker.describe_topic(topic)
    leader = cluster.kafka.get_leader(topic)
    leader.kill()
    shutil.rmtree(leader.data_directory / f"{topic}-0")
    cluster.kafka.recover_brokers()
    index.producer.send(make_item_ids(2000, "new"), VECTORS[500:2500])
    broker.close()
    assert_truncated(broker, topic, before, 0)

    daemon.wait_for_stall("partition 0 was cut short")
    daemon.stop()
    index.start("run").wait_for_stall("partition 0 was cut short")
    assert len(index.read_sids()) == 500
    index.run("accept-loss")
    index.wait_until_caught_up()
    assert set(index.read_sids()) == {*make_item_ids(500, "old"), *make_item_ids(2000, "new")}
