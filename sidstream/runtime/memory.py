"""Limit the unreclaimable memory of a long-running process."""

import ctypes
import mmap
import os
import sys
import tempfile
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidstream.errors import DiskFull

# Below this size a file mapping would save little, and its page faults would add latency.
_IN_MEMORY_BYTES = 128 << 20


class _Mapping(mmap.mmap):
    file: IO[bytes]


def ensure_mapped_capacity(matrix: NDArray[np.int8], row_count: int) -> NDArray[np.int8]:
    """Return `matrix`, which is empty or an earlier result, with capacity for at least `row_count` rows.

    A large matrix is mapped from an anonymous temporary file, so its pages are reclaimable and growth copies nothing.

    Raises:
        DiskFull: if the file cannot be extended.
    """
    if row_count <= len(matrix):
        return matrix
    shape = (row_count, matrix.shape[1])
    old_buffer = matrix.base
    if (size := row_count * shape[1]) <= _IN_MEMORY_BYTES and not len(matrix):
        # Pages are allocated on first write, so the spare capacity costs no memory.
        return np.zeros((_IN_MEMORY_BYTES // shape[1], shape[1]), np.int8)
    try:
        file = old_buffer.file if isinstance(old_buffer, _Mapping) else tempfile.TemporaryFile()  # noqa: SIM115
        _extend_file(file, size)
        mapping = _Mapping(file.fileno(), size)
    except OSError as error:
        raise DiskFull(
            f"cannot grow the temporary file of vectors ({error.strerror}); free disk space or set TMPDIR"
        ) from None
    mapping.file = file
    if not len(matrix):
        # Rows will be written in random order. With read-ahead, each write would also write back adjacent pages.
        mapping.madvise(mmap.MADV_RANDOM)
    new_matrix: NDArray[np.int8] = np.ndarray(shape, np.int8, mapping)
    if not isinstance(old_buffer, _Mapping):
        new_matrix[: len(matrix)] = matrix
    return new_matrix


def _extend_file(file: IO[bytes], size: int) -> None:
    old_size = file.seek(0, os.SEEK_END)
    try:
        file.truncate(size)
        if sys.platform == "linux":
            # Otherwise a full disk would kill the process in the middle of a write.
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        # A failed fallocate keeps the blocks that it allocated, which would leave the disk full.
        file.truncate(old_size)
        raise


def allow_read_ahead(matrix: NDArray[np.int8]) -> None:
    """Re-enable read-ahead once `matrix` is filled, so that evicted pages are read back in bulk."""
    if isinstance(matrix.base, _Mapping):
        matrix.base.madvise(mmap.MADV_NORMAL)


def release_freed_memory() -> None:
    """Return freed memory to the system. After a restart, backlog or adoption it can exceed the memory in use."""
    pa.default_memory_pool().release_unused()
    # Only glibc has this, and only glibc needs it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
