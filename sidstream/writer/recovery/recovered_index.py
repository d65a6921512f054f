"""The index during a repair: a snapshot, plus the recovered changes that are missing from storage."""

from collections.abc import Callable, Iterator
from itertools import batched, compress

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sidstream.core.arrays import Codes, Floats, Ints, Mask, ensure_capacity
from sidstream.core.build import fit_codebooks
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.groups import NONE
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.knn_edges import KnnEdges, KnnGraph
from sidstream.core.index.sid_tree import create_random_codebooks
from sidstream.core.index.stamps import NO_SOURCE
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.serde.events import Neighbor
from sidstream.serde.sid import Sid
from sidstream.storage import segments, tables
from sidstream.storage.model import Manifest, VersionUsage
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.attributes import AttributeTable, StoredAttributes

_CHUNK_ROWS = 20_000
_CODEBOOK_SAMPLE_SIZE = 100_000


class VersionTable:
    """One version's SID and cluster by row. Memory is linear in the item count, whatever the number of events."""

    def __init__(self, stored: Assignments) -> None:
        self.sids = stored.sids[:0].copy()
        self._clusters = stored.clusters[:0].copy()
        self._is_changed: Mask = np.zeros(0, np.bool_)
        # The SIDs that rows had before a re-issue.
        self._former_assignments = [stored[: len(stored) - len(current := stored.select_current())]]
        self.reserve_rows(int(stored.rows.max(initial=NONE)) + 1)
        self.sids[current.rows] = current.sids
        self._clusters[current.rows] = current.clusters

    @property
    def issued_count(self) -> int:
        return int((self.sids[:, 0] != NONE).sum()) + sum(map(len, self._former_assignments))

    def reserve_rows(self, row_count: int) -> None:
        self.sids = ensure_capacity(self.sids, row_count, NONE)
        self._clusters = ensure_capacity(self._clusters, row_count, NONE)
        self._is_changed = ensure_capacity(self._is_changed, row_count)

    def set_sid(self, row: int, sid: Sid) -> None:
        self.reserve_rows(row + 1)
        if (old_sid := tuple(self.sids[row].tolist()))[0] != NONE and old_sid != sid:
            self._former_assignments.append(Assignments.from_sids(np.array([row]), self.sids[[row]]))
        self.sids[row] = sid
        self._clusters[row] = sid[:-1]
        self._is_changed[row] = True

    def set_cluster(self, rows: Ints, cluster: Sid) -> None:
        self.reserve_rows(int(rows.max()) + 1)
        self._clusters[rows] = cluster
        self._is_changed[rows] = True

    def is_unassigned(self, rows: Ints) -> Mask:
        self.reserve_rows(int(rows.max(initial=NONE)) + 1)
        return self.sids[rows, 0] == NONE

    def merge_sids(self, rows: Ints, sids: Codes) -> None:
        """Add those of `sids` [len(rows), levels] that are still free. A row's last entry is its current SID."""
        issued_sids = np.concatenate(
            [self.sids[self.sids[:, 0] != NONE], *(chunk.sids for chunk in self._former_assignments)]
        )
        labels = encode_labels(np.concatenate([issued_sids, sids]))
        assignments = Assignments.from_sids(rows, sids)[
            ~np.isin(labels[len(issued_sids) :], labels[: len(issued_sids)])
        ]
        assignments = assignments[assignments.find_retained_indices()]
        current = assignments.select_current()
        moved_rows = current.rows[~self.is_unassigned(current.rows)]
        self._former_assignments += [
            Assignments.from_sids(moved_rows, self.sids[moved_rows]),
            assignments[: len(assignments) - len(current)],
        ]
        reclustered = current[(self._clusters[current.rows, 0] == NONE) | ~self.is_unassigned(current.rows)]
        self._clusters[reclustered.rows] = reclustered.clusters
        self.sids[current.rows] = current.sids
        self._is_changed[current.rows] = True

    def get_changes(self) -> Assignments:
        rows = np.flatnonzero(self._is_changed & (self.sids[:, 0] != NONE))
        chunks = [
            *(chunk[self._is_changed[chunk.rows]] for chunk in self._former_assignments),
            Assignments(rows, self.sids[rows], self._clusters[rows]),
        ]
        return Assignments(
            np.concatenate([chunk.rows for chunk in chunks]),
            np.concatenate([chunk.sids for chunk in chunks]),
            np.concatenate([chunk.clusters for chunk in chunks]),
        )


class RecoveredIndex:
    """Accumulates any number of changes, and writes them to storage as new segments of each table."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.items = snapshot.items
        self.commit_state = snapshot.commit_state
        self.lifecycle = snapshot.lifecycle
        # Versions for which storage and the events do not determine all clusters, or possibly all SIDs.
        self.incomplete_versions: set[int] = set()
        self._files = {name: list(files) for name, files in snapshot.manifest.files.items()}
        self._tables: dict[int, VersionTable] = {}
        self._knn_graph = KnnGraph(snapshot.read_knn_edges())
        self.attributes = AttributeTable(snapshot)
        self._dirty_attribute_rows: set[int] = set()
        self._had_vector = self.items.is_live[: len(self.items)].copy()
        self._is_item_dirty: Mask = np.zeros(0, np.bool_)
        self._is_edge_dirty: Mask = np.zeros(0, np.bool_)

    def get_version_table(self, version_id: int) -> VersionTable:
        if version_id not in self._tables:
            self._tables[version_id] = VersionTable(self.snapshot.read_assignments(version_id))
        return self._tables[version_id]

    def add_version(self, version_id: int, build_id: str | None) -> None:
        """Register a version that went live after the snapshot."""
        self.incomplete_versions.add(version_id)
        self.commit_state = replace(self.commit_state, usage={**self.commit_state.usage, version_id: VersionUsage()})
        if not self.snapshot.lifecycle.has_prepared(version_id, build_id):
            for name in (tables.get_version_table_name(version_id), tables.get_codebooks_table_name(version_id)):
                self._files.pop(name, None)
            self._tables[version_id] = VersionTable(tables.to_assignments([], len(self.snapshot.spec.codebook_sizes)))

    def get_or_add_rows(self, item_ids: list[str]) -> Ints:
        self.items.append(list(dict.fromkeys(compress(item_ids, self.items.find_rows(item_ids) == NONE))))
        return self.items.find_rows(item_ids)

    def set_live(self, rows: Ints, is_live: bool, partition: int, change_count: int) -> None:
        items = self.items
        self._is_item_dirty = _mark_rows(self._is_item_dirty, rows)
        items.is_live[rows] = is_live
        items.changed_at[rows] = change_count
        # Without a timestamp, the item's own record supersedes this stamp on replay, which restores the timestamp.
        items.partition[rows] = partition
        items.timestamp[rows] = NO_SOURCE
        if not is_live:
            self._is_edge_dirty = _mark_rows(self._is_edge_dirty, self._knn_graph.remove(rows))

    def set_attributes(self, row: int, record: StoredAttributes) -> None:
        self.attributes[row] = record
        self._dirty_attribute_rows.add(row)

    def clear_neighbors(self) -> None:
        self._is_edge_dirty = _mark_rows(self._is_edge_dirty, self._knn_graph.expire_until(2**62, limit=2**62))

    def set_neighbors(self, rows: Ints, neighbor_lists: list[list[Neighbor]], change_count: int) -> None:
        edges = KnnEdges.create_empty(rows)
        edges.inserted_at[:] = change_count
        for index, neighbors in enumerate(neighbor_lists):
            edges.neighbor_rows[index, : len(neighbors)] = self.items.find_rows([item_id for item_id, _ in neighbors])
            edges.similarities_permille[index, : len(neighbors)] = [
                round(similarity * 1000) for _, similarity in neighbors
            ]
        self._knn_graph.add(edges)
        self._is_edge_dirty = _mark_rows(self._is_edge_dirty, rows)

    def write_tables(self, storage: ObjectStore, clock: Callable[[], float]) -> Manifest:
        """Write the changes as segment files. Return a manifest that lists them, which the caller must write."""
        items = self.items
        dirty_rows = np.flatnonzero(self._is_item_dirty)
        codebooks = {version_id: self._recover_codebooks(version_id) for version_id in self.lifecycle.versions}
        new_tables: dict[str, Iterator[pa.Table] | list[pa.Table]] = {
            tables.ITEMS: [tables.from_items(items, dirty_rows)],
            tables.VECTORS: self._reconstruct_vectors(dirty_rows[items.is_live[dirty_rows]], codebooks),
            tables.ATTRIBUTES: (
                tables.from_attributes(np.array(rows), *zip(*(self.attributes[row] for row in rows), strict=True))
                for rows in batched(sorted(self._dirty_attribute_rows), _CHUNK_ROWS, strict=False)
            ),
            tables.NEIGHBORS: [tables.from_knn_edges(self._knn_graph.get_edges(np.flatnonzero(self._is_edge_dirty)))],
        }
        usage = {version_id: self.commit_state.usage[version_id] for version_id in self.lifecycle.live}
        for version_id, table in self._tables.items():
            assignments = table.get_changes()
            new_tables[tables.get_version_table_name(version_id)] = [
                tables.from_assignments(assignments, items.get_item_ids(assignments.rows))
            ]
            if (
                lost_codebooks := tables.get_codebooks_table_name(version_id) not in self._files
                and codebooks[version_id]
            ):
                new_tables[tables.get_codebooks_table_name(version_id)] = [tables.from_codebooks(lost_codebooks)]
            if version_id in usage:
                usage[version_id] = replace(usage[version_id], issued=table.issued_count)
        for name, chunks in new_tables.items():
            if files := segments.write_table(storage, name, chunks, clock()):
                self._files.setdefault(name, []).extend(files)
        commit_state = replace(self.commit_state, live_items=int(items.is_live.sum()), usage=usage)
        return replace(self.snapshot.manifest, commit_state=commit_state, lifecycle=self.lifecycle, files=self._files)

    def _recover_codebooks(self, version_id: int) -> list[Floats]:
        """Read a version's codebooks or, if they are lost, refit them to the stored vectors."""
        spec = self.snapshot.spec
        if tables.get_codebooks_table_name(version_id) in self._files:
            return self.snapshot.read_codebooks(version_id) if version_id in self.lifecycle.live else []
        rows = np.flatnonzero(self._had_vector)
        rows = rows[~self.get_version_table(version_id).is_unassigned(rows)]
        if not len(rows) or version_id not in self.lifecycle.live:
            return create_random_codebooks(spec.codebook_sizes, spec.dimension, seed=0)
        rows = rows[:: len(rows) // _CODEBOOK_SAMPLE_SIZE + 1]
        return fit_codebooks(
            self.snapshot.read_vectors(rows), self.get_version_table(version_id).sids[rows], spec.codebook_sizes
        )

    def _reconstruct_vectors(self, rows: Ints, codebooks: dict[int, list[Floats]]) -> Iterator[pa.Table]:
        """Reconstruct vectors from their codes. They serve until the input is replayed, or for good if it expired."""
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            vectors = np.ones((len(chunk), self.snapshot.spec.dimension), np.float32)
            for version_id in self.lifecycle.live:
                is_assigned = ~self.get_version_table(version_id).is_unassigned(chunk)
                codes = self.get_version_table(version_id).sids[chunk[is_assigned]].T
                vectors[is_assigned] = sum(
                    codebook[level_codes] for codebook, level_codes in zip(codebooks[version_id], codes, strict=True)
                )
            yield tables.from_vectors(chunk, normalize_to_float16(vectors))


def _mark_rows(mask: Mask, rows: Ints) -> Mask:
    mask = ensure_capacity(mask, int(rows.max(initial=NONE)) + 1)
    mask[rows] = True
    return mask
