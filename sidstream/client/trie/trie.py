"""The SIDs of one version's live items, for constrained decoding.

The layout is that of a two-level LSM tree: an immutable sorted base, and a delta of insertions and tombstones.
A filter is a bitmap of rows, which is computed from the attribute columns and from one bitmap for each subset.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sidstream.client.arguments import SidLike
from sidstream.client.filters.attribute_table import AttributeColumns, AttributeTable
from sidstream.client.filters.bitmap import WORD_BITS, Bitmap, create_bitmap, get_bits, set_bit
from sidstream.client.filters.expression import Expression, Where, parse_batch_where
from sidstream.client.filters.request_filter import RequestFilter
from sidstream.client.filters.subset import Exclude, MemberSet, Subset, Within, normalize_batch_filters
from sidstream.client.trie.filtered import FilteredTrie
from sidstream.client.trie.snapshot import TrieSnapshot, find_owner
from sidstream.client.trie.sorted_sids import KeySpace, SortedSids, hash_item_ids, sort_keys
from sidstream.core.arrays import Mask
from sidstream.errors import InvalidInput, SidstreamError
from sidstream.serde.attributes import AttributeSchema, AttributeValues, validate_attributes
lazy from sidstream.files.sid_table import read_sids

# The delta is merged into the base once it exceeds both this size and this fraction of the base.
# Lower values merge more often; higher values make each snapshot slower to take.
MIN_MERGE_THRESHOLD = 1024
MERGE_THRESHOLD_FRACTION = 1 / 128


class Trie:
    """A thread-safe prefix tree of SIDs. To run several queries on one state, take a `snapshot`."""

    def __init__(self, base: SortedSids) -> None:
        self._key_space = base.key_space
        self._fatal_error: SidstreamError | None = None
        # The three locks are acquired in this order.
        # Held for a whole update. Readers acquire it only at a subset's first use, so they do not wait for a merge.
        self._write_lock = threading.Lock()
        # Guards the contents of `_attributes`. A reader holds it while it evaluates `where`.
        self._column_lock = threading.Lock()
        # Held briefly; guards the fields that `_set_base` assigns, and appends to `_pending_values`.
        self._state_lock = threading.Lock()
        # (row, attributes) not yet in `_attributes`. With this queue, readers cannot starve a writer.
        self._pending_values: deque[tuple[int, AttributeValues]] = deque()
        self._set_base(base, AttributeTable(_compute_capacity(base)), {})

    @classmethod
    def from_sids(
        cls,
        ids: Sequence[str],
        sids: ArrayLike,
        codebook_sizes: Sequence[int],
        attributes: AttributeColumns | None = None,
        attribute_types: AttributeSchema | None = None,
    ) -> Self:
        """Build a trie from item ids and their `sids` [items, levels], in any order.

        Args:
            attributes: For each attribute, a column in the order of `ids`. None and NaN mean unset.
            attribute_types: The type of each attribute. A type that it lacks is inferred from the column.

        Raises:
            InvalidInput: if an id is not a string, an SID is duplicated or outside `codebook_sizes`, or a column
                has the wrong length or type.
        """
        if not len(codebook_sizes) or min(codebook_sizes) < 2:
            raise InvalidInput(f"each level needs at least 2 codes, not {list(codebook_sizes)}")
        key_space = KeySpace(codebook_sizes)
        shape = (len(ids), len(key_space.sizes))
        sids = np.asarray(sids) if len(ids) or np.size(sids) else np.empty(shape, np.int32)
        if sids.shape != shape or sids.dtype.kind not in "iu":
            raise InvalidInput(f"SIDs must be integers of shape {shape}, not {sids.dtype} of {sids.shape}")
        if sids.size and (sids.min() < 0 or sids.max() >= min(key_space.sizes)):
            for row in np.flatnonzero(((sids < 0) | (sids >= key_space.sizes)).any(axis=1))[:1]:
                raise _create_range_error(ids[row], sids[row].tolist(), key_space)
        keys, order = sort_keys(key_space.encode_prefixes(sids))
        for index in np.flatnonzero(keys[1:] == keys[:-1])[:1]:
            first, second = order[index : index + 2]
            raise InvalidInput(f"{ids[first]!r} and {ids[second]!r} share the SID {sids[first].tolist()}")
        try:
            id_array = pa.array(ids, pa.large_string())
        except (pa.ArrowException, UnicodeEncodeError) as error:
            raise InvalidInput(f"item ids must be text: {error}") from None
        if id_array.null_count:
            raise InvalidInput("item ids must be text, not None")
        trie = cls(SortedSids(key_space, keys, id_array.take(order)))
        trie._attributes.load_columns({} if attributes is None else attributes, attribute_types or {}, order)
        return trie

    @classmethod
    def from_export(cls, path: Path | str) -> Self:
        """Load an export directory, whose checksum is verified, or the output of `sidstream build`."""
        table = read_sids(Path(path))
        if table.codebook_sizes is None:
            raise InvalidInput(f"{path} does not state its codebook sizes; give the export directory")
        return cls.from_sids(table.item_ids, table.sids, table.codebook_sizes, table.attributes, table.attribute_schema)

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        return self._key_space.sizes

    @property
    def attribute_types(self) -> AttributeSchema:
        return dict(self._attributes.schema)

    def snapshot(self) -> TrieSnapshot:
        """Return the current state. It shares the base and copies only the delta."""
        self._raise_if_failed()
        with self._state_lock:
            return self._get_snapshot()

    def set_fatal_error(self, error: SidstreamError) -> None:
        """Make every later query raise `error`. A replica calls this when it can no longer update the trie."""
        self._fatal_error = error

    def within(self, subset: Subset) -> TrieSnapshot:
        """Return a snapshot of the live items in `subset`. The first call builds a bitmap, which is kept current."""
        if not isinstance(subset, Subset):
            raise InvalidInput(f"`within` takes a Subset, not {subset!r:.80}")
        return self.select_items([(subset, None)])[0]

    def filtered(
        self, requests: int, *, exclude: Exclude = None, within: Within = None, where: Where = None
    ) -> FilteredTrie:
        """Return the current state for a batch of `requests` requests, each with its own filters.

        Args:
            exclude: A list of item ids for each request.
            within: One subset for all requests, or one for each.
            where: One expression on the attributes for all requests, or one for each.
        """
        if requests < 1:
            raise InvalidInput(f"a batch needs at least one request, not {requests}")
        excluded_ids, subsets = normalize_batch_filters(requests, exclude, within)
        filters = list(zip(subsets, parse_batch_where(requests, where), strict=True))
        return FilteredTrie(self.select_items(filters), excluded_ids)

    def select_items(self, filters: Sequence[tuple[Subset | None, Expression | None]]) -> list[TrieSnapshot]:
        """Return a snapshot for each (subset, parsed `where`), all of one state. Equal filters share a snapshot."""
        self._raise_if_failed()
        member_sets = {member_set for subset, _ in filters if subset for member_set in subset.member_sets}
        for member_set in member_sets:
            if member_set not in self._member_bitmaps:
                self._register_member_set(member_set)
        expressions = {expression for _, expression in filters if expression}
        with self._column_lock if expressions else nullcontext():
            with self._state_lock:
                snapshot = self._get_snapshot()
                member_bitmaps = {member_set: self._member_bitmaps[member_set] for member_set in member_sets}
                pending_count = len(self._pending_values) if expressions else 0
            self._apply_pending_values(pending_count)
            where_bitmaps = {expression: self._attributes.evaluate_expression(expression) for expression in expressions}
        snapshots = {}
        for subset, expression in set(filters):
            bitmaps = [member_bitmaps[member_set] for member_set in subset.member_sets] if subset else []
            bitmaps += [where_bitmaps[expression]] if expression else []
            request_filter = RequestFilter(subset=subset, expression=expression)
            snapshots[subset, expression] = snapshot.restrict_rows(bitmaps, request_filter)
        return [snapshots[entry] for entry in filters]

    def __len__(self) -> int:
        return len(self.snapshot())

    def allowed(self, prefixes: ArrayLike) -> Mask:
        """For `prefixes` [batch, depth], return a mask [batch, codebook size] of the codes that lead to an item."""
        return self.snapshot().allowed(prefixes)

    def item(self, sid: SidLike) -> str | None:
        return self.snapshot().item(sid)

    def items_under(self, prefix: SidLike) -> list[str]:
        return self.snapshot().items_under(prefix)

    def add(self, item_id: str, sid: Sequence[int], attributes: Mapping[str, Any] | None = None) -> None:
        """Insert the item, replacing its previous SID if any. Idempotent.

        Args:
            attributes: The item's whole set of attributes. With None, a live item keeps the set that it has.

        Raises:
            InvalidInput: if `sid` is out of range or belongs to another item, or an attribute is invalid.
        """
        key = self._key_space.encode_prefix(sid)
        if key is None or len(sid) != len(self._key_space.sizes):
            raise _create_range_error(item_id, sid, self._key_space)
        if not isinstance(item_id, str):
            raise InvalidInput(f"item ids must be text, not {item_id!r}")
        values = None if attributes is None else validate_attributes(self._attributes.schema, attributes)
        with self._write_lock:
            owner = find_owner(key, self._base, self._added_ids, self._tombstones)
            if owner is None:
                self._set_key(item_id, key, values)
            elif owner != item_id:
                raise InvalidInput(f"{item_id!r} cannot have the SID {list(sid)}: {owner!r} has it")
            elif values is not None:
                self._set_values(item_id, values)

    def remove(self, item_id: str) -> None:
        """Delete the item and its attributes. An unknown id is ignored."""
        with self._write_lock:
            self._set_key(item_id, None, {})

    def declare_attributes(self, schema: AttributeSchema) -> None:
        """Add the new attributes of `schema`, unset for every item. Raise InvalidInput if it changes a type."""
        with self._write_lock, self._column_lock:
            self._attributes.declare_attributes(schema)

    def set_attributes(self, item_id: str, values: Mapping[str, Any]) -> None:
        """Replace the item's whole set of attributes. An unknown id is ignored.

        Raises:
            InvalidInput: if an attribute is not declared, or a value has the wrong type.
        """
        validated_values = validate_attributes(self._attributes.schema, values)
        with self._write_lock:
            self._set_values(item_id, validated_values)

    def get_attributes(self, item_id: str) -> AttributeValues | None:
        """Return the attributes that are set for the item, or None if it is not live."""
        self._raise_if_failed()
        with self._write_lock:
            row = self._find_row(item_id)
            return None if row is None else self._read_values(row)

    def refresh_membership(self, member_set: MemberSet, item_ids: set[str]) -> None:
        """Update the bitmap of `member_set`. A subset calls this after each change."""
        with self._write_lock:
            self._update_member_bitmap(member_set, item_ids)

    def _raise_if_failed(self) -> None:
        if self._fatal_error is not None:
            raise copy(self._fatal_error)

    def _set_base(self, base: SortedSids, attributes: AttributeTable, bitmaps: dict[MemberSet, Bitmap]) -> None:
        self._base = base
        self._capacity = _compute_capacity(base)
        self._merge_threshold = _compute_merge_threshold(base)
        self._attributes = attributes
        # A published bitmap changes only in the bit of a row that no snapshot has yet.
        self._member_bitmaps = WeakKeyDictionary(bitmaps)
        # The key of each row after the base's. A row is never reused, so a deleted item's stays here.
        self._delta_keys: list[int] = []
        self._added_ids: dict[int, str] = {}
        self._added_rows: dict[str, int] = {}
        self._tombstones: set[int] = set()
        self._snapshot: TrieSnapshot | None = None

    def _get_snapshot(self) -> TrieSnapshot:
        """The caller must hold `_state_lock`."""
        if self._snapshot is None:
            delta = self._added_ids.copy(), self._added_rows.copy(), self._tombstones.copy()
            self._snapshot = TrieSnapshot(self._base, self._capacity, *delta)
        return self._snapshot

    def _apply_pending_values(self, count: int) -> None:
        """The caller must hold `_column_lock`, unless `count` is 0."""
        for _ in range(count):
            self._attributes.set_values(*self._pending_values.popleft())

    def _register_member_set(self, member_set: MemberSet) -> None:
        with self._write_lock:
            if member_set not in self._member_bitmaps:
                # Register before reading the members, so that no update is missed.
                member_set.add_listener(self)
                self._update_member_bitmap(member_set, None)

    # The callers of the methods below must hold `_write_lock`.

    def _update_member_bitmap(self, member_set: MemberSet, changed_ids: set[str] | None) -> None:
        """Publish a new bitmap for `member_set`. With `changed_ids=None`, build it from all members."""
        with self._state_lock:
            snapshot = self._get_snapshot()
        member_ids = member_set.intersect_with(changed_ids)
        bitmap = create_bitmap(self._capacity, snapshot.find_rows(list(member_ids))[1])
        if changed_ids is not None:
            removed_rows = snapshot.find_rows(list(changed_ids - member_ids))[1]
            bitmap |= self._member_bitmaps[member_set] & ~create_bitmap(self._capacity, removed_rows)
        with self._state_lock:
            self._member_bitmaps[member_set] = bitmap

    def _find_row(self, item_id: str) -> int | None:
        if item_id in self._added_rows:
            return self._added_rows[item_id]
        row = self._base.find_item_row(item_id)
        return None if row in self._tombstones else row

    def _read_values(self, row: int) -> AttributeValues:
        with self._column_lock:
            self._apply_pending_values(len(self._pending_values))
            return self._attributes.get_values(row)

    def _set_values(self, item_id: str, values: AttributeValues) -> None:
        if self._attributes.schema and (row := self._find_row(item_id)) is not None:
            with self._state_lock:
                self._pending_values.append((row, values))
            self._flush_pending_values()

    def _flush_pending_values(self) -> None:
        """Write the queued attributes unless a reader holds the columns. Then the next reader or writer does."""
        if self._pending_values and self._column_lock.acquire(blocking=False):
            try:
                self._apply_pending_values(len(self._pending_values))
            finally:
                self._column_lock.release()

    def _set_key(self, item_id: str, key: int | None, values: AttributeValues | None) -> None:
        """Atomically move the item to a new row with `key`, or delete it if `key` is None."""
        base_count = len(self._base.keys)
        previous_row = self._find_row(item_id)
        if values is None and previous_row is not None:
            values = self._read_values(previous_row)
        with self._state_lock:
            if previous_row is not None and previous_row < base_count:
                self._tombstones.add(previous_row)
            elif previous_row is not None:
                del self._added_ids[self._delta_keys[self._added_rows.pop(item_id) - base_count]]
            if key is not None:
                self._added_rows[item_id] = row = base_count + len(self._delta_keys)
                self._added_ids[key] = item_id
                self._delta_keys.append(key)
                if values:
                    self._pending_values.append((row, values))
                # Iterating over an empty WeakKeyDictionary is slow.
                for member_set, bitmap in self._member_bitmaps.items() if self._member_bitmaps else ():
                    set_bit(bitmap, row, item_id in member_set.item_ids)
            self._snapshot = None
        self._flush_pending_values()
        if len(self._delta_keys) + len(self._tombstones) > self._merge_threshold:
            self._merge_delta()

    def _merge_delta(self) -> None:
        base = self._base
        added_ids = list(self._added_rows)
        sorted_hashes, hash_rows = base.get_hash_index()
        hashes = np.empty_like(sorted_hashes)
        hashes[hash_rows] = sorted_hashes
        hashes = np.concatenate([hashes, hash_item_ids(added_ids)])
        keys = np.concatenate([base.keys, np.fromiter(self._added_ids, self._key_space.dtype)])
        live_indices = np.delete(np.arange(len(keys)), np.fromiter(self._tombstones, np.intp))
        keys, order = sort_keys(keys[live_indices])
        live_indices = live_indices[order]
        item_ids = pa.concat_arrays([base.item_ids.to_arrow(), pa.array(added_ids, pa.large_string())])
        merged = SortedSids(self._key_space, keys, item_ids.take(live_indices), hashes[live_indices])
        capacity = _compute_capacity(merged)
        # Convert the indices in the concatenation to rows.
        rows = live_indices
        is_added = rows >= len(base.keys)
        rows[is_added] = np.fromiter(self._added_rows.values(), np.intp)[rows[is_added] - len(base.keys)]
        bitmaps = {
            member_set: create_bitmap(capacity, np.flatnonzero(get_bits(bitmap, rows)))
            for member_set, bitmap in self._member_bitmaps.items()
        }
        with self._column_lock:
            self._apply_pending_values(len(self._pending_values))
        # With the queue empty, nothing modifies the columns, so readers can continue during the copy.
        attributes = self._attributes.take_rows(rows, capacity)
        with self._column_lock, self._state_lock:
            self._set_base(merged, attributes, bitmaps)


def _compute_merge_threshold(base: SortedSids) -> int:
    return max(MIN_MERGE_THRESHOLD, int(MERGE_THRESHOLD_FRACTION * len(base.keys)))


def _compute_capacity(base: SortedSids) -> int:
    """Return a multiple of `WORD_BITS` above every row that can be in use before the next merge."""
    return ((len(base.keys) + _compute_merge_threshold(base) + 1) // WORD_BITS + 1) * WORD_BITS


def _create_range_error(item_id: str, sid: Sequence[int], key_space: KeySpace) -> InvalidInput:
    return InvalidInput(f"{item_id!r} has the SID {list(sid)}, which does not fit codebook sizes {key_space.sizes}")
