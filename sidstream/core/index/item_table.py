"""The item table, and the batches of input events that change it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints, Mask, ensure_capacity
from sidstream.core.groups import NONE
from sidstream.core.index.id_table import IdTable, StringArray
from sidstream.core.index.stamps import NO_STAMP, Stamps, create_empty_stamps
from sidstream.core.index.stamps import NOT_SYNC as NOT_SYNC
from sidstream.core.index.tombstones import Tombstones
from sidstream.core.index.vector_store import Float16Vectors


@dataclass(frozen=True)
class EventBatch:
    """Valid input events in columnar form, in offset order within each partition. A delete's vector is zero."""

    item_ids: list[str]
    vectors: Float16Vectors
    is_delete: Mask
    partitions: Ints
    offsets: Ints
    timestamps: Ints
    # True for `op: "update"`, which never inserts an item. Default: all false.
    is_update: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))
    # For a sync record, the start of its dump in Unix milliseconds. Default: NOT_SYNC.
    as_of: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    # The attributes that each record names, as a dict in which None unsets, or None. Default: all None.
    attributes: NDArray[np.object_] = field(default_factory=lambda: np.zeros(0, object))
    # True for an update that has attributes and no embedding. Its vector is zero. Default: all false.
    is_attribute_only: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))

    def __post_init__(self) -> None:
        if not len(self.is_update):
            object.__setattr__(self, "is_update", np.zeros(len(self), np.bool_))
        if not len(self.as_of):
            object.__setattr__(self, "as_of", np.full(len(self), NOT_SYNC, np.int64))
        if not len(self.attributes):
            object.__setattr__(self, "attributes", np.full(len(self), None, object))
        if not len(self.is_attribute_only):
            object.__setattr__(self, "is_attribute_only", np.zeros(len(self), np.bool_))

    @classmethod
    def from_batches(cls, batches: Sequence[EventBatch]) -> EventBatch:
        """Concatenate one or more `batches`."""
        columns = zip(*(batch._columns for batch in batches), strict=True)
        return cls([item_id for batch in batches for item_id in batch.item_ids], *map(np.concatenate, columns))

    @property
    def _columns(self) -> tuple[Any, ...]:
        return tuple(getattr(self, column.name) for column in fields(self)[1:])

    def __len__(self) -> int:
        return len(self.item_ids)

    def __getitem__(self, indices: Ints) -> EventBatch:
        item_ids = [self.item_ids[index] for index in indices.tolist()]
        return EventBatch(item_ids, *(column[indices] for column in self._columns))


class ItemTable:
    """One permanent row per id ever inserted. A deleted item keeps its row, its SIDs and its stamp.

    The arrays are indexed by row, and may have spare capacity beyond `len(self)`.
    """

    def __init__(self, item_ids: StringArray, is_live: Mask, stamps: Stamps, changed_at: Ints) -> None:
        self.item_ids = IdTable(item_ids)
        self.is_live = is_live
        self.stamps = stamps
        # The index's change counter at the row's last insert, delete, or change of cluster through a new vector.
        self.changed_at = changed_at
        self.tombstones = Tombstones()

    @classmethod
    def from_ids(cls, item_ids: list[str] | StringArray) -> Self:
        """Create live items with empty stamps, which any event overrides."""
        strings = item_ids if isinstance(item_ids, StringArray) else StringArray.from_strings(item_ids)
        count = len(strings.offsets) - 1
        return cls(strings, np.ones(count, np.bool_), create_empty_stamps(count), np.zeros(count, np.int64))

    @property
    def partition(self) -> Ints:
        """A writable view of each row's last partition."""
        return self.stamps["partition"]

    @property
    def timestamp(self) -> Ints:
        """A writable view of each row's last timestamp."""
        return self.stamps["timestamp"]

    def __len__(self) -> int:
        return len(self.item_ids)

    def get_item_ids(self, rows: Ints) -> list[str]:
        return self.item_ids.take(rows).tolist()

    def get_live_rows(self) -> Ints:
        return np.flatnonzero(self.is_live)

    def find_rows(self, item_ids: list[str]) -> Ints:
        """Return each id's row, or NONE."""
        return self.item_ids.find_rows(StringArray.from_strings(item_ids))

    def find_row(self, item_id: str) -> int | None:
        row = self.find_rows([item_id]).item()
        return None if row == NONE else row

    def append(self, item_ids: list[str]) -> Ints:
        """Allocate and return rows for distinct new `item_ids`. The rows are not live yet."""
        start = len(self)
        stop = start + len(item_ids)
        self.item_ids.append(StringArray.from_strings(item_ids))
        self.is_live = ensure_capacity(self.is_live, stop)
        self.changed_at = ensure_capacity(self.changed_at, stop)
        self.stamps = ensure_capacity(self.stamps, stop)
        self.stamps[start:stop] = NO_STAMP
        return np.arange(start, stop)
