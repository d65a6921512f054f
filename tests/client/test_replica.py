"""A replica's follower thread, staleness and fatal errors, on real servers."""

import threading
import time
from contextlib import suppress

import pytest
from kafka import TopicPartition

from sidstream import StandIn, Subset
from sidstream.client.staleness import StalenessTracker
from sidstream.errors import InvalidInput, NeedsOperator, RetiredVersion, Unavailable
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

VECTORS, _ = make_blobs(120, group_count=4)


def wait_until_raises(error_type, read):
    def is_read_failing():
        try:
            read()
        except error_type:
            return True

    wait_until(is_read_failing, description=error_type.__name__)


def test_both_kinds_of_polling_survive_a_frozen_broker_and_report_staleness(index, servers, caplog):
    index.load(make_item_ids(100), VECTORS[:100])
    index.update_settings(kafka__timeout_seconds=2)
    followed = index.enter_context(index.open_client().subscribe(1, follow=True))
    polled = index.enter_context(index.open_client().subscribe(1))
    index.update_settings(kafka__timeout_seconds=None)
    replicas = [followed, polled]
    tries = [replica.trie() for replica in replicas]
    stop_requested = threading.Event()

    def poll_without_error_handling():
        while not stop_requested.is_set():
            polled.poll()

    poller = threading.Thread(target=poll_without_error_handling, daemon=True)
    poller.start()
    index.callback(poller.join)
    index.callback(stop_requested.set)

    def wait_until_caught_up():
        started_at = time.monotonic()
        wait_until(lambda: all(r.staleness_seconds < time.monotonic() - started_at for r in replicas))

    # No event is published, and the staleness still resets.
    wait_until_caught_up()
    servers.kafka.suspend_process()
    try:
        frozen_at = time.monotonic()
        wait_until(lambda: caplog.text.count("is stale, retrying") >= 2 and time.monotonic() > frozen_at + 9)
        frozen_seconds = time.monotonic() - frozen_at
        assert all(replica.staleness_seconds >= frozen_seconds for replica in replicas)
        assert all(replica.get("item7") for replica in replicas)
    finally:
        servers.kafka.resume_process()
    assert poller.is_alive()

    def try_delete():
        # The broker's session has expired, so its partitions have no leader for a moment.
        with suppress(Unavailable):
            index.producer.delete(["item7"])
            index.write_and_crash()
            return True

    wait_until(try_delete)
    wait_until_caught_up()
    assert [replica.get("item7") for replica in replicas] == [None, None]
    assert list(map(len, tries)) == [99, 99]


def test_a_followed_replica_has_stable_items_and_closes_with_a_checkpoint(index):
    index.load(make_item_ids(100), VECTORS[:100])
    checkpoint = index.directory / "checkpoint"
    with index.open_client().subscribe(1, checkpoint, follow=True) as replica:
        with pytest.raises(InvalidInput, match="follow=True"):
            replica.poll()
        item_iterator = iter(replica.items)
        index.add_and_crash("new", VECTORS[100:])
        wait_until(lambda: len(replica.items) == 120)
        assert len(list(item_iterator)) == 100
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sidstream-replica")]
    assert b"new19" in checkpoint.read_bytes()


def test_every_read_of_a_retired_version_raises(index):
    index.load(make_item_ids(100), VECTORS[:100])
    with index.open_client().subscribe(1, index.directory / "checkpoint", follow=True) as replica:
        trie = replica.trie()
        ranker = replica.ranker(make_item_ids(100))
        in_stock = Subset("in stock", make_item_ids(50))
        trie.within(in_stock)
        index.run("compact", "--once", "--force")
        index.run("unpin", 1, "--all")
        index.run("retire", 1)
        for read in (
            lambda: ranker.rank(["item1"], []),
            lambda: replica.get("item1"),
            lambda: replica.items,
            lambda: replica.staleness_seconds,
            replica.trie,
            lambda: trie.allowed([[]]),
            lambda: trie.filtered(1, within=in_stock),
        ):
            wait_until_raises(RetiredVersion, read)
        # The subset may also serve a live version.
        in_stock.add(["item60"])


def test_an_item_deleted_before_the_build_gives_a_stand_in(index):
    index.load(make_item_ids(100), VECTORS[:100])
    index.producer.delete(["item7"])
    index.write_and_crash()
    index.run("compact", "--once", "--force")
    client = index.open_client()
    with client.subscribe(2) as replica:
        stand_in = replica.get("item7", include_deleted=True)
        assert isinstance(stand_in, StandIn)
        assert stand_in == client.version(2).get("item7", include_deleted=True)
        assert replica.get("item7") is replica.get("unknown", include_deleted=True) is None


def test_a_trie_raises_once_its_replica_has_lost_events(index):
    index.load(make_item_ids(100), VECTORS[:100])
    with index.open_client().subscribe(1) as replica:
        trie = replica.trie()
        # Two commits, because a fetch that is already in flight may return the first.
        index.add_and_crash("new", VECTORS[100:110])
        index.add_and_crash("lost", VECTORS[110:])
        index.admin.delete_records({TopicPartition(index.get_topic("sids"), 0): -1})
        wait_until_raises(NeedsOperator, replica.poll)
        with pytest.raises(NeedsOperator, match="no longer has"):
            trie.allowed([[]])


def test_staleness_in_a_backlog_is_the_age_of_the_newest_applied_sample():
    tracker = StalenessTracker()
    now = time.monotonic()
    for end_offset, age_seconds in ((10, 3000), (20, 2000), (30, 1000)):
        tracker.record_end_offset(end_offset, now - age_seconds)
    tracker.record_applied_offset(29)
    assert 2000 <= tracker.staleness_seconds < 3000
