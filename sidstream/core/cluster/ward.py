"""Exact weighted Ward linkage of a few thousand points, by the nearest-neighbor chain algorithm."""

from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.distances import compute_pairwise_distances
from sidstream.core.cluster.labels import argsort_labels
from sidstream.core.cluster.points import Points
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit

# Smaller squared distances are rounding errors.
MIN_SQUARED_DISTANCE = 1e-6
_INFINITY_BITS = 0x7F800000


class Dendrogram(NamedTuple):
    """The cluster of point i merges into that of point `parents[i]` at `costs[i]`. A root's cost is infinite."""

    parents: Ints
    costs: Floats

    def count_clusters(self, merge_threshold: float) -> int:
        """Return the number of clusters that remain after all merges up to the cost `merge_threshold`."""
        return int(np.count_nonzero(self.costs > merge_threshold))

    def cut(self, cluster_count: int) -> Ints:
        """Return dense labels after the cheapest merges that leave `cluster_count`. Identical points always merge."""
        rows = np.arange(len(self.parents))
        merge_count = max(len(rows) - cluster_count, np.count_nonzero(self.costs == 0))
        # Non-negative floats sort like their bits.
        merged = argsort_labels(self.costs.view(np.int32))[:merge_count]
        roots = rows.copy()
        roots[merged] = self.parents[merged]
        while not np.array_equal(ancestors := roots[roots], roots):
            roots = ancestors
        return (np.cumsum(roots == rows) - 1)[roots]


def compute_dendrogram(points: Points, previous_clusters: Ints | None = None, discount: float = 1) -> Dendrogram:
    """Merge all `points`. Merging clusters a and b costs wa·wb/(wa+wb)·‖ca-cb‖².

    Args:
        previous_clusters: [points], for a warm start; NONE for a point without one. The lesser move penalty of two
            points divides their cost if they have the same previous cluster, and multiplies it if they have two.
        discount: the factor on the cost of two points that have the same previous cluster.
    """
    rows = np.arange(len(points))
    vectors = points.take(rows)
    costs = compute_pairwise_distances(vectors, vectors)
    weights = points.weights.astype(np.float32)
    previous = np.full(len(rows), NONE) if previous_clusters is None else previous_clusters.astype(np.int64)
    _convert_to_costs(costs, weights, previous, float(discount))
    if points.move_penalties is not None:
        _apply_move_penalties(costs, previous, points.get_move_penalties(rows))
    dendrogram = Dendrogram(rows, np.full(len(rows), np.inf, np.float32))
    _merge_all(costs, costs.view(np.int32), weights, *np.zeros((2, len(rows)), np.int32), *dendrogram)
    return dendrogram


@njit(cache=True, nogil=True, error_model="numpy")
def _convert_to_costs(distances: Floats, weights: Floats, previous_clusters: Ints, discount: float) -> None:
    for a in range(len(distances)):
        row = distances[a]
        weight = weights[a]
        previous = previous_clusters[a]
        same_cluster_factor = np.float32(1 if previous == NONE else discount)
        for b in range(len(row)):
            distance = row[b] if row[b] > np.float32(MIN_SQUARED_DISTANCE) else np.float32(0)
            factor = same_cluster_factor if previous_clusters[b] == previous else np.float32(1)
            row[b] = distance * factor * (weight * weights[b] / (weight + weights[b]))
        row[a] = np.inf


@njit(cache=True, nogil=True, error_model="numpy")
def _apply_move_penalties(costs: Floats, previous_clusters: Ints, penalties: Floats) -> None:
    one = np.float32(1)
    for a in np.flatnonzero(previous_clusters != NONE):
        row = costs[a]
        previous = previous_clusters[a]
        own_penalty = penalties[a]
        for b in range(len(row)):
            penalty = one if previous_clusters[b] == NONE else min(own_penalty, penalties[b])
            row[b] *= one / penalty if previous_clusters[b] == previous else penalty


@njit(cache=True, nogil=True, error_model="numpy")
def _merge_all(
    costs: Floats, bits: Ints, weights: Floats, masks: Ints, chain: Ints, parents: Ints, merge_costs: Floats
) -> None:
    """Fill in the dendrogram. `masks` becomes the bits of infinity for each cluster that has merged into another.

    Non-negative floats sort like their `bits`, and a minimum of integers compiles to vector instructions.
    """
    size = len(costs)
    length = 0
    for _ in range(size - 1):
        # The lower row survives every merge, so row 0 can always start a chain.
        length = max(length, 1)
        while True:
            row = bits[chain[length - 1]]
            min_bits = np.int32(_INFINITY_BITS)
            for other in range(size):
                min_bits = min(min_bits, max(row[other], masks[other]))
            if length > 1 and row[chain[length - 2]] == min_bits:
                break
            nearest = 0
            while row[nearest] != min_bits or masks[nearest]:
                nearest += 1
            chain[length] = nearest
            length += 1
        length -= 2
        a, b = min(chain[length], chain[length + 1]), max(chain[length], chain[length + 1])
        row_a, row_b = costs[a], costs[b]
        wa, wb = weights[a], weights[b]
        cost = costs[a, b]
        for other in range(size):
            w = weights[other]
            # The Lance-Williams update. Without the lower bound, rounding could make the chain cycle.
            updated = ((wa + w) * row_a[other] + (wb + w) * row_b[other] - w * cost) / (wa + wb + w)
            row_a[other] = max(updated, min(row_a[other], row_b[other]))
        masks[b] = _INFINITY_BITS
        parents[b] = a
        merge_costs[b] = cost
        weights[a] = wa + wb
        for other in range(size):
            if not masks[other]:
                costs[other, a] = row_a[other]
