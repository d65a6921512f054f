"""Add attributes to the replay of `replay.py`.

A repair has recovered the published values, and which records they include. Those records restore only the stamps.
The others then apply as usual, and each item's net change is published once.
"""

from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np
from msgspec.structs import replace

from sidstream.core.arrays import Mask
from sidstream.core.groups import NONE
from sidstream.core.index.conflict_resolver import Step
from sidstream.core.index.item_table import ItemTable
from sidstream.serde.decoder import Rejection
from sidstream.storage.model import ConsumerOffsets
from sidstream.storage.redis_commands import MAX_ATTRIBUTE_BYTES_PER_WRITE, split_by_size
from sidstream.writer.attributes import (
    AttributeChange,
    AttributeResolver,
    AttributeTable,
    AttributeUpdates,
    ItemAttributes,
    StoredAttributes,
)
from sidstream.writer.stream.replay import DecodedBatch, resolve_replay

ReplayCommit = tuple[Step, list[Rejection], AttributeUpdates]

# An allowance for the stamps and the rest of an event. It also bounds the number of items in a commit.
_OVERHEAD_BYTES = 512


def resolve_attribute_replay(
    read_batches: Callable[[], Iterator[DecodedBatch]],
    items: ItemTable,
    table: AttributeTable,
    offsets: ConsumerOffsets,
) -> Iterator[ReplayCommit | None]:
    """Yield the steps of `resolve_replay` with their attribute updates, and then the remaining updates.

    The caller commits each before it requests the next. It yields None while it only reads.

    Args:
        offsets: Their `replay_until` is where `read_batches` ends.
    """
    resolver = AttributeResolver(items, table, is_replay=True)
    states = resolver.states
    for selects_applied in (True, False):
        for state in states.values():
            state.text = state.stored.text
        for batch, _ in read_batches():
            resolver.load_states(batch.item_ids)
            applied_offsets = [
                states[item_id].stamps.applied_offsets.get(partition, -1)
                for item_id, partition in zip(batch.item_ids, batch.partitions.tolist(), strict=True)
            ]
            is_applied = batch.offsets <= np.array(applied_offsets, np.int64)
            list(resolver.resolve_batch(batch[np.flatnonzero(is_applied == selects_applied)]))
            yield None

    def build_record(state: ItemAttributes) -> StoredAttributes:
        # If the replay restarts, it must not apply this item's records again.
        last_offsets = {partition: offset - 1 for partition, offset in offsets.replay_until.items()}
        return StoredAttributes.from_stamps(state.text, replace(state.stamps, applied_offsets=last_offsets))

    def split_item_ids(item_ids: list[str]) -> Iterator[slice]:
        sizes = [3 * len((item_id + states[item_id].text).encode()) + _OVERHEAD_BYTES for item_id in item_ids]
        return split_by_size(sizes, MAX_ATTRIBUTE_BYTES_PER_WRITE)

    empty_step = None
    committed_ids = set()
    for resolved in resolve_replay(read_batches, items, offsets.applied_until):
        if resolved is None:
            yield None
            continue
        whole_step, rejections = resolved
        empty_step = whole_step[np.arange(0)]
        for span in split_item_ids(whole_step.item_ids):
            step = whole_step[np.arange(span.start, span.stop)]
            updates = AttributeUpdates()
            is_transition = step.applies & (_get_live_mask(items, step.item_ids) == step.batch.is_delete)
            for item_id, is_delete in compress(zip(step.item_ids, step.batch.is_delete, strict=True), is_transition):
                updates.records[item_id] = StoredAttributes() if is_delete else build_record(states[item_id])
                committed_ids.add(item_id)
                if text := updates.records[item_id].text:
                    updates.initial_texts[0][item_id] = text
            yield step, rejections if span.start == 0 else [], updates

    item_ids = [item_id for item_id in states if item_id not in committed_ids]
    item_ids = list(compress(item_ids, _get_live_mask(items, item_ids)))
    if empty_step is None:
        return
    for span in split_item_ids(item_ids):
        updates = AttributeUpdates()
        for item_id in item_ids[span]:
            state = states[item_id]
            updates.records[item_id] = build_record(state)
            if state.text != state.stored.text:
                updates.changes[0].append(AttributeChange(item_id, state.text, state.source))
        yield empty_step, [], updates


def _get_live_mask(items: ItemTable, item_ids: list[str]) -> Mask:
    rows = items.find_rows(item_ids)
    is_live = rows != NONE
    is_live[is_live] = items.is_live[rows[is_live]]
    return is_live
