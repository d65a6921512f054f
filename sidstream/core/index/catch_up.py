"""Apply to a newly built version the changes that the catalog has had since the build's snapshot."""

from collections.abc import Callable

import numpy as np

from sidstream.core.arrays import Ints, Mask
from sidstream.core.groups import NONE
from sidstream.core.index.catalog import Catalog
from sidstream.core.index.knn_edges import EDGES_PER_ITEM, KnnEdges
from sidstream.core.index.sid_assigner import SidAssigner


class VersionCatchUp:
    """Brings a version that is not live yet up to date, in bounded steps between batches.

    Args:
        catalog: the live catalog, which may change between steps.
        version: the new version, which the steps modify.
        applied_changes: the catalog's change counter as of the version's assignments.
        get_edges: returns the k-NN edges that rows got on insert, which saves a search for them.
    """

    def __init__(
        self,
        catalog: Catalog,
        version: SidAssigner,
        applied_changes: int,
        get_edges: Callable[[Ints], KnnEdges] = KnnEdges.create_empty,
    ) -> None:
        self._catalog = catalog
        self._version = version
        self._applied_changes = applied_changes
        self._get_edges = get_edges

    def apply_changes(self, max_items: int) -> bool:
        """Remove and assign up to `max_items` items each. Return whether the version is now complete."""
        items = self._catalog.items
        version = self._version
        row_count = len(items)
        version.reserve_rows(row_count)
        is_live = items.is_live[:row_count]
        clusters = version.clusters.group[:row_count]
        # An item that has changed cluster in the live versions is assigned again here too.
        changed_rows = np.flatnonzero(items.changed_at[:row_count] > self._applied_changes)
        version.remove(changed_rows[clusters[changed_rows] != NONE])
        self._applied_changes = int(items.changed_at[changed_rows].max(initial=self._applied_changes))
        outdated_rows = np.flatnonzero((clusters != NONE) != is_live)
        deleted_rows = outdated_rows[~is_live[outdated_rows]]
        missing_rows = outdated_rows[is_live[outdated_rows]]
        version.remove(deleted_rows[:max_items])
        if len(deleted_rows) > max_items:
            # An assignment may split a cluster, which reads its members' vectors, and deleted items have none.
            return False
        rows = missing_rows[:max_items]
        vectors = self._catalog.vectors[rows]
        neighbor_rows, is_valid = self._get_stored_neighbors(rows)
        if not is_valid.all():
            unassigned_rows = np.append(rows[is_valid], missing_rows[max_items:])
            neighbor_rows[~is_valid] = self._catalog.find_neighbors(rows[~is_valid], unassigned_rows)
        version.assign_rows(rows, vectors, neighbor_rows, keep_sids=True)
        return len(missing_rows) <= max_items and not version.split_oversized(keep_sids=True)

    def _get_stored_neighbors(self, rows: Ints) -> tuple[Ints, Mask]:
        """Return the stored neighbors [len(rows), k] of ascending `rows`, and for which rows they are still valid."""
        k = self._catalog.neighbor_count
        edges = self._get_edges(rows)
        neighbor_rows = np.full((len(rows), k), NONE)
        neighbor_rows[:, :EDGES_PER_ITEM] = edges.neighbor_rows[:, :k]
        is_assigned_first = (self._version.clusters.group[neighbor_rows] != NONE) | (neighbor_rows < rows[:, None])
        changed_at = self._catalog.items.changed_at[np.column_stack([rows, neighbor_rows])]
        is_unchanged = (changed_at <= edges.inserted_at[:, None]).all(axis=1)
        return neighbor_rows, ((neighbor_rows != NONE) & is_assigned_first).all(axis=1) & is_unchanged
