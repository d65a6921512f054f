"""Hartigan's refinement: moves single points to a better cluster, also across the borders of Ward's blocks."""

import numpy as np

from sidstream.core.arrays import Floats, Ints, Mask
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.knn import search_flat
from sidstream.core.cluster.labels import count_labels, find_majority, get_group_values, group_rows
from sidstream.core.cluster.points import CHUNK_ROWS, Points, split_into_chunks
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.memory import prefetch_row
from sidstream.core.threads import map_parallel

# A point probes its own block and its nearest among the blocks that are nearest to that one.
_PROBE_COUNT = 6
_NEARBY_BLOCK_COUNT = 64
_SEARCH_COUNT = 3
_SWEEPS_PER_SEARCH = 2
# A candidate within this factor of the current cost may become better when other points have moved.
_COST_SLACK = 1.1
# A task prepares its candidate centroids once for this many points.
_TASK_ROWS = 8 * CHUNK_ROWS


def refine_clusters(
    points: Points,
    queries: DistanceComputer,
    labels: Ints,
    blocks: Ints,
    previous_clusters: Ints,
    discount: float,
) -> Points:
    """Update `labels` in place wherever one move lowers Ward's objective, and return the centroids.

    Args:
        queries: the result of `points.prepare_distances()`.
        labels: [points], dense. No cluster becomes empty.
        blocks: [points], each point's block. A cluster lies in one block.
        previous_clusters: [points], or NONE. A point's cost in the cluster that continues its previous one is
            multiplied by `discount` and divided by its move penalty.
    """
    centroids, totals = points.compute_means(labels, count_labels(labels))
    clusters = Points.from_array(centroids, totals)
    continued = find_majority(labels, previous_clusters, points.weights)
    cluster_blocks = get_group_values(labels, blocks)
    probes = _select_probes(queries, blocks, clusters.compute_means(cluster_blocks, count_labels(blocks))[0])
    sizes = np.bincount(labels)
    # The centroids of large clusters converge slowly, so only they gain from further searches.
    for _ in range(_SEARCH_COUNT if len(points) > 4 * len(clusters) else 1):
        candidates, is_promising = _find_candidates(points, queries, labels, clusters, cluster_blocks, probes)
        # The discount can make any candidate better than the current cluster.
        candidates[~is_promising & (previous_clusters == NONE)[:, None]] = NONE
        movable = np.flatnonzero(np.logical_or.reduce(list(is_promising.T)))
        for rows in split_into_chunks(movable) * _SWEEPS_PER_SEARCH:
            _move_points(
                points.take(rows), rows, points.weights, previous_clusters, candidates, labels,
                centroids, totals, sizes, continued, discount / points.get_move_penalties(rows),
            )  # fmt: skip
    return points.wrap_centroids(labels, centroids, totals)


def _select_probes(queries: DistanceComputer, blocks: Ints, block_centroids: Floats) -> Ints:
    """Return [points, probes]: the blocks that each point searches, its own first."""
    probes = np.repeat(blocks.astype(np.int32)[:, None], min(_PROBE_COUNT, len(block_centroids)), axis=1)
    half_squared_norms = 0.5 * np.vecdot(block_centroids, block_centroids)
    block_rows = group_rows(blocks)

    def select_for_block(block: int) -> None:
        order = np.argsort(half_squared_norms - block_centroids @ block_centroids[block], kind="stable")
        nearby = order[order != block][:_NEARBY_BLOCK_COUNT]
        rows = block_rows[block]
        nearest = search_flat(queries, block_centroids[nearby], probes.shape[1] - 1, query_rows=rows)
        probes[rows, 1:] = nearby[nearest.ids]

    if len(block_rows) > 1:
        map_parallel(select_for_block, range(len(block_rows)))
    return probes


def _find_candidates(
    points: Points,
    queries: DistanceComputer,
    labels: Ints,
    clusters: Points,
    cluster_blocks: Ints,
    probes: Ints,
) -> tuple[Ints, Mask]:
    """Return each point's cheapest other cluster in each probed block, and whether its cost is within the slack."""
    candidates = np.empty(probes.size, np.int32)
    costs = np.empty(probes.size, np.float32)
    current_costs = np.zeros(len(points), np.float32)
    block_clusters = group_rows(cluster_blocks)
    columns = np.empty(len(clusters), np.int64)
    columns[np.concatenate(block_clusters)] = np.concatenate([np.arange(len(ids)) for ids in block_clusters])

    def search_block(task: tuple[Ints, Ints]) -> None:
        task_slots, cluster_ids = task
        compute_distances = queries.bind_database(clusters.take(cluster_ids))
        totals = clusters.weights[cluster_ids]
        for slots in split_into_chunks(task_slots):
            rows = slots // probes.shape[1]
            _select_cheapest(
                compute_distances(rows), points.weights[rows], labels[rows], columns[labels[rows]], totals,
                cluster_ids, slots, rows, candidates, costs, current_costs,
            )  # fmt: skip

    by_block = zip(group_rows(probes.ravel(), len(block_clusters)), block_clusters, strict=True)
    map_parallel(
        search_block,
        [(chunk, ids) for slots, ids in by_block for chunk in split_into_chunks(slots, _TASK_ROWS)],
    )
    is_promising = costs.reshape(probes.shape) < _COST_SLACK * current_costs[:, None]
    return candidates.reshape(probes.shape), is_promising


@njit(cache=True, nogil=True, error_model="numpy")
def _select_cheapest(
    distances: Floats, weights: Floats, labels: Ints, own_columns: Ints, totals: Floats, cluster_ids: Ints,
    slots: Ints, rows: Ints, candidates: Ints, costs: Floats, current_costs: Floats,
) -> None:  # fmt: skip
    """`own_columns` are the indices of the points' own clusters in `cluster_ids`, if they are in it."""
    factors = np.empty_like(totals)
    column_mask = np.int32(1)
    while column_mask < len(factors):
        column_mask = np.int32(2 * column_mask + 1)
    for point in range(len(distances)):
        weight = weights[point]
        own = own_columns[point]
        if point == 0 or weight != weights[point - 1]:
            for column in range(len(factors)):
                factors[column] = totals[column] / (totals[column] + weight)
        if own < len(cluster_ids) and cluster_ids[own] == labels[point]:
            if totals[own] > weight:
                current_costs[rows[point]] = distances[point, own] * totals[own] / (totals[own] - weight)
            distances[point, own] = np.inf
        # A vectorized argmin, to about three digits: floats sort like their bits, the lowest of which hold the column.
        min_bits = np.int32(2**31 - 1)
        for column in range(len(factors)):
            bits = np.float32(distances[point, column] * factors[column]).view(np.int32)
            min_bits = min(min_bits, np.int32(bits & ~column_mask | column))
        best = min_bits & column_mask
        candidates[slots[point]] = cluster_ids[best]
        costs[slots[point]] = distances[point, best] * factors[best]


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc"})
def _move_points(
    vectors: Floats, rows: Ints, weights: Floats, previous_clusters: Ints, candidates: Ints, labels: Ints,
    centroids: Floats, totals: Floats, sizes: Ints, continued: Ints, discounts: Floats,
) -> None:  # fmt: skip
    """Apply Hartigan's rule, which unlike Lloyd's accounts for the effect of a point on its own centroid."""
    for index, row in enumerate(rows):
        next_row = rows[min(index + 1, len(rows) - 1)]
        prefetch_row(centroids, labels[next_row])
        for cluster in candidates[next_row]:
            if cluster != NONE:
                prefetch_row(centroids, cluster)
        vector = vectors[index]
        weight = weights[row]
        source = target = labels[row]
        if sizes[source] == 1:
            continue
        min_cost = np.inf
        for probe in range(-1, candidates.shape[1]):
            cluster = source if probe < 0 else candidates[row, probe]
            if cluster == NONE or (probe >= 0 and cluster == source):
                continue
            centroid = centroids[cluster]
            distance = np.float32(0)
            for axis in range(len(vector)):
                distance += (vector[axis] - centroid[axis]) ** 2
            cost = distance * totals[cluster] / (totals[cluster] + (-weight if probe < 0 else weight))
            if previous_clusters[row] != NONE and previous_clusters[row] == continued[cluster]:
                cost *= discounts[index]
            if cost < min_cost - 1e-6:
                target = cluster
                min_cost = cost
        if target != source:
            labels[row] = target
            for cluster, sign in ((source, -1), (target, 1)):
                sizes[cluster] += sign
                totals[cluster] += sign * weight
                step = np.float32(sign * weight / totals[cluster])
                centroid = centroids[cluster]
                for axis in range(len(vector)):
                    centroid[axis] += step * (vector[axis] - centroid[axis])
