"""The k-NN edges that the `neighbours` hash publishes, and the rewrites of it that are still due."""

import numpy as np

from sidstream.core.arrays import Ints, Mask, ensure_capacity
from sidstream.core.groups import NONE
from sidstream.core.index.catalog import BatchResult
from sidstream.core.index.knn_edges import KnnEdges, KnnGraph
from sidstream.storage.model import Lifecycle


class PublishedEdges:
    """Each streamed item's neighbors, kept until every live version has been built with the item.

    Any number of items can name one neighbor. Its delete removes those edges from memory at once, but each commit
    rewrites a bounded number of their entries. The rest need no record: stale edges can be recognized on load.

    Args:
        stored: The edges as of the last commit.
        is_live: [rows] bool, as of the same commit.
        publish_new: Whether inserted items get edges.
    """

    def __init__(self, stored: KnnEdges, is_live: Mask, publish_new: bool) -> None:
        self._publish_new = publish_new
        is_stale = _find_stale_edges(stored, is_live)
        stored.neighbor_rows[is_stale] = NONE
        self._edges = KnnGraph(stored)
        # The rows whose entries in Redis and storage are out of date, oldest first.
        self._dirty_rows = np.zeros(0, np.int64)
        self._is_dirty: Mask = np.zeros(0, np.bool_)
        self._mark_dirty(stored.rows[is_stale.any(axis=1)])

    def get_edges(self, rows: Ints) -> KnnEdges:
        return self._edges.get_edges(rows)

    def has_pending_writes(self, lifecycle: Lifecycle) -> bool:
        return len(self._dirty_rows) > 0 or self._edges.has_edges_until(_get_expiry_counter(lifecycle))

    def update(self, result: BatchResult, change_count: int, lifecycle: Lifecycle, max_rewrites: int) -> KnnEdges:
        """Apply a batch, after which the index has had `change_count` changes.

        Returns:
            The entries to commit: one for each assigned item, then up to `max_rewrites` of other items.
        """
        inserted_rows = result.rows[result.assigned_indices]
        self._mark_dirty(self._edges.remove(result.rows[result.deleted_indices]))
        if len(self._dirty_rows) < max_rewrites:
            expiry_counter = _get_expiry_counter(lifecycle)
            self._mark_dirty(self._edges.expire_until(expiry_counter, max_rewrites - len(self._dirty_rows)))
        if self._publish_new:
            self._edges.add(
                KnnEdges.from_neighbors(inserted_rows, result.neighbor_rows, result.similarities, change_count)
            )
        rewritten_rows = self._dirty_rows[:max_rewrites]
        self._dirty_rows = self._dirty_rows[max_rewrites:]
        self._is_dirty[rewritten_rows] = False
        return self._edges.get_edges(np.concatenate([inserted_rows, rewritten_rows]))

    def _mark_dirty(self, rows: Ints) -> None:
        """Queue distinct `rows` for a rewrite, except those that are queued."""
        if len(rows):
            self._is_dirty = ensure_capacity(self._is_dirty, int(rows.max()) + 1)
            self._dirty_rows = np.concatenate([self._dirty_rows, rows[~self._is_dirty[rows]]])
            self._is_dirty[rows] = True


def _find_stale_edges(edges: KnnEdges, is_live: Mask) -> Mask:
    """Return [len(edges), k]: the edges with an end that has been deleted since, even if it was inserted again."""
    inserted_at = np.zeros(len(is_live), np.int64)
    inserted_at[edges.rows] = edges.inserted_at
    is_reinserted = inserted_at[edges.neighbor_rows] > edges.inserted_at[:, None]
    return (edges.neighbor_rows != NONE) & (is_reinserted | ~is_live[edges.neighbor_rows] | ~is_live[edges.rows, None])


def _get_expiry_counter(lifecycle: Lifecycle) -> int:
    """Return the change counter up to which every live version was built with the inserted items."""
    return min(lifecycle.versions[version_id].build.changes for version_id in lifecycle.live)
