"""Spherical k-means for the IVF index's centroids, and the assignment of each item to two inverted lists.

The primary list has the nearest centroid. The secondary list is chosen as in ScaNN's SOAR: its residual is short, and
nearly orthogonal to the primary one, so few queries miss both. That needs less than half the probes of one list.
"""

import numpy as np

from sidstream.core.arrays import Floats, Ints, normalize_rows
from sidstream.core.cluster.knn import insert_neighbor
from sidstream.core.cluster.labels import group_rows
from sidstream.core.groups import NONE
from sidstream.core.index.sketches import Sketches
from sidstream.core.kernels.block_distances import (
    BLOCK_SIZE,
    SCALE,
    ScanQueries,
    compute_block_distances,
    quantize_queries,
)
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.memory import get_address, prefetch_row
from sidstream.core.threads import map_parallel

# An item's two lists are among this many nearest centroids.
CANDIDATE_COUNT = 8
_SAMPLES_PER_CENTROID = 48
_ITERATIONS = 4
# After k-means, an item is compared with this many centroids around its own.
_NEARBY_CENTROIDS = 160
# SOAR's lambda: the weight of the part of the secondary residual that is parallel to the primary one.
_PARALLEL_WEIGHT = 1.5
# An item within this squared distance of its centroid is one of many duplicates, and needs no secondary list.
_MIN_SQUARED_RESIDUAL = 1e-5
_CHUNK_SLOTS = 16_384
_CHUNK_LISTS = 128
_PREFETCH_DISTANCE = 8


def train_lists(sketches: Sketches, slots: Ints, list_size: int) -> tuple[Floats, Ints]:
    """Cluster `slots` into lists of about `list_size` primary members, by two levels of k-means.

    Returns:
        The unit centroids [lists, width], and each slot's lists as from `choose_lists`.
    """
    lists = np.full((len(slots), 2), NONE, np.int32)
    if not len(slots):
        return np.zeros((1, sketches.values.shape[1]), np.float32), lists

    def cluster_partition(indices: Ints) -> list[tuple[Ints, Floats]]:
        labels = _run_kmeans(sketches, slots[indices], max(round(len(indices) / list_size), 1))
        sums = sketches.sum_by_label(slots[indices], labels, int(labels.max()) + 1)
        return [(indices[rows], total) for rows, total in zip(group_rows(labels, len(sums)), sums, strict=True)]

    partition_count = int((len(slots) / list_size) ** 0.5) + 1
    partitions = group_rows(_run_kmeans(sketches, slots, partition_count), partition_count)
    results = map_parallel(cluster_partition, [indices for indices in partitions if len(indices)])
    members, sums = zip(*(cluster for result in results for cluster in result if len(cluster[0])), strict=True)
    centroids = normalize_rows(np.array(sums))
    queries = _quantize_centroids(centroids)
    nearby_count = min(_NEARBY_CENTROIDS, len(centroids))

    def assign_members(start: int) -> None:
        # Items near the border of a partition often have their nearest centroid in another one.
        distances = -centroids[start : start + _CHUNK_LISTS] @ centroids.T
        nearest = np.argpartition(distances, nearby_count - 1)[:, :nearby_count]
        for indices, row, nearby in zip(members[start : start + _CHUNK_LISTS], distances, nearest, strict=True):
            # With the nearest centroids first, few of the others enter an item's candidates.
            nearby = nearby[np.lexsort((nearby, row[nearby]))]
            candidates = _find_largest_products(sketches, slots[indices], queries, nearby, CANDIDATE_COUNT)
            lists[indices] = choose_lists(sketches, slots[indices], candidates, centroids)

    map_parallel(assign_members, range(0, len(centroids), _CHUNK_LISTS))
    sums_by_list = sketches.sum_by_label(slots, lists[:, 0], len(centroids))
    return np.where(sums_by_list.any(axis=1, keepdims=True), normalize_rows(sums_by_list), centroids), lists


def _run_kmeans(sketches: Sketches, slots: Ints, cluster_count: int) -> Ints:
    """Return the labels of `slots`, below `cluster_count`. Some labels may be unused."""
    rng = np.random.default_rng(0)
    sample = rng.choice(slots, min(len(slots), _SAMPLES_PER_CENTROID * cluster_count), replace=False)
    centroids = normalize_rows(sketches.reconstruct(sample[:cluster_count]))
    for _ in range(_ITERATIONS if cluster_count > 1 else 0):
        labels = find_nearest_centroids(sketches, sample, centroids)
        centroids = normalize_rows(sketches.sum_by_label(sample, labels, len(centroids))[np.unique(labels)])
    chunks = np.array_split(slots, len(slots) // _CHUNK_SLOTS + 1)
    return np.concatenate(map_parallel(lambda chunk: find_nearest_centroids(sketches, chunk, centroids), chunks))


def find_nearest_centroids(sketches: Sketches, slots: Ints, centroids: Floats) -> Ints:
    """Return each slot's index into a few unit `centroids`."""
    return _find_largest_products(sketches, slots, _quantize_centroids(centroids), np.arange(len(centroids)), 1)[:, 0]


def _quantize_centroids(centroids: Floats) -> ScanQueries:
    # Centering changes no ranking, and keeps the precision of centroids that are close together.
    return quantize_queries(centroids - centroids.mean(axis=0))


@njit(cache=True, nogil=True)
def _find_largest_products(sketches: Sketches, slots: Ints, queries: ScanQueries, query_ids: Ints, k: int) -> Ints:
    """Return [slots, k]: the `query_ids` with the largest dot products, descending and padded with NONE."""
    count = len(slots)
    query_count = len(query_ids)
    padded_slots = np.zeros(count + _PREFETCH_DISTANCE + BLOCK_SIZE, np.int64)
    padded_slots[:count] = slots
    query_rows = np.zeros(query_count + BLOCK_SIZE, np.int64)
    query_rows[:query_count] = query_ids
    ids = np.full((count + BLOCK_SIZE, k), NONE, np.int32)
    distances = np.full(ids.shape, np.inf, np.float32)
    terms = np.zeros((-(-query_count // BLOCK_SIZE), 2, BLOCK_SIZE), np.float32)
    for query in range(query_count):
        terms[query // BLOCK_SIZE, SCALE, query % BLOCK_SIZE] = queries.scales[query_ids[query]]
    ones = np.ones(BLOCK_SIZE, np.float32)
    zeros = np.zeros(BLOCK_SIZE, np.float32)
    products = np.zeros((len(terms) * BLOCK_SIZE, BLOCK_SIZE), np.float32)
    for start in range(0, count, BLOCK_SIZE):
        for lane in range(BLOCK_SIZE):
            prefetch_row(sketches.values, padded_slots[start + lane + _PREFETCH_DISTANCE])
        for query in range(0, query_count, BLOCK_SIZE):
            compute_block_distances(
                get_address(queries.values, 0), get_address(sketches.values, 0), sketches.values.shape[1],
                get_address(query_rows, query), get_address(padded_slots, start), get_address(ones, 0),
                get_address(zeros, 0), get_address(terms, query // BLOCK_SIZE), get_address(products, query),
            )  # fmt: skip
        for lane in range(BLOCK_SIZE):
            bound = np.float32(np.inf)
            for query in range(query_count):
                if products[query, lane] < bound:
                    insert_neighbor(ids, distances, start + lane, query_rows[query], products[query, lane])
                    bound = distances[start + lane, k - 1]
    return ids[:count]


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def choose_lists(sketches: Sketches, slots: Ints, candidates: Ints, centroids: Floats) -> Ints:
    """Return [slots, 2]: each slot's primary list, and its secondary list or NONE.

    Args:
        candidates: [slots, any], distinct list ids that start with a valid one and are padded with NONE.
    """
    lists = np.full((len(slots), 2), NONE, np.int32)
    vector = np.empty(centroids.shape[1], np.float32)
    similarities = np.empty(candidates.shape[1], np.float32)
    for index, slot in enumerate(slots):
        for axis in range(len(vector)):
            vector[axis] = sketches.values[slot, axis]
        factor = np.float32(1) / max(np.sqrt(_compute_dot(vector, vector)), np.float32(1))
        for rank in range(len(similarities)):
            list_id = candidates[index, rank]
            similarities[rank] = -2 if list_id == NONE else factor * _compute_dot(vector, centroids[list_id])
        best = similarities.argmax()
        primary = lists[index, 0] = candidates[index, best]
        squared_residual = 2 - 2 * similarities[best]
        min_cost = np.inf
        for rank in range(len(similarities) if squared_residual > _MIN_SQUARED_RESIDUAL else 0):
            list_id = candidates[index, rank]
            if list_id != NONE and rank != best:
                # The dot product of both residuals.
                product = (
                    1 - similarities[best] - similarities[rank] + _compute_dot(centroids[primary], centroids[list_id])
                )
                cost = _PARALLEL_WEIGHT * product * product / squared_residual - 2 * similarities[rank]
                if cost < min_cost:
                    lists[index, 1] = list_id
                    min_cost = cost
    return lists


@njit(cache=True, nogil=True, fastmath=True, _nrt=False)
def _compute_dot(first: Floats, second: Floats) -> np.float32:
    total = np.float32(0)
    for axis in range(len(first)):
        total += first[axis] * second[axis]
    return total
