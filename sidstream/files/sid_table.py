"""`SidTable`, its reader for all supported formats, and its Parquet writer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidstream.core.arrays import Codes, Ints
from sidstream.core.index.assignments import Assignments, find_last_occurrences
from sidstream.core.index.item_table import ItemTable
from sidstream.errors import InvalidInput
from sidstream.files.atomic import replace_atomically
from sidstream.files.checksum import compute_checksum
from sidstream.files.export.formats import DELETED_FILE, FORMAT_FILES, MANIFEST_FILE
from sidstream.files.read.ids import make_positional_ids, read_ids
from sidstream.files.read.parquet import ParquetTable
from sidstream.files.read.sids import read_sid_matrix, read_sid_table
from sidstream.files.read.source import detect_format, wrap_read_errors
from sidstream.files.read.table import LogCallback
from sidstream.files.read.table_factory import open_table
from sidstream.limits import MAX_CODEBOOK_SIZE
from sidstream.serde.attributes import AttributeType

EXPORT_FORMAT = 1

_METADATA_KEY = b"sidstream"


@dataclass(frozen=True)
class SidTable:
    """Item ids, their SIDs [items, levels], and provenance metadata."""

    item_ids: list[str]
    sids: Codes
    codebook_sizes: tuple[int, ...] | None = None
    # Each item's permanent row id, with gaps for deleted items. None means 0..N-1.
    rows: Ints | None = None
    # The number of row ids ever allocated, including those of trailing deleted items.
    row_count: int | None = None
    model: str | None = None
    version: int | None = None
    seq: int | None = None
    # Issued SIDs that no live item has now. They must never be reissued. An item that has had several SIDs has several
    # records, in chronological order.
    deleted: SidTable | None = None
    # The number of such SIDs, even if the source file does not list them.
    deleted_count: int = 0
    # The file has no ids, so `item_ids` are 0-based row indexes.
    is_positional: bool = False
    # The SIDs were built with interactions. The name is a documented manifest key.
    behavioural: bool = False
    # From `export --where` or `--follow`, which omit some issued SIDs.
    is_partial: bool = False
    attribute_schema: dict[str, AttributeType] = field(default_factory=dict)
    # One column for each name in `attribute_schema`, in the order of `item_ids`. None if there is no schema.
    attributes: pa.Table | None = None


class TableMetadata(msgspec.Struct):
    """The fields of `SidTable` that are stored in Parquet metadata and in export manifests."""

    codebook_sizes: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_CODEBOOK_SIZE)], ...] | None = None
    row_count: int | None = None
    model: str | None = None
    version: int | None = None
    seq: int | None = None
    deleted_count: int = 0
    behavioural: bool = False
    is_partial: bool = False
    attribute_schema: dict[str, AttributeType] = {}


class ExportManifest(msgspec.Struct):
    format: int
    count: int
    checksum: str
    files: dict[str, Any]
    deleted_count: int = 0
    deleted_checksum: str | None = None


def build_version_table(
    items: ItemTable, issued: Assignments, codebook_sizes: Sequence[int], **metadata: Any
) -> SidTable:
    """Split the `issued` SIDs of a version into live and deleted. `metadata` sets other fields of `SidTable`."""
    live_indexes = find_last_occurrences(issued.rows)
    live_indexes = live_indexes[items.is_live[issued.rows[live_indexes]]]
    live = issued[live_indexes]
    superseded = issued[np.delete(np.arange(len(issued)), live_indexes)]
    deleted = (
        SidTable(items.get_item_ids(superseded.rows), superseded.sids, rows=superseded.rows)
        if len(superseded)
        else None
    )
    metadata |= {"row_count": len(items), "deleted": deleted, "deleted_count": len(superseded)}
    return SidTable(items.get_item_ids(live.rows), live.sids, tuple(codebook_sizes), live.rows, **metadata)


def get_metadata(table: SidTable) -> dict[str, Any]:
    metadata = {name: getattr(table, name) for name in TableMetadata.__struct_fields__}
    if not table.attribute_schema:
        del metadata["attribute_schema"]
    return json.loads(json.dumps(metadata, default=int))


def write_parquet(table: SidTable, path: Path) -> None:
    """Atomically write the columns `item_id` and `sid`, then `row` and the attributes if `table` has them."""
    item_count, level_count = table.sids.shape
    codes = pa.array(table.sids.reshape(-1), pa.int32())
    columns = {
        "item_id": pa.array(table.item_ids, pa.string()),
        "sid": pa.ListArray.from_arrays(np.arange(item_count + 1) * level_count, codes),
    }
    if table.rows is not None:
        columns["row"] = pa.array(table.rows, pa.int64())
    if table.attributes is not None:
        columns |= {name: table.attributes[name] for name in table.attribute_schema}
    arrow_table = pa.table(columns, metadata={_METADATA_KEY: json.dumps(get_metadata(table))})
    with replace_atomically(Path(path)) as temporary_path:
        pq.write_table(arrow_table, temporary_path, compression="zstd", write_page_checksum=True)


def read_sids(
    path: Path, log_callback: LogCallback | None = None, *, sid_column: str | None = None, id_column: str | None = None
) -> SidTable:
    """Read an export directory, index.json, a .npy matrix or a table. Ids are unique; SIDs may collide.

    `sid_column` and `id_column` select the columns of a table, unless it is Parquet that sidstream wrote.
    """
    path = Path(path)
    with wrap_read_errors(path):
        if path.name == MANIFEST_FILE:
            return _read_export(path.parent)
        if any((path / name).exists() for name in (MANIFEST_FILE, *FORMAT_FILES["parquet"])):
            return _read_export(path)
        table = (
            _read_matrix(path)
            if detect_format(path) == "npy"
            else _read_table(path, log_callback, sid_column, id_column)
        )
        if all((path.parent / name).exists() for name in (DELETED_FILE, MANIFEST_FILE)):
            manifest = read_export_manifest(path.parent)
            return replace(table, deleted_count=manifest.deleted_count) if path.name in manifest.files else table
        return table


def read_export_manifest(directory: Path) -> ExportManifest:
    try:
        return msgspec.json.decode((directory / MANIFEST_FILE).read_bytes(), type=ExportManifest)
    except FileNotFoundError:
        raise InvalidInput(f"there is no {MANIFEST_FILE}, so the export did not finish") from None
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{MANIFEST_FILE} is not an export's manifest: {error}") from None


def _read_export(directory: Path) -> SidTable:
    manifest = read_export_manifest(directory)
    if manifest.format != EXPORT_FORMAT:
        raise InvalidInput(f"the export has format {manifest.format}; this release reads {EXPORT_FORMAT}")
    (name,) = FORMAT_FILES["parquet"]
    for required_name in [name] + [DELETED_FILE] * bool(manifest.deleted_count):
        if not (directory / required_name).exists():
            raise InvalidInput(f"{required_name} is missing from the export")
    table = _verify_checksum(_read_table(directory / name), name, manifest.count, manifest.checksum)
    if not manifest.deleted_count:
        return table
    # `_read_table` would reject the repeated ids that this file may have.
    deleted_table = pq.read_table(directory / DELETED_FILE, columns=["item_id", "sid", "row"])
    sids = pc.list_flatten(deleted_table["sid"]).to_numpy().reshape(len(deleted_table), -1)
    deleted = SidTable(deleted_table["item_id"].to_pylist(), sids, rows=deleted_table["row"].to_numpy())
    _verify_checksum(deleted, DELETED_FILE, manifest.deleted_count, manifest.deleted_checksum)
    return replace(table, deleted=deleted)


def _verify_checksum(table: SidTable, name: str, expected_count: int, expected_checksum: str | None) -> SidTable:
    if len(table.item_ids) != expected_count or compute_checksum(table.item_ids, table.sids) != expected_checksum:
        raise InvalidInput(f"{name} does not match the checksum in {MANIFEST_FILE}; export again")
    return table


def _read_table(
    path: Path, log_callback: LogCallback | None = None, sid_column: str | None = None, id_column: str | None = None
) -> SidTable:
    table = open_table(path)
    stored_metadata = table.metadata.get(_METADATA_KEY) if isinstance(table, ParquetTable) else None
    try:
        metadata = msgspec.json.decode(stored_metadata or "{}", type=TableMetadata)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"its metadata is corrupt: {error}") from None
    if stored_metadata is not None:
        sid_column = id_column = None
    attributes = None
    if metadata.attribute_schema:
        # Hide the attributes from column inference, which could take `sku` for the ids or `code_0` for a level.
        if missing_names := [name for name in metadata.attribute_schema if table.sample.pop(name, None) is None]:
            raise InvalidInput(f"it has no column for the attribute {missing_names[0]!r}; export again")
        attributes = pq.read_table(path, columns=list(metadata.attribute_schema), page_checksum_verification=True)
    item_ids, sids, rows = read_sid_table(
        table,
        stored_metadata is not None,
        log_callback and (lambda text: log_callback(f"{path}: {text}")),
        sid_column,
        id_column,
    )
    if not len(sids):
        sids = sids.reshape(0, len(metadata.codebook_sizes or [1]))
    return SidTable(item_ids, sids, rows=rows, attributes=attributes, **msgspec.structs.asdict(metadata))


def _read_matrix(path: Path) -> SidTable:
    sids = read_sid_matrix(path)
    sids_name, ids_name = FORMAT_FILES["static"]
    if path.name != sids_name:
        return SidTable(make_positional_ids(len(sids)), sids, is_positional=True)
    # The `static` format is sorted by SID, so its rows cannot be matched by position.
    item_ids = read_ids(path.with_name(ids_name), "id")
    if len(item_ids) != len(sids):
        raise InvalidInput(f"holds {len(sids):,} SIDs, but {ids_name} has {len(item_ids):,} ids")
    return SidTable(item_ids, sids)
