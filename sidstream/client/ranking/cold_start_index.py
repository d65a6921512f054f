"""The ranker's index of one version: every item's SID, the cold-start items, and their k-NN edges."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter

from sidstream.serde.sid import Sid

# (item id, cosine similarity) of a streamed item's nearest neighbors among earlier items.
NeighborList = Iterable[tuple[str, float]]

# A request seldom needs all cold-start items under a prefix, so they are returned in pages.
_PAGE_SIZE = 64


class _SidBuckets:
    """A set of SIDs in one list for each first code. A list is sorted at its first use."""

    def __init__(self, sids: Iterable[Sid]) -> None:
        self._buckets: defaultdict[int, list[Sid]] = defaultdict(list)
        for sid in sids:
            self._buckets[sid[0]].append(sid)
        self._unsorted_codes = set(self._buckets)

    def add(self, sid: Sid) -> None:
        insort(self._get_sorted_bucket(sid[0]), sid)

    def remove(self, sid: Sid) -> None:
        bucket = self._get_sorted_bucket(sid[0])
        del bucket[bisect_left(bucket, sid)]

    def find_range(self, prefix: Sid) -> tuple[list[Sid], int, int]:
        """Return a sorted list, and the start and stop in it of the SIDs under `prefix`."""
        bucket = self._get_sorted_bucket(prefix[0])
        return bucket, bisect_left(bucket, prefix), bisect_left(bucket, (*prefix[:-1], prefix[-1] + 1))

    def _get_sorted_bucket(self, code: int) -> list[Sid]:
        if code in self._unsorted_codes:
            self._unsorted_codes.remove(code)
            self._buckets[code].sort()
        return self._buckets[code]


class ColdStartIndex:
    """Not thread-safe. Query results depend on the indexed items, not on the order of the updates.

    Attributes:
        sids: The SID of each item, including deleted ones, which a history may contain.
        owners: The live item of each SID.
        prefix_counts: The number of live items under each proper prefix.
        cold_start_ids: The items, live or deleted, that the model was not trained on.
        edges: For each live item, (cosine distance in thousandths, neighbor id), nearest first. An edge has at
            least one cold-start endpoint, and is stored under both endpoints.
    """

    def __init__(self, sids: Mapping[str, Sid], deleted_owners: Mapping[Sid, str], training_ids: set[str]) -> None:
        self.sids = {**dict(zip(deleted_owners.values(), deleted_owners, strict=True)), **sids}
        self.owners = dict(zip(sids.values(), sids, strict=True))
        self.prefix_counts: Counter[Sid] = Counter()
        for depth in range(1, len(next(iter(self.owners), ()))):
            self.prefix_counts.update(map(itemgetter(slice(depth)), self.owners))
        self._unseen_training_ids = training_ids - self.sids.keys()
        self.cold_start_ids = self.sids.keys() - training_ids
        self._cold_start_sids = _SidBuckets(sids[item_id] for item_id in self.cold_start_ids if item_id in sids)
        self._live_sids = _SidBuckets(self.owners)
        self.edges: dict[str, list[tuple[int, str]]] = {}
        self._edge_count = 0
        self._distance_sum = 0

    @property
    def mean_distance(self) -> float:
        """The mean over all edges. It normalizes distances, whose scale depends on the embedding model."""
        return max(self._distance_sum / max(self._edge_count, 1), 1)

    def is_live(self, item_id: str) -> bool:
        return item_id in self.sids and self.owners.get(self.sids[item_id]) == item_id

    def iter_cold_start_pages(self, prefix: Sid) -> Iterator[list[str]]:
        """Yield the ids of the live cold-start items under `prefix`, in SID order."""
        sids, first, stop = self._cold_start_sids.find_range(prefix)
        for start in range(first, stop, _PAGE_SIZE):
            yield list(map(self.owners.__getitem__, sids[start : min(start + _PAGE_SIZE, stop)]))

    def list_items_under(self, prefix: Sid) -> list[str]:
        """Return the ids of the live items under a proper prefix, in SID order."""
        if not self.prefix_counts.get(prefix):
            return []
        sids, start, stop = self._live_sids.find_range(prefix)
        return list(map(self.owners.__getitem__, sids[start:stop]))

    def add(self, item_id: str, sid: Sid) -> None:
        """Insert the item. If it is already live, move it to `sid` and keep its edges."""
        if item_id not in self.sids and item_id not in self._unseen_training_ids:
            self.cold_start_ids.add(item_id)
        self._remove_from_tree(item_id)
        self.sids[item_id] = sid
        self.owners[sid] = item_id
        self.prefix_counts.update(list_prefixes(sid))
        self._live_sids.add(sid)
        if item_id in self.cold_start_ids:
            self._cold_start_sids.add(sid)

    def add_edges(self, item_id: str, neighbors: NeighborList) -> None:
        """Add the item's k-NN edges. Duplicates and edges with a deleted or unknown endpoint are ignored."""
        if not self.is_live(item_id):
            return
        adjacent_ids = {neighbor_id for _, neighbor_id in self.edges.get(item_id, ())}
        for neighbor_id, similarity in neighbors:
            has_cold_start_endpoint = item_id in self.cold_start_ids or neighbor_id in self.cold_start_ids
            if has_cold_start_endpoint and neighbor_id not in adjacent_ids and self.is_live(neighbor_id):
                distance = round(1000 * (1 - similarity))
                for source_id, target_id in ((item_id, neighbor_id), (neighbor_id, item_id)):
                    # The lookup in `owners` interns the id, so that all edges share one string.
                    insort(self.edges.setdefault(source_id, []), (distance, self.owners[self.sids[target_id]]))
                self._edge_count += 1
                self._distance_sum += distance

    def remove(self, item_id: str) -> None:
        self._remove_from_tree(item_id)
        for distance, neighbor_id in self.edges.pop(item_id, ()):
            reverse_edges = self.edges[neighbor_id]
            del reverse_edges[bisect_left(reverse_edges, (distance, item_id))]
            if not reverse_edges:
                del self.edges[neighbor_id]
            self._edge_count -= 1
            self._distance_sum -= distance

    def _remove_from_tree(self, item_id: str) -> None:
        if not self.is_live(item_id):
            return
        sid = self.sids[item_id]
        del self.owners[sid]
        self.prefix_counts.subtract(list_prefixes(sid))
        self._live_sids.remove(sid)
        if item_id in self.cold_start_ids:
            self._cold_start_sids.remove(sid)


def list_prefixes(sid: Sid) -> list[Sid]:
    """Return the nonempty proper prefixes of `sid`, shortest first."""
    return [sid[:depth] for depth in range(1, len(sid))]
