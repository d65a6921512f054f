"""A catalog's vectors as tasks read them: in chunks, as they are stored, and in shards of similar items."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix
from sidstream.core.build.executor import Executor, InlineExecutor, StoreArray, StoredArray
from sidstream.core.cluster.labels import encode_labels, group_rows
from sidstream.core.cluster.points import Points
from sidstream.core.collaborative.combined import concatenate_normalized

# An item counts as its dimension plus a fixed overhead: a shard has 524,288 items at 384 dimensions.
_SHARD_VALUES = 1 << 28
_OVERHEAD_VALUES_PER_ITEM = 128
# As float16 with its row ids, a chunk fits in one segment file.
_CHUNK_VALUES = 30 << 20
# A request to S3 takes about as long as transferring this many vectors.
_ROWS_PER_READ = 4096


def get_default_shard_items(dimension: int) -> int:
    return _SHARD_VALUES // (dimension + _OVERHEAD_VALUES_PER_ITEM)


def make_points(vectors: Matrix, collaborative: Floats | None = None) -> Points:
    """Return the unit vectors that a build clusters: the content, followed by any `collaborative` embeddings."""
    content = Points.from_embeddings(vectors)
    if collaborative is None:
        return content
    dimension = content.dimension + collaborative.shape[1]
    return Points(
        lambda rows: concatenate_normalized(content.take(rows), collaborative[rows]),
        content.weights,
        dimension,
    )


@dataclass(frozen=True)
class Chunk:
    """The vectors of the dataset's `rows`, which are cheap to read together."""

    rows: Ints
    vectors: StoredArray


@dataclass(frozen=True)
class Shard:
    """Similar items, as ranges of stored arrays, and their collaborative embeddings if the build has any."""

    ranges: list[tuple[StoredArray, slice]]
    collaborative: StoredArray | None = None

    def __len__(self) -> int:
        return sum(rows.stop - rows.start for _, rows in self.ranges)

    def load_points(self) -> Points:
        stored, rows = self.ranges[0]
        if len(self.ranges) == 1:
            vectors = stored[rows]
        else:
            empty = stored[0:0]
            vectors = np.empty((len(self), empty.shape[1]), empty.dtype)
            offset = 0
            for stored, rows in self.ranges:
                vectors[offset : (offset := offset + rows.stop - rows.start)] = stored[rows]
        return make_points(vectors, None if self.collaborative is None else self.collaborative[:])

    def take_vectors(self, indices: Ints) -> Floats:
        """Return `load_points().take(indices)` for a few ascending `indices`, without reading the whole shard."""
        chunks = [self.ranges[0][0][0:0]]
        offset = 0
        for stored, rows in self.ranges:
            stored_rows = indices[indices >= offset] - offset + rows.start
            stored_rows = stored_rows[stored_rows < rows.stop]
            for group in group_rows(encode_labels(stored_rows // _ROWS_PER_READ)):
                nearby = stored_rows[group]
                chunks.append(stored[int(nearby[0]) : int(nearby[-1]) + 1][nearby - nearby[0]])
            offset += rows.stop - rows.start
        collaborative = None if self.collaborative is None else self.collaborative[:][indices]
        return make_points(np.concatenate(chunks), collaborative).to_array()


@dataclass(frozen=True)
class Partition:
    """A dataset in shards. `rows[i]` are the dataset's rows of `shards[i]`, in the shard's order."""

    shards: list[Shard]
    rows: list[Ints]

    def split_rows(self, values: Matrix) -> Iterator[Matrix]:
        """Yield each shard's rows of `values` [items, ...]."""
        return (values.take(rows, axis=0) for rows in self.rows)


class Dataset:
    """Vectors [items, dimension] that need not fit in one process. Nothing is read until a step needs it.

    Args:
        load_vectors: returns all vectors, possibly memory-mapped.
        list_chunks: returns chunks that `executor` can read and that contain each row once.
        shard_items: the maximum size of a shard. The default depends on the dimension.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        load_vectors: Callable[[], Matrix],
        list_chunks: Callable[[], list[Chunk]],
        executor: Executor,
        shard_items: int | None = None,
    ) -> None:
        self.shape = shape
        self.executor = executor
        self.load_vectors = load_vectors
        self._list_chunks = list_chunks
        self.shard_items = shard_items or get_default_shard_items(shape[-1] if shape else 0)
        # That of the latest build, which the quality gate reuses.
        self.partition: Partition | None = None

    @classmethod
    def from_array(
        cls, vectors: Matrix | Dataset, executor: Executor | None = None, shard_items: int | None = None
    ) -> Dataset:
        """Wrap an array without copying it. A Dataset is returned unchanged."""
        if isinstance(vectors, Dataset):
            return vectors
        executor = executor or InlineExecutor()
        matrix = np.asarray(vectors)

        def list_chunks() -> list[Chunk]:
            size = _CHUNK_VALUES // (matrix.shape[1] + 4)
            size = min(size, shard_items or size)
            rows = np.arange(len(matrix), dtype=np.int32)
            ranges = (slice(start, start + size) for start in range(0, len(matrix), size))
            return [Chunk(rows[chunk], executor.share_array(matrix[chunk])) for chunk in ranges]

        return cls(matrix.shape, lambda: matrix, list_chunks, executor, shard_items)

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def chunks(self) -> list[Chunk]:
        """A dataset that fits in one shard is one chunk in row order, on any executor and however it is stored."""
        if not 0 < len(self) <= self.shard_items:
            return self._list_chunks()
        rows = np.arange(len(self), dtype=np.int32)
        if not self.executor.is_remote:
            return [Chunk(rows, self.load_vectors())]
        return [Chunk(rows, vectors) for vectors in self.executor.map(_merge_chunks, [self._list_chunks()])]

    def map_chunks[Result](self, task: Callable[..., Result], *columns: Matrix | None) -> Iterator[Result]:
        """Yield `task(store, vectors, *values)` for each chunk, with its rows of each of `columns` [items, ...]."""

        def split_column(column: Matrix | None) -> Iterator[Matrix | None]:
            return (None if column is None else column[chunk.rows] for chunk in self.chunks)

        return self.executor.map(task, (chunk.vectors for chunk in self.chunks), *map(split_column, columns))

    def sample_vectors(self, rows: Ints, collaborative: Floats | None = None) -> list[StoredArray]:
        """Store the unit vectors of distinct `rows`, in the order of the chunks."""
        is_selected = np.zeros(len(self), np.bool_)
        is_selected[rows] = True
        selections = [(chunk, np.flatnonzero(is_selected[chunk.rows])) for chunk in self.chunks]
        tasks = (
            (chunk.vectors, indices, None if collaborative is None else collaborative[chunk.rows[indices]])
            for chunk, indices in selections
            if len(indices)
        )
        return list(self.executor.map(_sample_chunk, *zip(*tasks, strict=True)))


def _merge_chunks(store: StoreArray, chunks: list[Chunk]) -> StoredArray:
    first = chunks[0].vectors[:]
    vectors = np.empty((sum(len(chunk.rows) for chunk in chunks), first.shape[1]), first.dtype)
    for chunk in chunks:
        vectors[chunk.rows] = first if chunk is chunks[0] else chunk.vectors[:]
    return store(vectors)


def _sample_chunk(store: StoreArray, vectors: StoredArray, indices: Ints, collaborative: Floats | None) -> StoredArray:
    return store(make_points(vectors[:][indices], collaborative).to_array())
