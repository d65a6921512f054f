"""The coarse quantizer, against float32 inner products."""

import numpy as np
import pytest

from sidstream.core.arrays import normalize_rows
from sidstream.core.groups import NONE
from sidstream.core.index.coarse_quantizer import CoarseQuantizer, HnswOptions


@pytest.mark.parametrize(("list_count", "ef"), [(3, 36), (70, 10), (1000, 50)])
def test_the_graph_follows_added_and_replaced_centroids(list_count, ef):
    rng = np.random.default_rng(list_count)
    centroids = normalize_rows(rng.standard_normal((list_count, 16)))
    queries = normalize_rows(rng.standard_normal((200, 16)))
    quantizer = CoarseQuantizer(centroids[:1].copy(), HnswOptions(ef=ef))
    for chunk in np.array_split(np.arange(list_count), min(list_count, 10)):
        quantizer.set_centroids(chunk, centroids[chunk])
    centroids[::7] *= -1
    quantizer.set_centroids(np.arange(0, list_count, 7), centroids[::7])
    probes, distances = quantizer.search(queries)
    products = queries @ centroids.T
    assert probes.shape == (200, min(list_count, ef))
    assert np.mean(probes[:, 0] == products.argmax(axis=1)) > 0.98
    np.testing.assert_allclose(1 - distances, np.take_along_axis(products, probes, axis=1), atol=1e-5)


def test_unreachable_centroids_become_padding():
    centroids = np.repeat(np.eye(2, dtype=np.float32), 300, axis=0)
    probes, distances = CoarseQuantizer(centroids, HnswOptions(m=2, ef_construction=2, ef=600)).search(centroids[:3])
    assert (probes[:, 0] != NONE).all()
    assert (probes[:, -1] == NONE).all()
    assert np.array_equal(probes == NONE, np.isinf(distances))
