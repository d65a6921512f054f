"""Squared L2 distances from int8 queries to a tiled int8 database: four times as fast as float32 with VNNI."""

from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sidstream.core.arrays import Floats, Ints
from sidstream.core.kernels.int8_dot import (
    Tiles,
    compute_zero_point_correction,
    emit_tile_products,
    pack_tiles,
)
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    INT32,
    LANE_COUNT,
    emit_broadcast,
    emit_load,
    emit_pointer,
    make_lane_indices,
)
from sidstream.core.kernels.memory import get_address, prefetch_row
from sidstream.core.kernels.quantization import QuantizedVectors, quantize_vector

# The accumulators of one block of queries and one tile fill half of the AVX-512 registers.
_BLOCK_QUERIES = 8
_TILE_SIZE = 32


class TiledVectors(NamedTuple):
    """`QuantizedVectors` in the tile layout. `scales` and `squared_norms` are padded to whole tiles."""

    tiles: Tiles
    scales: Floats
    squared_norms: Floats
    size: int

    @classmethod
    def pack(cls, vectors: QuantizedVectors) -> Self:
        size = len(vectors.values)
        padding = np.zeros(-size % _TILE_SIZE, np.float32)
        tiles = pack_tiles(vectors.values, _TILE_SIZE)
        return cls(tiles, np.append(vectors.scales, padding), np.append(vectors.squared_norms, padding), size)


def _make_block_kernel(query_count: int) -> Any:
    """Return an intrinsic that writes the distances from `query_count` queries to the vectors of one tile.

    Its arguments are addresses, except the last three:
        queries, corrections, query_terms: each query's address, zero point correction, and (scale, squared norm).
        tile, scales, squared_norms: the tile's part of `TiledVectors`.
        output: the first distance. Rows are `output_stride` bytes apart, and only `column_count` columns are written.
    """

    @intrinsic
    def write_block(
        _: Any, queries: Any, corrections: Any, query_terms: Any, tile: Any, scales: Any, squared_norms: Any,
        output: Any, output_stride: Any, column_count: Any, quad_count: Any,
    ) -> Any:  # fmt: skip
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            queries, corrections, query_terms, tile, scales, squared_norms, output = arguments[:7]
            output_stride, column_count, quad_count = arguments[7:]
            addresses = [emit_load(builder, queries, queries.type, query) for query in range(query_count)]
            products = emit_tile_products(builder, addresses, corrections, tile, quad_count, _TILE_SIZE)
            mask_type = ir.VectorType(ir.IntType(1), LANE_COUNT)
            store_type = ir.FunctionType(ir.VoidType(), [FLOAT32_VECTOR, FLOAT32_VECTOR.as_pointer(), INT32, mask_type])
            store = cgutils.get_or_insert_function(builder.module, store_type, "llvm.masked.store.v16f32.p0")
            column_limit = emit_broadcast(builder, builder.trunc(column_count, INT32))
            for index in range(_TILE_SIZE // LANE_COUNT):
                column_scales = emit_load(builder, scales, FLOAT32_VECTOR, index)
                column_norms = emit_load(builder, squared_norms, FLOAT32_VECTOR, index)
                mask = builder.icmp_signed("<", make_lane_indices(index), column_limit)
                for query in range(query_count):
                    scale = emit_broadcast(builder, emit_load(builder, query_terms, FLOAT32, 2 * query))
                    norm = emit_broadcast(builder, emit_load(builder, query_terms, FLOAT32, 2 * query + 1))
                    # This order of operations makes the distance exactly symmetric.
                    product = builder.sitofp(products[query][index], FLOAT32_VECTOR)
                    product = builder.fmul(builder.fmul(scale, column_scales), product)
                    distance = builder.fsub(builder.fadd(norm, column_norms), builder.fadd(product, product))
                    row = builder.add(output, builder.mul(output_stride, output.type(query)))
                    builder.call(store, [distance, emit_pointer(builder, row, FLOAT32_VECTOR, index), INT32(4), mask])

        return types.void(*[types.intp] * 10), generate

    return write_block


_write_block = _make_block_kernel(_BLOCK_QUERIES)
_write_single_query = _make_block_kernel(1)


@njit(cache=True, nogil=True, inline="always")
def _compute_in_blocks(
    write_block: Any,
    block_size: int,
    queries: QuantizedVectors,
    rows: Ints,
    database: TiledVectors,
    output: Floats,
) -> None:
    """Write the distances to `output`, whose rows are padded to a multiple of `block_size`."""
    tiles, scales, squared_norms, size = database
    addresses = np.empty(block_size, np.intp)
    corrections = np.empty(block_size, np.int32)
    query_terms = np.empty((block_size, 2), np.float32)
    for start in range(0, len(rows), block_size):
        for index in range(block_size):
            row = rows[min(start + index, len(rows) - 1)]
            addresses[index] = get_address(queries.values, row)
            corrections[index] = compute_zero_point_correction(queries.values, row)
            query_terms[index, 0] = queries.scales[row]
            query_terms[index, 1] = queries.squared_norms[row]
            prefetch_row(queries.values, rows[min(start + index + block_size, len(rows) - 1)])
        for tile in range(len(tiles)):
            column = tile * _TILE_SIZE
            write_block(
                get_address(addresses, 0), get_address(corrections, 0), get_address(query_terms, 0),
                get_address(tiles, tile), get_address(scales, column), get_address(squared_norms, column),
                get_address(output, start) + 4 * column, output.strides[0], size - column, tiles.shape[1],
            )  # fmt: skip


@njit(cache=True, nogil=True)
def _write_distances(queries: QuantizedVectors, rows: Ints, database: TiledVectors, output: Floats) -> None:
    _compute_in_blocks(_write_block, _BLOCK_QUERIES, queries, rows, database, output)


def compute_tile_distances(queries: QuantizedVectors, rows: Ints, database: TiledVectors) -> Floats:
    """Return the squared distances [rows, database.size] from `queries[rows]`. Both sides have the same origin."""
    # NumPy, unlike Numba, asks for huge pages.
    output = np.empty((len(rows) + -len(rows) % _BLOCK_QUERIES, database.size), np.float32)
    _write_distances(queries, np.ascontiguousarray(rows, np.int64), database, output)
    return output[: len(rows)]


@njit(cache=True, nogil=True, error_model="numpy")
def compute_query_distances(query: Floats, database: TiledVectors) -> Floats:
    """Quantize one `query` [dimension], and return its squared distances [database.size]."""
    values = np.zeros((1, 4 * database.tiles.shape[1]), np.int8)
    scale, sum_of_squares = quantize_vector(query, values[0])
    terms = np.array([scale, scale * scale * np.float32(sum_of_squares)])
    queries = QuantizedVectors(values, terms[:1], terms[1:])
    output = np.empty((1, database.size), np.float32)
    _compute_in_blocks(_write_single_query, 1, queries, np.zeros(1, np.int64), database, output)
    return output[0]
