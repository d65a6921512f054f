"""Partitions of bounded size: the blocks that Ward and k-NN search work in, and splits of oversized clusters."""

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.cluster.kmeans import find_nearest_centroids, fit_kmeans
from sidstream.core.cluster.labels import count_labels, encode_labels, find_majority, group_rows, label_groups
from sidstream.core.cluster.pca import find_first_axis
from sidstream.core.cluster.points import Points
from sidstream.core.groups import NONE

MAX_BLOCK_SIZE = 1400
_TARGET_BLOCK_SIZE = 600
# More blocks than this are found recursively, which keeps the work per point nearly constant.
_MAX_CENTROIDS = 400
_SAMPLES_PER_CENTROID = 32
_ITERATIONS = 6
_AXIS_SAMPLE_SIZE = 256


def partition_into_blocks(points: Points, rng: np.random.Generator) -> list[Ints]:
    """Return the rows of blocks of at most MAX_BLOCK_SIZE nearby points, found by hierarchical k-means."""
    return _partition_rows(points, np.arange(len(points)), rng)


def _partition_rows(points: Points, rows: Ints, rng: np.random.Generator) -> list[Ints]:
    if len(rows) <= MAX_BLOCK_SIZE:
        return [rows]
    count = min(-(-len(rows) // _TARGET_BLOCK_SIZE), _MAX_CENTROIDS)
    sample = points.take(rng.choice(rows, count * _SAMPLES_PER_CENTROID, replace=False))
    labels = find_nearest_centroids(points.select_rows(rows), fit_kmeans(sample, sample[:count], _ITERATIONS))
    partitions = [rows[partition] for partition in group_rows(labels[:, 0]) if len(partition)]
    if max(map(len, partitions)) > 0.9 * len(rows):
        # k-means cannot separate identical points.
        partitions = [subset for partition in partitions for subset in split_rows(points, partition, MAX_BLOCK_SIZE)]
    return [block for partition in partitions for block in _partition_rows(points, partition, rng)]


def colocate_groups(points: Points, blocks: list[Ints], groups: Ints) -> list[Ints]:
    """Return `blocks` with each group moved to the block that has most of it. `groups` [points] may be NONE."""
    has_group = groups != NONE
    if len(blocks) == 1 or not has_group.any():
        return blocks
    labels = label_groups(blocks)
    groups = encode_labels(groups[has_group])
    labels[has_group] = find_majority(groups, labels[has_group])[groups]
    blocks = [rows for rows in group_rows(labels) if len(rows)]
    return [subset for rows in blocks for subset in split_rows(points, rows, 2 * MAX_BLOCK_SIZE)]


def split_rows(points: Points, rows: Ints, max_size: int) -> list[Ints]:
    """Split `rows` into the fewest partitions of at most `max_size`, recursively along the first principal axis."""
    size = len(rows)
    partition_count = -(-size // max_size)
    if partition_count <= 1:
        return [rows]
    sample = points.take(rows[:: -(-size // _AXIS_SAMPLE_SIZE)])
    axis = find_first_axis(sample - sample.mean(axis=0), _ITERATIONS)[0]
    projections = points.select_rows(rows).map_chunks(lambda chunk: chunk @ axis).astype(np.float64)
    order = np.argsort(projections, kind="stable")
    left_count = partition_count // 2
    even_offset = size * left_count // partition_count
    # Neither side may need an extra partition, and an outlier does not get a side to itself.
    min_offset = max(size - (partition_count - left_count) * max_size, even_offset // 2, 1)
    offsets = np.arange(min_offset, min(left_count * max_size, (size + even_offset) // 2) + 1)
    sums = np.cumsum(projections[order] - projections.mean())[offsets - 1]
    gains = sums**2 / (offsets * (size - offsets))
    offset = offsets[gains.argmax()] if gains.max() > 1e-10 else even_offset
    sides = [np.sort(rows[side]) for side in np.split(order, [offset])]
    return [partition for side in sides for partition in split_rows(points, side, max_size)]


def split_large_clusters(points: Points, labels: Ints, max_size: int) -> Ints:
    """Return a copy of dense `labels` in which no cluster has more than `max_size` points."""
    rows = np.flatnonzero((np.bincount(labels) > max_size)[labels])
    result = labels.copy()
    next_label = count_labels(labels)
    for cluster in group_rows(encode_labels(labels[rows])):
        for partition in split_rows(points, rows[cluster], max_size)[1:]:
            result[partition] = next_label
            next_label += 1
    return result


def count_partitions(labels: Ints, max_size: int) -> Ints:
    """Return the number of partitions into which `split_large_clusters` would split each cluster."""
    return -(-np.bincount(labels) // max_size)
