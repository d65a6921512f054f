"""Which files a merge rewrites, and that it preserves the contents of every table."""

import numpy as np
import pytest

from sidstream.admin.submit import take_published_snapshot
from sidstream.compactor import merge
from sidstream.storage import segments, tables
from sidstream.storage.model import StoredFile
from tests.catalogs import make_blobs
from tests.clocked import ClockedIndex
from tests.deployment import make_item_ids

VECTORS, _ = make_blobs(3000)


@pytest.fixture
def index(servers, tmp_path, monkeypatch):
    """1,000 items, in vector files of about 250. A file of under 100 vectors is small."""
    monkeypatch.setattr(segments, "FILE_BYTES", 18_250)
    monkeypatch.setattr(merge, "_SMALL_FILE_BYTES", 7200)
    monkeypatch.setattr(merge, "MIN_FILES_SAVED", 4)
    with ClockedIndex(servers.environment, tmp_path) as clocked:
        clocked.load(make_item_ids(1000), VECTORS[:1000])
        clocked.start_writer()
        yield clocked


def flush_vector_files(index):
    """Flush the log to storage, and return the vector segments."""
    return take_published_snapshot(index.clocked_backends).manifest.files[tables.VECTORS]


def read_contents(index):
    snapshot = take_published_snapshot(index.clocked_backends)
    assignments = snapshot.read_live_assignments(1)
    return (
        list(snapshot.items.item_ids),
        assignments.sids.tolist(),
        assignments.clusters.tolist(),
        snapshot.read_vectors(assignments.rows).tobytes(),
    )


def test_between_rebuilds_no_large_file_is_rewritten(index):
    loaded = flush_vector_files(index)
    for iteration in range(5):
        index.stream_items(make_item_ids(1000)[iteration::100], VECTORS[1000 + 10 * iteration : 1010 + 10 * iteration])
        index.delete_items([f"item{500 + iteration}"])
        flush_vector_files(index)
    before = read_contents(index)
    index.poll_compactor()
    assert flush_vector_files(index)[:-1] == loaded
    assert read_contents(index) == before
    index.assert_verified()


@pytest.mark.parametrize("purge_deleted", [False, True])
def test_the_newest_vector_wins_when_small_files_surround_a_large_one(index, purge_deleted):
    for iteration, count in enumerate([5, 5, 200, 5, 5]):
        index.stream_items(make_item_ids(count), VECTORS[1000 + 200 * iteration :][:count])
        flush_vector_files(index)
    before, files = read_contents(index), flush_vector_files(index)
    merge.merge_segments(index.clocked_backends, purge_deleted)
    assert len(flush_vector_files(index)) < len(files)
    assert files[-3] in flush_vector_files(index)
    assert read_contents(index) == before


def test_a_catalog_that_is_sent_every_night_has_bounded_space_amplification(index):
    loaded = sum(file.size for file in flush_vector_files(index))
    for _ in range(6):
        index.stream_items(make_item_ids(1000), VECTORS[:1000])
        flush_vector_files(index)
        index.poll_compactor()
        assert sum(file.size for file in flush_vector_files(index)) < 3.2 * loaded


def test_small_appends_have_low_write_amplification():
    files, written = [], 0
    for merges in range(1, 501):
        files += [StoredFile(f"{merges}-{number}", 200, 0) for number in range(50)]
        for run in list(merge._find_small_runs(files)):
            size, start = int(np.sum([file.size for file in run])), files.index(run[0])
            files[start : start + len(run)] = [StoredFile(f"{merges}", size, 0)]
            written += size
        assert len(files) < 12
    assert written < 8 * sum(file.size for file in files)


def test_obsolete_attributes_are_dropped_even_from_large_files(index, monkeypatch):
    monkeypatch.setattr(merge, "_SMALL_FILE_BYTES", 0)
    index.stop_writer()
    index.update_settings(index__attributes="price=number")
    index.start_writer()

    def read_stored_values():
        snapshot = take_published_snapshot(index.clocked_backends)
        return [text for table in snapshot.read_table(tables.ATTRIBUTES) for text in table["values"].to_pylist()]

    for price in range(5):
        value = {"op": "update", "attributes": {"price": price}}
        index.produce_records({"key": item_id.encode(), "value": value} for item_id in make_item_ids(100))
        index.wait_until_caught_up()
        index.advance_clock(2)
        read_stored_values()
        index.poll_compactor()
        assert len(read_stored_values()) <= 300
    index.delete_items(["item0"])
    index.advance_clock(2)
    merge.merge_segments(index.clocked_backends, purge_deleted=True)
    assert sorted(read_stored_values()) == ["", *['{"price":4.0}'] * 99]
    index.assert_verified()
