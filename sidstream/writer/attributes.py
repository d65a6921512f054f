"""The attributes of an index in memory, and the conflict rule for them.

Each attribute of an item has its own stamp, apart from the embedding's. So records in different partitions compete
only for the attributes that both name.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from sidstream.core.groups import NONE
from sidstream.core.index.conflict_resolver import ConflictResolver
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.stamps import NO_STAMP, NOT_SYNC, Stamp, resolve_record
from sidstream.serde.attributes import AttributeValues, decode_attributes, encode_attributes
from sidstream.storage.snapshot import Snapshot

# A record's partition and offset.
Source = tuple[int, int]
# A record's timestamp, partition and `as_of`.
_RecordTime = tuple[int, int, int]


class AttributeStamps(msgspec.Struct, array_like=True, gc=False):
    """The conflict state of one item's attributes. It is stored as a MessagePack array."""

    by_name: dict[str, Stamp] = {}
    # The stamp of every other attribute: that of the item's last delete.
    default: Stamp = NO_STAMP
    # Set by a repair, for the replay: by partition, the offset of the last record that the values already include.
    applied_offsets: dict[int, int] = {}


_encode_stamps = msgspec.msgpack.Encoder().encode
_decode_stamps = msgspec.msgpack.Decoder(AttributeStamps).decode


class StoredAttributes(NamedTuple):
    """One item's record of the attributes table."""

    # From `encode_attributes`. Empty for a deleted item.
    text: str = ""
    encoded_stamps: bytes = b""

    @classmethod
    def from_stamps(cls, text: str, stamps: AttributeStamps) -> StoredAttributes:
        is_empty = not stamps.by_name and stamps.default == NO_STAMP and not stamps.applied_offsets
        return cls(text, b"" if is_empty else _encode_stamps(stamps))

    def decode_stamps(self) -> AttributeStamps:
        return _decode_stamps(self.encoded_stamps) if self.encoded_stamps else AttributeStamps()


_EMPTY = StoredAttributes()


class AttributeTable:
    """The attributes of `snapshot` by row. It takes no memory in an index that declares none."""

    def __init__(self, snapshot: Snapshot) -> None:
        has_schema = bool(snapshot.attribute_schema)
        self._texts: list[str] = snapshot.read_attribute_column("values").tolist() if has_schema else []
        self._stamps: list[bytes] = snapshot.read_attribute_column("stamps").tolist() if has_schema else []

    def __getitem__(self, row: int) -> StoredAttributes:
        """A row that has no record, or NONE, gives empty attributes."""
        return StoredAttributes(self._texts[row], self._stamps[row]) if NONE < row < len(self._texts) else _EMPTY

    def __setitem__(self, row: int, record: StoredAttributes) -> None:
        if (missing_count := row + 1 - len(self._texts)) > 0:
            self._texts += [""] * missing_count
            self._stamps += [b""] * missing_count
        self._texts[row], self._stamps[row] = record


class AttributeChange(NamedTuple):
    """An item's whole set after the record at `source`."""

    item_id: str
    text: str
    source: Source


@dataclass
class AttributeUpdates:
    """What one commit changes. A step index refers to the steps of `split_into_steps`."""

    records: dict[str, StoredAttributes] = field(default_factory=dict)
    # By step index: the attributes of each item that the step adds, if it has any.
    initial_texts: defaultdict[int, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    # By step index: the changes whose events precede the step. The last index may equal the step count.
    changes: defaultdict[int, list[AttributeChange]] = field(default_factory=lambda: defaultdict(list))

    def __bool__(self) -> bool:
        return bool(self.records or self.changes)

    @property
    def change_count(self) -> int:
        return sum(map(len, self.changes.values()))

    @property
    def byte_count(self) -> int:
        """The approximate size that the updates add to a commit. A record's text goes to Redis and to the log."""
        return (
            sum(2 * len(text.encode()) + len(stamps) for text, stamps in self.records.values())
            + sum(len(text.encode()) for texts in self.initial_texts.values() for text in texts.values())
            + sum(len(change.text.encode()) for changes in self.changes.values() for change in changes)
        )


@dataclass(slots=True)
class ItemAttributes:
    """One item's attributes after the records so far."""

    stored: StoredAttributes
    text: str
    stamps: AttributeStamps
    # The last record that changed `text`.
    source: Source = (0, 0)

    def apply_patch(self, patch: AttributeValues, record_time: _RecordTime) -> None:
        """Set each attribute of `patch` for which the record is the newest. None unsets."""
        values = decode_attributes(self.text)
        by_name = self.stamps.by_name
        for name, value in patch.items():
            applies, by_name[name] = _resolve_stamp(by_name.get(name, self.stamps.default), record_time)
            if applies and value is None:
                values.pop(name, None)
            elif applies:
                values[name] = value
        self.text = encode_attributes(values)

    def unset_older(self, record_time: _RecordTime) -> None:
        """Unset every attribute that is older than a delete."""
        self.apply_patch(dict.fromkeys([*self.stamps.by_name, *decode_attributes(self.text)]), record_time)
        self.stamps.default = _resolve_stamp(self.stamps.default, record_time)[1]


class AttributeResolver:
    """Tracks what a sequence of records would do to the attributes in `table`, without changing it.

    Args:
        is_replay: The partitions may be read in another order than before. So a delete unsets only older values.
    """

    def __init__(self, items: ItemTable, table: AttributeTable, is_replay: bool = False) -> None:
        self._items = items
        self._table = table
        self._is_replay = is_replay
        self._item_resolver = ConflictResolver(items)
        self.states: dict[str, ItemAttributes] = {}

    def load_states(self, item_ids: list[str]) -> None:
        """Add to `states` the stored state of each of `item_ids` that is missing from it."""
        missing_ids = [item_id for item_id in item_ids if item_id not in self.states]
        for item_id, row in zip(missing_ids, self._items.find_rows(missing_ids).tolist(), strict=True):
            stored = self._table[row]
            self.states[item_id] = ItemAttributes(stored, stored.text, stored.decode_stamps())

    def resolve_batch(self, batch: EventBatch) -> Iterator[tuple[bool, AttributeChange]]:
        """Yield `(is_transition, change)` for each record that adds or deletes its item, or changes a value."""
        self.load_states(batch.item_ids)
        self._item_resolver.load_states(batch.item_ids)
        item_states = {item_id: self._item_resolver.states[item_id] for item_id in batch.item_ids}
        outcomes = {outcome[0]: outcome for outcome in self._item_resolver.resolve_batch(batch)}
        columns = (batch.attributes, batch.is_delete, batch.offsets, batch.timestamps, batch.partitions, batch.as_of)
        records = zip(batch.item_ids, *(column.tolist() for column in columns), strict=True)
        for index, (item_id, patch, is_delete, offset, timestamp, partition, as_of) in enumerate(records):
            was_live, old_stamp = item_states[item_id]
            _, _, is_transition, stamp = outcomes.get(index, (index, False, False, old_stamp))
            item_states[item_id] = (was_live != is_transition, stamp)
            if not was_live and not is_transition:
                continue
            state = self.states[item_id]
            old_text = state.text
            if is_delete and is_transition and not self._is_replay:
                state.text = ""
                state.stamps = AttributeStamps()
            elif is_delete and (is_transition or as_of == NOT_SYNC):
                # A delete that lost to a newer add still ends the values from before it, as if it had been read first.
                state.unset_older((timestamp, partition, as_of))
            elif is_transition:
                state.stamps.default = old_stamp
            if patch and not is_delete:
                state.apply_patch(patch, (timestamp, partition, as_of))
            if state.text != old_text:
                state.source = (partition, offset)
            if is_transition or state.text != old_text:
                yield is_transition, AttributeChange(item_id, state.text, (partition, offset))


def resolve_attributes(items: ItemTable, table: AttributeTable, batch: EventBatch) -> AttributeUpdates:
    """Return the updates of `batch`, with one event for each record that changes a value. Nothing is changed yet."""
    resolver = AttributeResolver(items, table)
    updates = AttributeUpdates()
    # An item's nth add or delete is in step n.
    step_indices: dict[str, int] = {}
    for is_transition, change in resolver.resolve_batch(batch):
        step_index = step_indices.get(change.item_id, 0)
        if not is_transition:
            updates.changes[step_index].append(change)
            continue
        step_indices[change.item_id] = step_index + 1
        if change.text:
            updates.initial_texts[step_index][change.item_id] = change.text
    for item_id, state in resolver.states.items():
        state.stamps.applied_offsets = {}
        if (record := StoredAttributes.from_stamps(state.text, state.stamps)) != state.stored:
            updates.records[item_id] = record
    return updates


def _resolve_stamp(stamp: Stamp, record_time: _RecordTime) -> tuple[bool, Stamp]:
    timestamp, partition, as_of = record_time
    return resolve_record(stamp, True, timestamp, partition, False, False, as_of)
