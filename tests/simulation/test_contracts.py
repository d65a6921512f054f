"""The contracts of the broker and the object store, tested against both the real ones and the fakes."""

import os
import pickle
import socket
import time
import uuid
from contextlib import closing

import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from sidstream.errors import Unavailable
from sidstream.kafka import open_broker
from sidstream.kafka.broker import (
    BatchTooLarge,
    OffsetOutOfRange,
    append_in_batches,
    ensure_topic,
    is_same_topic,
    read_range,
)
from sidstream.serde.records import Message
from sidstream.settings import KafkaSettings
from sidstream.storage.object_store import MissingFile, open_object_store
from tests.deployment import wait_until
from tests.simulation.fakes import FakeBroker, FakeObjectStore


@pytest.fixture(params=["kafka-python", "fake"])
def broker(request):
    if request.param == "fake":
        yield FakeBroker()
        return
    # A test that waits for the timeout gets a short one. A busy machine may need longer for the others.
    timeout_seconds = 3 if "an_outage" in request.node.name else 30
    settings = KafkaSettings(
        bootstrap_servers=request.getfixturevalue("servers").kafka.address, timeout_seconds=timeout_seconds
    )
    with closing(open_broker(settings)) as real:
        yield real


@pytest.fixture
def topic(broker):
    name = uuid.uuid4().hex
    assert broker.describe_topic(name) is None
    assert ensure_topic(broker, name, 2).end_offsets == {0: 0, 1: 0}
    return name


def test_records_round_trip_in_order(broker, topic):
    messages = [
        Message(b"key", b"value", [("name", b"text")]),
        Message(b"gone", None, []),
        Message(None, b"", []),
    ]
    assert broker.append(topic, 1, messages[:2]) == 0
    assert broker.append(topic, 1, messages[2:]) == 2
    info = broker.describe_topic(topic)
    assert (info.start_offsets, info.end_offsets) == ({0: 0, 1: 0}, {0: 0, 1: 3})
    records = list(read_range(broker, topic, info.start_offsets, info.end_offsets))
    assert [(record.key, record.value, list(record.headers)) for record in records] == messages
    assert [(record.partition, record.offset) for record in records] == [(1, 0), (1, 1), (1, 2)]
    assert all(record.timestamp > 0 for record in records)
    assert [record.offset for record in read_range(broker, topic, {1: 1}, {1: 2})] == [1]


def test_creating_a_topic_twice_keeps_it(broker, topic):
    broker.append(topic, 0, [Message(None, b"kept")])
    before = broker.describe_topic(topic)
    assert broker.create_topic(topic, 5, {}) is False
    assert broker.describe_topic(topic) == before


def test_a_batch_is_written_atomically(broker, topic):
    large = [Message(None, bytes(600_000))] * 3
    with pytest.raises(BatchTooLarge):
        broker.append(topic, 0, large)
    assert broker.describe_topic(topic).end_offsets[0] == 0
    assert list(append_in_batches(broker, topic, 0, large)) == [(0, 1), (1, 1), (2, 1)]


def test_a_missing_topic_is_an_outage_and_is_not_created(broker):
    name = uuid.uuid4().hex
    with pytest.raises(Unavailable):
        broker.append(name, 0, [Message(None, b"value")])
    assert broker.describe_topic(name) is None


def test_a_consumer_respects_its_limit_and_tracks_its_position(broker, topic):
    broker.append(topic, 0, [Message(None, b"%d" % number) for number in range(10)])
    with closing(broker.create_consumer(topic)) as consumer:
        consumer.seek({0: 2, 1: 0})
        assert consumer.get_positions() == {0: 2, 1: 0}
        offsets = [record.offset for record in wait_until(lambda: consumer.poll(3, 0.1))]
        assert offsets == [2, 3, 4][: len(offsets)]
        assert consumer.get_positions() == {0: offsets[-1] + 1, 1: 0}
        consumer.seek({0: 0})
        assert wait_until(lambda: consumer.poll(1, 0.1))[0].offset == 0
        consumer.seek({0: 11})
        with pytest.raises(OffsetOutOfRange):
            wait_until(lambda: consumer.poll(1, 0.1), timeout_seconds=10)


def test_a_recreated_topic_has_a_new_id(broker, topic):
    before = broker.describe_topic(topic)
    broker.commit_group_offsets(topic, topic, {0: 0})
    assert broker.get_group_offsets(topic, topic) == {0: 0}
    assert broker.get_group_offsets("nobody", topic) == {}
    assert broker.get_topic_config(topic)["cleanup.policy"] == "delete"
    for _ in range(2):
        broker.delete_topic(topic)
    wait_until(lambda: broker.describe_topic(topic) is None and not broker.get_group_offsets(topic, topic))
    assert broker.create_topic(topic, 1, {"cleanup.policy": "compact"}) is True
    assert broker.get_topic_config(topic)["cleanup.policy"] == "compact"
    after = broker.describe_topic(topic)
    assert not is_same_topic(before.id, after)
    assert all(is_same_topic(topic_id, after) for topic_id in (after.id, None))
    assert (after.replication_factor, broker.count_brokers()) == (1, 1)


def test_offsets_for_a_timestamp_point_to_the_first_later_record(broker, topic):
    broker.append(topic, 0, [Message(None, b"early")])
    time.sleep(0.002)
    broker.append(topic, 0, [Message(None, b"late")])
    (late,) = read_range(broker, topic, {0: 1}, {0: 2})
    assert broker.get_offsets_for_timestamp(topic, {0: 2, 1: 0}, late.timestamp) == {0: 1, 1: 0}
    assert broker.get_offsets_for_timestamp(topic, {0: 2, 1: 0}, late.timestamp + 1) == {0: 2, 1: 0}


def test_a_consumer_keeps_its_leader_epochs_through_empty_polls(broker, topic):
    broker.append(topic, 0, [Message(None, b"one")])
    info = broker.describe_topic(topic)
    assert broker.get_epoch_end_offsets(topic, info.leader_epochs) == {0: 1, 1: 0}
    with closing(broker.create_consumer(topic)) as consumer:
        consumer.seek({0: 0, 1: 0}, {1: info.leader_epochs[1]})
        wait_until(lambda: consumer.poll(1, 0.1))
        assert not consumer.poll(1, 0.2)
        assert consumer.get_leader_epochs() == info.leader_epochs


def assert_truncated(broker, topic, before, truncation_offset):
    """Partition 0 was truncated to `truncation_offset` after `before`, and has since grown past its old end."""
    after = broker.describe_topic(topic)
    assert (after.id, broker.get_epoch_end_offsets(topic, before.leader_epochs)[0]) == (before.id, truncation_offset)
    assert after.end_offsets[0] > before.end_offsets[0]
    assert after.leader_epochs[0] > before.leader_epochs[0]
    with closing(broker.create_consumer(topic)) as consumer:
        consumer.seek(before.end_offsets, before.leader_epochs)
        with pytest.raises(OffsetOutOfRange):
            wait_until(lambda: consumer.poll(1, 0.1), timeout_seconds=20)
        consumer.seek({0: truncation_offset}, after.leader_epochs)
        assert wait_until(lambda: consumer.poll(1, 0.1))[0].offset == truncation_offset


@pytest.mark.parametrize("broker", ["fake"], indirect=True)
def test_leader_epochs_detect_a_truncated_log_that_has_regrown(broker, topic):
    broker.append(topic, 0, [Message(None, b"old")] * 3)
    before = broker.describe_topic(topic)
    broker.truncate_partition(topic, 0, 1)
    broker.append(topic, 0, [Message(None, b"new")] * 3)
    assert_truncated(broker, topic, before, 1)


@pytest.mark.parametrize("broker", ["kafka-python"], indirect=True)
def test_a_write_succeeds_after_its_idle_connection_was_closed(broker, topic):
    broker.append(topic, 0, [Message(None, b"before")])
    # The broker then closes the connection, as it does after ten idle minutes.
    for connection in broker._producer._manager.least_used_connections():
        connection.transport._sock.shutdown(socket.SHUT_WR)
    time.sleep(1.1)
    assert broker.append(topic, 0, [Message(None, b"after")]) == 1


@pytest.fixture(params=["local", "s3", "fake"])
def storage(request, tmp_path):
    if request.param != "s3":
        yield FakeObjectStore() if request.param == "fake" else open_object_store(str(tmp_path), "index")
        return
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"s3://key:secret@bucket?endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http&region=us-east-1"
    fs.FileSystem.from_uri(f"{url}&allow_bucket_creation=true")[0].create_dir("bucket")
    yield open_object_store(url, "index")
    server.stop()


def test_objects_round_trip(storage):
    assert storage.list_names("directory") == []
    storage.put("directory/b.gz", b"old")
    storage.put("directory/b.gz", memoryview(b"new"))
    storage.put("directory/a", b"")
    storage.put("other/c", b"c")
    assert storage.list_names("directory") == ["directory/a", "directory/b.gz"]
    assert (storage.get("directory/a"), storage.get("directory/b.gz")) == (b"", b"new")
    assert (storage.get_range("directory/b.gz", 1, 1), storage.get_range("directory/b.gz", 1, 5)) == (b"e", b"ew")
    assert pickle.loads(pickle.dumps(storage)).get("other/c") == b"c"
    storage.delete("directory/a")
    storage.delete("directory/a")
    assert storage.list_names("directory") == ["directory/b.gz"]
    with pytest.raises(MissingFile):
        storage.get("directory/a")


def test_a_missing_root_directory_is_not_recreated(tmp_path):
    open_object_store(str(tmp_path), "index").put("directory/a", b"a")
    storage = open_object_store(str(tmp_path), "index")
    assert storage.list_names("directory") == ["directory/a"]
    (tmp_path / "index").rename(tmp_path / "unmounted")
    with pytest.raises(Unavailable, match="is it mounted"):
        storage.put("directory/b", b"b")
    assert not (tmp_path / "index").exists()


def test_only_old_partial_files_are_deleted(tmp_path):
    storage = open_object_store(str(tmp_path))
    storage.put("directory/whole", b"")
    for name, modified_at in ((".old.partial", 100), (".new.partial", 300), ("whole", 100)):
        (tmp_path / "directory" / name).touch()
        os.utime(tmp_path / "directory" / name, (modified_at, modified_at))
    storage.delete_partial_writes(200)
    assert sorted(os.listdir(tmp_path / "directory")) == [".new.partial", "whole"]
