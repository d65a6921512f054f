import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage

from sidstream.core.cluster.points import Points
from sidstream.core.cluster.ward import compute_dendrogram
from tests.catalogs import make_blobs


@pytest.mark.parametrize("max_weight", [1, 5])
@pytest.mark.parametrize("seed", range(3))
def test_ward_matches_scipy_with_weights_as_repeated_points(seed, max_weight):
    vectors = make_blobs(300, seed=seed)[0]
    weights = np.random.default_rng(seed).integers(1, max_weight + 1, len(vectors))
    dendrogram = compute_dendrogram(Points.from_array(vectors, weights.astype(np.float32)))

    expected = linkage(np.repeat(vectors, weights, axis=0), "ward")
    assert np.sort(dendrogram.costs)[:-1] == pytest.approx(expected[-299:, 2] ** 2 / 2, rel=1e-3)
    for count in (1, 7, 40, 150, 300):
        labels = np.repeat(dendrogram.cut(count), weights)
        expected_labels = fcluster(expected, count, "maxclust")
        assert np.array_equal(labels[:, None] == labels, expected_labels[:, None] == expected_labels)
