"""The int8 dot product kernel, where searches and builds spend their time. It is exact on every processor.

Numba's own loops use half of each vector register and no byte instructions, so the loop is LLVM IR. It has two operand
layouts: tiles for vectors that are packed once and read often, and plain rows for vectors gathered by index.

x86 multiplies a signed byte only with an unsigned one. So one operand has a zero point of 128, and
`compute_zero_point_correction` of the other operand is subtracted from the product.
"""

from collections.abc import Callable
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config
from numba.core import cgutils, codegen
from numpy.typing import NDArray

from sidstream.core.arrays import Ints
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import INT32, INT32_VECTOR, LANE_COUNT, emit_broadcast, emit_load
from sidstream.core.kernels.memory import allocate_aligned

# One step multiplies this many bytes, and adds each quad (four adjacent products) to one int32 lane.
STEP_BYTES = 4 * LANE_COUNT
_INT8_VECTOR = ir.VectorType(ir.IntType(8), STEP_BYTES)
_INT16_VECTOR = ir.VectorType(ir.IntType(16), LANE_COUNT)

# uint32 [tiles, quads, vectors per tile]. An element holds four dimensions of one vector, with a zero point of 128.
Tiles = NDArray[np.uint32]


def has_vnni() -> bool:
    """Return whether Numba's target has AVX-512 VNNI, which executes a step in one instruction."""
    return "+avx512vnni" in _get_cpu_features()


@cache
def _get_cpu_features() -> list[str]:
    return (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def pack_tiles(values: NDArray[np.int8], tile_size: int) -> Tiles:
    """Return `values` [count, 4 * quads] in tiles of `tile_size` vectors. The last tile is padded."""
    tiles = allocate_aligned((-(-len(values) // tile_size), values.shape[1] // 4, tile_size), np.uint32)
    write_tiles(tiles, np.arange(len(values)), values)
    return tiles


@njit(cache=True, nogil=True)
def write_tiles(tiles: Tiles, indices: Ints, values: NDArray[np.int8]) -> None:
    """Store `values` [count, 4 * quads] as the vectors `indices` [count] of `tiles`."""
    quads = values.view(np.uint32)
    for row, index in enumerate(indices):
        tile, column = divmod(index, tiles.shape[2])
        for quad in range(quads.shape[1]):
            tiles[tile, quad, column] = quads[row, quad] ^ 0x80808080


@njit(cache=True, nogil=True, inline="always")
def compute_zero_point_correction(values: NDArray[np.int8], row: int) -> np.int32:
    """Return the amount that the other operand's zero point adds to a dot product with `values[row]`."""
    total = np.int32(0)
    for axis in range(values.shape[1]):
        total = np.int32(total + values[row, axis])
    return np.int32(128 * total)


def emit_tile_products(
    builder: Any, queries: list[Any], corrections: Any, tile: Any, quad_count: Any, tile_size: int
) -> list[list[Any]]:
    """Emit the dot products of each query with each vector of one tile.

    Args:
        queries: addresses of int8 [4 * quad_count].
        corrections: address of the queries' zero point corrections, int32 [queries].
        tile: address of one element of `Tiles`.

    Returns:
        [query][tile_size / LANE_COUNT] of `INT32_VECTOR`.
    """
    vector_count = tile_size // LANE_COUNT

    def load_query(index: int, step: Any) -> Any:
        quad = emit_load(builder, queries[index], INT32, step)
        return builder.bitcast(emit_broadcast(builder, quad), _INT8_VECTOR)

    def load_columns(index: int, step: Any) -> Any:
        offset = builder.add(builder.mul(step, step.type(vector_count)), step.type(index))
        return emit_load(builder, tile, _INT8_VECTOR, offset)

    initial_sums = [
        emit_broadcast(builder, builder.neg(emit_load(builder, corrections, INT32, index)))
        for index in range(len(queries))
    ]
    return _emit_dot_loop(builder, quad_count, initial_sums, load_query, vector_count, load_columns)


def emit_row_products(builder: Any, queries: list[Any], rows: list[Any], row_bytes: Any) -> Any:
    """Emit the dot products of 4 queries with 4 rows, as one `INT32_VECTOR` in query-major order.

    Args:
        queries: addresses of rows of `ScanQueries.values`, whose corrections follow `row_bytes` values.
        rows: addresses of int8 [row_bytes], a multiple of `STEP_BYTES`.
    """
    corrections = [builder.add(query, row_bytes) for query in queries]
    if "+avx2" in _get_cpu_features() and not has_vnni():
        # The accumulators of two rows fill half of the registers.
        pair_products = [
            _emit_avx2_products(builder, queries, corrections, pair, row_bytes)
            for pair in batched(rows, 2, strict=True)
        ]
        lanes = [4 * (row % 2) + 8 * (row // 2) + query for query in range(4) for row in range(4)]
        return builder.shuffle_vector(*pair_products, INT32_VECTOR(lanes))
    sums_by_query = _emit_dot_loop(
        builder,
        builder.udiv(row_bytes, row_bytes.type(STEP_BYTES)),
        [emit_load(builder, address, INT32_VECTOR) for address in corrections],
        lambda index, step: emit_load(builder, queries[index], _INT8_VECTOR, step),
        len(rows),
        lambda index, step: builder.xor(emit_load(builder, rows[index], _INT8_VECTOR, step), _INT8_VECTOR(-128)),
    )
    sums = [vector for query_sums in sums_by_query for vector in query_sums]
    while len(sums) > 1:
        sums = [_emit_horizontal_add(builder, *pair) for pair in batched(sums, 2, strict=True)]
    return sums[0]


def _emit_avx2_products(builder: Any, queries: list[Any], corrections: list[Any], rows: Any, row_bytes: Any) -> Any:
    """Emit the int32 dot products of 4 queries with 2 rows, in row-major order, with one VPMADDUBSW per 32 bytes.

    The int16 accumulators wrap around. `ScanQueries` are small enough that each corrected sum fits, so it is exact.
    """
    byte_vector = ir.VectorType(ir.IntType(8), 2 * LANE_COUNT)
    sum_vector = ir.VectorType(INT32, LANE_COUNT // 2)

    def call_intrinsic(name: str, result_type: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)

    initial_sums = [emit_load(builder, address, _INT16_VECTOR, 2) for address in corrections]
    accumulators = [[cgutils.alloca_once_value(builder, initial) for initial in initial_sums] for _ in rows]
    with cgutils.for_range(builder, builder.udiv(row_bytes, row_bytes.type(byte_vector.count))) as loop:
        operands = [builder.xor(emit_load(builder, row, byte_vector, loop.index), byte_vector(-128)) for row in rows]
        for index, query in enumerate(queries):
            signed = emit_load(builder, query, byte_vector, loop.index)
            for row_accumulators, unsigned in zip(accumulators, operands, strict=True):
                products = call_intrinsic("llvm.x86.avx2.pmadd.ub.sw", _INT16_VECTOR, unsigned, signed)
                builder.store(builder.add(builder.load(row_accumulators[index]), products), row_accumulators[index])
    sums = [
        call_intrinsic("llvm.x86.avx2.pmadd.wd", sum_vector, builder.load(accumulator), _INT16_VECTOR(1))
        for row_accumulators in accumulators
        for accumulator in row_accumulators
    ]
    # A transposing reduction by unpacks, which are faster than VPHADDD.
    for low_lanes, distance in (
        ([0, 8, 1, 9, 4, 12, 5, 13], 2),
        ([0, 1, 8, 9, 4, 5, 12, 13], 2),
        ([0, 1, 2, 3, 8, 9, 10, 11], 4),
    ):
        masks = sum_vector(low_lanes), sum_vector([lane + distance for lane in low_lanes])
        sums = [
            builder.add(*(builder.shuffle_vector(*pair, mask) for mask in masks))
            for pair in batched(sums, 2, strict=True)
        ]
    return sums[0]


def _emit_dot_loop(
    builder: Any,
    step_count: Any,
    initial_sums: list[Any],
    load_signed: Callable[[int, Any], Any],
    unsigned_count: int,
    load_unsigned: Callable[[int, Any], Any],
) -> list[list[Any]]:
    """Emit the register-blocked loop, and return its accumulators as [signed operand][unsigned operand].

    `initial_sums` has one vector per signed operand. Each `load_*(operand index, step)` emits an `_INT8_VECTOR`.
    """
    accumulators = [
        [cgutils.alloca_once_value(builder, initial) for _ in range(unsigned_count)] for initial in initial_sums
    ]
    with cgutils.for_range(builder, step_count) as loop:
        unsigned_operands = [load_unsigned(index, loop.index) for index in range(unsigned_count)]
        for index, row in enumerate(accumulators):
            signed = load_signed(index, loop.index)
            for accumulator, unsigned in zip(row, unsigned_operands, strict=True):
                builder.store(_emit_step(builder, builder.load(accumulator), unsigned, signed), accumulator)
    return [[builder.load(accumulator) for accumulator in row] for row in accumulators]


def _emit_step(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Emit VPDPBUSD, or portable code that LLVM compiles to two PMADDWD on other x86 processors."""
    if has_vnni():
        function_type = ir.FunctionType(INT32_VECTOR, [INT32_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx512.vpdpbusd.512")
        operands = [builder.bitcast(operand, INT32_VECTOR) for operand in (unsigned, signed)]
        return builder.call(function, [sums, *operands])
    int16_vector = ir.VectorType(ir.IntType(16), 2 * LANE_COUNT)
    wide_vector = ir.VectorType(INT32, 2 * LANE_COUNT)
    shift = int16_vector(8)
    odd_bytes = [builder.bitcast(operand, int16_vector) for operand in (unsigned, signed)]
    even_bytes = [builder.shl(operand, shift) for operand in odd_bytes]
    for left, right in (odd_bytes, even_bytes):
        products = builder.mul(
            builder.sext(builder.lshr(left, shift), wide_vector),
            builder.sext(builder.ashr(right, shift), wide_vector),
        )
        sums = builder.add(sums, _emit_horizontal_add(builder, products, products))
    return sums


def _emit_horizontal_add(builder: Any, first: Any, second: Any) -> Any:
    """Emit the sums of the first `LANE_COUNT` pairs of adjacent lanes in the concatenation of two vectors."""
    masks = (INT32_VECTOR(list(range(start, 2 * LANE_COUNT, 2))) for start in (0, 1))
    return builder.add(*(builder.shuffle_vector(first, second, mask) for mask in masks))
