"""Quantization and the tiled int8 dot product, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sidstream.core.kernels.quantization import QuantizedVectors, quantize_vectors
from sidstream.core.kernels.tile_distances import (
    TiledVectors,
    compute_query_distances,
    compute_tile_distances,
)
from sidstream.limits import MAX_DIMENSION


@pytest.mark.parametrize("dimension", [1, 5, 70])
def test_quantization_error_is_at_most_half_a_step(dimension):
    vectors = np.random.default_rng(dimension).standard_normal((4, dimension), np.float32)
    vectors *= np.float32([[0], [1e-6], [1], [1e6]])
    values, scales, squared_norms = quantize_vectors(vectors)
    restored = values[:, :dimension] * scales[:, None]
    assert np.abs(values).max(axis=1).tolist() == [0, 127, 127, 127]
    assert not values[:, dimension:].any()
    assert (np.abs(restored - vectors) <= 0.501 * scales[:, None]).all()
    np.testing.assert_allclose(squared_norms, np.vecdot(restored, restored), rtol=1e-5)


@pytest.mark.parametrize("dimension", [4, 32, 72, 384, MAX_DIMENSION])
def test_dot_products_are_exact(dimension):
    values = np.random.default_rng(dimension).integers(-127, 128, (35, dimension), np.int8)
    values[:2] = [[-127], [127]]
    vectors = QuantizedVectors(values, np.ones(35, np.float32), np.zeros(35, np.float32))
    rows = np.array([0, 1, 34, 3, 3, 7, 8, 9, 1])
    distances = compute_tile_distances(vectors, rows, TiledVectors.pack(vectors))
    assert np.array_equal(distances / -2, (values[rows].astype(int) @ values.T).astype(np.float32))


@pytest.mark.parametrize(
    ("query_count", "database_size", "dimension"), [(1, 1, 64), (21, 31, 65), (64, 33, 130), (9, 100, 384)]
)
def test_int8_distances_are_near_the_exact_ones(query_count, database_size, dimension):
    rng = np.random.default_rng(query_count)
    # Far from zero, and with very different norms about their origin.
    origin = 100 * rng.standard_normal(dimension, np.float32)
    queries, database = (
        np.float32(origin + rng.standard_normal((count, dimension)) * rng.uniform(0.1, 10, (count, 1)))
        for count in (query_count, database_size)
    )
    tiled = TiledVectors.pack(quantize_vectors(database, origin))
    rows = rng.integers(query_count, size=query_count + 3)
    distances = compute_tile_distances(quantize_vectors(queries, origin), rows, tiled)
    assert distances == pytest.approx(cdist(queries[rows], database, "sqeuclidean"), rel=0.01)
    assert np.array_equal(compute_query_distances(queries[rows[0]] - origin, tiled), distances[0])
