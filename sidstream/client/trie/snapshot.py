"""One consistent state of a trie: the sorted base, and the delta of changes since the last merge.

Each item has a row. The base's rows are in SID order, and an item of the delta has one of the rows after those.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sidstream.client.arguments import SidLike, normalize_sid
from sidstream.client.filters.bitmap import WORD_BITS, Bitmap, RankedBitmap, create_bitmap, get_bits
from sidstream.client.filters.expression import Where, parse_batch_where
from sidstream.client.filters.request_filter import RequestFilter
from sidstream.client.filters.subset import Exclude, Within, normalize_batch_filters
from sidstream.client.trie.sorted_sids import Keys, SortedSids, expand_ranges
from sidstream.core.arrays import Ints, Mask
from sidstream.errors import InvalidInput
lazy from sidstream.client.trie.filtered import FilteredTrie

_NO_ROWS = np.zeros(0, np.intp)


class TrieSnapshot:
    """An immutable state of a trie, which any number of threads may read.

    Attributes:
        request_filter: The `within` and `where` that restrict this snapshot, which a search passes to the ranker.
    """

    def __init__(
        self,
        base: SortedSids,
        capacity: int,
        added_ids: dict[int, str],
        added_rows: dict[str, int],
        tombstones: set[int],
    ) -> None:
        """Wrap containers that must not change afterwards.

        Args:
            capacity: The number of bits in a bitmap of the rows. It exceeds every row.
            added_ids: The delta's item ids by key.
            added_rows: The delta's rows by item id, in the same order.
            tombstones: The deleted rows of the base.
        """
        self._base = base
        self._capacity = capacity
        self.key_space = base.key_space
        self._added_ids = added_ids
        self._added_rows = added_rows
        self._tombstones = tombstones
        self.request_filter = RequestFilter()
        # The live rows that pass `request_filter`, or None for all live rows.
        self._selection: RankedBitmap | None = None

    def restrict_rows(self, bitmaps: Sequence[Bitmap], request_filter: RequestFilter) -> TrieSnapshot:
        """Return a view of the items whose rows are set in all `bitmaps`, the terms of `request_filter`."""
        if not bitmaps:
            return self
        words = self._live_rows.words & bitmaps[0]
        for bitmap in bitmaps[1:]:
            words &= bitmap
        result = copy(self)
        result._selection = RankedBitmap(words)
        result._added_keys = np.sort(self._delta_keys[get_bits(words, self._delta_rows)])
        result.request_filter = request_filter
        return result

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        return self.key_space.sizes

    def __len__(self) -> int:
        if self._selection is not None:
            return self._selection.count
        return len(self._base.keys) - len(self._tombstones) + len(self._added_ids)

    def snapshot(self) -> TrieSnapshot:
        return self

    def filtered(
        self, requests: int, *, exclude: Exclude = None, within: Within = None, where: Where = None
    ) -> FilteredTrie:
        """Like `Trie.filtered`, but raise InvalidInput for `within` and `where`: a snapshot has only SIDs and ids."""
        excluded_ids, subsets = normalize_batch_filters(requests, exclude, within)
        if any(subsets):
            raise InvalidInput("`within` cannot be used with a snapshot; pass the trie, or trie.within(subset)")
        if any(parse_batch_where(requests, where)):
            raise InvalidInput("`where` cannot be used with a snapshot; pass the trie")
        return FilteredTrie([self] * requests, excluded_ids)

    def allowed(self, prefixes: ArrayLike) -> Mask:
        """For `prefixes` [batch, depth], return a mask [batch, codebook size] of the codes that lead to an item.

        The row of a prefix that no item has is all False.
        """
        prefixes = self.validate_prefixes(prefixes)
        key_space = self.key_space
        depth = prefixes.shape[1]
        is_in_range = ((prefixes >= 0) & (prefixes < key_space.sizes[:depth])).all(axis=1)
        # Beams often share a prefix, and at depth 0 they all do.
        prefix_keys, inverse = np.unique(key_space.encode_prefixes(prefixes[is_in_range]), return_inverse=True)
        # The extra row is for prefixes that are out of range.
        mask = np.zeros((len(prefix_keys) + 1, key_space.sizes[depth]), bool)
        if self._selection is None:
            key_space.mark_children(mask, self._base.branch_keys[depth], prefix_keys, depth, True)
            key_space.mark_children(mask, self._empty_branch_keys[depth], prefix_keys, depth, False)
        else:
            self._mark_selected_children(mask, prefix_keys, depth, self._selection)
        key_space.mark_children(mask, self._added_keys, prefix_keys, depth, True)
        rows = np.full(len(prefixes), len(prefix_keys))
        rows[is_in_range] = inverse
        return mask[rows]

    def validate_prefixes(self, prefixes: ArrayLike) -> Ints:
        prefixes = np.asarray(prefixes)
        level_count = len(self.key_space.sizes)
        if prefixes.ndim != 2 or prefixes.shape[1] >= level_count:
            raise InvalidInput(f"prefixes must be [batch, depth below {level_count}], not {prefixes.shape}")
        if prefixes.size and prefixes.dtype.kind not in "iu":
            raise InvalidInput(f"prefixes must be integers, not {prefixes.dtype}")
        return prefixes

    def item(self, sid: SidLike) -> str | None:
        """Return the id of the live item with this SID, or None."""
        sid = normalize_sid(sid)
        key = self.key_space.encode_prefix(sid)
        if key is None or len(sid) != len(self.key_space.sizes):
            return None
        item_id = find_owner(key, self._base, self._added_ids, self._tombstones)
        if item_id is None or self._selection is None:
            return item_id
        row = self._added_rows.get(item_id, self._base.find_key_row(key))
        return item_id if self._is_selected(np.array(row)) else None

    def contains_sids(self, sids: Sequence[Sequence[int]]) -> Mask:
        """Return a mask of the `sids` [count, levels], with all codes in range, that an item of this snapshot has."""
        keys = self.key_space.encode_prefixes(np.array(sids, np.int64).reshape(-1, len(self.key_space.sizes)))
        return self.count_by_prefix(keys, len(self.key_space.sizes)) > 0

    def count_by_prefix(self, prefix_keys: Keys, depth: int) -> Ints:
        """Return the number of items in this snapshot under each encoded prefix of `depth` codes."""
        selection = self._selection or self._live_rows
        starts, stops = self.key_space.find_prefix_ranges(self._base.keys, prefix_keys, depth)
        counts = selection.count_below(stops) - selection.count_below(starts)
        if len(self._added_keys):
            counts = counts + self.key_space.count_by_prefix(self._added_keys, prefix_keys, depth)
        return counts

    def items_under(self, prefix: SidLike) -> list[str]:
        """Return the ids of the live items whose SIDs start with `prefix`, in SID order."""
        prefix = normalize_sid(prefix)
        prefix_key = self.key_space.encode_prefix(prefix)
        if prefix_key is None:
            return []
        start, stop = map(int, self.key_space.find_prefix_ranges(self._base.keys, prefix_key, len(prefix)))
        if not self._added_ids and not self._tombstones and self._selection is None:
            return self._base.item_ids.read_range(start, stop)
        rows = np.arange(start, stop)
        rows = rows[self._is_selected(rows)]
        item_ids = self._base.item_ids.take_ids(rows).to_pylist()
        start, stop = self.key_space.find_prefix_ranges(self._added_keys, prefix_key, len(prefix))
        added_keys = self._added_keys[start:stop]
        item_ids += map(self._added_ids.__getitem__, added_keys.tolist())
        order = np.concatenate([self._base.keys[rows], added_keys]).argsort(kind="stable")
        return list(map(item_ids.__getitem__, order.tolist()))

    def find_rows(self, item_ids: Sequence[str]) -> tuple[Ints, Ints]:
        """Return the indices in `item_ids` of the items in this snapshot, and their rows."""
        if not item_ids:
            return _NO_ROWS, _NO_ROWS
        indices, rows = self._base.find_rows(item_ids)
        if self._added_rows:
            added_indices = np.flatnonzero(np.fromiter(map(self._added_rows.__contains__, item_ids), bool))
            added_rows = np.array([self._added_rows[item_ids[index]] for index in added_indices.tolist()], np.intp)
            indices = np.concatenate([indices, added_indices])
            rows = np.concatenate([rows, added_rows])
        is_selected = self._is_selected(rows)
        return indices[is_selected], rows[is_selected]

    def get_keys(self, rows: Ints) -> Keys:
        """Return the key of each live row."""
        is_added = rows >= len(self._base.keys)
        keys = np.empty(len(rows), self.key_space.dtype)
        keys[~is_added] = self._base.keys[rows[~is_added]]
        keys[is_added] = self._delta_keys[self._delta_rows.searchsorted(rows[is_added])]
        return keys

    def _is_selected(self, rows: Ints) -> Mask:
        return get_bits((self._selection or self._live_rows).words, rows)

    def _mark_selected_children(self, mask: Mask, prefix_keys: Keys, depth: int, selection: RankedBitmap) -> None:
        """Set `mask[i, code]` where that child of `prefix_keys[i]` has a base row in `selection`."""
        keys = self._base.branch_keys[depth]
        rows = self._base.branch_rows[depth]
        parents, indices = expand_ranges(*self.key_space.find_prefix_ranges(keys, prefix_keys, depth))
        if rows is None:
            is_allowed = get_bits(selection.words, indices)
        else:
            is_allowed = selection.count_below(rows[indices + 1]) > selection.count_below(rows[indices])
        # A child may have several branch keys, so only True is written.
        children = np.flatnonzero(is_allowed)
        mask[parents[children], self.key_space.extract_codes(keys[indices[children]], depth)] = True

    @cached_property
    def _live_rows(self) -> RankedBitmap:
        base_count = len(self._base.keys)
        # The tombstones' bits are set here, and so cleared by the inversion of the base's rows.
        words = create_bitmap(self._capacity, np.concatenate([self._tombstone_rows, self._delta_rows]))
        words[: base_count // WORD_BITS] ^= ~np.uint64(0)
        words[base_count // WORD_BITS] ^= np.uint64((1 << base_count % WORD_BITS) - 1)
        return RankedBitmap(words)

    @cached_property
    def _tombstone_rows(self) -> Ints:
        return np.fromiter(self._tombstones, np.intp, len(self._tombstones))

    @cached_property
    def _delta_keys(self) -> Keys:
        return np.fromiter(self._added_ids, self.key_space.dtype, len(self._added_ids))

    @cached_property
    def _delta_rows(self) -> Ints:
        """The row of each of `_delta_keys`. Rows are allocated in insertion order, so these ascend."""
        return np.fromiter(self._added_rows.values(), np.intp, len(self._added_rows))

    @cached_property
    def _added_keys(self) -> Keys:
        """The sorted keys of the delta's items that are in this snapshot."""
        return np.sort(self._delta_keys)

    @cached_property
    def _empty_branch_keys(self) -> list[Keys]:
        """Per depth, one key for each child node of the base whose items all have tombstones."""
        key_space = self.key_space
        tombstone_keys = np.sort(self._base.keys[self._tombstone_rows])
        empty_keys = [tombstone_keys]
        for depth in range(len(key_space.sizes) - 1, 0, -1):
            # Only a prefix with an empty child can be empty itself.
            prefix_keys = np.unique(empty_keys[0] // key_space.spans[depth]) * key_space.spans[depth]
            tombstone_counts = key_space.count_by_prefix(tombstone_keys, prefix_keys, depth)
            base_counts = key_space.count_by_prefix(self._base.keys, prefix_keys, depth)
            empty_keys.insert(0, prefix_keys[tombstone_counts == base_counts])
        return empty_keys


def find_owner(key: int, base: SortedSids, added_ids: dict[int, str], tombstones: set[int]) -> str | None:
    """Return the id of the live item with `key`, looking in the delta and then in the base."""
    if key in added_ids:
        return added_ids[key]
    row = base.find_key_row(key)
    return None if row is None or row in tombstones else base.item_ids.get_id(row)
