"""`restore` and `accept-loss`: recovery from the loss of Redis, storage or a topic, and the rejected cases."""

import shutil
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from kafka import KafkaProducer, TopicPartition

from sidstream.admin.submit import submit_request
from sidstream.errors import NeedsOperator
from sidstream.kafka.client import KafkaBroker
from sidstream.storage import requests
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids, wait_until
from tests.subscriber import check_index

VECTORS, _ = make_blobs(700)


@pytest.fixture
def loaded(index):
    index.load(make_item_ids(300), VECTORS[:300])
    return index


def dump_redis(index):
    with index.redis.client() as client:
        return {
            key: client.execute_command("DUMP", key, NEVER_DECODE=True) for key in client.scan_iter(index.get_key("*"))
        }


def restore_redis(index, dumps):
    index.redis.delete(*index.redis.scan_iter(index.get_key("*")))
    for key, dump in dumps.items():
        index.redis.restore(key, 0, dump)


def read_public_keys(index):
    versions = index.read_hash("versions")
    hashes = [f"v{version_id}:{kind}" for version_id in versions for kind in ("items", "sids", "clusters")]
    return versions, index.redis.get(index.get_key("active")), {name: index.read_hash(name) for name in hashes}


def read_all_sids(index):
    return {
        version_id: (state, index.read_sids(version_id)) for version_id, state in index.read_hash("versions").items()
    }


def restore_storage(index, backup):
    shutil.rmtree(index.storage_directory)
    shutil.copytree(backup, index.storage_directory)


def test_restore_recovers_every_published_sid(loaded):
    index = loaded
    index.add_and_crash("stored", VECTORS[300:400])
    index.run("compact", "--once", "--force")
    index.run("pin", 1, "--name", "ranker")
    daemon = index.start_daemon()
    index.stream_items([*make_item_ids(200, "published"), "item0"], VECTORS[400:601])
    index.delete_items(["item1", "published1"])
    daemon.kill()
    before = read_public_keys(index)
    restore_redis(index, {})

    with pytest.raises(NeedsOperator, match="run `sidstream restore`"):
        submit_request(index.open_backends(), requests.Flush())
    assert "Restored 598 items in versions [1, 2]" in index.run("restore")
    assert read_public_keys(index) == before
    index.producer.send(["item1", "later"], VECTORS[601:603])
    index.write_and_crash()
    assert len(check_index(index).live_items) == 600
    snapshot = index.open_backends().read_index()[0]
    assert list(snapshot.lifecycle.versions[1].pins) == ["ranker"]
    sent = VECTORS[[400, 600]]
    stored = snapshot.read_vectors(snapshot.items.find_rows(["published0", "item0"]))
    np.testing.assert_allclose(stored, sent / np.linalg.norm(sent, axis=1, keepdims=True), atol=2e-3)
    index.assert_verified()


def test_restore_leaves_another_index_of_the_same_name_alone(loaded, tmp_path):
    before = read_public_keys(loaded)
    assert "holds no index" in loaded.run("restore", exit_code=1, storage__url=tmp_path / "empty")
    with Deployment(loaded.environment, tmp_path / "other") as other:
        other.directory.mkdir()
        database = loaded.environment["SIDSTREAM_REDIS__URL"].removesuffix("/0") + "/1"
        topics = {f"kafka__{kind}_topic": other.get_topic(kind) for kind in ("sids", "remaps")}
        other.update_settings(index__name=loaded.name, redis__url=database, **topics)
        other.load(make_item_ids(10), VECTORS[:10])
        assert "different indexes" in loaded.run("restore", exit_code=1, storage__url=other.directory / "storage")
    assert read_public_keys(loaded) == before


def test_restore_from_a_backup_older_than_a_version_change(loaded, tmp_path):
    backup = shutil.copytree(loaded.storage_directory, tmp_path / "backup")
    loaded.add_and_crash("new", VECTORS[300:400])
    loaded.run("pin", 1)
    before = read_public_keys(loaded)
    restore_storage(loaded, backup)
    assert "older than Redis" in loaded.run("pin", 1, exit_code=1)
    loaded.run("restore")
    assert read_public_keys(loaded) == before
    loaded.write_and_crash()
    loaded.assert_verified()

    loaded.run("compact", "--once", "--force")
    loaded.add_and_crash("later", VECTORS[400:450])
    before = read_all_sids(loaded)
    remap = next((loaded.storage_directory / "remaps").glob("v1-to-v2.*"))
    table = pq.read_table(remap)
    restore_storage(loaded, backup)
    restore_redis(loaded, {})
    loaded.run("restore")
    assert read_all_sids(loaded) == before
    assert pq.read_table(remap).equals(table, check_metadata=True)
    loaded.write_and_crash()
    check_index(loaded)
    loaded.assert_verified()


def test_losing_events_from_redis_and_kafka_requires_accept_loss(loaded):
    stored = loaded.read_sids()
    older = shutil.copytree(loaded.storage_directory, loaded.directory / "older")
    loaded.add_and_crash("lost", VECTORS[300:400])
    replica = loaded.enter_context(loaded.open_client().subscribe(1))
    loaded.run("backup", loaded.directory / "newer")
    replica.catch_up()
    restore_storage(loaded, older)
    loaded.admin.delete_records({TopicPartition(loaded.get_topic("sids"), 0): -1})
    restore_redis(loaded, {})
    assert "may be issued again" in loaded.run("restore", exit_code=1)
    assert not loaded.read_sids()
    loaded.run("restore", "--accept-loss")
    assert loaded.read_sids() == stored
    assert "holds a later state" in loaded.run("backup", loaded.directory / "newer", exit_code=1)
    with (
        mock.patch("sidstream.client.replica._HISTORY_CHECK_INTERVAL_SECONDS", 0),
        pytest.raises(NeedsOperator, match="begun afresh"),
    ):
        replica.catch_up()
    loaded.write_and_crash()
    assert len(loaded.read_sids()) == 400
    loaded.assert_verified()


def test_redis_state_replaces_expired_events(loaded):
    loaded.add_and_crash("new", VECTORS[300:400])
    before = read_public_keys(loaded)
    loaded.admin.delete_records({TopicPartition(loaded.get_topic("sids"), 0): -1})
    loaded.run("pin", 1)
    assert read_public_keys(loaded) == before
    loaded.assert_verified()


def test_a_deleted_sid_topic_stops_the_index_until_the_loss_is_accepted(loaded):
    loaded.add_and_crash("new", VECTORS[300:400])
    before = loaded.read_sids()
    broker = loaded.open_backends().broker
    loaded.admin.delete_topics([loaded.get_topic("sids")])
    wait_until(lambda: broker.describe_topic(loaded.get_topic("sids")) is None)
    assert "is not the SID topic" in loaded.run("pin", 1, exit_code=1)
    loaded.run("accept-loss")
    loaded.add_and_crash("later", VECTORS[400:410])
    assert before.items() < loaded.read_sids().items()
    assert loaded.read_events("assigned")[-1]["item_id"] == "later9"
    loaded.assert_verified()


def test_foreign_records_stop_neither_the_writer_nor_restore_nor_a_replica(loaded):
    def send_foreign_records():
        with closing(
            KafkaProducer(bootstrap_servers=loaded.bootstrap_servers, transactional_id=loaded.name)
        ) as producer:
            producer.init_transactions()
            producer.begin_transaction()
            for kind in ("sids", "remaps"):
                producer.send(loaded.get_topic(kind), b"hello")
            producer.commit_transaction()

    send_foreign_records()
    loaded.add_and_crash("new", VECTORS[300:400])
    send_foreign_records()
    restore_redis(loaded, {})
    loaded.run("restore")
    send_foreign_records()
    with loaded.open_client().subscribe(1) as replica:
        assert {item: list(sid) for item, sid in replica.items.items()} == loaded.read_sids()
        assert len(replica.items) == 400
    loaded.assert_verified()


def test_a_broker_that_begins_to_report_topic_ids_has_the_same_topics(index):
    describe = KafkaBroker.describe_topic
    with mock.patch.object(KafkaBroker, "describe_topic", lambda *a: (info := describe(*a)) and replace(info, id=None)):
        index.load(make_item_ids(300), VECTORS[:300])
        index.add_and_crash("new", VECTORS[300:400])
        replica = index.enter_context(index.open_client().subscribe(1))
    index.add_and_crash("later", VECTORS[400:410])
    with mock.patch("sidstream.client.replica._HISTORY_CHECK_INTERVAL_SECONDS", 0):
        replica.catch_up()
        replica.poll(0)
    assert len(replica.items) == len(index.read_sids()) == 410


def test_takeovers_delete_old_manifests(loaded):
    for _ in range(4):
        loaded.add_and_crash("new", VECTORS[300:301])
    assert len(list((loaded.storage_directory / "manifests").iterdir())) == 2


def test_a_request_is_not_reapplied_after_a_redis_rollback(loaded):
    loaded.run("compact", "--once", "--force")
    backends = loaded.open_backends()
    backends.store.send_request("0", requests.Envelope(backends.now(), requests.Promote(1)))
    older = dump_redis(loaded)
    loaded.run("promote", 2)
    restore_redis(loaded, older)
    loaded.run("pin", 2)
    assert loaded.read_hash("versions") == {"1": "live", "2": "active"}
    check_index(loaded)
