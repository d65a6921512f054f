"""Principal component analysis. Callers center the vectors if they need that."""

import numpy as np

from sidstream.core.arrays import Floats
from sidstream.core.kernels.jit import njit

# An eigendecomposition is cubic in the dimension.
_MAX_EXACT_DIMENSION = 512
_SUBSPACE_ITERATIONS = 6


def fit_principal_axes(vectors: Floats, axis_count: int) -> Floats:
    """Return orthonormal columns [dimension, at most axis_count] that span the main axes of `vectors`."""
    dimension = vectors.shape[1]
    if dimension <= _MAX_EXACT_DIMENSION:
        return np.ascontiguousarray(np.linalg.eigh(vectors.T @ vectors)[1][:, ::-1][:, :axis_count])
    axes = np.random.default_rng(0).standard_normal((dimension, axis_count), np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        axes = np.linalg.qr(vectors.T @ (vectors @ axes))[0]
    return axes


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def find_first_axis(centered: Floats, iteration_count: int) -> tuple[Floats, np.float32]:
    """Find the first principal axis of a few rows by power iteration, which starts from the longest row.

    Returns:
        The unit axis [dimension], or zeros if all rows are zero, and the squared norm of the longest row.
    """
    longest_row = 0
    max_squared_norm = np.float32(0)
    for row in range(len(centered)):
        squared_norm = np.float32(0)
        for value in centered[row]:
            squared_norm += value * value
        if squared_norm > max_squared_norm:
            longest_row = row
            max_squared_norm = squared_norm
    axis = centered[longest_row].copy()
    projections = np.empty(len(centered), np.float32)
    for _ in range(iteration_count):
        project_rows(centered, axis, np.float32(0), projections)
        norm = max(np.sqrt(combine_rows(centered, projections, axis)), np.float32(1e-20))
        for column in range(len(axis)):
            axis[column] /= norm
    return axis, max_squared_norm


@njit(cache=True, nogil=True, fastmath=True)
def combine_rows(vectors: Floats, weights: Floats, result: Floats) -> np.float32:
    """Write `weights @ vectors` to `result`, and return its squared norm."""
    result[:] = 0
    for row in range(len(vectors)):
        for column in range(len(result)):
            result[column] += weights[row] * vectors[row, column]
    squared_norm = np.float32(0)
    for column in range(len(result)):
        squared_norm += result[column] * result[column]
    return squared_norm


@njit(cache=True, nogil=True, fastmath=True)
def project_rows(vectors: Floats, axis: Floats, origin: np.float32, result: Floats) -> None:
    """Write `vectors @ axis - origin` to `result`."""
    for row in range(len(vectors)):
        product = np.float32(0)
        for column in range(len(axis)):
            product += vectors[row, column] * axis[column]
        result[row] = product - origin
