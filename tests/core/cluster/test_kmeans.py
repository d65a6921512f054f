import numpy as np
import pytest
from sklearn.cluster import KMeans

from sidstream.core.cluster.kmeans import find_nearest_centroids, fit_kmeans
from sidstream.core.cluster.points import Points
from tests.catalogs import make_blobs


def test_kmeans_matches_scikit_learn():
    vectors = make_blobs(2000)[0]
    expected = KMeans(8, init=vectors[:8], n_init=1, max_iter=5, tol=0).fit(vectors)
    centroids = fit_kmeans(vectors, vectors[:8], 5)
    assert centroids == pytest.approx(expected.cluster_centers_, abs=1e-3)
    assert np.array_equal(find_nearest_centroids(Points.from_array(vectors), centroids)[:, 0], expected.labels_)


def test_empty_clusters_are_dropped():
    vectors = np.ones((50, 4), np.float32)
    assert fit_kmeans(vectors, vectors[:3], 2).shape == (1, 4)
