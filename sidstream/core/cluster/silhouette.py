"""The cosine silhouette, from items' similarities to the means of clusters of unit vectors."""

import numpy as np

from sidstream.core.arrays import Ints, Matrix

# Cosine distances below this are float32 rounding errors.
_EPSILON = 1e-6


def compute_intra_cluster_similarity(similarity_to_mean: Matrix, cluster_sizes: Ints) -> Matrix:
    """Return each item's mean similarity to the other members of its cluster, whose size must exceed 1."""
    # The cluster's mean includes the item itself, at similarity 1.
    return (similarity_to_mean * cluster_sizes - 1) / (cluster_sizes - 1)


def compute_silhouette_scores(intra_similarity: Matrix, inter_similarity: Matrix) -> Matrix:
    """Return each item's score, from its mean similarities to its own cluster and to the nearest other cluster."""
    intra, inter = (np.where(1 - value < _EPSILON, 0, 1 - value) for value in (intra_similarity, inter_similarity))
    return (inter - intra) / np.maximum(np.maximum(intra, inter), _EPSILON)
