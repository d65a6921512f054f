"""Reads an index's vector segments as a build's dataset, and writes a dataset as vector segments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from sidstream.core.arrays import Ints, Matrix
from sidstream.core.build.dataset import Chunk, Dataset
from sidstream.core.build.executor import Executor, StoreArray, StoredArray
from sidstream.core.groups import NONE
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.errors import NeedsOperator
from sidstream.storage import segments, tables
from sidstream.storage.model import StoredFile
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.snapshot import Snapshot


@dataclass(frozen=True)
class _SegmentVectors:
    """A lazy array of the vectors at `indices` of a segment file, or of all of them if `indices` is None."""

    storage: ObjectStore
    file: StoredFile
    indices: Ints | None

    def __getitem__(self, rows: slice) -> Matrix:
        vectors = segments.read_vectors(self.storage, self.file)
        return vectors[rows] if self.indices is None else vectors[self.indices[rows]]


def create_segment_dataset(
    storage: ObjectStore, snapshot: Snapshot, rows: Ints, executor: Executor, shard_items: int | None = None
) -> Dataset:
    """Return the vectors of the live `rows`. `snapshot` must have no log entries after its manifest."""

    def list_chunks() -> list[Chunk]:
        # Maps each row of the index to its row in the dataset, until its latest vector has been located.
        pending = np.full(len(snapshot.items), NONE, np.int32)
        pending[rows] = np.arange(len(rows))
        newest_first = snapshot.manifest.files.get(tables.VECTORS, [])[::-1]
        chunks = []
        for file, file_rows in zip(newest_first, read_segment_rows(storage, executor, newest_first), strict=True):
            indices = np.sort(len(file_rows) - 1 - np.unique(file_rows[::-1], return_index=True)[1])
            indices = indices[pending[file_rows[indices]] != NONE].astype(np.int32)
            if len(indices):
                vectors = _SegmentVectors(storage, file, None if len(indices) == len(file_rows) else indices)
                chunks.append(Chunk(pending[file_rows[indices]], vectors))
            pending[file_rows] = NONE
        if len(missing := np.flatnonzero(pending != NONE)):
            raise NeedsOperator(f"storage has no vector for item {snapshot.items.get_item_ids(missing[:1])[0]!r}")
        return chunks[::-1]

    shape = (len(rows), snapshot.spec.dimension)
    return Dataset(shape, partial(snapshot.read_vectors, rows), list_chunks, executor, shard_items)


def read_segment_rows(storage: ObjectStore, executor: Executor, files: Sequence[StoredFile]) -> Iterator[Ints]:
    """Yield the rows of each vector file. Tasks read them, since verifying a checksum takes the whole file."""
    return executor.map(partial(_read_rows, storage), files)


def _read_rows(storage: ObjectStore, _: StoreArray, file: StoredFile) -> Ints:
    return segments.read_rows(storage, file)


def write_vectors(storage: ObjectStore, dataset: Dataset, now: float) -> list[StoredFile]:
    """Write the vector segments of an index whose rows are those of `dataset`."""
    results = dataset.map_chunks(partial(_write_chunk, storage, now), np.arange(len(dataset), dtype=np.int32))
    return [file for files in results for file in files]


def _write_chunk(storage: ObjectStore, now: float, _: StoreArray, vectors: StoredArray, rows: Ints) -> list[StoredFile]:
    matrix = vectors[:]
    # The single chunk of a small dataset can span several files.
    rows_per_file = max(segments.FILE_BYTES // (2 * matrix.shape[1] + 8), 1)
    ranges = (slice(start, start + rows_per_file) for start in range(0, len(rows), rows_per_file))
    file_tables = (tables.from_vectors(rows[span], normalize_to_float16(matrix[span])) for span in ranges)
    return segments.write_table(storage, tables.VECTORS, file_tables, now)
