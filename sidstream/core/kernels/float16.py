"""Conversion between float32 and float16, the type in which unit vectors are stored.

Numba has no float16 and NumPy converts one value at a time, so these kernels work on the bits. Values must be finite
and within the range of float16.
"""

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Matrix, normalize_rows
from sidstream.core.kernels.jit import njit

# The float32 copy of a chunk stays in the CPU cache.
_CHUNK_ROWS = 512
# The exponent bias is 127 in float32 and 15 in float16.
_BIAS_DIFFERENCE = 127 - 15


def normalize_to_float16(vectors: Matrix) -> NDArray[np.float16]:
    """Return `normalize_rows(vectors).astype(np.float16)`, bit for bit."""
    bits = np.empty(vectors.shape, np.uint16)
    for start in range(0, len(vectors), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        encode_float16(normalize_rows(vectors[rows]).ravel(), bits[rows].ravel())
    return bits.view(np.float16)


def widen_to_float32(values: NDArray[np.float16]) -> Floats:
    """Return `values.astype(np.float32)`, bit for bit."""
    result = np.empty(values.shape, np.float32)
    decode_float16(get_float16_bits(values).ravel(), result.ravel())
    return result


def get_float16_bits(values: Matrix) -> NDArray[np.uint16]:
    """Return the float16 bits of `values`: C-contiguous and read-only, so that Numba compiles one signature."""
    bits = np.require(values, np.float16, "C").view(np.uint16)
    bits.flags.writeable = False
    return bits


@njit(cache=True, nogil=True)
def encode_float16(values: Floats, bits: NDArray[np.uint16]) -> None:
    """Write the float16 bits of `values` [count] to `bits` [count], rounding to nearest with ties to even."""
    for index in range(len(values)):
        source = np.float32(values[index]).view(np.int32)
        magnitude = np.float32(abs(values[index]))
        # Round off 13 bits of the mantissa.
        normal = np.int32((source & 0x7FFFFFFF) - (_BIAS_DIFFERENCE << 23) + 0xFFF + (source >> 13 & 1)) >> 13
        # Adding 0.5 rounds to a multiple of 2**-24, the spacing of subnormal float16 values.
        subnormal = np.float32(magnitude + np.float32(0.5)).view(np.int32) & 0xFFFF
        bits[index] = (subnormal if magnitude < np.float32(2**-14) else normal) | (source >> 16 & 0x8000)


@njit(cache=True, nogil=True, inline="always")
def decode_float16(bits: NDArray[np.uint16], values: Floats) -> None:
    """Write the values of the float16 `bits` [count] to `values` [count]."""
    for index in range(len(bits)):
        # Move the sign, exponent and mantissa to their float32 positions, then correct the exponent's bias.
        shifted = np.int32(np.int16(bits[index]) << 13 & ~0x70000000).view(np.float32)
        values[index] = shifted * np.float32(2.0**_BIAS_DIFFERENCE)
