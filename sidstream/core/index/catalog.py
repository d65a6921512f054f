"""The whole index in memory, and the application of event batches to it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, ensure_capacity
from sidstream.core.groups import NONE
from sidstream.core.index.assignment_loop import find_majority_clusters
from sidstream.core.index.assignments import Assignments, find_last_occurrences
from sidstream.core.index.coarse_quantizer import HnswOptions
from sidstream.core.index.conflict_resolver import Step, split_into_steps
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.ivf_index import IvfIndex
from sidstream.core.index.knn_edges import EDGES_PER_ITEM
from sidstream.core.index.sid_assigner import SidAssigner, SplitPolicy, VersionChanges
from sidstream.core.index.stamps import NO_SOURCE
from sidstream.core.index.vector_store import Float16Vectors, GrowFunction, VectorStore
from sidstream.errors import VersionFull

# A new vector with at least this cosine to the old one never counts as replaced, which would suggest another model.
_SAME_MODEL_SIMILARITY = 0.9
# Must stay below `MIN_FREE_SLOTS`, so that temporary query slots never trigger `shrink_storage()`.
_PREDICT_CHUNK_ROWS = 512


@dataclass(frozen=True)
class BatchResult:
    """The effect of one step. `batch` has the applied events, `rows` their items, and `*_indices` point into both."""

    batch: EventBatch
    rows: Ints
    deleted_indices: Ints
    assigned_indices: Ints
    # By version id, aligned with `deleted_indices` and `assigned_indices`.
    deleted_sids: dict[int, Codes]
    assigned_sids: dict[int, Codes]
    versions: dict[int, VersionChanges]
    # Whether a deleted item was inserted again.
    has_reinserts: bool
    # Live items whose vector changed by more than rounding.
    re_embedded_count: int
    # Those of them that are now less similar to their old vector than to EDGES_PER_ITEM other items.
    replaced_count: int
    # Deletes of ids that have no row. They are not in `batch`.
    tombstones: Step
    # `rows`, and the rows of which only the stamp has changed.
    stamped_rows: Ints
    # [assigned, EDGES_PER_ITEM]: the nearest earlier items, nearest first, padded with NONE.
    neighbor_rows: Ints
    # The cosine similarity to each of them; -1 for padding.
    similarities: Floats

    @property
    def nearest_similarities(self) -> Floats:
        """The similarity to the nearest neighbor, for each assigned item that has one."""
        return self.similarities[self.neighbor_rows[:, 0] != NONE, 0]

    @property
    def change_count(self) -> int:
        return len(self.deleted_indices) + len(self.assigned_indices) + self.re_embedded_count


class StoredVersion(NamedTuple):
    """What a `Catalog` needs to load one version."""

    codebooks: Sequence[Floats]
    assignments: Assignments
    policy: SplitPolicy


class _VectorUpdates(NamedTuple):
    re_embedded_count: int
    replaced_count: int
    # The rows to assign to a cluster again, in order, and their neighbors [rows, neighbor_count].
    moved_rows: Ints
    neighbor_rows: Ints


class Catalog:
    """The items, vectors and live versions. A batch mutates it at once, so discard it if the commit fails.

    Args:
        vector_chunks: pairs of rows and their unit vectors. A row's last vector counts.
        neighbor_count: an inserted item joins the majority cluster of this many nearest neighbors.
        uses_interactions: whether the newest version was built with interactions.
        grow_storage: allocates the vector store's int8 matrices.
        hnsw_options: the parameters of the search's graph; the defaults if None.
    """

    def __init__(
        self,
        items: ItemTable,
        vector_chunks: Iterable[tuple[Ints, Float16Vectors]],
        versions: Mapping[int, StoredVersion],
        neighbor_count: int = 1,
        uses_interactions: bool = False,
        grow_storage: GrowFunction = ensure_capacity,
        hnsw_options: HnswOptions | None = None,
    ) -> None:
        self._hnsw_options = hnsw_options or HnswOptions()
        self.items = items
        self.uses_interactions = uses_interactions
        self.neighbor_count = neighbor_count
        self._search_k = max(neighbor_count, EDGES_PER_ITEM)
        items.find_rows([])  # Builds the id hash table now, so that the first batch does not wait for it.
        codebooks, newest, _ = versions[max(versions)]
        indices = find_last_occurrences(newest.rows)
        indices = indices[items.is_live[newest.rows[indices]]]
        live_rows = newest.rows[indices]
        prefixes = newest.clusters[indices].astype(np.uint16)
        self.vectors = VectorStore(codebooks[0].shape[1], grow_storage)
        # Items that are near in the tree are scanned together, so they get adjacent slots.
        self.vectors.allocate_slots(live_rows[np.lexsort(prefixes[:, 1::-1].T)])
        self.vectors.allocate_slots(items.get_live_rows())
        for rows, vectors in vector_chunks:
            selection = slice(None) if (is_live := items.is_live[rows]).all() else is_live
            self.vectors.put(rows[selection], vectors[selection])
        self.versions = {
            version_id: SidAssigner(version.codebooks, version.assignments, items.is_live, self.vectors, version.policy)
            for version_id, version in versions.items()
        }
        self._ivf_index = IvfIndex(self.vectors, live_rows, self._hnsw_options)

    def add_version(self, version_id: int, version: SidAssigner, uses_interactions: bool) -> None:
        """Make `version`, which must contain every live item, the newest live version."""
        self.versions[version_id] = version
        self.uses_interactions = uses_interactions

    def apply_batch(
        self, batch: EventBatch, change_count: int = 0, now: float = 0, pinned_versions: Container[int] = ()
    ) -> BatchResult:
        """Apply the net effect of `batch`: only each item's last applied record. See `apply_step`."""
        (step,) = split_into_steps(self.items, batch, net_effect=True)
        return self.apply_step(step, change_count, now, pinned_versions)

    def check_capacity(self, steps: Sequence[Step]) -> None:
        """Raise VersionFull unless every live version has an SID for each item that any of `steps` adds."""
        upserted_ids = {
            item_id for step in steps for item_id in compress(step.item_ids, step.applies & ~step.batch.is_delete)
        }
        self._check_free_sids(self.items.find_rows(list(upserted_ids)))

    def apply_step(
        self, step: Step, change_count: int = 0, now: float = 0, pinned_versions: Container[int] = ()
    ) -> BatchResult:
        """Assign SIDs to new items, and delete or re-embed existing ones, which keep their SIDs.

        Args:
            step: the next step from `split_into_steps`.
            change_count: the index's change counter before `step`.
            now: the time at which tombstones were read, in Unix seconds.
            pinned_versions: the versions whose SIDs a split must not re-issue.

        Raises:
            VersionFull: if a live version has too few free SIDs. The catalog is then unchanged.
            Unavailable: if the vector store cannot grow. The catalog is then unchanged.
        """
        items = self.items
        rows = items.find_rows(step.item_ids)
        is_new = rows == NONE
        is_upsert = step.applies & ~step.batch.is_delete
        self._check_free_sids(rows[is_upsert])
        reusable_slot_count = int(items.is_live[rows[~is_new & step.applies]].sum())
        self.vectors.ensure_capacity(int(is_upsert.sum()) - reusable_slot_count)
        is_tombstone = is_new & ~is_upsert
        tombstones = step[np.flatnonzero(is_tombstone)]
        items.tombstones.add(tombstones.item_ids, tombstones.stamps, now)
        is_restamped = ~is_new & ~step.applies
        restamped_rows = rows[is_restamped]
        items.stamps[restamped_rows] = step.stamps[is_restamped]
        if len(tombstones) or len(restamped_rows):
            indices = np.flatnonzero(~is_tombstone & ~is_restamped)
            step = step[indices]
            rows = rows[indices]
            is_new = is_new[indices]
        batch = step.batch
        rows[is_new] = items.append(list(compress(batch.item_ids, is_new.tolist())))

        was_live = items.is_live[rows]
        is_upsert = ~batch.is_delete
        deleted_indices = np.flatnonzero(was_live & batch.is_delete)
        assigned_indices = np.flatnonzero(~was_live & is_upsert)
        updated_indices = np.flatnonzero(was_live & is_upsert)
        deleted_rows = rows[deleted_indices]
        inserted_rows = rows[assigned_indices]
        # Deletes go first, so that no insert gets a neighbor that the same batch removes.
        self._ivf_index.remove(deleted_rows)
        self.vectors.free_vectors(deleted_rows)
        updates = self._update_vectors(rows[updated_indices], batch.vectors[updated_indices])
        self.vectors.put(inserted_rows, batch.vectors[assigned_indices])
        items.is_live[rows] = is_upsert
        items.stamps[rows] = step.stamps
        change_count += len(deleted_rows) + len(inserted_rows) + updates.re_embedded_count
        items.changed_at[np.concatenate([deleted_rows, inserted_rows])] = change_count

        neighbor_rows, similarities = self._ivf_index.add(inserted_rows, self._search_k, self.neighbor_count)
        moved_rows = updates.moved_rows
        pending_rows = np.append(moved_rows, inserted_rows)
        pending_neighbors = np.concatenate([updates.neighbor_rows, neighbor_rows[:, : self.neighbor_count]])
        vectors = self.vectors[pending_rows]
        deleted_sids = {}
        assigned_sids = {}
        for version_id, version in self.versions.items():
            version.reserve_rows(len(items))
            deleted_sids[version_id] = version.get_sids(deleted_rows)
            version.remove(deleted_rows)
            previous_clusters = version.clusters.group[moved_rows]
            assigned_sids[version_id] = version.assign_rows(
                pending_rows, vectors, pending_neighbors, len(moved_rows), keep_sids=version_id in pinned_versions
            )
            items.changed_at[moved_rows[version.clusters.group[moved_rows] != previous_clusters]] = change_count
        if self.vectors.shrink_storage():
            self._ivf_index = IvfIndex(self.vectors, items.get_live_rows(), self._hnsw_options)
        return BatchResult(
            batch,
            rows,
            deleted_indices,
            assigned_indices,
            deleted_sids,
            assigned_sids,
            versions={version_id: version.take_changes() for version_id, version in self.versions.items()},
            has_reinserts=not is_new[assigned_indices].all(),
            re_embedded_count=updates.re_embedded_count,
            replaced_count=updates.replaced_count,
            tombstones=tombstones,
            stamped_rows=np.append(rows, restamped_rows),
            neighbor_rows=neighbor_rows[:, :EDGES_PER_ITEM],
            # Vectors are quantized, so the similarity of duplicates can be slightly above 1.
            similarities=similarities[:, :EDGES_PER_ITEM].clip(-1, 1),
        )

    def predict(self, vectors: Float16Vectors, version: SidAssigner) -> Codes:
        """Return the prefix [vectors, levels - 1] that each vector would get if inserted alone. Needs a live item."""
        clusters = []
        for chunk in np.array_split(vectors, len(vectors) // _PREDICT_CHUNK_ROWS + 1):
            rows = len(self.items) + np.arange(len(chunk))
            with self.vectors.put_temporarily(rows, chunk):
                neighbor_rows = self.find_neighbors(rows, rows[:0])
            clusters.append(find_majority_clusters(version.clusters, neighbor_rows))
        return version.tree.get_codes(np.concatenate(clusters), version.tree.level_count - 1)

    def find_neighbors(self, rows: Ints, excluded_rows: Ints) -> Ints:
        """Return [len(rows), neighbor_count] nearest rows, among neither `excluded_rows` nor later ones of `rows`."""
        k = self.neighbor_count
        return self._ivf_index.search(rows, k, k, excluded_rows)[0]

    def _update_vectors(self, rows: Ints, new_vectors: Float16Vectors) -> _VectorUpdates:
        """Replace the vectors of live `rows`. A row must move if another item is nearer than its own old vector."""
        no_moves = rows[:0], np.zeros((0, self.neighbor_count), np.int64)
        if not len(rows):
            return _VectorUpdates(0, 0, *no_moves)
        is_changed, distances = self.vectors.replace_vectors(rows, new_vectors)
        changed_count = int(is_changed.sum())
        self._ivf_index.update(rows[is_changed])
        # After a recovery, an item has only an approximate vector until its input record is read again.
        was_approximate = (self.items.timestamp[rows] == NO_SOURCE) & (self.items.partition[rows] != NO_SOURCE)
        indices = np.flatnonzero(is_changed & ~was_approximate)
        if not len(indices):
            return _VectorUpdates(changed_count, 0, *no_moves)
        # A query finds only earlier queries of its batch, so the rows that moved least go first.
        indices = indices[np.argsort(distances[indices], kind="stable")]
        rows = rows[indices]
        similarity_to_old = 1 - distances[indices] ** 2 / 2
        neighbor_rows, similarities = self._ivf_index.search(
            rows, self._search_k, self.neighbor_count, excluded_rows=rows[:0]
        )
        is_moved = (neighbor_rows[:, 0] != NONE) & (similarities[:, 0] > similarity_to_old)
        is_replaced = similarity_to_old < np.minimum(similarities[:, EDGES_PER_ITEM - 1], _SAME_MODEL_SIMILARITY)
        return _VectorUpdates(
            changed_count, int(is_replaced.sum()), rows[is_moved], neighbor_rows[is_moved, : self.neighbor_count]
        )

    def _check_free_sids(self, upserted_rows: Ints) -> None:
        """Raise VersionFull unless each version can give all `upserted_rows` an SID. A new item's row is NONE."""
        existing_rows = upserted_rows[upserted_rows != NONE]
        for version_id, version in self.versions.items():
            version.reserve_rows(len(self.items))
            if len(upserted_rows) - int((version.leaf_of_row[existing_rows] != NONE).sum()) > version.free_sid_count:
                raise VersionFull(f"version {version_id} has issued all {version.issued_count:,} of its SIDs")
