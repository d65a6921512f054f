"""Symmetric int8 scalar quantization, with one scale per vector."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats
from sidstream.core.kernels.jit import njit

# The bits of 1e-12, a floor that keeps the scale of a zero vector positive.
_MIN_MAGNITUDE_BITS = 0x2B8CBCCC


class QuantizedVectors(NamedTuple):
    """Vector `i` is approximately `values[i] * scales[i]`.

    Attributes:
        values: int8 [count, dimension padded with zeros to a multiple of 4].
        scales: float32 [count].
        squared_norms: float32 [count], after rounding.
    """

    values: NDArray[np.int8]
    scales: Floats
    squared_norms: Floats

    @classmethod
    def allocate(cls, count: int, dimension: int) -> Self:
        values = np.zeros((count, dimension + -dimension % 4), np.int8)
        return cls(values, np.zeros(count, np.float32), np.zeros(count, np.float32))

    def write(self, start: int, vectors: Floats, origin: Floats | None = None) -> None:
        """Quantize `vectors - origin` into the rows from `start` on."""
        if origin is None:
            origin = np.zeros(vectors.shape[1], np.float32)
        _quantize_rows(np.ascontiguousarray(vectors, np.float32), origin, *(array[start:] for array in self))


def quantize_vectors(vectors: Floats, origin: Floats | None = None) -> QuantizedVectors:
    """Quantize `vectors` [count, dimension], after subtracting `origin` [dimension] if it is provided."""
    quantized = QuantizedVectors.allocate(*vectors.shape)
    quantized.write(0, vectors, origin)
    return quantized


@njit(cache=True, nogil=True, inline="always", error_model="numpy")
def quantize_vector(vector: Floats, values: NDArray[np.int8]) -> tuple[np.float32, np.int32]:
    """Round `vector` [dimension] into the start of `values`, mapping its largest magnitude to 127.

    Returns:
        The scale, and the sum of the squares of the int8 values.
    """
    # Non-negative floats sort like their bits, and an integer maximum is vectorized.
    max_bits = np.int32(_MIN_MAGNITUDE_BITS)
    for axis in range(len(vector)):
        max_bits = max(max_bits, np.int32(np.float32(vector[axis]).view(np.int32) & 0x7FFFFFFF))
    max_magnitude = np.int32(max_bits).view(np.float32)
    factor = np.float32(127) / max_magnitude
    sum_of_squares = np.int32(0)
    for axis in range(len(vector)):
        value = np.int32(np.rint(vector[axis] * factor))
        values[axis] = value
        sum_of_squares = np.int32(sum_of_squares + value * value)
    return max_magnitude / np.float32(127), sum_of_squares


@njit(cache=True, nogil=True, error_model="numpy")
def _quantize_rows(
    vectors: Floats, origin: Floats, values: NDArray[np.int8], scales: Floats, squared_norms: Floats
) -> None:
    centered = np.empty(len(origin), np.float32)
    for row in range(len(vectors)):
        for axis in range(len(origin)):
            centered[axis] = vectors[row, axis] - origin[axis]
        scale, sum_of_squares = quantize_vector(centered, values[row])
        scales[row] = scale
        squared_norms[row] = (scale * scale) * np.float32(sum_of_squares)
