"""Chooses the Ward cost at which all shards stop merging.

Cluster counts in proportion to the shards' sizes would change with the shards' borders, and so would many SIDs.
"""

import math

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.build.executor import StoreArray, StoredArray
from sidstream.core.cluster.points import Points, add_rows
from sidstream.core.cluster.silhouette import compute_intra_cluster_similarity, compute_silhouette_scores
from sidstream.core.cluster.ward import Dendrogram, compute_dendrogram
from sidstream.core.threads import map_parallel

# Non-negative floats sort like their bits. Dropping this many leaves histogram bins under 1% wide.
_DROPPED_BITS = 16
_SCORED_ITEMS_PER_BLOCK = 64
_MIN_SCORED_ITEMS = 512
_THRESHOLD_RATIO = 1.2
_MAX_THRESHOLDS = 48
_SILHOUETTE_TOLERANCE = 0.002


def compute_cost_histogram(dendrogram: Dendrogram) -> Ints:
    """Return the number of merges in each bin of costs, highest cost first."""
    bins = np.maximum(dendrogram.costs.view(np.int32), 0) >> _DROPPED_BITS
    return np.bincount(bins, minlength=1 << (31 - _DROPPED_BITS))[::-1].astype(np.int32)


def allocate_clusters(histograms: list[Ints], total_count: int) -> list[int]:
    """Return each shard's cluster count, at least 1, at the threshold that leaves `total_count` in all shards."""
    table = np.array(histograms)
    last_bin = min(int(np.searchsorted(table.sum(axis=0).cumsum(), total_count)), table.shape[1] - 1)
    counts = table[:, :last_bin].sum(axis=1)
    return np.maximum(counts + apportion_total(table[:, last_bin], total_count - int(counts.sum())), 1).tolist()


def apportion_total(weights: Ints, total: int) -> Ints:
    """Return integers in proportion to `weights` that sum to `total`, unless all weights are zero."""
    sums = np.cumsum(weights, dtype=np.int64)
    return np.diff(sums * total // max(sums[-1], 1), prepend=0)


def find_natural_threshold(
    max_size: int, min_gain: float, clusters_per_item: float, _: StoreArray, blocks: list[StoredArray]
) -> float | None:
    """Search for natural clusters, such as the variants of a product, that the default cut would split.

    Args:
        max_size: the size above which a cluster will be split anyway.
        min_gain: the gain in silhouette over the default cut, which leaves `clusters_per_item`, that is required.
        blocks: the unit vectors [items, dimension] of a few blocks.

    Returns:
        The merge threshold with the best silhouette, or None to keep the default cut.
    """
    vectors = [block[:] for block in blocks]
    item_count = sum(map(len, vectors))
    dendrograms = map_parallel(lambda block: compute_dendrogram(Points.from_array(block)), vectors)
    costs = np.sort(np.concatenate([dendrogram.costs for dendrogram in dendrograms]))
    costs = costs[max(item_count - round(item_count * clusters_per_item) - 1, 0) :]
    costs = costs[(costs > 0) & np.isfinite(costs)]
    if len(costs) < 2:
        return None
    step_count = math.ceil(math.log(costs[-1] / costs[0], _THRESHOLD_RATIO))
    thresholds = np.geomspace(costs[0], costs[-1], min(step_count + 1, _MAX_THRESHOLDS))
    stride = -(-item_count // max(_SCORED_ITEMS_PER_BLOCK * len(blocks), _MIN_SCORED_ITEMS))

    def score_block(index: int) -> Floats:
        sample = np.arange(0, len(vectors[index]), stride)
        similarities = vectors[index] @ vectors[index][sample].T
        dendrogram = dendrograms[index]
        cuts = (dendrogram.cut(dendrogram.count_clusters(threshold)) for threshold in thresholds)
        return np.array([_score_cut(similarities, sample, labels, max_size) for labels in cuts])

    scores = np.hstack(map_parallel(score_block, range(len(blocks)))).mean(axis=1)
    if scores.max() <= scores[0] + min_gain:
        return None
    # The middle of a gap in the costs is the most likely to suit the other blocks too.
    best = np.flatnonzero(scores >= scores.max() - _SILHOUETTE_TOLERANCE)
    return float(thresholds[best[len(best) // 2]])


def _score_cut(similarities: Floats, sample: Ints, labels: Ints, max_size: int) -> Floats:
    """Return the silhouettes of the rows `sample`, from `similarities` [block, sample]."""
    sizes = np.bincount(labels)
    if len(sizes) == 1:
        return np.zeros(len(sample), np.float32)
    own_sizes = sizes[labels[sample]]
    own_entries = labels[sample], np.arange(len(sample))
    to_means = np.zeros((len(sizes), len(sample)), np.float32)
    add_rows(to_means, labels, similarities, (1 / sizes[labels]).astype(np.float32))
    to_own_cluster = compute_intra_cluster_similarity(to_means[own_entries], np.maximum(own_sizes, 2))
    to_means[own_entries] = -np.inf
    # The parts of an oversized cluster will score about zero.
    return np.where(
        (own_sizes > 1) & (own_sizes <= max_size), compute_silhouette_scores(to_own_cluster, to_means.max(axis=0)), 0
    )
