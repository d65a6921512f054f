"""The inverted list scan's kernel: distances between 4 queries and 4 database vectors, gathered by row."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from sidstream.core.arrays import Floats
from sidstream.core.kernels.int8_dot import STEP_BYTES, emit_row_products
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    INT32_VECTOR,
    LANE_COUNT,
    emit_load,
    emit_pointer,
)
from sidstream.core.kernels.memory import allocate_aligned

BLOCK_SIZE = 4
# The rows of `query_terms`: the scale, and the distance to improve on.
SCALE, BOUND = range(2)
# A query's values are followed by each lane's negated zero point correction, as int32 [16] and then as int16 [16].
_CORRECTION_BYTES = 2 * STEP_BYTES
# With these sums of magnitudes, neither a pair of products nor the sum of an int16 lane can exceed 32,767.
_MAX_PAIR_SUM = 128
_MAX_LANE_SUM = 258


class ScanQueries(NamedTuple):
    """Queries at the precision that AVX2 can accumulate in int16, which is about 6 bits at 384 dimensions.

    Every processor uses the same values. A query's dot product with its original is the original's squared norm, so
    the error of a distance shrinks with the distance, and is zero for a duplicate.

    Attributes:
        values: int8 [queries, width + _CORRECTION_BYTES].
        scales: [queries].
    """

    values: NDArray[np.int8]
    scales: Floats


def quantize_queries(vectors: Floats) -> ScanQueries:
    """Quantize C-contiguous `vectors` [queries, width]. `width` is a multiple of `STEP_BYTES`."""
    values = allocate_aligned((len(vectors), vectors.shape[1] + _CORRECTION_BYTES), np.int8)
    return ScanQueries(values, _write_queries(vectors, values))


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _write_queries(vectors: Floats, values: NDArray[np.int8]) -> Floats:
    width = vectors.shape[1]
    step_count = width // (2 * LANE_COUNT)
    scales = np.zeros(len(vectors), np.float32)
    # By byte of an AVX2 register. Two adjacent bytes are one int16 lane.
    magnitudes = np.empty(2 * LANE_COUNT, np.float32)
    sums = np.empty(2 * LANE_COUNT, np.int32)
    corrections = values.view(np.int32)
    short_corrections = values.view(np.int16)
    for query in range(len(vectors)):
        vector = vectors[query]
        magnitudes[:] = 0
        # Non-negative floats sort like their bits, and an integer maximum is vectorized.
        max_bits = np.int32(0)
        for axis in range(width):
            max_bits = max(max_bits, np.int32(np.float32(vector[axis]).view(np.int32) & 0x7FFFFFFF))
        for step in range(step_count):
            for byte in range(2 * LANE_COUNT):
                magnitudes[byte] += abs(vector[2 * LANE_COUNT * step + byte])
        max_lane_sum = np.float32(0)
        for lane in range(LANE_COUNT):
            max_lane_sum = max(max_lane_sum, magnitudes[2 * lane] + magnitudes[2 * lane + 1])
        if max_lane_sum < 1e-12:
            continue
        # Rounding adds up to 0.5 to each magnitude.
        max_magnitude = np.int32(max_bits).view(np.float32)
        factor = np.float32(min(_MAX_PAIR_SUM / 2 / max_magnitude, (_MAX_LANE_SUM - step_count) / max_lane_sum))
        squared_norm = product = np.float32(0)
        for axis in range(width):
            value = np.float32(np.rint(vector[axis] * factor))
            values[query, axis] = np.int32(value)
            squared_norm += vector[axis] * vector[axis]
            product += vector[axis] * value
        scales[query] = squared_norm / product
        sums[:] = 0
        for step in range(step_count):
            for byte in range(2 * LANE_COUNT):
                sums[byte] += values[query, 2 * LANE_COUNT * step + byte]
        for lane in range(LANE_COUNT):
            correction = -128 * (sums[2 * lane] + sums[2 * lane + 1])
            corrections[query, width // 4 + lane] = correction
            short_corrections[query, (width + STEP_BYTES) // 2 + lane] = correction
    return scales


@intrinsic
def compute_block_distances(
    _: Any, queries: Any, values: Any, row_bytes: Any, query_rows: Any, database_rows: Any, scales: Any, biases: Any,
    query_terms: Any, distances: Any,
) -> Any:  # fmt: skip
    """Write `-(dot product * both scales + bias)` to `distances`, float32 [query, database vector].

    All arguments but `row_bytes` are addresses.

    Args:
        queries: `ScanQueries.values`.
        values: int8 [rows, row_bytes], the database vectors, of which no value is -128.
        query_rows, database_rows: int64 [BLOCK_SIZE].
        scales, biases: float32 [BLOCK_SIZE], of the database vectors.
        query_terms: float32 [2, BLOCK_SIZE].

    Returns:
        A mask with bit `query * BLOCK_SIZE + database vector` set where the distance is below the query's bound.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        queries, values, row_bytes, query_rows, database_rows, scales, biases, query_terms, distances = arguments

        def emit_addresses(matrix: Any, stride: Any, rows: Any) -> list[Any]:
            indices = [emit_load(builder, rows, rows.type, index) for index in range(BLOCK_SIZE)]
            return [builder.add(matrix, builder.mul(index, stride)) for index in indices]

        def emit_query_term(term: int) -> Any:
            terms = emit_load(builder, query_terms, ir.VectorType(FLOAT32, BLOCK_SIZE), term)
            lanes = [lane // BLOCK_SIZE for lane in range(LANE_COUNT)]
            return builder.shuffle_vector(terms, terms, INT32_VECTOR(lanes))

        def emit_database_term(address: Any) -> Any:
            terms = emit_load(builder, address, ir.VectorType(FLOAT32, BLOCK_SIZE))
            lanes = [lane % BLOCK_SIZE for lane in range(LANE_COUNT)]
            return builder.shuffle_vector(terms, terms, INT32_VECTOR(lanes))

        query_addresses = emit_addresses(queries, builder.add(row_bytes, row_bytes.type(_CORRECTION_BYTES)), query_rows)
        products = emit_row_products(
            builder, query_addresses, emit_addresses(values, row_bytes, database_rows), row_bytes
        )
        result = builder.sitofp(builder.neg(products), FLOAT32_VECTOR)
        result = builder.fmul(builder.fmul(result, emit_database_term(scales)), emit_query_term(SCALE))
        result = builder.fsub(result, emit_database_term(biases))
        builder.store(result, emit_pointer(builder, distances, FLOAT32_VECTOR), align=1)
        is_nearer = builder.fcmp_ordered("<", result, emit_query_term(BOUND))
        return builder.zext(builder.bitcast(is_nearer, ir.IntType(LANE_COUNT)), row_bytes.type)

    return types.intp(*[types.intp] * 9), generate
