"""An IVF (inverted file) index for k-NN search over the live items.

An HNSW graph selects inverted lists, a scan of their members' sketches makes a shortlist, and the full vectors rank it.
The index is derived from the vector store at start-up, and is never persisted.
"""

import numpy as np

from sidstream.core.arrays import Floats, Ints, ensure_capacity, normalize_rows
from sidstream.core.cluster.bisect import bisect_vectors
from sidstream.core.groups import NONE, Groups
from sidstream.core.index.coarse_quantizer import CoarseQuantizer, HnswOptions
from sidstream.core.index.list_assignment import CANDIDATE_COUNT, choose_lists, find_nearest_centroids, train_lists
from sidstream.core.index.list_scan import group_probes, merge_scan, rerank_shortlists, scan_lists
from sidstream.core.index.vector_store import VectorStore
from sidstream.core.kernels.block_distances import quantize_queries
from sidstream.core.threads import map_parallel

# The mean count of a list's primary members is this multiple of the square root of the item count, or the minimum.
_LIST_SIZE_FACTOR = 0.36
_MIN_LIST_SIZE = 56
# The lists are trained again once splits have multiplied their count by this.
_RETRAIN_GROWTH = 1.5
# The primary members of this many lists are scanned first, which bounds the distances in the rest of the scan.
_FIRST_NPROBE = 2
_MIN_NPROBE = 4
# Past `_MIN_NPROBE`, a query skips a list if its k-th distance is below this fraction of the centroid's distance.
_EARLY_STOP_RATIO = 0.47
# How many more candidates than required neighbors are ranked, if the scan reads full vectors or count sketches.
_SHORTLIST_MARGIN = 4
_SKETCH_SHORTLIST_MARGIN = 23
# Starting a thread takes longer than fewer comparisons do. The graph search of one query takes as long as 4,000.
_COMPARISONS_PER_TASK = 500_000
_GRAPH_COMPARISONS = 4000
_MAX_TASKS = 16
_CHUNK_EXHAUSTIVE_QUERIES = 32


class IvfIndex:
    """The IVF index of `rows`, which follows inserts, deletes and updates.

    Callers identify items by row. Inverted lists hold the vector store's slots, so deleted items take no memory.
    An item is in a primary and a secondary list. In `_lists`, slot `s` is the member `2 * s` of the group
    `2 * primary`, and the member `2 * s + 1` of the group `2 * secondary + 1`.
    """

    def __init__(self, vectors: VectorStore, rows: Ints, options: HnswOptions) -> None:
        self._vectors = vectors
        self._options = options
        # By slot: during a search, the 1-based position in the batch, and otherwise 0.
        self._batch_order = np.zeros(0, np.int32)
        self._build_lists(np.sort(self._get_slots(rows)))

    def remove(self, rows: Ints) -> None:
        """Remove `rows` from their lists. Call this before their vectors are freed."""
        self._move_slots(self._get_slots(rows), np.full((len(rows), 2), NONE))

    def update(self, rows: Ints) -> None:
        """Reassign `rows`, whose vectors have changed, to their nearest lists."""
        if len(rows):
            slots = self._get_slots(rows)
            lists = self._find_probes(slots)[2]
            self._move_slots(slots, lists)
            self._split_overfull(lists[:, 0])

    def add(self, rows: Ints, k: int, required_k: int) -> tuple[Ints, Floats]:
        """Index new `rows`, and find each one's nearest items among the indexed ones and the `rows` before it.

        Args:
            required_k: only the first `required_k` neighbors widen the search. The others are best effort.

        Returns:
            The neighbors' rows, padded with NONE, and their cosine similarities. Both are [rows, k], nearest first.
        """
        if not len(rows):
            return np.zeros((0, k), np.int64), np.zeros((0, k), np.float32)
        # Lists split only between steps, so a step far larger than the index would take quadratic time.
        step = max(self._list_count * self._list_size, 500)
        if len(rows) > step:
            first = self.add(rows[:step], k, required_k)
            rest = self.add(rows[step:], k, required_k)
            return np.concatenate([first[0], rest[0]]), np.concatenate([first[1], rest[1]])
        slots = self._get_slots(rows)
        probes, centroid_distances, lists = self._find_probes(slots)
        self._move_slots(slots, lists)
        result = self._search_lists(slots, probes, centroid_distances, k, required_k)
        self._split_overfull(lists[:, 0])
        return result

    def search(self, rows: Ints, k: int, required_k: int, excluded_rows: Ints) -> tuple[Ints, Floats]:
        """Search as `add` does, without indexing `rows`. No result contains `excluded_rows`."""
        batch_slots = self._get_slots(np.concatenate([rows, excluded_rows]))
        probes, centroid_distances, _ = self._find_probes(batch_slots[: len(rows)])
        return self._search_lists(batch_slots, probes, centroid_distances, k, required_k)

    def _get_slots(self, rows: Ints) -> Ints:
        return self._vectors.slot_of_row[rows].astype(np.int64)

    def _move_slots(self, slots: Ints, lists: Ints) -> None:
        """Move `slots` to their primary and secondary `lists` [slots, 2], either of which may be NONE."""
        self._allocate_lists(0)
        self._lists.move_members(_to_pairs(slots).ravel(), np.where(lists == NONE, NONE, 2 * lists + [0, 1]).ravel())

    def _find_probes(self, slots: Ints) -> tuple[Ints, Floats, Ints]:
        """Return the results of `CoarseQuantizer.search` and of `choose_lists` for `slots`."""
        if self._offset is not self._vectors.offset:
            # The centroids were computed with another offset.
            self._rebuild_lists()
        sketches = self._vectors.sketches

        def search_graph(task: slice) -> tuple[Ints, Floats, Ints]:
            probes, distances = self._quantizer.search(normalize_rows(sketches.values[slots[task]]))
            candidates = probes[:, :CANDIDATE_COUNT].copy()
            return probes, distances, choose_lists(sketches, slots[task], candidates, self._quantizer.centroids)

        results = map_parallel(search_graph, _partition_work(len(slots), len(slots) * _GRAPH_COMPARISONS))
        probes, distances, lists = map(np.concatenate, zip(*results, strict=True))
        return probes, distances, lists

    def _search_lists(
        self, batch_slots: Ints, probes: Ints, centroid_distances: Floats, k: int, required_k: int
    ) -> tuple[Ints, Floats]:
        """The queries are the first `len(probes)` of `batch_slots`. None finds itself or a later one of them."""
        store = self._vectors
        slots = batch_slots[: len(probes)]
        self._batch_order = ensure_capacity(self._batch_order, store.capacity)
        self._batch_order[batch_slots] = np.arange(1, len(batch_slots) + 1)
        shortlist_size = max(k, required_k + (_SKETCH_SHORTLIST_MARGIN if store.is_wide else _SHORTLIST_MARGIN))
        shortlists = np.full((len(slots), shortlist_size), NONE)
        distances = np.full(shortlists.shape, np.inf, np.float32)
        queries = quantize_queries(store.sketches.reconstruct(slots))

        def scan_groups(query_indices: Ints, group_ids: Ints) -> None:
            grouped = group_probes(query_indices, group_ids.astype(np.int32), self._lists.size)
            arguments = store.sketches, self._lists, self._batch_order, slots, queries, distances[:, -1].copy()
            # Threads divide the lists and not the queries, so that no two read the same lists.
            tasks = _partition_work(len(grouped.group_ids), len(grouped.queries) * self._list_size)
            for result in map_parallel(
                lambda task: scan_lists(*arguments, shortlist_size, grouped, task.start, task.stop), tasks
            ):
                merge_scan(shortlists, distances, *result)

        group_ids = _to_pairs(probes)
        scan_groups(np.arange(len(slots)), group_ids[:, :_FIRST_NPROBE, 0])
        group_ids[:, :_FIRST_NPROBE, 0] = NONE
        limits = (1 + distances[:, required_k - 1]) / store.get_squared_norms(slots) / _EARLY_STOP_RATIO
        group_ids[:, _MIN_NPROBE:][centroid_distances[:, _MIN_NPROBE:] >= limits[:, None]] = NONE
        scan_groups(np.arange(len(slots)), group_ids.reshape(len(slots), 2 * probes.shape[1]))
        # Deletes can empty every list that a query probes. It then scans all lists.
        unmatched = np.flatnonzero(shortlists[:, 0] == NONE)
        for start in range(0, len(unmatched), _CHUNK_EXHAUSTIVE_QUERIES):
            indices = unmatched[start : start + _CHUNK_EXHAUSTIVE_QUERIES]
            scan_groups(indices, np.tile(2 * np.arange(self._list_count), (len(indices), 1)))
        self._batch_order[batch_slots] = 0

        def rerank_task(task: slice) -> tuple[Ints, Floats]:
            return rerank_shortlists(store.values, store.scales, store.biases, slots[task], shortlists[task], k)

        tasks = _partition_work(len(slots), shortlists.size * store.dimension // 16)
        neighbors, distances = map(np.concatenate, zip(*map_parallel(rerank_task, tasks), strict=True))
        return np.where(neighbors == NONE, neighbors, store.row_of_slot[neighbors]), -distances

    def _rebuild_lists(self) -> None:
        self._build_lists(np.flatnonzero(self._lists.group[::2] != NONE))

    def _build_lists(self, slots: Ints) -> None:
        """Train the centroids on `slots`, assign those to lists, and build the graph."""
        self._offset = self._vectors.offset
        self._list_size = max(int(_LIST_SIZE_FACTOR * len(slots) ** 0.5), _MIN_LIST_SIZE)
        self._lists = Groups.create_empty()
        self._split_thresholds = np.zeros(0, np.int32)
        self._list_count = 0
        centroids, lists = train_lists(self._vectors.sketches, slots, self._list_size)
        list_ids = self._allocate_lists(len(centroids))
        self._move_slots(slots, lists)
        changed_ids, new_centroids = self._split_lists(list_ids)
        centroids = np.resize(centroids, (self._list_count, centroids.shape[1]))
        centroids[changed_ids] = new_centroids
        self._quantizer = CoarseQuantizer(centroids, self._options)
        self._trained_list_count = self._list_count

    def _split_overfull(self, list_ids: Ints) -> None:
        changed_ids, centroids = self._split_lists(list_ids)
        if self._list_count > _RETRAIN_GROWTH * self._trained_list_count:
            self._rebuild_lists()
        elif len(changed_ids):
            self._quantizer.set_centroids(changed_ids, centroids)

    def _split_lists(self, list_ids: Ints) -> tuple[Ints, Floats]:
        """Split those of `list_ids` that are above their threshold. Return the resulting lists and their centroids."""
        sketches = self._vectors.sketches
        overfull = np.unique(list_ids[self._lists.size[2 * list_ids] > self._split_thresholds[list_ids]]).tolist()
        changed_ids = [np.zeros(0, np.int64)]
        centroids = [np.zeros((0, sketches.values.shape[1]), np.float32)]
        for list_id, partitions in zip(overfull, map_parallel(self._bisect_list, overfull), strict=True):
            target_ids = np.append(list_id, self._allocate_lists(len(partitions) - 1))
            sizes = np.array([len(slots) for slots in partitions])
            slots = np.concatenate(partitions)
            labels = np.repeat(np.arange(len(partitions)), sizes)
            changed_ids.append(target_ids)
            centroids.append(normalize_rows(sketches.sum_by_label(slots, labels, len(partitions))))
            self._lists.move_members(2 * slots, 2 * target_ids[labels])
            # Duplicates stay in one list: many equal centroids would use up a query's probes, and disconnect the graph.
            are_duplicates = sizes > 2 * self._list_size
            self._split_thresholds[target_ids] = 2 * np.where(are_duplicates, sizes, self._list_size)
            self._lists.move_members(2 * slots[are_duplicates[labels]] + 1, NONE)
            secondary_members = self._lists.get_members(2 * list_id + 1)
            nearest = find_nearest_centroids(sketches, secondary_members // 2, centroids[-1])
            self._lists.move_members(secondary_members, 2 * target_ids[nearest] + 1)
        return np.concatenate(changed_ids), np.concatenate(centroids)

    def _bisect_list(self, list_id: int) -> list[Ints]:
        members = self._lists.get_members(2 * list_id) // 2
        pending = [(members, self._vectors.sketches.reconstruct(members))]
        partitions = []
        while pending:
            slots, vectors = pending.pop()
            side = bisect_vectors(vectors) if len(slots) > 1.5 * self._list_size else None
            if side is not None and side.any():
                pending += [(slots[side], vectors[side]), (slots[~side], vectors[~side])]
            else:
                partitions.append(slots)
        return partitions

    def _allocate_lists(self, count: int) -> Ints:
        """Return the ids of `count` new lists. This also extends the lists' arrays to the store's capacity."""
        self._list_count += count
        self._lists = self._lists.with_capacity(2 * self._vectors.capacity, 2 * self._list_count)
        self._split_thresholds = ensure_capacity(self._split_thresholds, self._list_count, 2 * self._list_size)
        return np.arange(self._list_count - count, self._list_count)


def _to_pairs(ids: Ints) -> Ints:
    """Return [..., 2]: the two members of each slot, or the two groups of each list. NONE gives negative values."""
    return np.stack([2 * ids, 2 * ids + 1], axis=-1)


def _partition_work(count: int, comparison_count: int) -> list[slice]:
    """Split `range(count)` into equal tasks. Their number does not depend on the threads, so no result does."""
    task_count = max(min(comparison_count // _COMPARISONS_PER_TASK, count, _MAX_TASKS), 1)
    return [slice(count * task // task_count, count * (task + 1) // task_count) for task in range(task_count)]
