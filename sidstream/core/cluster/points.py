"""Weighted points that are read one chunk at a time, so that no float32 copy of a catalog is needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix, normalize_rows
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.labels import batch_rows_by_label, count_labels
from sidstream.core.kernels.float16 import widen_to_float32
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.memory import prefetch_row
from sidstream.core.threads import map_parallel

# A chunk stays in the CPU cache. No task is sized by the thread count, so no result depends on it.
CHUNK_ROWS = 1024
_PREFETCH_DISTANCE = 8


def split_into_chunks(rows: Ints, chunk_size: int = CHUNK_ROWS) -> list[Ints]:
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]


@dataclass(frozen=True)
class Points:
    """Items, or the centroids of clusters of items.

    Attributes:
        take: returns a new float32 array [rows, dimension] for an array of rows.
        weights: [points], the number of items that each point represents.
        move_penalties: [points], the factor on the cost of leaving the previous cluster in a warm start. None means 1.
        array: [points, dimension], if the points are held as one.
    """

    take: Callable[[Ints], Floats]
    weights: Floats
    dimension: int
    move_penalties: Floats | None = None
    array: Floats | None = None

    @classmethod
    def from_embeddings(cls, vectors: Matrix) -> Points:
        """Return the rows of `vectors` [points, dimension], of any real dtype, normalized on access."""
        matrix = np.asarray(vectors)
        return cls(lambda rows: take_normalized_rows(matrix, rows), np.ones(len(matrix), np.float32), matrix.shape[1])

    @classmethod
    def from_array(cls, array: Floats, weights: Floats | None = None) -> Points:
        """Return the rows of float32 `array` [points, dimension], unchanged."""
        weights = np.ones(len(array), np.float32) if weights is None else weights
        return cls(lambda rows: array.take(rows, axis=0), weights, array.shape[1], array=array)

    def __len__(self) -> int:
        return len(self.weights)

    def select_rows(self, selected: Ints) -> Points:
        penalties = None if self.move_penalties is None else self.move_penalties[selected]
        return Points(lambda rows: self.take(selected[rows]), self.weights[selected], self.dimension, penalties)

    def get_move_penalties(self, rows: Ints) -> Floats:
        return np.ones(len(rows), np.float32) if self.move_penalties is None else self.move_penalties[rows]

    def to_array(self) -> Floats:
        """Return all points [points, dimension], without a copy if possible."""
        if self.array is not None:
            return self.array
        array = np.empty((len(self), self.dimension), np.float32)

        def copy_chunk(rows: Ints) -> None:
            array[rows] = self.take(rows)

        map_parallel(copy_chunk, split_into_chunks(np.arange(len(self))))
        return array

    def map_chunks(self, function: Callable[[Floats], Matrix]) -> Matrix:
        """Concatenate the results of `function` on every chunk of vectors. There must be at least one point."""
        chunks = split_into_chunks(np.arange(len(self)))
        return np.concatenate(map_parallel(lambda chunk: function(self.take(chunk)), chunks))

    def prepare_distances(self) -> DistanceComputer:
        return DistanceComputer(self.take, len(self), self.dimension)

    def compute_means(self, labels: Ints, label_count: int) -> tuple[Floats, Floats]:
        """Return the weighted means [label_count, dimension] and weights [label_count]; zero for an unused label."""
        totals = np.bincount(labels, self.weights, label_count).astype(np.float32)
        means = np.zeros((label_count, self.dimension), np.float32)

        def add_batch(batch: Ints) -> None:
            for rows in split_into_chunks(batch):
                targets = labels[rows].astype(np.int64)
                add_rows(means, targets, self.take(rows), self.weights[rows] / totals[targets])

        map_parallel(add_batch, batch_rows_by_label(labels, CHUNK_ROWS))
        return means, totals

    def compute_centroids(self, labels: Ints) -> Points:
        """Return the centroids of dense `labels`."""
        return self.wrap_centroids(labels, *self.compute_means(labels, count_labels(labels)))

    def wrap_centroids(self, labels: Ints, means: Floats, totals: Floats) -> Points:
        """Return the result of `compute_means` as points, each with the mean move penalty of its members."""
        centroids = Points.from_array(means, totals)
        if self.move_penalties is None:
            return centroids
        penalties = np.bincount(labels, self.move_penalties * self.weights) / totals
        return replace(centroids, move_penalties=penalties.astype(np.float32))


def take_normalized_rows(vectors: Matrix, rows: Ints) -> Floats:
    """Return `normalize_rows(vectors[rows])`, in one pass over the values."""
    if vectors.dtype.itemsize > 4:
        return normalize_rows(vectors[rows])
    if vectors.dtype not in (np.int8, np.float32) or not vectors.flags.c_contiguous:
        selected = vectors[rows]
        is_float16 = vectors.dtype == np.float16
        vectors = widen_to_float32(selected) if is_float16 else np.ascontiguousarray(selected, np.float32)
        rows = np.arange(len(rows))
    # Numba would compile a second signature for a writable array.
    read_only = vectors.view()
    read_only.flags.writeable = False
    result = np.empty((len(rows), vectors.shape[1]), np.float32)
    return result if _normalize_rows(read_only, np.array(rows, np.int64), result) else normalize_rows(vectors[rows])


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
def _normalize_rows(vectors: Matrix, rows: Ints, result: Floats) -> bool:
    """Return False if the squared norm of a row overflows or underflows in float32."""
    for index, row in enumerate(rows):
        prefetch_row(vectors, rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)])
        squared_norm = np.float32(0)
        for axis in range(result.shape[1]):
            squared_norm += np.float32(vectors[row, axis]) * np.float32(vectors[row, axis])
        if not 1e-24 < squared_norm < 1e24:
            return False
        factor = np.float32(1) / np.sqrt(squared_norm)
        for axis in range(result.shape[1]):
            result[index, axis] = np.float32(vectors[row, axis]) * factor
    return True


@njit(cache=True, nogil=True)
def add_rows(sums: Floats, targets: Ints, vectors: Floats, factors: Floats) -> None:
    """Add `factors[i] * vectors[i]` to `sums[targets[i]]`."""
    for index in range(len(vectors)):
        total = sums[targets[index]]
        vector = vectors[index]
        factor = factors[index]
        for axis in range(len(vector)):
            total[axis] += factor * vector[axis]
