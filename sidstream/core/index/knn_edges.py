"""The k-NN edges from each inserted item to its nearest earlier items, kept while a model may not know the item."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Ints, Mask, ensure_capacity
from sidstream.core.groups import NONE, Groups

# The out-degree: how many neighbors of an inserted item are published, for ranking it beside them.
EDGES_PER_ITEM = 8
# Up to this many unused slots never trigger a compaction.
_MIN_FREE_SLOTS = 4096


@dataclass(frozen=True)
class KnnEdges:
    """A batch of adjacency lists. A list that is all NONE means that its row no longer has edges.

    Attributes:
        rows: [count], the source items.
        neighbor_rows: [count, EDGES_PER_ITEM], the target rows, nearest first. NONE replaces a deleted item.
        similarities_permille: [count, EDGES_PER_ITEM], the cosine similarities times 1000.
        inserted_at: [count], the index's change counter when each row was inserted.
    """

    rows: Ints
    neighbor_rows: Ints
    similarities_permille: NDArray[np.int16]
    inserted_at: Ints

    @classmethod
    def from_neighbors(cls, rows: Ints, neighbors: Ints, similarities: Floats, inserted_at: int) -> Self:
        permille = np.rint(similarities * 1000).astype(np.int16)
        return cls(rows, neighbors, permille, np.full(len(rows), inserted_at))

    @classmethod
    def create_empty(cls, rows: Ints) -> Self:
        shape = (len(rows), EDGES_PER_ITEM)
        return cls.from_neighbors(rows, np.full(shape, NONE), np.zeros(shape, np.float32), 0)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Ints | Mask | slice) -> KnnEdges:
        return KnnEdges(
            self.rows[index], self.neighbor_rows[index], self.similarities_permille[index], self.inserted_at[index]
        )

    def drop_empty(self) -> KnnEdges:
        """Return the adjacency lists that have at least one edge."""
        return self[(self.neighbor_rows != NONE).any(axis=1)]


class KnnGraph:
    """The current k-NN graph. It also indexes the edges by target, so that a delete needs no search."""

    def __init__(self, edges: KnnEdges) -> None:
        self._reset_slots(edges[np.argsort(edges.inserted_at, kind="stable")])

    def _reset_slots(self, edges: KnnEdges) -> None:
        # Each adjacency list has a slot from `_start` up to `_stop`, in order of insertion.
        self._start = 0
        self._stop = 0
        self._used_count = 0
        self._slot_of_row = np.zeros(0, np.int32)
        self._row_of_slot = np.zeros(0, np.int32)
        self._inserted_at = np.zeros(0, np.int64)
        self._similarities_permille = np.zeros((0, EDGES_PER_ITEM), np.int16)
        # The members are edge ids, and the groups are target rows.
        self._edges_by_target = Groups.create_empty()
        self.add(edges)

    def add(self, edges: KnnEdges) -> None:
        """Add the adjacency lists of rows that have none."""
        edges = edges.drop_empty()
        slots = np.arange(self._stop, self._stop + len(edges))
        self._stop += len(edges)
        self._used_count += len(edges)
        row_count = int(max(edges.rows.max(initial=NONE), edges.neighbor_rows.max(initial=NONE))) + 1
        self._slot_of_row = ensure_capacity(self._slot_of_row, row_count, NONE)
        self._row_of_slot = ensure_capacity(self._row_of_slot, self._stop, NONE)
        self._inserted_at = ensure_capacity(self._inserted_at, self._stop)
        self._similarities_permille = ensure_capacity(self._similarities_permille, self._stop)
        self._edges_by_target = self._edges_by_target.with_capacity(self._stop * EDGES_PER_ITEM, row_count)
        self._slot_of_row[edges.rows] = slots
        self._row_of_slot[slots] = edges.rows
        self._inserted_at[slots] = edges.inserted_at
        self._similarities_permille[slots] = edges.similarities_permille
        self._edges_by_target.move_members(_get_edge_ids(slots).ravel(), edges.neighbor_rows.ravel())

    def remove(self, deleted_rows: Ints) -> Ints:
        """Remove all edges from and to `deleted_rows`. Return the rows whose adjacency lists have changed."""
        if not len(deleted_rows):
            return deleted_rows
        edge_ids = self._edges_by_target.get_members(deleted_rows[deleted_rows < len(self._edges_by_target.size)])
        self._edges_by_target.move_members(edge_ids, NONE)
        sources = self._row_of_slot[edge_ids // EDGES_PER_ITEM]
        slots = self._get_slots(deleted_rows)
        return np.union1d(sources, self._free_slots(slots[slots != NONE]))

    def has_edges_until(self, change_count: int) -> bool:
        """Return whether `expire_until(change_count, ...)` has work left."""
        return self._start < self._stop and bool(self._inserted_at[self._start] <= change_count)

    def expire_until(self, change_count: int, limit: int) -> Ints:
        """Expire up to `limit` adjacency lists of rows inserted at or before `change_count`. Return those rows."""
        oldest = self._inserted_at[self._start : min(self._start + limit, self._stop)]
        slots = self._start + np.arange(oldest.searchsorted(change_count, "right"))
        self._start += len(slots)
        return self._free_slots(slots[self._row_of_slot[slots] != NONE])

    def get_edges(self, rows: Ints) -> KnnEdges:
        """Return the adjacency lists of `rows`, all NONE for a row that has none."""
        edges = KnnEdges.create_empty(rows)
        slots = self._get_slots(rows)
        has_slot = slots != NONE
        slots = slots[has_slot]
        edges.neighbor_rows[has_slot] = self._edges_by_target.group[_get_edge_ids(slots)]
        edges.similarities_permille[has_slot] = self._similarities_permille[slots]
        edges.inserted_at[has_slot] = self._inserted_at[slots]
        return edges

    def _get_slots(self, rows: Ints) -> Ints:
        self._slot_of_row = ensure_capacity(self._slot_of_row, int(rows.max(initial=NONE)) + 1, NONE)
        return self._slot_of_row[rows]

    def _free_slots(self, slots: Ints) -> Ints:
        rows = self._row_of_slot[slots].astype(np.int64)
        self._edges_by_target.move_members(_get_edge_ids(slots).ravel(), NONE)
        self._slot_of_row[rows] = NONE
        self._row_of_slot[slots] = NONE
        self._used_count -= len(slots)
        if self._stop > 2 * self._used_count + _MIN_FREE_SLOTS:
            self._reset_slots(self.get_edges(self._row_of_slot[self._row_of_slot != NONE]))
        return rows


def _get_edge_ids(slots: Ints) -> Ints:
    """Return the ids of the slots' edges, [slots, EDGES_PER_ITEM]."""
    return slots[:, None].astype(np.int64) * EDGES_PER_ITEM + np.arange(EDGES_PER_ITEM)
