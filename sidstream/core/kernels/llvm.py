"""Types and helpers for emitting LLVM IR.

An `emit_*` function runs at compile time and appends instructions to `builder`. Addresses are integers. Numba's bounds
checks do not cover intrinsics, so their callers must pad the arrays.
"""

from typing import Any

from llvmlite import ir
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros

LANE_COUNT = 16
INT32 = ir.IntType(32)
FLOAT32 = ir.FloatType()
INT32_VECTOR = ir.VectorType(INT32, LANE_COUNT)
FLOAT32_VECTOR = ir.VectorType(FLOAT32, LANE_COUNT)


def emit_pointer(builder: Any, address: Any, value_type: Any, index: Any = 0) -> Any:
    """Emit a pointer to element `index` of the array of `value_type` at `address`."""
    index = address.type(index) if isinstance(index, int) else index
    return builder.gep(builder.inttoptr(address, value_type.as_pointer()), [index])


def emit_load(builder: Any, address: Any, value_type: Any, index: Any = 0) -> Any:
    """Emit an unaligned load of element `index` of the array of `value_type` at `address`."""
    return builder.load(emit_pointer(builder, address, value_type, index), align=1)


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector with `value` in all `LANE_COUNT` lanes."""
    vector = builder.insert_element(ir.VectorType(value.type, LANE_COUNT)(None), value, INT32(0))
    return builder.shuffle_vector(vector, vector, INT32_VECTOR(None))


def make_lane_indices(vector_index: int) -> Any:
    """Return the constant vector of the element indices that vector `vector_index` of an array covers."""
    return INT32_VECTOR(list(range(vector_index * LANE_COUNT, (vector_index + 1) * LANE_COUNT)))
