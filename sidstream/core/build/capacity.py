"""Makes a tree respect the fan-outs of its levels."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.cluster.blocked_ward import BlockedWard
from sidstream.core.cluster.blocks import count_partitions, split_large_clusters
from sidstream.core.cluster.kmeans import find_nearest_centroids
from sidstream.core.cluster.labels import encode_labels, encode_pairs, find_majority, get_group_values, group_rows
from sidstream.core.cluster.points import Points
from sidstream.core.groups import NONE


def enforce_fan_outs(
    leaves: Points, levels: Sequence[Ints], fan_outs: list[int], previous: Sequence[Ints], ward: BlockedWard
) -> list[Ints]:
    """Merge excess siblings and split oversized nodes, from the top down.

    Args:
        levels: each leaf's node at each level, top level first.
        fan_outs: the maximum number of siblings of each of `levels`, and then of all levels down to the leaves.
        previous: each leaf's previous node at each of `levels`, or NONE.

    Returns:
        The new `levels`, as dense labels.
    """
    ward = replace(ward, pass_count=1)
    result: list[Ints] = []
    parents: Ints = np.zeros(len(leaves), np.int64)
    for level, proposed in enumerate(levels):
        capacity = min(math.prod(fan_outs[level + 1 :]), len(leaves))
        nodes = restore_previous_splits(leaves, encode_pairs(parents, proposed), previous[level], capacity)
        child_counts = np.bincount(get_group_values(nodes, parents), count_partitions(nodes, capacity))
        overfull_rows = np.flatnonzero((child_counts > fan_outs[level])[parents])
        for group in group_rows(encode_labels(parents[overfull_rows])):
            rows = overfull_rows[group]
            first_node = nodes[rows].min()
            labels = nodes[rows] - first_node
            siblings = leaves.select_rows(rows).compute_centroids(labels)
            # This ends, since one node always fits.
            while (excess := int(count_partitions(labels, capacity).sum()) - fan_outs[level]) > 0:
                count = max(1, len(siblings) - max(excess, len(siblings) // 32))
                merged, siblings = ward.cluster_points(siblings, count, find_majority(labels, previous[level][rows]))
                labels = merged[labels]
            nodes[rows] = first_node + labels
        parents = split_large_clusters(leaves, encode_labels(nodes), capacity)
        result.append(parents)
    return result


def restore_previous_splits(leaves: Points, nodes: Ints, previous: Ints, capacity: int) -> Ints:
    """Split nodes of over `capacity` leaves along the borders of the `previous` nodes, and return dense labels.

    A geometric split would divide duplicates differently in each rebuild.
    """
    rows = np.flatnonzero((np.bincount(nodes) > capacity)[nodes] & (previous != NONE))
    rows = rows[previous[rows] != find_majority(nodes[rows], previous[rows])[nodes[rows]]]
    minorities = encode_pairs(nodes[rows], previous[rows])
    rows = rows[np.bincount(minorities)[minorities] >= capacity / 4]
    if not len(rows):
        return nodes
    subnodes = np.zeros(len(nodes), np.int64)
    subnodes[rows] = previous[rows] + 1
    split_rows = np.flatnonzero(np.isin(nodes, nodes[rows]))
    for group in group_rows(encode_labels(nodes[split_rows])):
        rows = split_rows[group]
        anchored = rows[previous[rows] != NONE]
        unanchored = rows[previous[rows] == NONE]
        subnode_ids, labels = np.unique(subnodes[anchored], return_inverse=True)
        centroids = leaves.select_rows(anchored).compute_means(labels, len(subnode_ids))[0]
        subnodes[unanchored] = subnode_ids[find_nearest_centroids(leaves.select_rows(unanchored), centroids)[:, 0]]
    return encode_pairs(nodes, subnodes)
