"""The vectors that a build with interactions clusters: content and collaborative embeddings, concatenated."""

import numpy as np

from sidstream.core.arrays import Floats
from sidstream.core.kernels.jit import njit


@njit(cache=True, nogil=True, fastmath=True)
def concatenate_normalized(content: Floats, collaborative: Floats) -> Floats:
    """Return unit rows [items, dimension + columns]. `content` [items, dimension] must have unit rows."""
    dimension = content.shape[1]
    result = np.empty((len(content), dimension + collaborative.shape[1]), np.float32)
    for row in range(len(content)):
        squared_norm = np.float32(1)
        for value in collaborative[row]:
            squared_norm += value * value
        scale = np.float32(1) / np.sqrt(squared_norm)
        left, right = result[row, :dimension], result[row, dimension:]
        for axis in range(len(left)):
            left[axis] = content[row, axis] * scale
        for axis in range(len(right)):
            right[axis] = collaborative[row, axis] * scale
    return result
