"""Encode a `BatchResult` as events of the SID topic."""

from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Codes, Ints
from sidstream.core.groups import NONE
from sidstream.core.index.catalog import BatchResult
from sidstream.core.index.id_table import StringArray
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.core.index.sid_assigner import ClusterSplit
from sidstream.serde import events

# With the longest ids, escaped, one event stays under the broker's default size limit.
_ITEMS_PER_SPLIT_EVENT = 250

_NEEDS_ESCAPE = np.isin(np.arange(256), [*range(32), *b'"\\'])
# The JSON text after a neighbor's id, indexed by its similarity in permille plus 1000.
_SIMILARITY_SUFFIXES = pa.array(
    [b'",' + events.encode_event(permille / 1000) for permille in range(-1000, 1001)], pa.string()
)
_EMPTY_STRING = pa.scalar("")
_PAIR_SEPARATOR = pa.scalar('],["')

# Key and value.
EncodedEvent = tuple[bytes | None, bytes]


def to_arrow_strings(strings: StringArray) -> pa.Array:
    """Wrap `strings` without copying its data, which must be under 2 GiB."""
    offsets = strings.offsets.astype(np.int32)
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(strings.data))


def encode_neighbor_lists(edges: KnnEdges, items: ItemTable) -> list[str]:
    """Return each row of `edges` as a JSON list of `[item_id, similarity]`, or "" if it has no neighbors.

    Events and Redis share these texts. They are built by string concatenation, since a Python object for each
    neighbor would take a sixth of the stream's time.
    """
    has_neighbor = edges.neighbor_rows != NONE
    item_ids = items.item_ids.take(edges.neighbor_rows[has_neighbor])
    if _NEEDS_ESCAPE[item_ids.data].any():
        item_ids = StringArray.from_strings(
            [events.encode_event(item_id).decode()[1:-1] for item_id in item_ids.tolist()]
        )
    pairs = pc.binary_join_element_wise(
        to_arrow_strings(item_ids),
        _SIMILARITY_SUFFIXES.take(edges.similarities_permille[has_neighbor] + 1000),
        _EMPTY_STRING,
    )
    offsets = np.concatenate([[0], has_neighbor.sum(axis=1).cumsum()], dtype=np.int32)
    joined = pc.binary_join(pa.ListArray.from_arrays(offsets, pairs), _PAIR_SEPARATOR)
    return [text and f'[["{text}]]' for text in joined.to_pylist()]


def encode_batch_events(
    result: BatchResult,
    items: ItemTable,
    last_seq: int,
    neighbor_lists: list[str],
    attribute_texts: Mapping[str, str] | None = None,
) -> list[EncodedEvent]:
    """Encode the deletes, then the assignments, with each split after the assignment that caused it.

    Args:
        result: The batch's changes.
        items: Maps the rows of a split to item ids.
        last_seq: The `seq` that precedes the first event.
        neighbor_lists: One text from `encode_neighbor_lists` for each assignment.
        attribute_texts: By item id, the `encode_attributes` text of each assigned item that has attributes.
    """
    seqs = count(last_seq + 1)
    no_neighbors = [""] * len(result.deleted_indices)
    encoded = list(
        _encode_item_events(events.Deleted, result, result.deleted_indices, result.deleted_sids, seqs, no_neighbors, {})
    )
    assignments = _encode_item_events(
        events.Assigned,
        result,
        result.assigned_indices,
        result.assigned_sids,
        seqs,
        neighbor_lists,
        attribute_texts or {},
    )
    splits = [(version_id, split) for version_id, changes in result.versions.items() for split in changes.splits]
    encoded_count = 0
    for version_id, split in sorted(splits, key=lambda pair: pair[1].insert_count):
        encoded += islice(assignments, split.insert_count - encoded_count)
        encoded += _encode_split_events(version_id, split, items.get_item_ids(split.rows), seqs)
        encoded_count = split.insert_count
    encoded += assignments
    return encoded


def encode_attributes_event(seq: int, item_id: str, text: str, source: tuple[int, int]) -> EncodedEvent:
    """`text` is the item's whole new set, from `encode_attributes`."""
    attributes: Any = msgspec.Raw(text or "{}")
    return item_id.encode(), events.encode_event(events.AttributesChanged(seq, item_id, attributes, source))


def _encode_item_events(
    event_type: type[events.Assigned | events.Deleted],
    result: BatchResult,
    batch_indices: Ints,
    sids: dict[int, Codes],
    seqs: Iterator[int],
    neighbor_lists: list[str],
    attribute_texts: Mapping[str, str],
) -> Iterator[EncodedEvent]:
    batch = result.batch
    version_ids = list(sids)
    sources = zip(batch.partitions[batch_indices].tolist(), batch.offsets[batch_indices].tolist(), strict=True)
    sids_by_item = zip(*(codes.tolist() for codes in sids.values()), strict=True)
    for batch_index, item_sids, source, text in zip(
        batch_indices.tolist(), sids_by_item, sources, neighbor_lists, strict=True
    ):
        item_id = batch.item_ids[batch_index]
        event: Any = event_type(next(seqs), item_id, dict(zip(version_ids, item_sids)), source)  # noqa: B905 (hot path)
        if text:
            event.neighbours = msgspec.Raw(text)
        if item_id in attribute_texts:
            event.attributes = msgspec.Raw(attribute_texts[item_id])
        yield item_id.encode(), events.encode_event(event)


def _encode_split_events(
    version_id: int, split: ClusterSplit, item_ids: list[str], seqs: Iterator[int]
) -> Iterator[EncodedEvent]:
    for start in range(0, len(item_ids), _ITEMS_PER_SPLIT_EVENT):
        chunk = item_ids[start : start + _ITEMS_PER_SPLIT_EVENT]
        event = events.Split(next(seqs), version_id, tuple(split.source), tuple(split.target), chunk)
        yield None, events.encode_event(event)
    if split.reissued_sids is not None:
        for item_id, old_sid, new_sid in zip(item_ids, *(sids.tolist() for sids in split.reissued_sids), strict=True):
            yield item_id.encode(), events.encode_event(events.Moved(next(seqs), version_id, item_id, old_sid, new_sid))
