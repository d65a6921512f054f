"""Software prefetching and cache-line alignment."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import INT32, emit_pointer

_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an array of zeros that starts on a cache line, so that no vector load spans two lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:size].view(dtype).reshape(shape)


@intrinsic
def _prefetch_address(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(builder, arguments[0], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # For reading, into all cache levels, as data.
        builder.call(function, [pointer, INT32(0), INT32(3), INT32(1)])

    return types.void(types.intp), generate


@njit(cache=True, nogil=True, inline="always")
def get_address(array: NDArray[Any], index: int) -> np.intp:
    """Return the address of `array[index]`, without a bounds check.

    Numba frees an array after the last use of its variable, so the caller must keep the variable live, as a loop does.
    """
    return np.intp(array.ctypes.data) + index * array.strides[0]


@njit(cache=True, nogil=True, inline="always")
def prefetch_element(array: NDArray[Any], index: int) -> None:
    """Prefetch the first cache line of `array[index]`. An index out of bounds is harmless."""
    _prefetch_address(get_address(array, index))


@njit(cache=True, nogil=True, inline="always")
def prefetch_row(matrix: NDArray[Any], row: int) -> None:
    """Prefetch all of `matrix[row]`. `matrix` is C-contiguous."""
    address = get_address(matrix, row)
    for offset in range(0, matrix.strides[0], _CACHE_LINE_BYTES):
        _prefetch_address(address + offset)
