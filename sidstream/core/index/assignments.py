"""A version's SID assignments in columnar form, as they are stored, logged and written to Redis."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sidstream.core.arrays import Codes, Ints, Mask
from sidstream.core.cluster.labels import encode_labels


def find_last_occurrences(keys: Ints) -> Ints:
    """Return the index of each distinct key's last occurrence, in key order. `keys` are small and non-negative."""
    last_indices = np.full(int(keys.max(initial=-1)) + 1, -1)
    np.maximum.at(last_indices, keys, np.arange(len(keys)))
    return last_indices[last_indices >= 0]


@dataclass(frozen=True)
class Assignments:
    """One record per issued SID.

    A row has several records only after a re-issue. The last is current, and the earlier SIDs still resolve to it.

    Attributes:
        rows: [records], the items.
        sids: [records, levels].
        clusters: [records, levels - 1], the prefix of each item's cluster. After a split it can differ from the SID's.
    """

    rows: Ints
    sids: Codes
    clusters: Codes

    @classmethod
    def from_sids(cls, rows: Ints, sids: Codes) -> Self:
        """Assign each row to the cluster at its SID's prefix."""
        return cls(rows, sids, sids[:, :-1])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Ints | Mask | slice) -> Assignments:
        return Assignments(self.rows[index], self.sids[index], self.clusters[index])

    def select_current(self) -> Assignments:
        """Return the last record of each row, in row order."""
        return self[find_last_occurrences(self.rows)]

    def find_retained_indices(self) -> Ints:
        """Deduplicate a log of records by (row, SID): return one index per superseded SID, then the current ones."""
        current = find_last_occurrences(self.rows)
        index_of_row = np.zeros(int(self.rows.max(initial=-1)) + 1, np.int64)
        index_of_row[self.rows[current]] = current
        superseded = np.flatnonzero((self.sids != self.sids[index_of_row[self.rows]]).any(axis=1))
        pairs = np.column_stack([self.rows[superseded], self.sids[superseded]])
        superseded = superseded[np.unique(pairs, axis=0, return_index=True)[1]]
        return np.concatenate([np.sort(superseded), current])

    def count_cluster_members(self, is_live: Mask) -> tuple[Codes, Ints]:
        """Return each non-empty cluster's prefix and its count of live members. `is_live` is indexed by row."""
        current = find_last_occurrences(self.rows)
        clusters = self.clusters[current[is_live[self.rows[current]]]]
        labels = encode_labels(clusters)
        return clusters[find_last_occurrences(labels)], np.bincount(labels)
