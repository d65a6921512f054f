"""`sidstream backup`: restorable, incremental, and non-destructive at the destination."""

import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from msgspec import structs

from sidstream.admin.backup import create_backup
from sidstream.compactor.merge import merge_segments
from sidstream.errors import Unavailable
from sidstream.storage import segments
from sidstream.storage.object_store import LocalObjectStore, open_object_store
from sidstream.storage.snapshot import Snapshot
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids
from tests.subscriber import check_index

VECTORS, _ = make_blobs(300)


@pytest.fixture
def loaded_index(index):
    index.load(make_item_ids(200), VECTORS[:200])
    return index


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def count_live_items(directory):
    """Read every table of a backup, verifying checksums, and return its live item count."""
    storage = LocalObjectStore(directory)
    snapshot = Snapshot(storage, segments.read_manifest(storage))
    for table in snapshot.manifest.files:
        list(snapshot.read_table(table))
    return int(snapshot.items.is_live.sum())


def test_an_s3_backup_restores_after_redis_and_storage_are_lost(loaded_index, s3):
    index = loaded_index
    url = s3.create_bucket_url("hunter2")
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(50, "before"), VECTORS[200:250])
    output = index.run("backup", url)
    assert "Backed up 250 items" in output
    assert "hunter2" not in output
    remaps = open_object_store(url, index.name).list_names("remaps")
    assert remaps == [f"remaps/{path.name}" for path in index.storage_directory.glob("remaps/*")] != []
    index.stream_items(make_item_ids(50, "after"), VECTORS[250:])
    sids = index.read_sids()

    daemon.kill()
    shutil.rmtree(index.storage_directory)
    index.redis.delete(*index.redis.scan_iter(index.get_key("*")))
    index.update_settings(storage__url=url)
    index.run("restore")
    assert index.read_sids() == sids
    check_index(index)
    index.assert_verified()
    assert "is the index's own storage" in index.run("backup", url.replace("/sids?", "/sids/?"), exit_code=1)


def test_an_incremental_backup_copies_missing_files_and_deletes_obsolete_ones(loaded_index, tmp_path):
    index = loaded_index
    destination = tmp_path / "backup"
    backup_directory = destination / index.name
    first = index.run_json("backup", destination)
    assert (first["items"], first["kept"]) == (200, 0)
    assert index.run_json("backup", destination)["copied"] == 0

    (damaged,) = backup_directory.glob("segments/*.vectors.parquet")
    damaged.write_bytes(bytes(damaged.stat().st_size))
    (notes := backup_directory / "segments/notes.txt").write_text("not a backup's")
    assert index.run_json("backup", destination)["copied"] == 1
    assert count_live_items(backup_directory) == 200

    index.producer.delete(make_item_ids(150))
    index.write_and_crash()
    index.run("compact", "--once", "--force")
    assert index.run_json("backup", destination)["removed"] > 1
    assert sum(len(pq.read_table(path)) for path in backup_directory.glob("segments/*.vectors.parquet")) == 50
    assert count_live_items(backup_directory) == 50
    assert len(list(backup_directory.glob("manifests/*"))) == 1
    assert notes.exists()


def test_a_failed_backup_leaves_the_previous_one_intact(loaded_index, tmp_path, monkeypatch):
    index = loaded_index
    destination = tmp_path / "backup"
    index.run("backup", destination)
    index.add_and_crash("new", VECTORS[200:])
    index.run("compact", "--once", "--force")
    put = LocalObjectStore.put

    def put_until_disk_full(storage, name, data):
        if storage.location.startswith(str(destination)) and name.startswith("remaps/"):
            raise Unavailable("No space left on device")
        put(storage, name, data)

    with monkeypatch.context() as patch:
        patch.setattr(LocalObjectStore, "put", put_until_disk_full)
        assert "No space left" in index.run("backup", destination, exit_code=1)
    assert count_live_items(destination / index.name) == 200

    remap = max(index.storage_directory.glob("remaps/*"))
    original_bytes = remap.read_bytes()
    remap.write_bytes(original_bytes[::-1])
    assert f"{remap} is damaged" in index.run("backup", destination, exit_code=1)
    assert count_live_items(destination / index.name) == 200

    remap.write_bytes(original_bytes)
    assert index.run_json("backup", destination)["copied"] == 1
    assert count_live_items(destination / index.name) == 300


def test_a_backup_retries_when_a_merge_deletes_its_files(loaded_index, tmp_path):
    index = loaded_index
    backends = loaded_index.open_backends()
    deleted_names = []
    index.add_and_crash("new", VECTORS[200:])

    class ConcurrentlyMergedStore(LocalObjectStore):
        def get(self, name):
            # Only the backup reads vectors here.
            if name.endswith(".vectors.parquet") and not deleted_names:
                merge_segments(backends, purge_deleted=True)
                self.delete(name)
                deleted_names.append(name)
            return super().get(name)

    create_backup(replace(backends, storage=ConcurrentlyMergedStore(index.storage_directory)), str(tmp_path / "backup"))
    assert deleted_names
    assert count_live_items(tmp_path / "backup" / index.name) == 300


def test_rejected_destinations_are_unchanged(loaded_index, servers, tmp_path):
    index = loaded_index

    def run_rejected_backup(destination):
        before = read_files(destination / index.name)
        output = index.run("backup", destination, exit_code=1)
        assert read_files(destination / index.name) == before
        return output

    (tmp_path / "link").symlink_to(index.storage_directory.parent)
    assert "is the index's own storage" in run_rejected_backup(tmp_path / "link")
    assert "the destination is empty" in index.run("backup", "", exit_code=1)
    assert "the destination: expected" in index.run("backup", "gs://bucket/sids", exit_code=1)

    (tmp_path / "other").mkdir()
    with Deployment(servers.environment, tmp_path / "other") as other:
        other.load(make_item_ids(10), VECTORS[:10])
    other.storage_directory.rename(other.storage_directory.with_name(index.name))
    assert "holds another index" in run_rejected_backup(other.storage_directory.parent)

    index.run("backup", tmp_path / "later")
    manifest = max((tmp_path / "later" / index.name).glob("manifests/*"))
    manifest.write_bytes(b"{")
    assert "may hold another index" in run_rejected_backup(tmp_path / "later")
    manifest.unlink()
    newer_manifest = structs.replace(
        segments.read_manifest(LocalObjectStore(index.storage_directory)), writer_epoch=10_000
    )
    segments.write_manifest(LocalObjectStore(tmp_path / "later" / index.name), newer_manifest)
    assert "holds a later state" in run_rejected_backup(tmp_path / "later")


def test_an_empty_manifest_is_skipped(loaded_index):
    """Release 0.1.0 could leave one if SIGINT interrupted an S3 upload."""
    index = loaded_index
    sids = loaded_index.read_sids()
    newest = max(index.storage_directory.glob("manifests/*"))
    empty = newest.with_name(f"{newest.name[:-17]}{999:012d}.json")
    empty.touch()
    assert max(index.storage_directory.glob("manifests/*")) == empty
    index.assert_verified()
    index.add_and_crash("new", VECTORS[200:])
    index.run("pin", 1)
    assert sids.items() < index.read_sids().items()
    assert not empty.exists()
    index.assert_verified()
