"""The real writer in the simulation: its behavior during a storage outage, and recovery from lost data."""

from contextlib import suppress
from itertools import count

import pytest

from sidstream.admin.submit import restore_index, submit_request, take_published_snapshot
from sidstream.compactor.worker import Compactor
from sidstream.errors import NeedsOperator, SidstreamError, Unavailable
from sidstream.observability.metrics import CompactorMetrics
from sidstream.serde.records import Message
from sidstream.storage import requests, segments
from sidstream.storage.lease import Lease
from sidstream.writer.takeover import RecoveryOptions
from tests.simulation.process import Crash, Process


def run_compaction(world):
    return Compactor(Process(world).backends, CompactorMetrics(world.name)).compact(force=True)


def start_loaded_index(world):
    world.load()
    world.start_daemons()
    world.produce_records(30)
    world.run_until_recovered()
    return world


def stream_records(world, record_count=10):
    world.produce_records(record_count)
    for _ in range(40):
        world.step_daemons()


def read_public_hashes(world):
    names = [f"v{version_id}:{kind}" for version_id in world.read_hash("versions") for kind in ("items", "sids")]
    return {name: world.read_hash(name) for name in ["versions", *names]}


def is_caught_up(world):
    header = world.stores[0].get_header()
    end_offsets = world.broker.describe_topic(world.settings.get_topic("embeddings")).end_offsets
    return header.commit_state.input.offsets == end_offsets and header.progress.cursor.seq == header.commit_state.seq


@pytest.mark.parametrize("loses_redis", [False, True])
@pytest.mark.parametrize("writes", range(0, 36, 3))
def test_events_are_published_whenever_in_a_compaction_storage_fails(make_world, monkeypatch, writes, loses_redis):
    world = start_loaded_index(make_world(writes, max_log_bytes=1 << 30))
    put = world.storage.put
    write_counter = count()

    def raise_unavailable(*_):
        raise Unavailable("storage is unavailable")

    with monkeypatch.context() as outage:

        def put_until_the_outage(name, data):
            world.produce_records(1)
            if next(write_counter) < writes:
                return put(name, data)
            for method in ("put", "get", "list_names", "delete"):
                outage.setattr(world.storage, method, raise_unavailable)
            raise_unavailable()

        outage.setattr(world.storage, "put", put_until_the_outage)
        with suppress(SidstreamError, Crash):
            run_compaction(world)
        outage.setattr(world.storage, "put", raise_unavailable)
        stream_records(world)
        assert is_caught_up(world)
        world.advance_clock(200)
        stream_records(world, record_count=0)
        assert any("storage is unavailable" in daemon.health.describe_stalls() for daemon in world.daemons)
    if loses_redis:
        world.restore_redis([])
    world.run_until_recovered()
    world.check_invariants()


def test_the_main_thread_of_a_running_writer_never_calls_storage(make_world, monkeypatch):
    world = start_loaded_index(make_world(1))
    threads = set()
    call_with_faults = Process.call_with_faults

    def record_threads(process, name, *arguments):
        if name in ("put", "get", "list_names", "delete"):
            threads.update(process.running_threads)
        return call_with_faults(process, name, *arguments)

    monkeypatch.setattr(Process, "call_with_faults", record_threads)
    assert run_compaction(world).kind == "published"
    assert threads == {"storage", "files"}


@pytest.mark.parametrize("lost", ["nothing else", "Redis", "the remaps", "the events"])
@pytest.mark.parametrize("seed", range(3))
def test_an_older_copy_of_storage_is_restored_across_changes_of_version(make_world, seed, lost):
    world = start_loaded_index(make_world(seed))
    backup = dict(world.storage.files)
    for _ in range(3):
        stream_records(world)
        run_compaction(world)
    submit_request(Process(world).backends, requests.Pin(3, "ranker"))
    stream_records(world)
    world.run_until_recovered()
    before = read_public_hashes(world)

    world.storage.files = backup
    if lost == "Redis":
        world.restore_redis([])
    elif lost != "nothing else":
        world.broker.expire_records(world.settings.get_topic({"the remaps": "remaps", "the events": "sids"}[lost]))
    world.restart_daemons()
    restore_index(Process(world).backends)
    assert read_public_hashes(world) == before
    assert bool(world.stores[0].get_header().lifecycle.versions[3].pins) == (lost != "Redis")
    stream_records(world)
    run_compaction(world)
    world.run_until_recovered()
    world.check_invariants()


def test_restore_fails_if_a_version_table_is_unrecoverable(make_world):
    world = start_loaded_index(make_world(1))
    backup = dict(world.storage.files)
    run_compaction(world)
    world.storage.files = backup
    world.restore_redis([])
    world.broker.expire_records(world.settings.get_topic("remaps"))
    with pytest.raises(NeedsOperator, match="neither Redis nor the remaps topic has its table"):
        restore_index(Process(world).backends, accept_loss=True)


def test_a_joint_rollback_of_redis_and_storage_does_not_hide_expired_events(make_world):
    world = start_loaded_index(make_world(1))
    backup = dict(world.storage.files)
    redis_backup = world.dump_redis()
    stream_records(world, 20)
    world.restart_daemons()
    world.storage.files = backup
    world.restore_redis(redis_backup)
    world.expire_lease()
    world.broker.expire_records(world.settings.get_topic("sids"))
    with pytest.raises(NeedsOperator, match="may be issued again"):
        submit_request(Process(world).backends, requests.Flush())


def test_a_leader_whose_storage_is_rolled_back_releases_the_lease_for_restore(make_world):
    world = start_loaded_index(make_world(1))
    backup = dict(world.storage.files)
    stream_records(world)
    submit_request(Process(world).backends, requests.Flush())
    world.storage.files = backup
    stream_records(world)
    world.advance_clock(200)
    stream_records(world)
    assert any("older than Redis" in daemon.health.describe_stalls() for daemon in world.daemons)
    restore_index(Process(world).backends)
    world.run_until_recovered()
    world.check_invariants()


def test_a_rebuild_from_before_a_restore_is_rejected_if_rows_were_renumbered(make_world, monkeypatch):
    world = start_loaded_index(make_world(1))
    write = segments.write_version

    def write_reversed_rows(storage, version_id, codebooks, assignments, item_ids, now):
        return write(storage, version_id, codebooks, assignments, item_ids[::-1], now)

    monkeypatch.setattr(segments, "write_version", write_reversed_rows)
    assert run_compaction(world).detail == "the index has been restored since the rebuild began"
    world.run_until_recovered()
    world.check_invariants()


def test_merged_files_are_retained_for_readers_and_then_deleted(make_world):
    world = start_loaded_index(make_world(1))
    snapshot = take_published_snapshot(Process(world).backends)
    run_compaction(world)
    stream_records(world)
    assert len(snapshot.read_vectors(snapshot.read_live_assignments(1).rows)) == snapshot.commit_state.live_items
    replaced = set(take_published_snapshot(Process(world).backends).manifest.replaced)
    assert replaced
    world.advance_clock(3600)
    stream_records(world, record_count=0)
    assert replaced.isdisjoint(world.storage.files)


def test_a_standby_preempts_a_temporary_leader(make_world):
    world = start_loaded_index(make_world(1))
    world.restart_daemons()
    assert Lease(world.stores[0], 3600).acquire("stand-in")
    world.produce_records(10)
    for _ in range(40):
        for thread in world.daemons[0].THREADS:
            world.daemons[0].step_thread(thread)
    assert is_caught_up(world)


def test_foreign_records_are_skipped(make_world):
    world = start_loaded_index(make_world(1))
    sids = world.settings.get_topic("sids")
    own_headers = world.broker.topics[sids][0][-1].headers
    foreign_messages = [Message(None, b"hello"), Message(b"k", None), Message(None, b"{}", own_headers)]
    for message in foreign_messages:
        for topic in (sids, world.settings.get_topic("remaps")):
            world.append_foreign_record(topic, message)
        stream_records(world)
        assert is_caught_up(world)
    world.restore_redis([])
    world.run_until_recovered()
    world.check_invariants()


@pytest.mark.parametrize("is_running", [True, False])
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_sid_topic_that_lost_its_last_records_stalls_until_that_is_accepted(make_world, is_stored, is_running):
    world = start_loaded_index(make_world(1, flush_seconds=10_000, max_log_bytes=1 << 30))
    topic = world.settings.get_topic("sids")
    stream_records(world, 20)
    if is_stored:
        submit_request(Process(world).backends, requests.Flush())
    before = read_public_hashes(world)
    log = world.broker.topics[topic][0]
    del log[-2:]
    truncation_offset = len(log)
    if is_running:
        # The writer's next batch makes the log longer than it was.
        world.produce_records(20)
        leader = next(daemon for daemon in world.daemons if daemon.is_leader)
        for thread in [*["main"] * 12, "publish"]:
            leader.step_thread(thread)
        assert len(log) > world.stores[0].get_header().progress.cursor.offset
    else:
        world.restart_daemons()
    stream_records(world)
    assert not any(daemon.is_leader for daemon in world.daemons)
    assert any(
        "has lost records" in line for line in [*world.trace, *(d.health.describe_stalls() for d in world.daemons)]
    )

    # Subscribers skip events that arrived out of order.
    world.foreign_records.update((topic, record.offset) for record in log[truncation_offset:])
    world.restart_daemons()
    submit_request(Process(world).backends, requests.SkipLostInput(), RecoveryOptions(accept_loss=True))
    world.run_until_recovered()
    owners = {**world.read_hash("v1:sids"), **world.read_hash("v1:deleted")}
    assert before["v1:sids"].items() <= owners.items()
    if is_stored:
        world.verify_index()
    else:
        # The log still had the lost events, so subscribers miss nothing.
        world.check_invariants()
