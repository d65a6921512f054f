"""Apply the conflict rule to batches, with the same result as one record at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from sidstream.core.arrays import Ints, Mask
from sidstream.core.groups import NONE
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.stamps import (
    NOT_SYNC,
    STAMP_DTYPE,
    RecordKind,
    Stamp,
    Stamps,
    create_empty_stamps,
    resolve_record,
)

# The record's index in its batch, whether it applies, whether it adds or deletes its item, and the new stamp.
Outcome = tuple[int, bool, bool, Stamp]


@dataclass(frozen=True)
class Step:
    """Records for distinct items, on which the conflict rule has decided. All fields have one length."""

    batch: EventBatch
    # Each item's stamp after this step.
    stamps: Stamps
    # False for a record that lost, and changes only its item's stamp.
    applies: Mask

    @classmethod
    def from_outcomes(cls, batch: EventBatch, outcomes: list[Outcome]) -> Self:
        """Select the records of `batch` that `outcomes` refer to, in their order in `batch`."""
        indices, applies, _, stamps = zip(*sorted(outcomes), strict=True) if outcomes else ((), (), (), ())
        return cls(
            batch if len(indices) == len(batch) else batch[np.array(indices, np.int64)],
            np.array(list(stamps), STAMP_DTYPE),
            np.array(applies, np.bool_),
        )

    @property
    def item_ids(self) -> list[str]:
        return self.batch.item_ids

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, indices: Ints) -> Step:
        return Step(self.batch[indices], self.stamps[indices], self.applies[indices])


class ConflictResolver:
    """Tracks what a sequence of records would do to `items`, without changing them."""

    def __init__(self, items: ItemTable) -> None:
        self._items = items
        # Item id -> whether it is live, and its stamp, after the records so far.
        self.states: dict[str, tuple[bool, Stamp]] = {}

    def load_states(self, item_ids: list[str]) -> None:
        """Add to `states` the stored state of each of `item_ids` that is missing from it."""
        states = self.states
        missing_ids = [item_id for item_id in item_ids if item_id not in states]
        is_live, stamps = _get_states(self._items, missing_ids)
        states.update(zip(missing_ids, zip(is_live.tolist(), stamps.tolist(), strict=True), strict=True))

    def resolve_batch(self, batch: EventBatch) -> Iterator[Outcome]:
        """Yield an outcome for each record that applies or changes a stamp. Vectors are not read.

        An attribute-only record has no outcome: attributes have their own stamps, so it competes with no embedding.
        """
        self.load_states(batch.item_ids)
        states = self.states
        columns = (batch.timestamps, batch.partitions, batch.is_delete, batch.is_update, batch.as_of)
        records = zip(*(column.tolist() for column in columns), strict=True)
        indexed_records = enumerate(zip(batch.item_ids, records, strict=True))
        for index, (item_id, record) in compress(indexed_records, (~batch.is_attribute_only).tolist()):
            was_live, old_stamp = states[item_id]
            applies, stamp = resolve_record(old_stamp, was_live, *record)
            if applies or stamp != old_stamp:
                is_live = not record[2] if applies else was_live
                states[item_id] = (is_live, stamp)
                yield index, applies, is_live != was_live, stamp


def split_into_steps(items: ItemTable, batch: EventBatch, net_effect: bool = False) -> list[Step]:
    """Decide which records of `batch` apply, and group them into one or more steps, to be applied in order.

    Every record that adds or deletes an item is kept, so the SIDs and events do not depend on where a batch
    ends. Of consecutive new vectors for one item, only the last is kept.

    Args:
        items: the state before `batch`. It is not changed.
        batch: the records, in the order in which they were read.
        net_effect: keep only each item's last applied record, which gives exactly one step.
    """
    if (step := _get_conflict_free_step(items, batch)) is not None:
        return [step]
    outcomes_by_item: dict[str, list[Outcome]] = {}
    for outcome in ConflictResolver(items).resolve_batch(batch):
        index, applies, is_transition, stamp = outcome
        if (outcomes := outcomes_by_item.get(item_id := batch.item_ids[index])) is None:
            outcomes_by_item[item_id] = [outcome]
        elif not applies or (not is_transition and batch.is_delete[index] and outcomes[-1][1]):
            outcomes[-1] = (*outcomes[-1][:3], stamp)
        elif outcomes[-1][2] and not net_effect:
            outcomes.append(outcome)
        else:
            outcomes[-1] = outcome
    step_count = max(map(len, outcomes_by_item.values()), default=1)
    outcomes_by_step: list[list[Outcome]] = [[] for _ in range(step_count)]
    for outcomes in outcomes_by_item.values():
        for step_index, outcome in enumerate(outcomes):
            outcomes_by_step[step_index].append(outcome)
    return [Step.from_outcomes(batch, outcomes) for outcomes in outcomes_by_step]


def _get_conflict_free_step(items: ItemTable, batch: EventBatch) -> Step | None:
    """Return all of `batch` as one step if it has only upserts and deletes, each the newest of a distinct item."""
    if batch.is_update.any() or (batch.as_of != NOT_SYNC).any() or len(set(batch.item_ids)) < len(batch):
        return None
    is_late = bool((batch.timestamps <= items.tombstones.newest_timestamp).any())
    _, stamps = _get_states(items, batch.item_ids, with_tombstones=is_late)
    if (batch.timestamps <= np.maximum(stamps["timestamp"], stamps["event_timestamp"])).any():
        return None
    stamps["timestamp"] = batch.timestamps
    stamps["partition"] = batch.partitions
    stamps["kind"] = RecordKind.EVENT
    stamps["event_timestamp"] = batch.timestamps
    return Step(batch, stamps, np.ones(len(batch), np.bool_))


def _get_states(items: ItemTable, item_ids: list[str], with_tombstones: bool = True) -> tuple[Mask, Stamps]:
    """Return whether each of `item_ids` is live, and its stamp."""
    rows = items.find_rows(item_ids)
    has_row = rows != NONE
    is_live = np.zeros(len(item_ids), np.bool_)
    is_live[has_row] = items.is_live[rows[has_row]]
    stamps = create_empty_stamps(len(item_ids))
    stamps[has_row] = items.stamps[rows[has_row]]
    if with_tombstones and len(items.tombstones):
        stamps[~has_row] = items.tombstones.get_stamps(list(compress(item_ids, (~has_row).tolist())))
    return is_live, stamps
