"""Replay, after a repair, the input records whose commits Redis has lost.

The SIDs are already recovered. Each item's last applied record restores its vector, and takes effect if its
event was never published. Applying an item's earlier records too would publish their events twice.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import batched

import numpy as np

from sidstream.core.index.conflict_resolver import ConflictResolver, Step
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.stamps import STAMP_DTYPE, Stamp
from sidstream.serde.decoder import Rejection

DecodedBatch = tuple[EventBatch, list[Rejection]]
ResolvedStep = tuple[Step, list[Rejection]]
# A record's partition and offset.
_Source = tuple[int, int]


def resolve_replay(
    read_batches: Callable[[], Iterator[DecodedBatch]], items: ItemTable, applied_until: Mapping[int, int]
) -> Iterator[ResolvedStep | None]:
    """Yield the steps that bring `items` to the state after all the records that `read_batches` yields.

    It reads twice, and so never holds more than a batch of vectors. It yields None during the first pass.

    Args:
        applied_until: By partition, the offset before which every record has had its events.
    """
    resolver = ConflictResolver(items)
    # Item id -> its last applied upsert, with the resulting stamp; and its last applied delete.
    upserts: dict[str, tuple[_Source, Stamp]] = {}
    deletes: dict[str, _Source] = {}
    restamped_ids: dict[str, None] = {}
    batch_size = 1
    dimension = 0
    for batch, _ in read_batches():
        batch_size = max(batch_size, len(batch))
        dimension = batch.vectors.shape[1]
        sources = _get_sources(batch)
        for index, applies, _, stamp in resolver.resolve_batch(batch):
            item_id = batch.item_ids[index]
            if not applies:
                restamped_ids[item_id] = None
            elif batch.is_delete[index]:
                deletes[item_id] = sources[index]
            else:
                upserts[item_id] = (sources[index], stamp)
                deletes.pop(item_id, None)
        yield None

    # An item that was added and deleted, with neither event published, has yet to get its SID. But after a restore
    # from Redis, an item also has no row if every version that held it is retired.
    deleted_ids = list(deletes)
    for item_id, row in zip(deleted_ids, items.find_rows(deleted_ids).tolist(), strict=True):
        if item_id in upserts:
            partition, offset = upserts[item_id][0]
            if row >= 0 or offset < applied_until.get(partition, 0):
                del upserts[item_id]
    for batch, rejections in read_batches():
        outcomes = []
        for index, (item_id, source) in enumerate(zip(batch.item_ids, _get_sources(batch), strict=True)):
            if (upsert := upserts.get(item_id)) and upsert[0] == source:
                stamp = upsert[1] if item_id in deletes else resolver.states[item_id][1]
                outcomes.append((index, True, False, stamp))
        yield Step.from_outcomes(batch, outcomes), rejections

    remaining_ids = deleted_ids + [
        item_id for item_id in restamped_ids if item_id not in upserts and item_id not in deletes
    ]
    for item_ids in batched(remaining_ids, batch_size, strict=False):
        partitions, offsets = np.array([deletes.get(item_id, (0, 0)) for item_id in item_ids], np.int64).T
        stamps = np.array([resolver.states[item_id][1] for item_id in item_ids], STAMP_DTYPE)
        is_deleted = np.array([item_id in deletes for item_id in item_ids])
        vectors = np.zeros((len(item_ids), dimension), np.float16)
        batch = EventBatch(list(item_ids), vectors, is_deleted, partitions, offsets, stamps["timestamp"])
        yield Step(batch, stamps, is_deleted), []


def _get_sources(batch: EventBatch) -> list[_Source]:
    return list(zip(batch.partitions.tolist(), batch.offsets.tolist(), strict=True))
