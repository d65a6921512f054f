"""Conversions between the stored Arrow tables and arrays. Tables are append-only: the last record of a `row` wins.

items          row, item_id, alive, <stamp>, changed
tombstones     item_id, <stamp>, read_at: deletes of ids that had no row
vectors        row, vector (little-endian float16, unit length)
neighbours     row, rows (little-endian int32, -1 for none), thousandths (little-endian int16), arrived
attributes     row, values (a JSON object, or empty), stamps (`AttributeStamps` as MessagePack, or empty)
v<N>           row, item_id, sid, cluster
v<N>-codebooks level, vector (little-endian float32), in code order

<stamp> is the fields of `STAMP_DTYPE`. Formats 1 and 2 lack `kind` and `event_timestamp`. Their files are read
as they are, and a merge with newer files leaves nulls in those columns.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pa_json
from numpy.typing import NDArray

from sidstream.core.arrays import Codes, Floats, Ints
from sidstream.core.index.assignments import Assignments, find_last_occurrences
from sidstream.core.index.conflict_resolver import Step
from sidstream.core.index.id_table import StringArray
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.core.index.stamps import STAMP_DTYPE, RecordKind, Stamps
from sidstream.core.index.vector_store import Float16Vectors
from sidstream.limits import MAX_ID_BYTES
from sidstream.serde.attributes import AttributeSchema
from sidstream.serde.event_encoder import to_arrow_strings
from sidstream.serde.remaps import RemapRow

# The maximum data size of one Arrow string array.
_ARRAY_BYTES = 2**31 - 1
_CODES = pa.list_(pa.field("element", pa.int32()))
_ATTRIBUTE_TYPES = {
    "bool": pa.bool_(),
    "keyword": pa.string(),
    "keywords": pa.list_(pa.string()),
    "number": pa.float64(),
}
_STAMP_FIELDS = STAMP_DTYPE.names or ()

ATTRIBUTES = "attributes"
ITEMS = "items"
NEIGHBORS = "neighbours"
TOMBSTONES = "tombstones"
VECTORS = "vectors"


def get_version_table_name(version_id: int) -> str:
    return f"v{version_id}"


def get_codebooks_table_name(version_id: int) -> str:
    return f"v{version_id}-codebooks"


def build_id_column(items: ItemTable, rows: Ints) -> pa.Array | pa.ChunkedArray:
    """Return the item ids of `rows`, chunked if they exceed `_ARRAY_BYTES`, as 60 million UUIDs do."""
    if len((item_ids := items.item_ids.take(rows)).data) <= _ARRAY_BYTES:
        return to_arrow_strings(item_ids)
    step = _ARRAY_BYTES // MAX_ID_BYTES
    return pa.chunked_array([build_id_column(items, rows[start : start + step]) for start in range(0, len(rows), step)])


def to_texts(column: pa.ChunkedArray) -> StringArray:
    array = column.cast(pa.large_string()).combine_chunks()
    bounds = np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array) + 1]
    return StringArray(bounds - bounds[0], np.frombuffer(array.buffers()[2], np.uint8)[bounds[0] : bounds[-1]].copy())


def concat_chunks(chunks: Iterable[pa.Table]) -> pa.Table:
    """Concatenate chunks of one table, which may have different storage formats."""
    return pa.concat_tables(chunks, promote_options="default")


def to_stamps(table: pa.Table, indices: Ints) -> Stamps:
    """Return the stamps at `indices` of an items or tombstones table, of any storage format."""
    defaults = {"kind": pa.scalar(RecordKind.EVENT.value, pa.int8()), "event_timestamp": table["timestamp"]}
    stamps = np.empty(len(indices), STAMP_DTYPE)
    for name in _STAMP_FIELDS:
        column = table[name] if name in table.column_names else pa.nulls(len(table), pa.int64())
        stamps[name] = (pc.coalesce(column, defaults[name]) if column.null_count else column).to_numpy()[indices]
    return stamps


def _from_stamps(stamps: Stamps) -> dict[str, NDArray[Any]]:
    return {name: np.ascontiguousarray(stamps[name]) for name in _STAMP_FIELDS}


def from_items(items: ItemTable, rows: Ints) -> pa.Table:
    return pa.table(
        {
            "row": rows.astype(np.int64),
            "item_id": build_id_column(items, rows),
            "alive": items.is_live[rows],
            **_from_stamps(items.stamps[rows]),
            "changed": items.changed_at[rows],
        }
    )


def to_items(chunks: Sequence[pa.Table]) -> ItemTable:
    if not chunks:
        return ItemTable.from_ids([])
    # Convert one column at a time: a second copy of the whole table would set this process's peak memory.
    table = concat_chunks(chunks)
    indices = find_last_occurrences(table["row"].to_numpy())
    # `take` concatenates all ids into one array, which may overflow the 32-bit offsets of `string`.
    item_ids = to_texts(table["item_id"].cast(pa.large_string()).take(indices))
    is_live, changed_at = (
        np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in table[name].chunks])[indices]
        for name in ("alive", "changed")
    )
    return ItemTable(item_ids, is_live, to_stamps(table, indices), changed_at)


def from_tombstones(deletes: Step, read_at: float) -> pa.Table:
    return pa.table(
        {
            "item_id": pa.array(deletes.item_ids, pa.string()),
            **_from_stamps(deletes.stamps),
            "read_at": np.full(len(deletes), read_at, np.float64),
        }
    )


def from_attributes(rows: Ints, texts: Sequence[str], stamps: Sequence[bytes] | None = None) -> pa.Table:
    """`texts` has each row's `encode_attributes`. Without `stamps`, any event overrides the values."""
    return pa.table(
        {
            "row": rows.astype(np.int64),
            "values": pa.array(texts, pa.string()),
            "stamps": pa.array([b""] * len(rows) if stamps is None else stamps, pa.binary()),
        }
    )


def to_attribute_columns(texts: Sequence[str], schema: AttributeSchema) -> pa.Table:
    """Parse `encode_attributes` texts into one column for each attribute of `schema`. An unset value is null."""
    arrow_schema = pa.schema({name: _ATTRIBUTE_TYPES[attribute_type] for name, attribute_type in schema.items()})
    if not schema or not len(texts):
        return arrow_schema.empty_table()
    lines = pa.BufferReader("\n".join([text or "{}" for text in texts]).encode())
    return pa_json.read_json(lines, pa_json.ReadOptions(use_threads=False), pa_json.ParseOptions(arrow_schema))


def from_vectors(rows: Ints, vectors: Float16Vectors) -> pa.Table:
    return pa.table({"row": rows.astype(np.int64), "vector": _build_binary_column(vectors)})


def to_vectors(table: pa.Table) -> tuple[Ints, Float16Vectors]:
    return table["row"].to_numpy(), _to_matrix(table["vector"], np.float16)


def from_knn_edges(edges: KnnEdges) -> pa.Table:
    return pa.table(
        {
            "row": edges.rows.astype(np.int64),
            "rows": _build_binary_column(edges.neighbor_rows.astype(np.int32)),
            "thousandths": _build_binary_column(edges.similarities_permille),
            "arrived": edges.inserted_at.astype(np.int64),
        }
    )


def to_knn_edges(chunks: Sequence[pa.Table]) -> KnnEdges:
    """Return the last k-NN edge list of each row, omitting empty lists."""
    if not chunks:
        return KnnEdges.create_empty(np.zeros(0, np.int64))
    table = pa.concat_tables(chunks)
    table = table.take(find_last_occurrences(table["row"].to_numpy()))
    neighbor_rows = _to_matrix(table["rows"], np.int32)
    similarities = _to_matrix(table["thousandths"], np.int16)
    return KnnEdges(table["row"].to_numpy(), neighbor_rows, similarities, table["arrived"].to_numpy()).drop_empty()


def from_remap_rows(remap_rows: Sequence[RemapRow]) -> pa.Table:
    columns = zip(*remap_rows, strict=True) if remap_rows else ((), (), ())
    return pa.table(list(map(list, columns)), pa.schema({"item_id": pa.string(), "old_sid": _CODES, "new_sid": _CODES}))


def from_assignments(assignments: Assignments, item_ids: list[str] | pa.Array | pa.ChunkedArray) -> pa.Table:
    return pa.table(
        {
            "row": assignments.rows.astype(np.int64),
            "item_id": pa.array(item_ids, pa.string()) if isinstance(item_ids, list) else item_ids,
            "sid": build_codes_column(assignments.sids),
            "cluster": build_codes_column(assignments.clusters),
        }
    )


def to_assignments(chunks: Iterable[pa.Table], levels: int) -> Assignments:
    """Return all records of `chunks` in order, including superseded ones."""
    columns = [(np.zeros(0, np.int64), np.zeros((0, levels), np.int32), np.zeros((0, levels - 1), np.int32))]
    columns += (
        (chunk["row"].to_numpy(), to_codes(chunk["sid"], levels), to_codes(chunk["cluster"], levels - 1))
        for chunk in chunks
    )
    return Assignments(*map(np.concatenate, zip(*columns, strict=True)))


def from_codebooks(codebooks: Sequence[Floats]) -> pa.Table:
    levels = np.repeat(np.arange(len(codebooks), dtype=np.int32), [len(codebook) for codebook in codebooks])
    return pa.table({"level": levels, "vector": _build_binary_column(np.concatenate(codebooks, dtype=np.float32))})


def to_codebooks(chunks: Sequence[pa.Table]) -> list[Floats]:
    table = pa.concat_tables(chunks)
    return np.split(_to_matrix(table["vector"], np.float32), np.bincount(table["level"].to_numpy()).cumsum()[:-1])


def build_codes_column(codes: Codes) -> pa.Array:
    flat = np.ascontiguousarray(codes, np.int32).ravel()
    offsets = np.arange(0, len(flat) + 1, codes.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, flat, type=_CODES)


def to_codes(column: pa.ChunkedArray, depth: int) -> Codes:
    flat = [np.zeros(0, np.int32), *(chunk.flatten().to_numpy() for chunk in column.chunks)]
    return np.concatenate(flat).reshape(-1, depth)


def to_ipc(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def from_ipc(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _build_binary_column(matrix: NDArray[Any]) -> pa.Array:
    arrow_type = pa.binary(matrix.shape[1] * matrix.itemsize)
    return pa.Array.from_buffers(arrow_type, len(matrix), [None, pa.py_buffer(np.ascontiguousarray(matrix))])


def _to_matrix(column: pa.ChunkedArray, dtype: Any) -> NDArray[Any]:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    width = array.type.byte_width // np.dtype(dtype).itemsize
    values = np.frombuffer(array.buffers()[1] or b"", dtype, (array.offset + len(array)) * width)
    return values.reshape(-1, width)[array.offset :]
