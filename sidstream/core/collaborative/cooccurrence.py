"""Diffusion over the co-occurrence graph, which makes the embeddings of items with the same users similar.

Two items co-occur with weight 1/d each time that they are d <= 5 steps apart in a user's sequence. The matrix of
these weights is never formed: each product with it is one pass over the sequences.
"""

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.memory import allocate_aligned, prefetch_element
from sidstream.core.kernels.window_sums import SLAB_COLUMNS, WINDOW, add_window_sums
from sidstream.core.threads import map_parallel

# Only this many of a user's latest interactions count, so that a crawler cannot outweigh all other users.
MAX_PER_USER = 1000
_STEP_COUNT = 5
# The first steps only find the coarse structure, for which a sample of a long log is enough.
_SAMPLED_STEP_COUNT = 3
_SAMPLES_PER_ITEM = 10
_MIN_SAMPLE_SIZE = 2_000_000
# Added to each degree, so that a chance co-occurrence of two rare items has little weight.
_DAMPING = 10
_SELF_LOOP_WEIGHT = 0.2
_PREFETCH_DISTANCE = 32
_CHUNK_ROWS = 4096


class Cooccurrence:
    """The symmetric co-occurrence matrix, normalized on both sides by the square root of the damped degrees.

    Attributes:
        interaction_counts: [items], without immediate repeats and those beyond MAX_PER_USER.
        degrees: [items], the total weight of an item's co-occurrences.
    """

    def __init__(self, interactions: Interactions, item_count: int) -> None:
        items = interactions.items.astype(np.int32, copy=False)
        self._items, self._ends, totals = _filter_and_count(items, interactions.ends, item_count)
        self.interaction_counts, self.degrees = totals.T.astype(np.float32)
        self._scales = (self.degrees + _DAMPING) ** np.float32(-0.5)

    def diffuse_vectors(self, vectors: Floats) -> None:
        """Run subspace iteration on `vectors` [items, columns], in place.

        It stops early on purpose: a few new interactions can rotate the eigenvectors sharply, and so change SIDs.
        """
        sample_size = max(_SAMPLES_PER_ITEM * len(vectors), _MIN_SAMPLE_SIZE)
        sampled_user_count = int(np.searchsorted(self._ends, sample_size)) + 1
        workspace = allocate_workspace(*vectors.shape)
        for step in range(_STEP_COUNT):
            _whiten_columns(vectors)
            self.multiply_vectors(vectors, workspace, sampled_user_count if step < _SAMPLED_STEP_COUNT else None)

    def multiply_vectors(self, vectors: Floats, workspace: Floats, user_count: int | None = None) -> None:
        """Multiply `vectors` in place by the matrix with self-loops, as estimated from the first `user_count` users."""
        ends = self._ends[:user_count]
        output_scales = self._scales * np.float32(self._ends[-1] / ends[-1])

        # A thread takes a slab of columns of all rows, so the order of additions is independent of the threads.
        def multiply_slab(slab: int) -> None:
            _write_inputs(vectors, slab * SLAB_COLUMNS, self._scales, workspace[slab])
            add_window_sums(self._items, ends, workspace[slab], MAX_PER_USER)
            _read_outputs(vectors, slab * SLAB_COLUMNS, output_scales, workspace[slab])

        map_parallel(multiply_slab, range(len(workspace)))


def allocate_workspace(item_count: int, column_count: int) -> Floats:
    """Return [slabs, items, 2, columns]. An item's input and output are adjacent, so one prefetch gets both."""
    return allocate_aligned((-(-column_count // SLAB_COLUMNS), item_count, 2, SLAB_COLUMNS), np.float32)


def _whiten_columns(vectors: Floats) -> None:
    """Make the columns orthonormal in place, or the leading eigenvectors would dominate all others."""
    chunks = [vectors[start : start + _CHUNK_ROWS] for start in range(0, len(vectors), _CHUNK_ROWS)]
    gram = np.sum(map_parallel(lambda chunk: chunk.T @ chunk, chunks), axis=0, dtype=np.float64)
    eigenvalues, axes = np.linalg.eigh(gram)
    # Directions that hold only rounding errors must stay small.
    transform = (axes / np.sqrt(np.maximum(eigenvalues, 1e-4 * eigenvalues[-1] + 1e-12))).astype(np.float32)
    map_parallel(lambda chunk: np.copyto(chunk, chunk @ transform), chunks)


@njit(cache=True, nogil=True)
def _filter_and_count(items: Ints, ends: Ints, item_count: int) -> tuple[Ints, Ints, Floats]:
    """Return each user's latest items without immediate repeats, their ends, and [items, 2] of count and degree."""
    kept = np.empty_like(items)
    kept_ends = np.empty_like(ends)
    totals = np.zeros((item_count, 2))
    window_weights = np.zeros(WINDOW + 1)
    window_weights[1:] = np.cumsum(1 / np.arange(1, WINDOW + 1))
    start = size = 0
    for user, end in enumerate(ends):
        first = size
        for index in range(max(start, end - MAX_PER_USER), end):
            if size == first or kept[size - 1] != items[index]:
                kept[size] = items[index]
                size += 1
        for index in range(first, size):
            prefetch_element(totals, items[min(start + index - first + _PREFETCH_DISTANCE, len(items) - 1)])
            totals[kept[index], 0] += 1
            totals[kept[index], 1] += (
                window_weights[min(index - first, WINDOW)] + window_weights[min(size - 1 - index, WINDOW)]
            )
        start = end
        kept_ends[user] = size
    return kept[:size], kept_ends, totals  # type: ignore[return-value]


@njit(cache=True, nogil=True)
def _write_inputs(vectors: Floats, first_column: int, scales: Floats, slabs: Floats) -> None:
    for item in range(len(vectors)):
        values = vectors[item, first_column : first_column + SLAB_COLUMNS]
        for column in range(len(values)):
            slabs[item, 0, column] = values[column] * scales[item]
            slabs[item, 1, column] = 0


@njit(cache=True, nogil=True)
def _read_outputs(vectors: Floats, first_column: int, scales: Floats, slabs: Floats) -> None:
    for item in range(len(vectors)):
        values = vectors[item, first_column : first_column + SLAB_COLUMNS]
        for column in range(len(values)):
            values[column] = values[column] * np.float32(_SELF_LOOP_WEIGHT) + slabs[item, 1, column] * scales[item]
