"""The inner loop of the IVF search: compare queries with the members of the inverted lists that they probe.

Vectors are identified by their slots in the vector store. A distance here is a negated cosine similarity, which the
scan estimates from sketches and `rerank_shortlists` computes from the full vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.knn import insert_neighbor
from sidstream.core.groups import NONE, Groups, gather_members
from sidstream.core.index.sketches import Sketches
from sidstream.core.kernels.block_distances import (
    BLOCK_SIZE,
    BOUND,
    SCALE,
    ScanQueries,
    compute_block_distances,
)
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import trailing_zeros
from sidstream.core.kernels.memory import get_address, prefetch_row

# The distance beside a neighbor of NONE.
_PADDING_DISTANCE = 2
# A query stops when it has k neighbors within this cosine distance, which keeps duplicates linear in time.
_DUPLICATE_DISTANCE = 1e-5
# The bound of a query that has stopped.
_FINISHED = np.float32(-np.inf)
_PREFETCH_DISTANCE = 16
_RERANK_PREFETCH_DISTANCE = 2
_CHUNK_GROUPS = 32


class GroupedProbes(NamedTuple):
    """Probes by group of list members: `queries[offsets[i] : offsets[i + 1]]` scan the group `group_ids[i]`."""

    group_ids: Ints
    offsets: Ints
    queries: Ints


@njit(cache=True, nogil=True)
def group_probes(query_indices: Ints, probes: Ints, group_sizes: Ints) -> GroupedProbes:
    """Invert `probes` [query_indices, nprobe], without the negative group ids and the empty groups."""
    counts = np.zeros(len(group_sizes), np.int32)
    for group_id in probes.ravel():
        if group_id >= 0 and group_sizes[group_id]:
            counts[group_id] += 1
    group_ids = np.flatnonzero(counts)
    offsets = np.zeros(len(group_ids) + 1, np.int64)
    offsets[1:] = np.cumsum(counts[group_ids])
    queries = np.empty(offsets[-1], np.int32)
    cursors = counts
    cursors[group_ids] = offsets[:-1]
    for index, query in enumerate(query_indices):
        for group_id in probes[index]:
            if group_id >= 0 and group_sizes[group_id]:
                queries[cursors[group_id]] = query
                cursors[group_id] += 1
    return GroupedProbes(group_ids, offsets, queries)


@njit(cache=True, nogil=True, _nrt=False)
def _insert_distinct(neighbors: Ints, distances: Floats, query: int, slot: int, distance: np.float32) -> None:
    """Insert `slot` unless `query` has found it already, in its other list."""
    is_found = False
    for rank in range(neighbors.shape[1]):
        is_found |= neighbors[query, rank] == slot
    if not is_found:
        insert_neighbor(neighbors, distances, query, slot, distance)


@njit(cache=True, nogil=True)
def merge_scan(neighbors: Ints, distances: Floats, new_neighbors: Ints, new_distances: Floats) -> None:
    """Merge the result of `scan_lists` into `neighbors` and `distances`. All four are sorted, [queries, k]."""
    for query in range(len(neighbors)):
        for rank in range(neighbors.shape[1]):
            if new_distances[query, rank] >= distances[query, -1]:
                break
            _insert_distinct(neighbors, distances, query, new_neighbors[query, rank], new_distances[query, rank])


@njit(cache=True, nogil=True)
def scan_lists(
    sketches: Sketches, lists: Groups, batch_order: Ints, query_slots: Ints, queries: ScanQueries,
    max_distances: Floats, k: int, probes: GroupedProbes, start: int, stop: int,
) -> tuple[Ints, Floats]:  # fmt: skip
    """Find each query's `k` nearest members of the groups `probes.group_ids[start:stop]`.

    The scan goes group by group, so each is read from memory once for all of its queries.

    Args:
        lists: a member's slot is half its id, rounded down.
        batch_order: by slot. A member counts only if its value is below the query's.
        query_slots, queries: the queries' slots, and their sketches.
        max_distances: [queries]. Only members that are nearer count.

    Returns:
        The slots and distances, both [queries, k], nearest first and padded with NONE and infinity.
    """
    values, scales, biases = sketches
    neighbors = np.full((len(query_slots), k), NONE, np.int64)
    distances = np.full((len(query_slots), k), np.inf, np.float32)
    query_biases = biases[query_slots]
    query_order = batch_order[query_slots]
    # A query's bias does not change its ranking, so distances and bounds leave it out until the end.
    duplicate_bounds = _DUPLICATE_DISTANCE * (1 - 2 * query_biases) - 1 + query_biases
    bounds = max_distances + query_biases
    bounds = np.where(bounds < duplicate_bounds, _FINISHED, bounds)
    group_ids, offsets, query_indices = probes
    block_queries = np.zeros(BLOCK_SIZE, np.int64)
    block_distances = np.zeros(BLOCK_SIZE * BLOCK_SIZE, np.float32)
    terms = np.zeros((2, BLOCK_SIZE), np.float32)

    for chunk_start in range(start, stop, _CHUNK_GROUPS):
        chunk_stop = min(chunk_start + _CHUNK_GROUPS, stop)
        # The padding lets the last block, and the prefetch, read past the last member.
        members = gather_members(lists, group_ids[chunk_start:chunk_stop], _PREFETCH_DISTANCE + BLOCK_SIZE) >> 1
        member_scales = scales[members]
        member_biases = biases[members]
        member_stop = 0
        for index in range(chunk_start, chunk_stop):
            member_start = member_stop
            member_stop += lists.size[group_ids[index]]
            probe_stop = offsets[index + 1]
            for probe in range(offsets[index], probe_stop, BLOCK_SIZE):
                active_count = 0
                for lane in range(BLOCK_SIZE):
                    query = block_queries[lane] = query_indices[min(probe + lane, probe_stop - 1)]
                    terms[SCALE, lane] = queries.scales[query]
                    terms[BOUND, lane] = bounds[query] if probe + lane < probe_stop else _FINISHED
                    active_count += terms[BOUND, lane] != _FINISHED
                next_probe = min(probe + BLOCK_SIZE, probe_stop)
                for ahead in range(next_probe, min(next_probe + BLOCK_SIZE, len(query_indices))):
                    prefetch_row(queries.values, query_indices[ahead])
                for block in range(member_start, member_stop, BLOCK_SIZE):
                    if not active_count:
                        break
                    # Only the first block of queries has to wait for the members to come from memory.
                    if probe == offsets[index]:
                        for ahead in range(block, block + BLOCK_SIZE):
                            prefetch_row(values, members[ahead + _PREFETCH_DISTANCE])
                    mask = compute_block_distances(
                        get_address(queries.values, 0), get_address(values, 0), values.shape[1],
                        get_address(block_queries, 0), get_address(members, block), get_address(member_scales, block),
                        get_address(member_biases, block), get_address(terms, 0), get_address(block_distances, 0),
                    )  # fmt: skip
                    while mask:
                        bit = trailing_zeros(mask)
                        mask &= mask - 1
                        lane = bit // BLOCK_SIZE
                        query = block_queries[lane]
                        member = block + bit % BLOCK_SIZE
                        if member >= member_stop or block_distances[bit] >= bounds[query]:
                            continue
                        if batch_order[members[member]] >= query_order[query]:
                            continue
                        _insert_distinct(neighbors, distances, query, members[member], block_distances[bit])
                        if distances[query, k - 1] < duplicate_bounds[query]:
                            bounds[query] = _FINISHED
                            active_count -= 1
                        terms[BOUND, lane] = bounds[query] = min(bounds[query], distances[query, k - 1])
    for query in range(len(query_slots)):
        for rank in range(k):
            distances[query, rank] -= query_biases[query]
    return neighbors, distances


@njit(cache=True, nogil=True)
def rerank_shortlists(
    values: NDArray[np.int8], scales: Floats, biases: Floats, query_slots: Ints, shortlists: Ints, k: int
) -> tuple[Ints, Floats]:
    """Return each query's `k` nearest slots of `shortlists` [queries, at least k], and their distances.

    `values`, `scales` and `biases` are the vector store's arrays. Shortlists and results are padded with NONE.
    """
    neighbors = np.full((len(query_slots), k), NONE, np.int64)
    distances = np.full((len(query_slots), k), _PADDING_DISTANCE, np.float32)
    slots = shortlists.ravel()
    for query, query_slot in enumerate(query_slots):
        for index in range(query * shortlists.shape[1], (query + 1) * shortlists.shape[1]):
            prefetch_row(values, slots[min(index + _RERANK_PREFETCH_DISTANCE, len(slots) - 1)])
            slot = slots[index]
            if slot == NONE:
                break
            product = np.int32(0)
            for axis in range(values.shape[1]):
                product = np.int32(product + np.int32(values[query_slot, axis]) * np.int32(values[slot, axis]))
            distance = -(np.float32(product) * scales[slot] * scales[query_slot] + biases[slot] + biases[query_slot])
            if distance < distances[query, k - 1]:
                insert_neighbor(neighbors, distances, query, slot, distance)
    return neighbors, distances
