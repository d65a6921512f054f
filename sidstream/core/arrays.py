"""Array types and basic array operations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# [items, dimension] of any real type, possibly memory-mapped and not normalized. Rows are finite, not zero.
Matrix = NDArray[Any]
Floats = NDArray[np.float32]
# Row indices, labels and counts.
Ints = NDArray[np.integer[Any]]
# [items, levels], coarse to fine.
Codes = NDArray[np.int32]
Mask = NDArray[np.bool_]


def normalize_rows(vectors: Matrix) -> Floats:
    """Return a float32 copy of `vectors` in which every row has an L2 norm of 1. A zero row stays zero."""
    result = np.array(vectors, dtype=np.float32)
    norms = np.sqrt(np.einsum("ij,ij->i", result, result))
    # Squares overflow or underflow in float32 long before the values do.
    is_extreme = ~((norms > 1e-12) & (norms < 1e12))
    if is_extreme.any():
        rescaled = np.asarray(vectors[is_extreme], dtype=np.float64)
        rescaled /= np.maximum(np.abs(rescaled).max(axis=1, keepdims=True), np.finfo(np.float64).tiny)
        result[is_extreme] = rescaled
        norms[is_extreme] = np.maximum(np.linalg.norm(rescaled, axis=1), 1.0)
    result /= norms[:, None]
    return result


def ensure_capacity(array: NDArray[Any], length: int, fill: int = 0) -> NDArray[Any]:
    """Return `array` if it has at least `length` rows, and otherwise an overallocated copy padded with `fill`."""
    if length <= len(array):
        return array
    result = np.zeros((length + length // 8 + 64, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    if fill:
        result[len(array) :] = fill
    return result
