"""Backpressure bounds the memory of the daemon and of Redis while the SID topic or storage is unavailable."""

import re
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until
from tests.subscriber import check_index

MB = 1 << 20
_FLOOD_EVENTS = 4000
_EVENT_BYTES = 100_000
_MAX_LOG_BYTES = 8 * MB


def read_peak_rss(service):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{service.process.pid}/status").read_text())[1])


def set_max_message_bytes(index, kind, size):
    entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", index.get_topic(kind), incremental_configs=[entry])
    admin = AdminClient({"bootstrap.servers": index.bootstrap_servers, "log_level": 0})
    admin.incremental_alter_configs([resource])[resource].result(60)


def test_invalid_events_use_bounded_memory_during_outages(index):
    vectors, _ = make_blobs(110)
    index.load(make_item_ids(100), vectors[:100])
    daemon = index.start_daemon(writer__max_log_bytes=_MAX_LOG_BYTES)
    initial_rss = read_peak_rss(daemon)

    def assert_backpressure(part):
        daemon.wait_for_stall("the log in Redis is full")
        wait_until(lambda: daemon.get_metric("sidstream_stalled", part=part), description=f"the {part} stall")
        # The log may pass its limit by one batch.
        assert index.redis.memory_usage(index.get_key("log"), samples=0) < _MAX_LOG_BYTES + 24 * MB
        wait_until(lambda: daemon.get_metric("sidstream_consumer_lag_records") > _FLOOD_EVENTS * 0.8)

    set_max_message_bytes(index, "sids", 100)
    index.producer.send(make_item_ids(10, "new"), vectors[100:])
    daemon.wait_for_stall("refuses")
    producer = Producer({"bootstrap.servers": index.bootstrap_servers, "compression.type": "lz4"})
    for event_index in range(_FLOOD_EVENTS):
        producer.produce(index.get_topic("embeddings"), bytes(_EVENT_BYTES), f"bad{event_index}")
    assert not producer.flush(120)
    assert_backpressure("publish")

    moved_directory = index.storage_directory.rename(index.directory / "unmounted")
    set_max_message_bytes(index, "sids", MB)
    wait_until(lambda: not daemon.get_metric("sidstream_stalled", part="publish"))
    assert_backpressure("storage")

    moved_directory.rename(index.storage_directory)
    index.wait_until_caught_up(240)
    daemon.wait_until_ready()
    assert read_peak_rss(daemon) - initial_rss < _FLOOD_EVENTS * _EVENT_BYTES / 2
    assert index.run_json("status")["dead_letters"] == _FLOOD_EVENTS
    assert len(check_index(index).live_items) == 110
    index.admin.delete_topics([index.get_topic("dead-letters")])
