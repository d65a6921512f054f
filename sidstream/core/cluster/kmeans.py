"""Lloyd's k-means."""

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.knn import search_flat
from sidstream.core.cluster.points import Points


def fit_kmeans(sample: Floats, initial_centroids: Floats, iteration_count: int) -> Floats:
    """Return the centroids [clusters, dimension] of `sample` [points, dimension]. Empty clusters are dropped."""
    points = Points.from_array(sample)
    queries = points.prepare_distances()
    centroids = initial_centroids
    for _ in range(iteration_count):
        means, sizes = points.compute_means(search_flat(queries, centroids, 1).ids[:, 0], len(centroids))
        centroids = means[sizes > 0]
    return centroids


def find_nearest_centroids(points: Points, centroids: Floats, k: int = 1) -> Ints:
    """Return [points, k] indices into `centroids`, nearest first and padded with NONE."""
    return search_flat(points.prepare_distances(), centroids, k).ids
