"""`load`, `send` and `export`."""

import json

import numpy as np
import pytest

from sidstream import Trie
from sidstream.admin import load as admin_load
from sidstream.client import bootstrap
from sidstream.errors import Unavailable
from sidstream.files.sid_table import read_sids
from sidstream.storage.lease import Lease
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids, wait_until
from tests.subscriber import check_index


def write_index_json(index, sids):
    path = index.directory / "index.json"
    tokens = {item: [f"<{'abcd'[level]}_{code}>" for level, code in enumerate(sid)] for item, sid in sids.items()}
    path.write_text(json.dumps(tokens))
    return path


def test_load_assigns_the_same_sids_as_build(index):
    np.save(matrix := index.directory / "matrix.npy", make_blobs(300)[0])
    index.run("build", matrix, "-o", index.directory / "built.parquet")
    index.run("load", matrix, index__dimension=None)
    built = read_sids(index.directory / "built.parquet")
    assert index.read_sids() == dict(zip(built.item_ids, built.sids.tolist(), strict=True))
    assert check_index(index).remaps[1][0]["from"] is None
    assert "already has items" in index.run("load", matrix, exit_code=1)
    assert "no item ids" in index.run("send", matrix, exit_code=1)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_tiny_catalogs_keep_the_configured_codebook_sizes(index, count):
    vectors, _ = make_blobs(count + 3)
    np.save(matrix := index.directory / "matrix.npy", vectors[:count])
    index.run("load", matrix)
    index.start_daemon()
    index.stream_items(make_item_ids(3), vectors[count:])
    assert len(check_index(index).live_items) == count + 3
    assert index.open_client().codebook_sizes == (256, 256, 256, 256)


def test_load_into_an_empty_index_with_a_running_writer(index):
    vectors, _ = make_blobs(201)
    index.start_daemon()
    with index.open_client().subscribe(1) as replica:
        index.load(make_item_ids(200), vectors[:200])
        index.stream_items(["late"], vectors[200:])
        wait_until(lambda: replica.poll(0.1) is not None and len(replica.items) == 201)
        assert {item: list(sid) for item, sid in replica.items.items()} == index.read_sids()
    check_index(index)
    index.assert_verified()


@pytest.mark.parametrize("commits", range(8))
def test_an_interrupted_load_is_atomic_and_can_be_rerun(index, monkeypatch, commits):
    vectors, _ = make_blobs(100)
    remaining = iter(range(commits))
    commit = Lease.commit

    def commit_until_interrupted(*arguments):
        if next(remaining, None) is None:
            raise Unavailable("interrupted")
        commit(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Lease, "commit", commit_until_interrupted)
        with pytest.raises(Unavailable, match="interrupted"):
            admin_load.load_index(index.open_backends(), make_item_ids(100), vectors)
    assert len(index.read_sids()) in (0, 100)
    index.load(make_item_ids(100), vectors)
    assert len(check_index(index).live_items) == 100
    index.assert_verified()


def test_load_adopts_and_pins_existing_sids(index):
    vectors, groups = make_blobs(130, group_count=2)
    imported_sids = {item: [int(groups[row]), row] for row, item in enumerate(make_item_ids(120))}
    index.load(
        make_item_ids(120),
        vectors[:120],
        "--sids",
        write_index_json(index, imported_sids),
        "--config",
        write_config(index, "[2, 256]"),
    )
    assert index.read_sids() == imported_sids
    assert list(index.run_json("versions")["versions"][0]["pins"]) == ["load"]
    index.start_daemon()
    index.stream_items(make_item_ids(10, "new"), vectors[120:])
    assert [index.read_sids()[item][0] for item in make_item_ids(10, "new")] == groups[120:].tolist()
    index.assert_verified()


def write_config(index, sizes):
    path = index.directory / "settings.toml"
    path.write_text(f"[index]\ncodebook_sizes = {sizes}\n")
    return path


def test_out_of_range_or_duplicate_imported_sids_are_rejected(index):
    file = index.write_embeddings(make_item_ids(3), make_blobs(3)[0])
    index.update_settings(index__codebook_sizes="8,8")
    imported_sids = write_index_json(index, {"item0": [0, 8], "item1": [0, 1], "item2": [0, 2]})
    assert "[0, 8]" in index.run("load", file, "--sids", imported_sids, exit_code=1)
    imported_sids = write_index_json(index, {"item0": [3, 1], "item1": [3, 1], "item2": [0, 2]})
    assert "item1" in index.run("load", file, "--sids", imported_sids, exit_code=1)
    assert not index.redis.keys(index.get_key("*"))

    (change,) = index.run_json("load", file, "--sids", imported_sids, "--resolve-collisions")["changed"]
    assert index.read_sids() == {"item0": [3, 1], "item1": [3, change["new"][1]], "item2": [0, 2]}
    assert change["new"] != [3, 1]


def test_the_papers_method_sets_the_codebook_sizes(index):
    index.run(
        "load",
        index.write_embeddings(make_item_ids(400), make_blobs(400)[0]),
        build__method="paper-kmeans",
        build__schedule="16,4",
    )
    assert index.open_client().codebook_sizes[:2] == (4, 16)
    index.assert_verified()


def test_an_export_stays_valid_through_inserts_and_compaction(index):
    vectors, _ = make_blobs(1100, group_count=5)
    index.load(make_item_ids(100), vectors[:100])
    index.start_daemon()
    manifest = index.run_json("export", "-o", directory := index.directory / "export")
    assert (manifest["version"], manifest["count"], manifest["seq"]) == (1, 100, 2)
    index.stream_items(make_item_ids(1000, "new"), vectors[100:])
    assert index.read_events("split")
    index.run("compact", "--once")

    exported = read_sids(directory)
    current_sids = index.read_sids(1)
    assert [current_sids[item] for item in exported.item_ids] == exported.sids.tolist()
    assert len(current_sids) == 1100
    assert "pinned by 'export" in index.run("retire", 1, exit_code=1)


def test_an_export_excludes_a_deleted_prefix_and_keeps_rows_stable(index):
    index.load(make_item_ids(200), make_blobs(200)[0])
    index.start_daemon()
    sids = index.read_sids()
    prefix = sids["item7"][:-1]
    deleted_ids = [item for item, sid in sids.items() if sid[:-1] == prefix]
    index.delete_items(deleted_ids)
    index.run("export", "-o", directory := index.directory / "export")
    assert not Trie.from_export(directory).allowed([prefix[:-1]])[0, prefix[-1]]
    table = read_sids(directory)
    assert (
        [f"item{row}" for row in table.rows]
        == table.item_ids
        == [item for item in make_item_ids(200) if item not in deleted_ids]
    )


def test_evaluate_reports_the_same_metrics_for_a_version_and_its_export(index):
    vectors, groups = make_blobs(300)
    index.load(make_item_ids(300), vectors)
    index.run("export", "-o", directory := index.directory / "export")
    (categories := index.directory / "categories.txt").write_text("\n".join(map(str, groups)))
    live = index.run_json("evaluate", "--categories", categories)["depths"]
    reordered = index.write_embeddings(make_item_ids(300)[::-1], vectors[::-1])
    from_file = index.run_json("evaluate", directory, "--embeddings", reordered)["depths"]
    assert [depth["silhouette"] for depth in live] == pytest.approx(
        [depth["silhouette"] for depth in from_file], abs=1e-3
    )
    assert live[-1]["items_per_id"] == 1
    assert live[-2]["categories_per_cluster"] < 1.1
    assert "--embeddings" in index.run("evaluate", directory)


def test_a_replica_converges_after_a_load_during_a_redis_outage(index, monkeypatch):
    vectors, _ = make_blobs(52)
    index.start_daemon()
    checkpoint = index.directory / "checkpoint"
    replica = index.enter_context(index.open_client().subscribe(1, checkpoint))
    trie = replica.trie()
    index.load(make_item_ids(50), vectors[:50])
    index.stream_items(["kept", "brief"], vectors[50:])

    def raise_unavailable(*_):
        raise Unavailable("Redis is down")

    def delete_then_scan(*arguments, scan=bootstrap.scan_redis_snapshot):
        index.delete_items(["brief"])
        return scan(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(bootstrap, "scan_redis_snapshot", raise_unavailable)
        with pytest.raises(Unavailable):
            replica.catch_up()
        assert replica.poll(0.1) == []
        replica.save()
        patch.setattr(bootstrap, "scan_redis_snapshot", delete_then_scan)
        changes = replica.poll(0.1)
    expected = {item: tuple(sid) for item, sid in index.read_sids().items()}
    assert dict(changes) == replica.items == expected
    assert sorted(trie.items_under([])) == sorted(expected)
    with index.open_client().subscribe(1, checkpoint) as resumed:
        assert resumed.items == expected


def test_after_an_interrupted_load_only_the_same_file_finishes_it(index, monkeypatch):
    vectors, _ = make_blobs(50)

    def raise_interrupted(_):
        raise Unavailable("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(admin_load, "publish_due_remaps", raise_interrupted)
        assert "interrupted" in index.run("load", index.write_embeddings(make_item_ids(50), vectors), exit_code=1)
    for item_ids, other_vectors in ((make_item_ids(50, "other"), vectors), (make_item_ids(50), vectors[::-1])):
        assert "already has items" in index.run("load", index.write_embeddings(item_ids, other_vectors), exit_code=1)
    index.load(make_item_ids(50), vectors)
    assert sorted(check_index(index).live_items) == sorted(make_item_ids(50))


def test_deleted_items_keep_their_sids_through_export_and_load(index, servers, tmp_path):
    vectors, _ = make_blobs(60, group_count=2)
    index.update_settings(index__codebook_sizes="2,4,32")
    index.load(make_item_ids(60), vectors)
    before = index.read_sids()
    index.producer.delete(make_item_ids(20))
    index.write_and_crash()
    index.run("export", "-o", directory := index.directory / "export", "--include-deleted")
    assert len(json.loads((directory / "index.json").read_text())) == 60
    assert len(Trie.from_export(directory)) == len(np.load(directory / "static_sids.npy")) == 40

    with Deployment(servers.environment, tmp_path) as new:
        # item19 was undeleted after the export.
        file = new.write_embeddings(make_item_ids(60)[19:], vectors[19:])
        for file_name in ("sids.parquet", "index.json"):
            assert "whole export directory" in new.run("load", file, "--sids", directory / file_name, exit_code=1)
        new.run("load", file, "--sids", directory)
        assert new.read_sids() == {item: before[item] for item in make_item_ids(60)[19:]}
        assert new.open_client().active().resolve(before["item3"]) == ("deleted", "item3")
        # These have the same vectors as the deleted items.
        new.producer.send([*make_item_ids(20, "new"), "item0"], vectors[[*range(20), 59]])
        new.write_and_crash()
        after = new.read_sids()
        assert after["item0"] == before["item0"]
        assert not [item for item in make_item_ids(20, "new") if after[item] in before.values()]
        assert new.open_backends().store.get_header().commit_state.live_items == 62
        new.assert_verified()
