"""The compiled inner loop of SID assignment: choose the neighbors' majority cluster, then its nearest free code.

`children`, `code_of_node` and `codebooks` are the attributes of a `SidTree`. A cluster's id is its prefix's tree node.
"""

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.groups import NONE, Groups, insert_member
from sidstream.core.index.sid_tree import PackedCodebooks
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.tile_distances import compute_query_distances


@njit(cache=True, nogil=True, _nrt=False)
def _find_majority_cluster(clusters: Groups, neighbor_rows: Ints) -> int:
    """Return the most frequent cluster of `neighbor_rows`, or NONE. The first, nearest neighbor breaks a tie."""
    best_cluster = NONE
    max_count = 0
    for candidate in neighbor_rows:
        count = 0
        for other in neighbor_rows:
            count += candidate != NONE and other != NONE and clusters.group[other] == clusters.group[candidate]
        if count > max_count:
            best_cluster = clusters.group[candidate]
            max_count = count
    return best_cluster


@njit(cache=True, nogil=True)
def find_majority_clusters(clusters: Groups, neighbor_rows: Ints) -> Ints:
    """Return each query's majority cluster. `neighbor_rows` is [queries, k], nearest first and padded with NONE."""
    result = np.empty(len(neighbor_rows), np.int64)
    for query in range(len(neighbor_rows)):
        result[query] = _find_majority_cluster(clusters, neighbor_rows[query])
    return result


@njit(cache=True, nogil=True)
def _compute_residual(
    children: Groups, code_of_node: Ints, codebooks: PackedCodebooks, prefix: int, vector: Floats
) -> Floats:
    """Return `vector` minus the code vectors of the node `prefix` and its ancestors."""
    residual = vector.copy()
    node = prefix
    for level in range(len(codebooks.level_offsets) - 3, -1, -1):
        code_vector = codebooks.vectors[codebooks.level_offsets[level] + code_of_node[node]]
        for axis in range(len(residual)):
            residual[axis] -= code_vector[axis]
        node = children.group[node]
    return residual


@njit(cache=True, nogil=True)
def find_nearest_free_code(
    children: Groups, code_of_node: Ints, codebooks: PackedCodebooks, prefix: int, vector: Floats
) -> int:
    """Return the unused last code under `prefix` that is nearest to the residual of `vector`, or NONE."""
    if codebooks.is_last_level_zero:
        distances = np.zeros(codebooks.last_level.size, np.float32)
    else:
        residual = _compute_residual(children, code_of_node, codebooks, prefix, vector)
        distances = compute_query_distances(residual, codebooks.last_level)
    child = children.head[prefix]
    while child != NONE:
        distances[code_of_node[child]] = np.inf
        child = children.next_member[child]
    nearest = NONE
    min_distance = np.float32(np.inf)
    for candidate, distance in enumerate(distances):
        if distance < min_distance:
            nearest = candidate
            min_distance = distance
    return nearest


# `_nrt=False` disables reference counting, which for these arrays would take longer than the function itself.
@njit(cache=True, nogil=True, _nrt=False)
def _has_contiguous_codes(children: Groups, code_of_node: Ints, prefix: int) -> bool:
    """Return whether the n children of `prefix` have the codes 0 to n - 1."""
    child = children.head[prefix]
    while child != NONE and code_of_node[child] < children.size[prefix]:
        child = children.next_member[child]
    return child == NONE


@njit(cache=True, nogil=True)
def assign_until_blocked(
    children: Groups, code_of_node: Ints, codebooks: PackedCodebooks, node_count: int,
    clusters: Groups, leaf_of_row: Ints, split_threshold: int,
    rows: Ints, vectors: Floats, neighbor_rows: Ints, leaves: Ints, targets: Ints, start: int, prefix: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Assign `rows[start:]` to clusters, and issue an SID to each row that has none.

    Stops after a row that takes its cluster above `split_threshold`, or before one whose cluster has no free code.

    Args:
        leaves, targets: outputs, [rows]: the tree nodes of each row's SID and cluster.
        prefix: the cluster for `rows[start]`, or NONE for its neighbors' majority cluster.

    Returns:
        The index of the next row, the cluster that caused the stop or NONE, and the new `node_count`.
    """
    for index in range(start, len(rows)):
        row = rows[index]
        if prefix == NONE:
            prefix = _find_majority_cluster(clusters, neighbor_rows[index])
        if leaf_of_row[row] != NONE:
            prefix = children.group[leaf_of_row[row]] if prefix == NONE else prefix
        else:
            if prefix == NONE or children.size[prefix] == codebooks.last_level.size:
                return index, prefix, node_count
            if codebooks.is_last_level_zero and _has_contiguous_codes(children, code_of_node, prefix):
                code_of_node[node_count] = children.size[prefix]
            else:
                code_of_node[node_count] = find_nearest_free_code(
                    children, code_of_node, codebooks, prefix, vectors[index]
                )
            insert_member(children, node_count, prefix)
            leaf_of_row[row] = node_count
            node_count += 1
        insert_member(clusters, row, prefix)
        leaves[index] = leaf_of_row[row]
        targets[index] = prefix
        if clusters.size[prefix] > split_threshold:
            return index + 1, prefix, node_count
        prefix = NONE
    return len(rows), NONE, node_count
