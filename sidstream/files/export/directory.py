"""The export directory. Writing its manifest is the commit point."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np

from sidstream.core.arrays import Mask
from sidstream.core.index.assignments import find_last_occurrences
from sidstream.disk import fsync_path
from sidstream.errors import InvalidInput
from sidstream.files.atomic import check_writable, replace_atomically
from sidstream.files.checksum import compute_checksum
from sidstream.files.export.formats import (
    DELETED_FILE,
    ENGINE_FORMATS,
    FALLBACK_SIDS_FILE,
    FORMAT_FILES,
    FORMATS,
    HISTORY_FORMATS,
    MANIFEST_FILE,
)
from sidstream.files.export.options import ExportOptions, resolve_options
from sidstream.files.export.writers import WRITERS
from sidstream.files.read.source import wrap_read_errors
from sidstream.files.sid_import import check_code_range, check_deleted_listed, check_no_collisions
from sidstream.files.sid_table import EXPORT_FORMAT, SidTable, get_metadata, read_export_manifest, write_parquet
from sidstream.serde.ids import check_unique_ids
from sidstream.serde.row_errors import quote_value

# Lists the export's files while there is no manifest, so that an interrupted export can be rerun.
_UNFINISHED_MARKER = ".unfinished"
_ALL_FILES = {name for names in FORMAT_FILES.values() for name in names} | {DELETED_FILE, FALLBACK_SIDS_FILE}


class EmptyCatalog(InvalidInput):
    """An engine's catalog would have no item, which FlashRec takes to mean no constraint and the others reject."""


def _add_parquet_format(formats: Sequence[str]) -> list[str]:
    """Parquet is always written, because readers verify the checksum against it."""
    return [name for name in FORMATS if name == "parquet" or name in formats]


def _list_previous_files(directory: Path) -> set[str]:
    with wrap_read_errors(directory):
        if (directory / MANIFEST_FILE).exists():
            return _ALL_FILES & set(read_export_manifest(directory).files)
        if (directory / _UNFINISHED_MARKER).exists():
            return _ALL_FILES & set((directory / _UNFINISHED_MARKER).read_text().split())
    return set()


def prepare_directory(directory: Path, formats: Sequence[str]) -> None:
    """Create `directory`, and raise InvalidInput if `formats` could not be exported to it."""
    for name in formats:
        if name not in FORMATS:
            raise InvalidInput(f"unknown format {quote_value(name)}; choose from {', '.join(FORMATS)}")
    if "grid" in formats and find_spec("torch") is None:
        raise InvalidInput("the grid format needs PyTorch: install sidstream[torch]")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"cannot create the directory {directory}: {error.strerror}") from None
    check_writable(directory / MANIFEST_FILE)
    previous_files = _list_previous_files(directory)
    for file in chain([DELETED_FILE, FALLBACK_SIDS_FILE], *map(FORMAT_FILES.__getitem__, _add_parquet_format(formats))):
        if file not in previous_files and (directory / file).exists():
            raise InvalidInput(f"{directory / file} is not from an earlier export; choose another directory")


def _append_deleted_items(table: SidTable) -> SidTable:
    """Return the live items, followed by each deleted item with its latest SID."""
    if (deleted := table.deleted) is None:
        return table
    assert table.rows is not None
    assert deleted.rows is not None
    indexes = find_last_occurrences(deleted.rows)
    indexes = indexes[~np.isin(deleted.rows[indexes], table.rows)]
    item_ids = [deleted.item_ids[index] for index in indexes.tolist()]
    return _concatenate_tables(table, SidTable(item_ids, deleted.sids[indexes], rows=deleted.rows[indexes]))


def _concatenate_tables(table: SidTable, appended: SidTable) -> SidTable:
    assert table.rows is not None
    assert appended.rows is not None
    return replace(
        table,
        item_ids=table.item_ids + appended.item_ids,
        sids=np.concatenate([table.sids, appended.sids]),
        rows=np.concatenate([table.rows, appended.rows]),
    )


def _select_items(table: SidTable, mask: Mask) -> SidTable:
    """Return the items where `mask` [items] is set, with their row ids and without the deleted items."""
    return replace(
        table,
        item_ids=list(compress(table.item_ids, mask)),
        sids=table.sids[mask],
        rows=np.flatnonzero(mask) if table.rows is None else table.rows[mask],
        row_count=table.row_count or len(mask),
        attributes=None if table.attributes is None else table.attributes.filter(mask),
        deleted=None,
        deleted_count=0,
        is_partial=True,
    )


def _describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def write_export(
    table: SidTable,
    directory: Path,
    formats: Sequence[str],
    extra_metadata: dict[str, Any] | None = None,
    include_deleted: bool = False,
    fallback_sids: SidTable | None = None,
    options: ExportOptions | None = None,
    filter_masks: Mask | None = None,
) -> dict[str, Any]:
    """Write the files of `formats`, then the manifest, and return the manifest.

    A previous export in `directory` is replaced, and stays valid until every new file is staged.

    Args:
        extra_metadata: additional manifest keys.
        include_deleted: add deleted items to the `HISTORY_FORMATS`.
        fallback_sids: items that own no SID. They are added to the `HISTORY_FORMATS` and listed in their own file.
        filter_masks: [filters, items]. Only the items that pass a filter are written. vllm-gr has a trie for each.

    Raises:
        InvalidInput: if `table` or `options` is invalid, or the export would overwrite a foreign file.
        EmptyCatalog: if an engine's catalog, or one of its tries, would be empty.
    """
    directory = Path(directory)
    if table.codebook_sizes is None:
        raise InvalidInput("an export needs the codebook sizes, and the SID file does not store them")
    check_code_range(table, table.codebook_sizes)
    if not table.is_partial:
        check_deleted_listed(table)
    check_unique_ids(table.item_ids)
    check_no_collisions(table)
    resolved_options = resolve_options(options or ExportOptions(), formats, table.codebook_sizes)
    if filter_masks is not None:
        is_selected = filter_masks.any(axis=0)
        table = _select_items(table, is_selected)
        resolved_options = replace(resolved_options, filter_masks=filter_masks[:, is_selected])
    if any(name in ENGINE_FORMATS for name in formats):
        if filter_masks is not None and not (has_items := filter_masks.any(axis=1)).all():
            raise EmptyCatalog(f"no item passes --where number {has_items.argmin() + 1}; an engine needs at least one")
        if not table.item_ids:
            raise EmptyCatalog("there is no item to export; an engine needs at least one")
    prepare_directory(directory, formats)

    formats = _add_parquet_format(formats)
    deleted = table.deleted
    history_table = _append_deleted_items(table) if include_deleted else table
    if fallback_sids:
        history_table = _concatenate_tables(history_table, fallback_sids)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".sidstream-") as name:
        staging_directory = Path(name)
        for format_name in formats:
            paths = (staging_directory / file for file in FORMAT_FILES[format_name])
            format_table = history_table if format_name in HISTORY_FORMATS else table
            if format_name != "parquet":
                format_table = replace(format_table, sids=format_table.sids[:, : resolved_options.levels])
            WRITERS[format_name](format_table, resolved_options, *paths)
        if deleted:
            write_parquet(deleted, staging_directory / DELETED_FILE)
        if fallback_sids:
            write_parquet(fallback_sids, staging_directory / FALLBACK_SIDS_FILE)
        files = {path.name: _describe_file(path) for path in sorted(staging_directory.iterdir())}
        manifest = (extra_metadata or {}) | get_metadata(table)
        manifest |= {
            "format": EXPORT_FORMAT,
            "count": len(table.item_ids),
            "checksum": compute_checksum(table.item_ids, table.sids),
            "deleted_checksum": deleted and compute_checksum(deleted.item_ids, deleted.sids),
            "include_deleted": include_deleted,
            "stand_in_count": len(fallback_sids.item_ids) if fallback_sids else 0,
            "levels": resolved_options.levels,
            "token_format": resolved_options.token_format,
            "formats": formats,
            "files": files,
        }
        _publish_files(staging_directory, directory, set(files), json.dumps(manifest, indent=2) + "\n")
    return manifest


def _publish_files(staging_directory: Path, directory: Path, files: set[str], manifest: str) -> None:
    previous_files = _list_previous_files(directory)
    for name in files:
        fsync_path(staging_directory / name)
    with replace_atomically(directory / _UNFINISHED_MARKER) as marker:
        marker.write_text("\n".join(previous_files | files))
    # From here until the new manifest appears, readers see an unfinished export rather than a mixed one.
    (directory / MANIFEST_FILE).unlink(missing_ok=True)
    fsync_path(directory)
    for name in previous_files - files:
        (directory / name).unlink(missing_ok=True)
    for name in files:
        (staging_directory / name).replace(directory / name)
    fsync_path(directory)
    with replace_atomically(directory / MANIFEST_FILE) as temporary_path:
        temporary_path.write_text(manifest)
    (directory / _UNFINISHED_MARKER).unlink()
