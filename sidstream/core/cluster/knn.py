"""k-nearest-neighbor search over a static database, exhaustive or restricted to probed blocks (IVF)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit
from sidstream.core.threads import map_parallel

# The distances of one chunk of queries stay in the CPU cache, unless the block is very large.
_CHUNK_DISTANCES = 1 << 18
_MIN_CHUNK_QUERIES = 256
_MAX_CHUNK_QUERIES = 1024


class Neighbors(NamedTuple):
    """Ids and squared L2 distances, both [queries, k], nearest first. The padding is NONE and infinity."""

    ids: NDArray[np.int32]
    distances: Floats

    @classmethod
    def allocate(cls, query_count: int, k: int) -> Self:
        return cls(np.full((query_count, k), NONE, np.int32), np.full((query_count, k), np.inf, np.float32))


def search_knn(
    queries: DistanceComputer,
    get_vectors: Callable[[Ints], Floats],
    blocks: Sequence[Ints],
    k: int,
    *,
    query_rows: Ints | None = None,
    probes: Ints | None = None,
    excluded_ids: Ints | None = None,
) -> Neighbors:
    """Find the `k` nearest database vectors of each query. The result does not depend on the number of threads.

    Args:
        get_vectors: returns the database vectors [ids, dimension] of one block. It is called once per block.
        blocks: disjoint arrays of database ids.
        query_rows: the rows of `queries` to search for; all by default.
        probes: [query_rows, nprobe], the distinct indices of the blocks that each query searches; all by default.
        excluded_ids: [query_rows], an id that each query must not return, usually its own.
    """
    rows = np.arange(len(queries)) if query_rows is None else query_rows
    excluded = np.full(len(rows), NONE, np.int32) if excluded_ids is None else excluded_ids.astype(np.int32)
    # Each probe has its own slot in the result, so that threads can search different blocks for one query.
    slots_per_query = 1 if probes is None else probes.shape[1]
    result = Neighbors.allocate(len(rows) * slots_per_query, k)

    def search_chunk(compute_distances: Callable[[Ints], Floats], ids: Ints, slots: Ints) -> None:
        indices = slots // slots_per_query
        _update_top_k(compute_distances(rows[indices]), ids, excluded[indices], slots, *result)

    def make_tasks(block: Ints, slots: Ints) -> list[Callable[[], None]]:
        if not len(block) or not len(slots):
            return []
        search = partial(search_chunk, queries.bind_database(get_vectors(block)), block.astype(np.int32)[None])
        size = min(max(_CHUNK_DISTANCES // len(block), _MIN_CHUNK_QUERIES), _MAX_CHUNK_QUERIES)
        return [partial(search, slots[start : start + size]) for start in range(0, len(slots), size)]

    if probes is None:
        for block in blocks:
            map_parallel(lambda task: task(), make_tasks(block, np.arange(len(rows))))
        return result

    # Sorting packed keys is several times as fast as a stable argsort.
    keys = np.sort(probes.ravel().astype(np.int64) << 32 | np.arange(probes.size))
    bounds = keys.searchsorted(np.arange(len(blocks) + 1) << 32)

    def search_block(index: int) -> None:
        for task in make_tasks(blocks[index], keys[bounds[index] : bounds[index + 1]] & 0xFFFFFFFF):
            task()

    map_parallel(search_block, range(len(blocks)))
    shape = len(rows), slots_per_query * k
    return merge_neighbors(result.ids.reshape(shape), result.distances.reshape(shape), k)


def search_flat(
    queries: DistanceComputer,
    database_vectors: Floats,
    k: int,
    *,
    query_rows: Ints | None = None,
    excluded_ids: Ints | None = None,
) -> Neighbors:
    """Run `search_knn` on one block, `database_vectors` [count, dimension], whose row indices are the ids."""
    blocks = [np.arange(len(database_vectors))]
    return search_knn(queries, lambda _: database_vectors, blocks, k, query_rows=query_rows, excluded_ids=excluded_ids)


def merge_neighbors(ids: Ints, distances: Floats, k: int) -> Neighbors:
    """Select each query's `k` nearest candidates from `ids` and `distances`, both [queries, candidates]."""
    result = Neighbors.allocate(len(ids), k)
    candidates = np.array(distances, np.float32, order="C"), np.ascontiguousarray(ids, np.int32)
    _update_top_k(*candidates, np.full(len(ids), NONE, np.int32), np.arange(len(ids)), *result)
    return result


@njit(cache=True, nogil=True, inline="always")
def insert_neighbor(ids: Ints, distances: Floats, row: int, new_id: int, distance: np.float32) -> None:
    """Insert into `row` of `ids` and `distances` [queries, k], which is sorted, and evict its last neighbor."""
    rank = ids.shape[1] - 1
    while rank > 0 and distances[row, rank - 1] > distance:
        ids[row, rank] = ids[row, rank - 1]
        distances[row, rank] = distances[row, rank - 1]
        rank -= 1
    ids[row, rank] = new_id
    distances[row, rank] = distance


@njit(cache=True, nogil=True)
def _update_top_k(
    candidates: Floats, candidate_ids: Ints, excluded_ids: Ints, slots: Ints, ids: Ints, distances: Floats
) -> None:
    """Merge row `i` of `candidates` into row `slots[i]` of `ids` and `distances`. Overwrites `candidates`.

    `candidate_ids` has the shape of `candidates`, or one row for all. For a small k, repeated vectorized minima are
    faster than a heap. Floats are compared by their bits: negative distances are rounding errors, in any order.
    """
    bits = candidates.view(np.int32)
    column_count = bits.shape[1]
    for row, slot in enumerate(slots):
        remaining = min(ids.shape[1], column_count)
        while remaining:
            min_bits = np.int32(0x7F800000)
            for column in range(column_count):
                min_bits = min(min_bits, bits[row, column])
            distance = max(np.int32(min_bits).view(np.float32), np.float32(0))
            if not distance < distances[slot, -1]:
                break
            nearest = np.int32(column_count)
            for column in range(column_count):
                nearest = min(nearest, np.int32(column if bits[row, column] == min_bits else column_count))
            candidates[row, nearest] = np.inf
            new_id = candidate_ids[min(row, len(candidate_ids) - 1), nearest]
            if new_id != excluded_ids[row]:
                insert_neighbor(ids, distances, slot, new_id, distance)
                remaining -= 1
