"""Split a small set of vectors in two by 2-means, in one compiled call: the writer does this for every split."""

import numpy as np

from sidstream.core.arrays import Floats, Mask
from sidstream.core.cluster.pca import combine_rows, find_first_axis, project_rows
from sidstream.core.kernels.jit import njit

_MAX_ITERATIONS = 6
_POWER_ITERATIONS = 3
# Unit vectors within this distance of their mean are duplicates.
_DUPLICATE_DISTANCE = 1e-3


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _compute_margins(vectors: Floats) -> Floats:
    """Return each row's signed margin from the boundary that 2-means finds; all zero for duplicates."""
    count, dimension = vectors.shape
    weights = np.full(count, 1 / count, np.float32)
    margins = np.zeros(count, np.float32)
    centered = vectors.copy()
    mean = np.empty(dimension, np.float32)
    combine_rows(centered, weights, mean)
    for row in range(count):
        for column in range(dimension):
            centered[row, column] -= mean[column]
    # Starting along the first principal axis keeps one outlier from deciding the split.
    axis, max_squared_norm = find_first_axis(centered, _POWER_ITERATIONS)
    if max_squared_norm < _DUPLICATE_DISTANCE**2:
        return margins
    project_rows(centered, axis, np.float32(0), margins)
    for _ in range(_MAX_ITERATIONS):
        positive_count = moved_count = 0
        for row in range(count):
            is_positive = margins[row] > 0
            positive_count += is_positive
            moved_count += weights[row] != is_positive
            weights[row] = is_positive
        if not moved_count or not 0 < positive_count < count:
            break
        # The rows sum to zero, so both centroids lie along the sum of one side.
        squared_norm = combine_rows(centered, weights, axis)
        midpoint = squared_norm * (1 / positive_count - 1 / (count - positive_count)) / 2
        project_rows(centered, axis, np.float32(midpoint), margins)
    return margins


def _get_smaller_side(side: Mask) -> Mask:
    return side if 2 * side.sum() <= len(side) else ~side


def bisect_vectors(vectors: Floats) -> Mask:
    """Return a mask of the smaller side of `vectors` [count, dimension]. It is all false if they are duplicates."""
    return _get_smaller_side(_compute_margins(vectors) > 0)


def bisect_vectors_nonempty(vectors: Floats) -> Mask:
    """Like `bisect_vectors`, but split at the median if the smaller side would have fewer than two vectors."""
    margins = _compute_margins(vectors)
    side = _get_smaller_side(margins > 0)
    if side.sum() < 2:
        sort_keys = -margins if (margins[side] < 0).any() else margins
        side[:] = False
        side[np.argsort(sort_keys, kind="stable")[(len(side) + 1) // 2 :]] = True
    return side
