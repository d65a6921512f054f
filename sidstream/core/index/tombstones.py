"""Deletes of ids that the index has never had.

Such a delete may be read before its item's older insert, which is in another partition. The tombstone is retained for
a limited time, so that the insert does not resurrect the item.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidstream.core.index.stamps import STAMP_DTYPE, Stamps, create_empty_stamps

_VALUE_DTYPE = np.dtype([("stamp", STAMP_DTYPE), ("read_at", np.float64)])
# Keys in ascending order, and their values.
_SortedRun = tuple[NDArray[np.int64], NDArray[Any]]


class Tombstones:
    """Sorted runs, as in an LSM tree. The key is the id's 64-bit hash, so a tombstone takes 37 bytes."""

    def __init__(self) -> None:
        # Oldest first, each over twice as long as the next. So a tombstone is merged O(log n) times.
        self._runs: list[_SortedRun] = []
        self.newest_timestamp = -np.inf
        self._oldest_read_at = np.inf

    def __len__(self) -> int:
        return sum(len(keys) for keys, _ in self._runs)

    def add(self, item_ids: list[str], stamps: Stamps, read_at: float | NDArray[Any]) -> None:
        """Add tombstones that were read at `read_at`, in Unix seconds. An id's last tombstone counts."""
        if not item_ids:
            return
        keys = _hash_ids(item_ids)
        values = np.empty(len(item_ids), _VALUE_DTYPE)
        values["stamp"] = stamps
        values["read_at"] = read_at
        newest = np.maximum(stamps["timestamp"], stamps["event_timestamp"]).max()
        self.newest_timestamp = max(self.newest_timestamp, int(newest))
        self._oldest_read_at = min(self._oldest_read_at, float(values["read_at"].min()))
        while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
            older_keys, older_values = self._runs.pop()
            keys = np.concatenate([older_keys, keys])
            values = np.concatenate([older_values, values])
        order = np.argsort(keys, kind="stable")
        self._runs.append((keys[order], values[order]))

    def get_stamps(self, item_ids: list[str]) -> Stamps:
        """Return the stamp of each id's tombstone, or NO_STAMP if it has none."""
        stamps = create_empty_stamps(len(item_ids))
        query_keys = _hash_ids(item_ids)
        for keys, values in self._runs:
            indices = keys.searchsorted(query_keys, "right") - 1
            is_match = keys[indices] == query_keys
            stamps[is_match] = values["stamp"][indices[is_match]]
        return stamps

    def has_any_before(self, cutoff: float) -> bool:
        return self._oldest_read_at < cutoff

    def expire_before(self, cutoff: float) -> None:
        """Drop the tombstones that were read before `cutoff`, in Unix seconds."""
        runs = ((keys, values, values["read_at"] >= cutoff) for keys, values in self._runs)
        self._runs = [(keys[mask], values[mask]) for keys, values, mask in runs if mask.any()]
        self._oldest_read_at = min((float(values["read_at"].min()) for _, values in self._runs), default=np.inf)


def _hash_ids(item_ids: list[str]) -> NDArray[np.int64]:
    """Python's per-process hash is sufficient, because no key is persisted."""
    return np.fromiter(map(hash, item_ids), np.int64, len(item_ids))
