"""`sidstream status` and `sidstream dead-letters`."""

import json
import signal

import pytest
from kafka.admin import ConfigResource, ConfigResourceType

from sidstream.admin import status as admin_status
from sidstream.cli import status
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids, wait_until

VECTORS, _ = make_blobs(50)
DAY_MS = 86_400_000


def make_event(item_id, model, timestamp_ms, row=0):
    return {
        "value": {"item_id": item_id, "embedding": VECTORS[row].tolist(), "model": model},
        "timestamp_ms": timestamp_ms,
    }


def test_dead_letters_are_listed_and_only_valid_current_ones_are_resent(index, servers):
    assert index.run("dead-letters") == "No dead letters.\n"
    large = index.enter_context(Deployment(servers.environment, index.directory, index__model="large"))
    writer = index.start("run", index__model="mini")
    large_writer = large.start("run")
    writer.wait_until_ready()
    large_writer.wait_until_ready()
    items = ["plain", "deleted", "taken", "unread"]
    index.produce_records([make_event(item, "large", 1000) for item in items])
    index.produce_records([{"key": b"deleted", "value": None}, {"key": b"odd\x1b[2J", "value": b"not JSON"}])
    large.produce_records([make_event("taken", "large", 2000, row=1)])
    index.wait_until_caught_up()
    large.wait_until_caught_up()
    assert large_writer.stop() == 0
    large.produce_records([make_event("unread", "large", 2000, row=2)])

    assert "5 retained; see `sidstream dead-letters`" in index.run("status")
    text = index.run("dead-letters", "--limit", 2)
    totals, newest = ([line.split() for line in section.splitlines()[1:]] for section in text.split("\n\n"))
    assert totals == [["wrong_model", "4"], ["invalid_json", "1"]]
    assert [line[4:7] for line in newest] == [
        ["3", "unread", "wrong_model"],
        ["5", r"odd\x1b[2J", "invalid_json"],
    ]
    listed = index.run_json("dead-letters", "--reason", "wrong_model", "--since", 2)
    assert [letter["item_id"] for letter in listed["letters"]] == ["taken", "unread"]

    assert index.run("dead-letters", "--resend").startswith("Sent 0 again.\nLeft 5 that the index would reject")
    assert "has no index 'typo'" in index.run("dead-letters", "--resend", "--to-index", "typo", exit_code=1)
    assert "sidstream.typo.embeddings" not in index.admin.list_topics()
    resend = ("dead-letters", "--resend", "--to-index", large.name)
    assert index.run_json(*resend) == {"sent": 1, "still_invalid": 1, "superseded": 3, "truncated": 0}
    assert index.run_json(*resend)["sent"] == 0
    sent = [json.loads(record.value)["item_id"] for record in large.read_records("embeddings")]
    assert sent == ["taken", "unread", "plain"]
    assert len(index.read_records("embeddings")) == 6


def test_status_reports_a_dead_leader_before_its_lease_expires(index, monkeypatch):
    index.load(make_item_ids(40), VECTORS[:40])
    assert "no leader" in index.run("status", exit_code=3)
    assert index.run_json("status", exit_code=3)["problems"]
    daemon = index.start_daemon(writer__lease_seconds=600)
    assert index.run("status", exit_code=0).startswith(f"Index {index.name}: OK")
    monkeypatch.setattr(admin_status, "_HEARTBEAT_TIMEOUT_SECONDS", 0.3)
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        daemon.process.send_signal(signal_number)
        # One renewal may still be in flight.
        wait_until(lambda: index.run_json("status")["problems"], 10)
        assert f":{daemon.process.pid} is unresponsive" in index.run("status", exit_code=3)


@pytest.mark.parametrize(
    ("input_config", "expected_ms"),
    [
        (None, 30 * DAY_MS),
        ({"retention.ms": str(90 * DAY_MS)}, 90 * DAY_MS),
        ({"retention.ms": "-1"}, -1),
        ({"cleanup.policy": "compact"}, -1),
        ({"cleanup.policy": "compact,delete"}, 30 * DAY_MS),
    ],
)
def test_dead_letters_are_retained_as_long_as_input_and_at_least_30_days(index, input_config, expected_ms):
    broker = index.open_backends().broker
    topic = index.get_topic("dead-letters")
    if input_config:
        broker.create_topic(index.get_topic("embeddings"), 1, input_config)
    index.load(make_item_ids(40), VECTORS[:40])
    assert broker.get_topic_config(topic)["retention.ms"] == str(expected_ms)
    assert "retention" not in index.run("status")

    for retention_ms in {-1, 7 * DAY_MS} - {expected_ms}:
        config = {"retention.ms": str(retention_ms)}
        index.admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, config)])
        problem = f"retention.ms={retention_ms}; set it to {expected_ms}"
        wait_until(lambda problem=problem: problem in index.run("status"))


def test_watch_shows_each_change_and_continues_after_index_loss(index, monkeypatch):
    index.load(make_item_ids(40), VECTORS[:40])

    def raise_keyboard_interrupt():
        raise KeyboardInterrupt

    steps = [
        lambda: index.producer.delete(make_item_ids(10_001)),
        lambda: index.redis.delete(index.get_key("state")),
        raise_keyboard_interrupt,
    ]
    watch_status = status._watch_status

    def watch_with_steps(*arguments):
        for index_status, step in zip(watch_status(*arguments), steps, strict=False):
            yield index_status
            step()

    monkeypatch.setattr(status, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(status, "_watch_status", watch_with_steps)
    idle, lagging, lost, _ = index.run("status", "--watch").split("Ctrl-C ends.")
    assert idle.startswith(f"Index {index.name}: NEEDS ATTENTION\n  ! no leader: no writer is running")
    assert "! high consumer lag: 10,001 records" in lagging
    assert "10,001 records, consuming 0/s" in lagging
    assert "`sidstream restore`" in lost


def test_watch_json_reports_the_input_rate(index):
    index.load(make_item_ids(40), VECTORS[:40])
    watcher = index.start("status", "--watch", "--json")
    index.start_daemon()
    wait_until(lambda: "\n" in watcher.log)
    index.stream_items(make_item_ids(10, "new"), VECTORS[40:])

    def read_statuses():
        return [json.loads(line) for line in watcher.log.split("\n")[:-1]]

    wait_until(lambda: read_statuses()[-1]["items"] == 50)
    assert max(line.get("events_per_second", 0) for line in read_statuses()) > 0
