"""A consistent view of an index as of one log entry."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sidstream.core.arrays import Codes, Floats, Ints, Mask
from sidstream.core.index.assignments import Assignments, find_last_occurrences
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.core.index.tombstones import Tombstones
from sidstream.core.index.vector_store import Float16Vectors
from sidstream.errors import NeedsOperator
from sidstream.serde.attributes import AttributeSchema
from sidstream.storage import segments, tables
from sidstream.storage.model import LogEntry, Manifest, StoredFile
from sidstream.storage.object_store import ObjectStore

_IN_MEMORY_BYTES = 512 << 20


class Snapshot:
    """Reads an index's tables from the segments of `manifest`, followed by the log entries in `tail`."""

    def __init__(self, storage: ObjectStore, manifest: Manifest, tail: Sequence[LogEntry] = ()) -> None:
        self._storage = storage
        self.manifest = manifest
        self.spec = manifest.spec
        self.commit_state = manifest.commit_state
        self.lifecycle = manifest.lifecycle
        self._chunks: dict[str, list[StoredFile | bytes]] = {name: [*files] for name, files in manifest.files.items()}
        for entry in tail:
            self.commit_state = entry.commit_state
            self.lifecycle = entry.lifecycle or self.lifecycle
            if entry.edits:
                self._chunks = segments.apply_edits(self._chunks, entry.edits)
            for name, ipc_data in entry.tables.items():
                self._chunks.setdefault(name, []).append(ipc_data)

    @property
    def attribute_schema(self) -> AttributeSchema:
        return self.commit_state.attribute_schema

    def read_table(self, table_name: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the table's chunks, oldest first, with at least `columns`."""
        for chunk in self._chunks.get(table_name, ()):
            yield (
                tables.from_ipc(chunk)
                if isinstance(chunk, bytes)
                else segments.read_file(self._storage, chunk, columns)
            )

    @cached_property
    def items(self) -> ItemTable:
        items = tables.to_items(list(self.read_table(tables.ITEMS)))
        # Arrow's pool would retain the table's memory, which exceeds that of the ItemTable.
        pa.default_memory_pool().release_unused()
        return items

    def read_live_mask(self) -> Mask:
        """Return `items.is_live` without the cost of reading the item ids."""
        chunks = list(self.read_table(tables.ITEMS, ["row", "alive"]))
        if not chunks:
            return np.zeros(0, np.bool_)
        rows, is_live = (np.concatenate([chunk[name].to_numpy() for chunk in chunks]) for name in ("row", "alive"))
        return is_live[find_last_occurrences(rows)]

    def read_tombstones(self, since: float) -> Tombstones:
        """Return the tombstones whose `read_at` is `since` or later."""
        tombstones = Tombstones()
        for table in self.read_table(tables.TOMBSTONES):
            recent = table.filter(table["read_at"].to_numpy() >= since)
            stamps = tables.to_stamps(recent, np.arange(len(recent)))
            tombstones.add(recent["item_id"].to_pylist(), stamps, recent["read_at"].to_numpy())
        return tombstones

    def read_attribute_column(self, name: Literal["values", "stamps"]) -> NDArray[np.object_]:
        """Return a column of the attributes table by row, [len(items)]. It is empty for a row that has no record."""
        column = np.full(len(self.items), "" if name == "values" else b"", object)
        for table in self.read_table(tables.ATTRIBUTES, ["row", name]):
            # For a repeated index, NumPy assigns the last value.
            column[table["row"].to_numpy()] = table[name].to_numpy()
        return column

    def read_attributes(self, rows: Ints) -> pa.Table:
        """Return one column for each declared attribute, aligned with `rows`. An unset value is null."""
        texts = self.read_attribute_column("values")[rows].tolist() if self.attribute_schema else []
        return tables.to_attribute_columns(texts, self.attribute_schema)

    def read_knn_edges(self) -> KnnEdges:
        return tables.to_knn_edges(list(self.read_table(tables.NEIGHBORS)))

    def read_assignments(self, version_id: int) -> Assignments:
        """Return every SID that the version has issued, including those of deleted items."""
        chunks = self.read_table(tables.get_version_table_name(version_id), ["row", "sid", "cluster"])
        history = tables.to_assignments(chunks, len(self.spec.codebook_sizes))
        return history[history.find_retained_indices()]

    def read_live_assignments(self, version_id: int) -> Assignments:
        """Return the current assignment of each live item of the version, in row order."""
        levels = len(self.spec.codebook_sizes)
        rows, (sids, clusters) = self._read_live_codes(version_id, {"sid": levels, "cluster": levels - 1})
        return Assignments(rows, sids, clusters)

    def read_live_sids(self, version_id: int) -> tuple[Ints, Codes]:
        """Return only the rows and SIDs of `read_live_assignments`."""
        rows, (sids,) = self._read_live_codes(version_id, {"sid": len(self.spec.codebook_sizes)})
        return rows, sids

    def _read_live_codes(self, version_id: int, depths: dict[str, int]) -> tuple[Ints, list[Codes]]:
        """Return the live rows, and a [rows, depth] array per column in `depths`. Reads one segment at a time."""
        item_count = len(self.items)
        is_assigned = np.zeros(item_count, np.bool_)
        columns = [np.empty((item_count, depth), np.int32) for depth in depths.values()]
        for table in self.read_table(tables.get_version_table_name(version_id), ["row", *depths]):
            rows = table["row"].to_numpy()
            # For a repeated index, NumPy assigns the last value.
            for column, (name, depth) in zip(columns, depths.items(), strict=True):
                column[rows] = tables.to_codes(table[name], depth)
            is_assigned[rows] = True
        live_rows = np.flatnonzero(is_assigned & self.items.is_live[:item_count])
        return live_rows, columns if len(live_rows) == item_count else [
            column.take(live_rows, axis=0) for column in columns
        ]

    def read_codebooks(self, version_id: int) -> list[Floats]:
        return tables.to_codebooks(list(self.read_table(tables.get_codebooks_table_name(version_id))))

    def iter_vector_chunks(self) -> Iterator[tuple[Ints, Float16Vectors]]:
        """Yield (rows, vectors) for each chunk, oldest first. A row's last vector is its current one."""
        return map(tables.to_vectors, self.read_table(tables.VECTORS))

    def read_vectors(self, rows: Ints) -> Float16Vectors:
        """Return the vectors of the live `rows`, [len(rows), dimension].

        A result above `_IN_MEMORY_BYTES` is memory-mapped to a temporary file, so that its pages are reclaimable.

        Raises:
            NeedsOperator: if a row has no stored vector.
        """
        shape = (len(rows), self.spec.dimension)
        matrix: Float16Vectors
        if 2 * shape[0] * shape[1] <= _IN_MEMORY_BYTES:
            matrix = np.empty(shape, np.float16)
        else:
            with tempfile.TemporaryFile() as file:
                matrix = np.memmap(file, np.float16, "w+", shape=shape)
        index_of_row = np.full(len(self.items), -1)
        index_of_row[rows] = np.arange(len(rows))
        has_vector = np.zeros(len(rows), np.bool_)
        for chunk_rows, vectors in self.iter_vector_chunks():
            indices = index_of_row[chunk_rows]
            matrix[indices[indices >= 0]] = vectors[indices >= 0]
            has_vector[indices[indices >= 0]] = True
        if not has_vector.all():
            raise NeedsOperator(f"storage has no vector for item {self.items.item_ids[rows[has_vector.argmin()]]!r}")
        return matrix
