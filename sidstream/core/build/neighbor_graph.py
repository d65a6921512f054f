"""The neighbor pass: the connected components of the approximate 1-nearest-neighbor graph.

Without it, the borders of shards and blocks would separate many items from their nearest neighbors.
"""

from functools import partial

import numpy as np

from sidstream.core.arrays import Ints, Mask
from sidstream.core.build.dataset import Partition, Shard
from sidstream.core.build.executor import Executor, StoreArray
from sidstream.core.cluster.blocks import partition_into_blocks
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.knn import Neighbors, search_flat, search_knn
from sidstream.core.cluster.labels import count_labels, label_groups
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit

_PROBE_COUNT = 6


def find_components(executor: Executor, seed: int, database: Partition, external: Partition, is_query: Mask) -> Ints:
    """Return [items]: a label that each item with `is_query` shares with its nearest neighbor.

    An item searches its shard of `database`, and also shard i if it is in shard i of `external`.
    """
    nearest = np.arange(len(is_query), dtype=np.int32)
    min_distances = np.full(len(is_query), np.inf, np.float32)
    results = executor.map(
        partial(_search_shard, seed), database.shards, external.shards, database.split_rows(is_query)
    )
    for rows, external_rows, neighbors in zip(database.rows, external.rows, results, strict=True):
        for queries, (ids, distances) in zip((rows[is_query[rows]], external_rows), neighbors, strict=False):
            is_nearer = distances[:, 0] < min_distances[queries]
            nearest[queries[is_nearer]] = rows[ids[is_nearer, 0]]
            min_distances[queries[is_nearer]] = distances[is_nearer, 0]
    return _label_components(nearest)


def extend_groups(groups: Ints, components: Ints) -> Ints:
    """Replace NONE in `groups` [items] by the group of another item of the component, or by a new group."""
    has_group = groups != NONE
    component_groups = np.arange(count_labels(components), dtype=np.int32) + count_labels(groups)
    component_groups[components[has_group]] = groups[has_group]
    return np.where(has_group, groups, component_groups[components])


def _search_shard(seed: int, _: StoreArray, shard: Shard, external: Shard, is_query: Mask) -> list[Neighbors]:
    """Search an IVF index of `shard` for its own queries, and then for the items of `external` if it has any."""
    points = shard.load_points()
    blocks = partition_into_blocks(points, np.random.default_rng(seed))
    centroids = points.compute_means(label_groups(blocks), len(blocks))[0]

    def search_index(queries: DistanceComputer, rows: Ints | None) -> Neighbors:
        probes = search_flat(queries, centroids, min(_PROBE_COUNT, len(blocks)), query_rows=rows).ids
        return search_knn(queries, points.take, blocks, 1, query_rows=rows, probes=probes, excluded_ids=rows)

    results = [search_index(points.prepare_distances(), np.flatnonzero(is_query))]
    if len(external):
        results.append(search_index(external.load_points().prepare_distances(), None))
    return results


@njit(cache=True, nogil=True)
def _label_components(successors: Ints) -> Ints:
    """Label a graph with one edge per node. Importing SciPy for this would take as long as a small build."""
    labels = np.full(len(successors), NONE, np.int32)
    for start in range(len(successors)):
        node = start
        while labels[node] == NONE:
            labels[node] = start
            node = successors[node]
        # The path has run into itself or into an earlier component.
        label = labels[node]
        node = start
        while label != start and labels[node] == start:
            labels[node] = label
            node = successors[node]
    return labels
