"""Grouping of unordered interactions into per-user sequences.

Users are identified by 64-bit fingerprints, since grouping by string would hold every user id in memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidstream.core.arrays import Ints, Mask
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.index.id_table import IdTable, StringArray
from sidstream.core.kernels.hash_table import hash_strings
from sidstream.core.kernels.jit import njit
from sidstream.core.threads import map_parallel

Fingerprints = NDArray[np.uint64]
Times = NDArray[np.float64]

# Users are hash-partitioned into buckets that each fit the CPU cache.
_BUCKET_COUNT = 128
# Small batches are coalesced up to this size, since each costs one slice per bucket.
_BATCH_ROWS = 1 << 19
# A constant, because the fingerprints determine the order of the users.
_FINGERPRINT_SEED = np.uint64(0xCBF29CE484222325)


def compute_fingerprints(texts: pa.Array) -> Fingerprints:
    """Return a 64-bit hash of each string, or 0 for a null or empty one."""
    return hash_strings(*view_texts(texts), _FINGERPRINT_SEED)


def view_texts(array: pa.Array) -> StringArray:
    """Return the buffers of a string array, with nulls as empty strings."""
    array = array.fill_null("").cast(pa.large_string())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return StringArray(bounds, np.frombuffer(data or b"", np.uint8))


class ItemIndex:
    """An `IdTable` for Arrow arrays. `pc.index_in` would build its hash table again for each batch."""

    def __init__(self, item_ids: pa.Array) -> None:
        self._table = IdTable(view_texts(item_ids))

    def find_rows(self, item_ids: pa.Array) -> Ints:
        """Return each id's row, or NONE."""
        return self._table.find_rows(view_texts(item_ids)).astype(np.int32)


class SequenceBuilder:
    """Accumulates interactions, and sorts them stably by user and time."""

    def __init__(self) -> None:
        self._batches: list[tuple[Ints, Sequence[NDArray[Any]]]] = []
        self._pending: list[tuple[Fingerprints, Ints, Times, Mask]] = []
        self._pending_row_count = 0

    def add_batch(self, users: Fingerprints, items: Ints, times: Times, keep_mask: Mask) -> None:
        self._pending.append((users, items, times, keep_mask))
        self._pending_row_count += len(users)
        if self._pending_row_count >= _BATCH_ROWS:
            self._flush_pending()

    def _flush_pending(self) -> None:
        if self._pending:
            offsets, *columns = _partition_by_bucket(*map(np.concatenate, zip(*self._pending, strict=True)))
            self._batches.append((offsets, columns))
        self._pending = []
        self._pending_row_count = 0

    def build_interactions(self) -> Interactions:
        def sort_bucket(bucket: int) -> tuple[Ints, Ints]:
            users, items, times = (
                np.concatenate([columns[index][offsets[bucket] : offsets[bucket + 1]] for offsets, columns in batches])
                for index in range(3)
            )
            encoded = pc.dictionary_encode(users)
            order, offsets = _argsort_labels(encoded.indices.to_numpy(), len(encoded.dictionary))
            _sort_by_time(order, offsets, times)
            return items[order], np.diff(offsets)

        self._flush_pending()
        batches = self._batches
        self._batches = []
        if not batches:
            return Interactions.from_sequences([])
        return Interactions(*map(np.concatenate, zip(*map_parallel(sort_bucket, range(_BUCKET_COUNT)), strict=True)))


@njit(cache=True, nogil=True)
def _partition_by_bucket(
    users: Fingerprints, items: Ints, times: Times, keep_mask: Mask
) -> tuple[Ints, Fingerprints, Ints, Times]:
    """Return the bucket offsets [buckets + 1], and the rows in `keep_mask` ordered by bucket."""
    offsets = np.zeros(_BUCKET_COUNT + 1, np.int64)
    for row, user in enumerate(users):
        offsets[np.int64(user % np.uint64(_BUCKET_COUNT)) + 1] += keep_mask[row]
    offsets = np.cumsum(offsets)
    next_offsets = offsets.copy()
    row_count = offsets[-1]
    new_users = np.empty(row_count, np.uint64)
    new_items = np.empty(row_count, items.dtype)
    new_times = np.empty(row_count)
    for row, user in enumerate(users):
        if keep_mask[row]:
            bucket = user % np.uint64(_BUCKET_COUNT)
            offset = next_offsets[bucket]
            new_users[offset] = user
            new_items[offset] = items[row]
            new_times[offset] = times[row]
            next_offsets[bucket] = offset + 1
    return offsets, new_users, new_items, new_times


@njit(cache=True, nogil=True)
def _argsort_labels(labels: Ints, label_count: int) -> tuple[Ints, Ints]:
    """Counting sort. Return the row indexes in label order, and their offsets [label_count + 1]."""
    offsets = np.zeros(label_count + 1, np.int64)
    for label in labels:
        offsets[label + 1] += 1
    offsets = np.cumsum(offsets)
    order = np.empty(len(labels), np.int64)
    next_offsets = offsets.copy()
    for row, label in enumerate(labels):
        order[next_offsets[label]] = row
        next_offsets[label] += 1
    return order, offsets


@njit(cache=True, nogil=True)
def _sort_by_time(order: Ints, offsets: Ints, times: Times) -> None:
    for user in range(len(offsets) - 1):
        rows = order[offsets[user] : offsets[user + 1]]
        user_times = times[rows]
        if (user_times[1:] < user_times[:-1]).any():
            rows[:] = rows[np.argsort(user_times, kind="mergesort")]
