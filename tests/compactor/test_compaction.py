"""Compaction and the version lifecycle, on real servers."""

import json
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
from kafka import TopicPartition
from moto.server import ThreadedMotoServer
from pyarrow import fs

from sidstream.compactor import rebuild as rebuild_module
from sidstream.compactor.worker import Compactor
from sidstream.errors import NeedsOperator, NoSuchVersion, RetiredVersion
from sidstream.observability.metrics import CompactorMetrics
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until
from tests.subscriber import assemble_remaps, check_index

VECTORS, GROUPS = make_blobs(3000, group_count=8)


@pytest.fixture
def running_index(index):
    """500 items loaded and 500 streamed, with the daemon running."""
    index.load(make_item_ids(500), VECTORS[:500])
    index.daemon = index.start_daemon()
    index.stream_items(make_item_ids(500, "new"), VECTORS[500:1000])
    return index


def add_version(index, version_id):
    index.stream_items(
        make_item_ids(100, f"v{version_id}-"), VECTORS[1000 + 100 * version_id : 1100 + 100 * version_id]
    )
    assert index.run_json("compact", "--once", "--force")["version"] == version_id


def read_version_states(index):
    return {int(version_id): state for version_id, state in index.read_hash("versions").items()}


@contextmanager
def send_changes(index):
    """Send inserts, updates and deletes continuously."""
    stop = threading.Event()
    rng = np.random.default_rng(0)
    producer = index.producer

    def write():
        while not stop.wait(0.005):
            ids = [f"new{row}" for row in rng.integers(900, size=6)]
            producer.send(ids[:4], VECTORS[rng.integers(len(VECTORS), size=4)] + rng.normal(0, 0.05, (4, 32)))
            producer.delete(ids[4:])

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    index.wait_until_caught_up()


def test_old_table_plus_remap_plus_later_events_is_the_new_version(running_index):
    with send_changes(running_index):
        result = running_index.run_json("compact", "--once")
        running_index.assert_verified()
        seq = int(running_index.redis.get(running_index.get_key("seq")))
        wait_until(lambda: int(running_index.redis.get(running_index.get_key("seq"))) > seq + 100)
    assert (result["version"], result["active_version"]) == (2, 2)

    commit, remap = assemble_remaps(running_index.read_records("remaps"))[2]
    old = {item: new for item, (_, new) in assemble_remaps(running_index.read_records("remaps"))[1][1].items()}
    for event in running_index.read_events("assigned", "deleted"):
        if event["seq"] <= commit["seq"]:
            old[event["item_id"]] = event["sids"]["1"] if event["type"] == "assigned" else None
    translation = {tuple(before): after for before, after in remap.values()}
    table = {item: translation[tuple(sid)] for item, sid in old.items() if sid}
    later = [
        json.loads(record.value) for record in running_index.read_records("sids") if record.offset >= commit["offset"]
    ]
    assert later[0]["seq"] == commit["seq"] + 1
    for event in later:
        if event["type"] == "assigned":
            table[event["item_id"]] = event["sids"]["2"]
        elif event["type"] == "deleted":
            del table[event["item_id"]]
    assert table == running_index.read_sids(2)

    in_file = pq.read_table(commit["location"]).to_pylist()
    assert {record["item_id"]: (record["old_sid"], record["new_sid"]) for record in in_file} == remap
    assert len(commit["churn"]) == 4
    assert commit["silhouette_after"] > commit["silhouette_before"]
    check_index(running_index)


def test_changes_during_the_rebuild_are_right_in_the_new_version(running_index, monkeypatch):
    rebuild = rebuild_module.rebuild
    distant_row = next(row for row in range(500) if GROUPS[row] != GROUPS[1])

    def rebuild_after_changes(*arguments, **keywords):
        running_index.stream_items(["twin", "item1"], VECTORS[[20, distant_row]])
        running_index.delete_items(["item2"])
        return rebuild(*arguments, **keywords)

    monkeypatch.setattr(rebuild_module, "rebuild", rebuild_after_changes)
    before = running_index.read_sids(1)
    running_index.run("compact", "--once")
    sids = running_index.read_sids(2)
    assert sids["twin"][:-1] == sids["item20"][:-1]
    assert sids["item1"][:-1] == sids[f"item{distant_row}"][:-1]
    assert "item2" not in sids
    assert running_index.read_sids(1)["item1"] == before["item1"]
    running_index.stream_items(["item2"], VECTORS[2:3])
    assert running_index.read_sids(1)["item2"] == before["item2"]
    check_index(running_index)
    running_index.assert_verified()


def test_nothing_changed_publishes_nothing(running_index):
    assert running_index.run_json("compact", "--once")["outcome"] == "published"
    running_index.stream_items(make_item_ids(500), VECTORS[:500])
    events, remaps = running_index.read_events(), len(running_index.read_records("remaps"))
    assert running_index.run_json("compact", "--once")["outcome"] == "unchanged"
    assert (running_index.read_events(), len(running_index.read_records("remaps"))) == (events, remaps)


def test_a_candidate_that_fails_the_gate_is_dropped_with_its_reason(running_index):
    output = running_index.run("compact", "--once", compaction__max_silhouette_drop=-1)
    assert "dropped" in output
    assert "silhouette" in output
    assert read_version_states(running_index) == {1: "active"}
    assert "the last rebuild was dropped" in running_index.run("status")


def test_two_workers_at_once_make_one_version(running_index):
    workers = [running_index.start("compact", "--once") for _ in range(2)]
    assert [worker.process.wait(120) for worker in workers] == [0, 0], [worker.log for worker in workers]
    assert read_version_states(running_index) == {1: "live", 2: "active"}
    check_index(running_index)
    running_index.assert_verified()


def test_the_worker_rebuilds_an_index_that_started_empty(index):
    worker = index.start("compact", compaction__check_seconds=0.1).wait_until_ready()
    index.start_daemon()
    index.stream_items(make_item_ids(1000), VECTORS[:1000])
    wait_until(lambda: read_version_states(index).get(2) == "active", description="version 2")
    assert all(len({sid[0] for sid in index.read_sids(version).values()}) > 5 for version in (1, 2))
    wait_until(lambda: worker.get_metric("sidstream_compactions_total", outcome="published") == 1)
    assert "the catalog has doubled" in worker.log
    assert worker.stop() == 0


def test_rollback_keeps_later_changes_and_holds_promotion(running_index):
    add_version(running_index, 2)
    running_index.stream_items(["later"], VECTORS[2999:])
    running_index.delete_items(["item0"])
    running_index.run("promote", 1)
    assert running_index.redis.get(running_index.get_key("active")) == "1"
    assert running_index.read_sids(1).keys() == running_index.read_sids(2).keys() >= {"later"}
    assert "item0" not in running_index.read_sids(1)

    add_version(running_index, 3)
    assert read_version_states(running_index) == {1: "active", 2: "live", 3: "live"}
    running_index.run("promote", 3)
    add_version(running_index, 4)
    assert read_version_states(running_index)[4] == "active"
    check_index(running_index)


def test_promotion_can_be_left_to_an_operator_and_needs_no_daemon(running_index):
    running_index.daemon.stop()
    assert running_index.run_json("compact", "--once", compaction__auto_promote=False)["active_version"] == 1
    running_index.run("promote", 2)
    assert read_version_states(running_index) == {1: "live", 2: "active"}
    check_index(running_index)


def test_old_versions_retire_unless_pinned_or_previous(running_index):
    running_index.run("pin", 1, "--name", "ranker")
    for version_id in (2, 3, 4):
        add_version(running_index, version_id)
    assert len(running_index.open_client().versions()) == 4
    assert "4 versions are live" in running_index.run("compact", "--once", exit_code=1, compaction__max_live_versions=4)
    listed = running_index.run_json("versions")["versions"]
    assert all(version["redis_bytes"] > 100_000 for version in listed)
    assert "ranker" in running_index.run("versions")

    running_index.run("compact", "--once", compaction__retire_after_seconds=0)
    assert read_version_states(running_index) == {1: "live", 2: "retired", 3: "live", 4: "active"}
    assert "is active" in running_index.run("retire", 4, exit_code=1)
    assert "no pin 'manual'" in running_index.run("unpin", 1, exit_code=1)
    running_index.run("unpin", 1, "--name", "ranker")
    running_index.run("retire", 1)
    assert "retired" in running_index.run("promote", 1, exit_code=1)
    assert "no version 9" in running_index.run("pin", 9, exit_code=1)
    check_index(running_index)
    running_index.assert_verified()


def test_sids_translate_between_any_versions(running_index):
    client = running_index.open_client()
    bound = client.active()
    add_version(running_index, 2)
    add_version(running_index, 3)
    running_index.delete_items(["item0"])
    tables = {version_id: running_index.read_sids(version_id) for version_id in (1, 2, 3)}
    history = [f"new{version_id}" for version_id in (5, 7, 5, 400)]
    assert (bound.number, list(bound.get("new5"))) == (1, tables[1]["new5"])

    def assert_translates(source, target):
        translated = client.translate_many(np.array([tables[source][item] for item in history]), source, target)
        assert [list(sid) for sid in translated] == [tables[target][item] for item in history]
        assert client.translate("255-255-255-255", source, target) is None

    assert_translates(1, 3)
    running_index.run("retire", 1)
    running_index.run("retire", 2)
    for pair in ((1, 3), (3, 1), (1, 2)):
        assert_translates(*pair)
    with pytest.raises(RetiredVersion):
        bound.get("new5")
    with pytest.raises(RetiredVersion):
        bound.resolve(tables[1]["new5"])
    with pytest.raises(NoSuchVersion):
        client.translate((0, 0, 0, 0), 3, 4)
    assert "version 1 is retired" in running_index.run("get", "new5", "--version", 1, exit_code=1)
    assert len(list((running_index.storage_directory / "remaps").iterdir())) == 3


def test_a_replica_stays_exact_through_repeats_and_restarts(running_index):
    def assert_matches(replica, version):
        replica.catch_up()
        assert {item: list(sid) for item, sid in replica.items.items()} == running_index.read_sids(version)

    client, checkpoint = running_index.open_client(), running_index.directory / "replica"
    with send_changes(running_index):
        running_index.run("compact", "--once")
        from_redis, from_remap = client.subscribe(1), client.subscribe(2, checkpoint)
        trie = from_redis.trie()
    assert_matches(from_remap, 2)
    from_remap.close()

    backends, repeats = running_index.open_backends(), running_index.read_records("sids")[-50:]
    backends.broker.append(running_index.get_topic("sids"), 0, [(r.key, r.value, r.headers) for r in repeats])
    with send_changes(running_index):
        running_index.daemon.stop()
        running_index.start_daemon()
    assert_matches(from_redis, 1)
    assert sorted(trie.items_under([])) == sorted(running_index.read_sids(1))
    with client.subscribe(2, checkpoint) as resumed:
        assert_matches(resumed, 2)

    running_index.run("retire", 1)
    with from_redis, pytest.raises(RetiredVersion):
        from_redis.catch_up()

    running_index.admin.delete_records({TopicPartition(running_index.get_topic("sids"), 0): -1})
    with pytest.raises(NeedsOperator, match="no longer has"):
        client.subscribe(2, checkpoint)


def test_compaction_merges_files_and_purges_deleted_vectors(index):
    index.start_daemon(storage__flush_seconds=0.01, storage__keep_replaced_seconds=0)
    for start in range(0, 400, 100):
        index.stream_items(make_item_ids(100, f"{start}-"), VECTORS[start : start + 100])
        wait_until(lambda: index.redis.hlen(index.get_key("log")) == 0)

    def find_files_with_vector(row):
        vector = (VECTORS[row] / np.linalg.norm(VECTORS[row])).astype("<f2").tobytes()
        return [path for path in index.storage_directory.rglob("*.parquet") if vector in path.read_bytes()]

    assert find_files_with_vector(3)
    index.delete_items(["0-3"])
    index.run("compact", "--once")
    assert index.redis.hlen(index.get_key("log")) == 0
    # Items, vectors, neighbors, and two versions with their codebooks.
    wait_until(lambda: len(list((index.storage_directory / "segments").iterdir())) == 7)
    assert len(list((index.storage_directory / "segments").glob("*.vectors.parquet"))) == 1
    assert find_files_with_vector(4)
    assert not find_files_with_vector(3)
    index.assert_verified()


def test_a_candidate_whose_base_is_no_longer_active_is_rejected(running_index, monkeypatch):
    add_version(running_index, 2)
    running_index.stream_items(make_item_ids(50, "more"), VECTORS[2900:2950])
    rebuild = rebuild_module.rebuild
    monkeypatch.setattr(
        rebuild_module, "rebuild", lambda *a, **k: (running_index.run("promote", 1), rebuild(*a, **k))[1]
    )
    result = Compactor(running_index.open_backends(), CompactorMetrics(running_index.name)).compact(force=True)
    assert (result.kind, read_version_states(running_index)) == ("superseded", {1: "active", 2: "live"})


def test_storage_on_s3(index):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    index.callback(server.stop)
    endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
    url = f"s3://key:hunter2@bucket/sids?endpoint_override={endpoint}&scheme=http&region=us-east-1"
    fs.FileSystem.from_uri(f"{url}&allow_bucket_creation=true")[0].create_dir("bucket")
    index.update_settings(storage__url=url)

    index.load(make_item_ids(300), VECTORS[:300])
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(300, "new"), VECTORS[300:600])
    result = index.run_json("compact", "--once")
    assert result["remap"].startswith(f"s3://bucket/sids/{index.name}/remaps/")
    old = index.read_sids(1)["new1"]
    index.run("retire", 1)
    assert daemon.stop() == 0
    index.start_daemon()
    index.stream_items(["last"], VECTORS[600:601])
    assert list(index.open_client().translate(old, 1, 2)) == index.read_sids(2)["new1"]
    index.assert_verified()
    assert b"hunter2" not in b"".join(record.value for record in index.read_records("remaps")) + daemon.log.encode()
