"""Squared L2 distances from many queries to a few hundred database vectors: most of a build's arithmetic.

With VNNI they are computed in int8. Centering, and a scale per vector, keep the typical error near 0.1%.
"""

from collections.abc import Callable
from typing import Self

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.kernels.int8_dot import has_vnni
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.quantization import QuantizedVectors, quantize_vectors
from sidstream.core.kernels.tile_distances import TiledVectors, compute_tile_distances
from sidstream.core.threads import map_parallel

# With fewer dimensions int8 is too coarse, and with fewer queries quantization costs more than it saves.
_MIN_INT8_DIMENSION = 64
_MIN_INT8_QUERIES = 256
_ORIGIN_SAMPLE_SIZE = 256
_CHUNK_ROWS = 1024


class DistanceComputer:
    """A fixed set of queries, prepared for comparison with any number of databases.

    Args:
        get_vectors: returns float32 [rows, dimension] for an array of rows below `count`.
        exact: use float32 even where int8 is faster. Otherwise the object may hold an int8 copy of the queries.
    """

    def __init__(self, get_vectors: Callable[[Ints], Floats], count: int, dimension: int, exact: bool = False) -> None:
        self._get_vectors = get_vectors
        self._count = count
        self._origin = _estimate_mean(get_vectors, count) if count else np.zeros(dimension, np.float32)
        self._quantized = None
        if not exact and _should_quantize(count, dimension):
            self._quantized = quantized = QuantizedVectors.allocate(count, dimension)

            def quantize_chunk(start: int) -> None:
                rows = np.arange(start, min(start + _CHUNK_ROWS, count))
                quantized.write(start, get_vectors(rows), self._origin)

            map_parallel(quantize_chunk, range(0, count, _CHUNK_ROWS))

    @classmethod
    def from_array(cls, vectors: Floats, exact: bool = False) -> Self:
        return cls(lambda rows: vectors.take(rows, axis=0), len(vectors), vectors.shape[1], exact)

    def __len__(self) -> int:
        return self._count

    def bind_database(self, database_vectors: Floats) -> Callable[[Ints], Floats]:
        """Return a thread-safe function from query rows to a new array [rows, database_vectors] of distances."""
        quantized = self._quantized
        if quantized is not None:
            tiled = TiledVectors.pack(quantize_vectors(database_vectors, self._origin))
            return lambda rows: compute_tile_distances(quantized, rows, tiled)
        centered = database_vectors - self._origin
        squared_norms = np.vecdot(centered, centered)

        def compute_distances(rows: Ints) -> Floats:
            queries = self._get_vectors(rows) - self._origin
            return _convert_products(queries @ centered.T, np.vecdot(queries, queries), squared_norms)

        return compute_distances


def compute_pairwise_distances(vectors: Floats, others: Floats) -> Floats:
    """Return the distances [vectors, others]. If `others is vectors`, the result is exactly symmetric."""
    if others is not vectors:
        return DistanceComputer.from_array(vectors).bind_database(others)(np.arange(len(vectors)))
    origin = _estimate_mean(lambda rows: vectors[rows], len(vectors))
    if _should_quantize(*vectors.shape):
        quantized = quantize_vectors(vectors, origin)
        return compute_tile_distances(quantized, np.arange(len(vectors)), TiledVectors.pack(quantized))
    centered = vectors - origin
    products = centered @ centered.T
    squared_norms = products.diagonal().copy()
    return _convert_products(products, squared_norms, squared_norms)


def _should_quantize(query_count: int, dimension: int) -> bool:
    return has_vnni() and dimension >= _MIN_INT8_DIMENSION and query_count >= _MIN_INT8_QUERIES


def _estimate_mean(get_vectors: Callable[[Ints], Floats], count: int) -> Floats:
    """Return the mean of a sample. With it as the origin, vectors that are close together keep their precision."""
    return get_vectors(np.arange(0, count, -(-count // _ORIGIN_SAMPLE_SIZE))).mean(axis=0)


@njit(cache=True, nogil=True)
def _convert_products(products: Floats, row_squared_norms: Floats, column_squared_norms: Floats) -> Floats:
    """Convert dot products [rows, columns] to squared distances in place, and return them."""
    for row in range(len(products)):
        values = products[row]
        squared_norm = row_squared_norms[row]
        for column in range(len(values)):
            values[column] = (squared_norm + column_squared_norms[column]) - (values[column] + values[column])
    return products
