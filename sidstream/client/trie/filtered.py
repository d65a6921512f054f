"""A trie with separate filters for each request of a batch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sidstream.client.arguments import SidLike, normalize_sid
from sidstream.client.filters.request_filter import RequestFilter
from sidstream.client.trie.snapshot import TrieSnapshot
from sidstream.client.trie.sorted_sids import Keys, expand_ranges
from sidstream.core.arrays import Ints, Mask
from sidstream.errors import InvalidInput


class FilteredTrie:
    """The immutable result of `Trie.filtered`. Run a whole search on one instance.

    Attributes:
        counts: [requests]. The number of items that pass each request's filters.
    """

    def __init__(self, snapshots: Sequence[TrieSnapshot], excluded_ids: Sequence[Sequence[str]]) -> None:
        if not snapshots:
            raise InvalidInput("a batch needs at least one request")
        self._snapshots = snapshots
        self._excluded_ids = list(map(frozenset, excluded_ids))
        self.counts = np.array([len(snapshot) for snapshot in snapshots])
        requests_by_snapshot: dict[TrieSnapshot, list[int]] = defaultdict(list)
        for request, snapshot in enumerate(snapshots):
            requests_by_snapshot[snapshot].append(request)
        # Requests with the same `within` and `where` share a snapshot, and are queried as one group.
        self._groups: list[tuple[TrieSnapshot, _Exclusions | None]] = []
        self._group_indices = np.empty(len(snapshots), np.intp)
        for snapshot, requests in requests_by_snapshot.items():
            self._group_indices[requests] = len(self._groups)
            id_sets = [self._excluded_ids[request] for request in requests]
            indices, rows = snapshot.find_rows([item_id for id_set in id_sets for item_id in id_set])
            row_requests = np.repeat(requests, list(map(len, id_sets)))[indices]
            self.counts -= np.bincount(row_requests, minlength=len(snapshots))
            self._groups.append((snapshot, _Exclusions(snapshot, row_requests, rows) if len(rows) else None))

    def allowed(self, prefixes: ArrayLike, requests: ArrayLike) -> Mask:
        """Return a mask [beams, codebook size] of the codes that lead to an item that passes the beam's filters.

        Args:
            prefixes: Integers, [beams, depth].
            requests: [beams]. The index in the batch of each beam's request.
        """
        prefixes = self._snapshots[0].validate_prefixes(prefixes)
        requests = np.asarray(requests)
        is_in_range = requests.dtype.kind in "iu" and ((requests >= 0) & (requests < len(self.counts))).all()
        if requests.shape != (len(prefixes),) or not is_in_range:
            raise InvalidInput(f"`requests` needs an index below {len(self.counts)} for each of the prefixes")
        requests = requests.astype(np.intp, copy=False)
        mask = np.zeros((len(prefixes), self._snapshots[0].codebook_sizes[prefixes.shape[1]]), bool)
        group_indices = self._group_indices[requests]
        for group_index, (snapshot, exclusions) in enumerate(self._groups):
            rows = np.flatnonzero(group_indices == group_index)
            mask[rows] = snapshot.allowed(prefixes[rows])
            if exclusions is not None:
                rows = rows[mask[rows].any(axis=1)]
                beams, codes = exclusions.find_empty_children(prefixes[rows], requests[rows])
                mask[rows[beams], codes] = False
        return mask

    def item(self, sid: SidLike, request: int) -> str | None:
        """Return the id of the item with this SID if it passes the request's filters, or else None."""
        item_id = self._snapshots[request].item(sid)
        return None if item_id in self._excluded_ids[request] else item_id

    def items_under(self, prefix: SidLike, request: int) -> list[str]:
        """Return the ids of the items under `prefix` that pass the request's filters, in SID order."""
        excluded_ids = self._excluded_ids[request]
        return [item_id for item_id in self._snapshots[request].items_under(prefix) if item_id not in excluded_ids]

    def get_filter(self, request: int) -> RequestFilter:
        return replace(self._snapshots[request].request_filter, excluded_ids=self._excluded_ids[request])

    def get_beams(self, sids: Iterable[SidLike], scores: Iterable[float], request: int) -> list[tuple[Any, float]]:
        """Convert one request's search results to (item id, score) pairs that carry its filters to the ranker.

        Args:
            sids: Integers, [beams, levels]. With fewer levels, a pair has the prefix as a tuple and no item id.
                A beam with no item that passes the request's filters is omitted.
            scores: Log-probabilities, [beams].
            request: The index of the request in the batch.
        """
        beams = list(zip(map(normalize_sid, sids), map(float, scores), strict=True))
        codebook_sizes = self._snapshots[0].codebook_sizes
        targets: dict[tuple[int, ...], Any] = {}
        for depth in {len(sid) for sid, _ in beams}:
            depth_sids = [sid for sid, _ in beams if len(sid) == depth]
            if 0 < depth < len(codebook_sizes):
                mask = self.allowed([sid[:-1] for sid in depth_sids], [request] * len(depth_sids))
                rows = zip(depth_sids, mask, strict=True)
                targets |= {sid: sid for sid, row in rows if 0 <= sid[-1] < len(row) and row[sid[-1]]}
            else:
                targets |= {sid: self.item(sid, request) for sid in depth_sids}
        pairs = ((targets[sid], score) for sid, score in beams if targets.get(sid) is not None)
        return self.get_filter(request).attach_to(pairs)


class _Exclusions:
    """The bits that each request clears in a snapshot's bitmap. They are a list, so that requests share the bitmap."""

    def __init__(self, snapshot: TrieSnapshot, requests: Ints, rows: Ints) -> None:
        """`requests` and `rows` have one entry for each excluded item of `snapshot`."""
        self._snapshot = snapshot
        self._keys, key_indices = np.unique(snapshot.get_keys(rows), return_inverse=True)
        # A key may use all 64 bits, so a (request, key) pair is encoded with the key's index.
        self._pairs = np.sort(requests * len(self._keys) + key_indices)

    def find_empty_children(self, prefixes: Ints, requests: Ints) -> tuple[Ints, Ints]:
        """Return the index in `prefixes` and the code of each child whose items are all excluded by its request."""
        key_space = self._snapshot.key_space
        depth = prefixes.shape[1]
        beams, entries = expand_ranges(*self._find_pair_ranges(key_space.encode_prefixes(prefixes), requests, depth))
        if not len(beams):
            return beams, beams
        # Beams often share a prefix, and so their entries.
        is_used = np.zeros(len(self._pairs), bool)
        is_used[entries] = True
        pair_requests, key_indices = np.divmod(self._pairs[is_used], len(self._keys))
        child_keys = self._keys[key_indices] // key_space.spans[depth + 1] * key_space.spans[depth + 1]
        starts, stops = self._find_pair_ranges(child_keys, pair_requests, depth + 1)
        is_empty = np.zeros_like(is_used)
        is_empty[is_used] = stops - starts == self._snapshot.count_by_prefix(child_keys, depth + 1)
        matches = np.flatnonzero(is_empty[entries])
        keys = self._keys[self._pairs[entries[matches]] % len(self._keys)]
        return beams[matches], key_space.extract_codes(keys, depth)

    def _find_pair_ranges(self, prefix_keys: Keys, requests: Ints, depth: int) -> tuple[Ints, Ints]:
        starts, stops = self._snapshot.key_space.find_prefix_ranges(self._keys, prefix_keys, depth)
        offsets = requests * len(self._keys)
        return self._pairs.searchsorted(offsets + starts), self._pairs.searchsorted(offsets + stops)
