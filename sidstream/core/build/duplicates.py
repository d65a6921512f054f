"""Counts items without the excess duplicates, which would take all merges and leave other items as singletons."""

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.points import Points

_MAX_COUNTED_DUPLICATES = 16
_GRID_DIMENSION = 24
_GRID_SAMPLE_SIZE = 1024


def count_effective_items(items: Points) -> int:
    """Count the items, with at most 16 for each group of duplicates.

    Near duplicates are found by locality-sensitive hashing on a random grid whose side is about the spread of the
    items. Vectors ten times nearer to each other than that share a few cells; ordinary neighbors hardly ever do.
    """
    rng = np.random.default_rng(0)
    axes = rng.standard_normal((items.dimension, _GRID_DIMENSION), np.float32)
    sample = items.take(rng.integers(len(items), size=_GRID_SAMPLE_SIZE))
    # A high quantile gives the spread of the other items even if most are near duplicates.
    axes /= np.float32(1.4 * np.quantile(np.linalg.norm(sample - sample.mean(axis=0), axis=1), 0.95) + 1e-4)
    shifts = rng.random(_GRID_DIMENSION, np.float32)
    multipliers = rng.integers(2**62, size=_GRID_DIMENSION)
    exact_axes = rng.standard_normal((items.dimension, 2), np.float32)

    def hash_vectors(vectors: Floats) -> Ints:
        cells = np.floor(vectors @ axes + shifts).astype(np.int64)
        return np.column_stack([(vectors @ exact_axes).view(np.int64), cells @ multipliers])

    exact_count, near_count = (
        int(np.minimum(np.unique_counts(hashes).counts, _MAX_COUNTED_DUPLICATES).sum())
        for hashes in items.map_chunks(hash_vectors).T
    )
    # Every catalog has a few dense regions, which do no harm.
    return near_count if near_count < 0.95 * exact_count else exact_count
