"""Arrays in temporary files."""

import errno
import mmap
import os
import tempfile

import numpy as np
import pytest

from sidstream.core.index.vector_store import VectorStore
from sidstream.errors import Unavailable
from sidstream.runtime import memory
from sidstream.runtime.memory import ensure_mapped_capacity

EMPTY = np.zeros((0, 64), np.int8)


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(memory, "_IN_MEMORY_BYTES", 64 * 100)


def test_a_matrix_keeps_its_rows_as_it_grows_into_an_anonymous_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    matrix = EMPTY
    for row_count in (10, 1000, 10_000):
        matrix = ensure_mapped_capacity(matrix, row_count)
        matrix[row_count - 1] = 7
        assert isinstance(matrix.base, mmap.mmap) == (row_count > 100)
    assert np.flatnonzero(matrix.any(axis=1)).tolist() == [9, 999, 9999]
    assert not list(tmp_path.iterdir())


def test_a_missing_temporary_directory_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(Unavailable, match="set TMPDIR"):
        ensure_mapped_capacity(EMPTY, 1000)


def test_a_failed_growth_releases_its_disk_space(monkeypatch):
    matrix = ensure_mapped_capacity(EMPTY, 1000)
    allocate = os.posix_fallocate
    matrix[999] = 7

    def allocate_partially(file, start, size):
        # As ext4 and XFS do, which keep the blocks that they allocated.
        allocate(file, start, size // 2)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", allocate_partially)
    with pytest.raises(Unavailable, match="No space left"):
        ensure_mapped_capacity(matrix, 100_000)
    assert os.fstat(matrix.base.file.fileno()).st_size == matrix.nbytes
    assert (matrix[999] == 7).all()


def test_vectors_that_fit_only_without_spare_slots_are_stored(monkeypatch):
    allocate = os.posix_fallocate

    def allocate_within_quota(file, start, size):
        if size > 64 * 1010:
            raise OSError(errno.ENOSPC, "No space left on device")
        allocate(file, start, size)

    monkeypatch.setattr(os, "posix_fallocate", allocate_within_quota)
    vectors = np.eye(64, dtype=np.float16)[np.arange(1011) % 64]
    store = VectorStore(64, ensure_mapped_capacity)
    store.put(np.arange(1000), vectors[:1000])
    store.put(np.arange(1000, 1010), vectors[1000:1010])
    with pytest.raises(Unavailable, match="No space left"):
        store.put(np.array([1010]), vectors[1010:])
    np.testing.assert_allclose(store[np.arange(1010)], vectors[:1010], atol=0.02)
