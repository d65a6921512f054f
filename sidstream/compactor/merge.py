"""Merges segment files, purges the vectors of deleted items, and garbage-collects unreferenced files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa

from sidstream.admin.submit import RequestRejected, submit_request, take_published_snapshot
from sidstream.core.arrays import Ints, Mask
from sidstream.core.build.executor import Executor, StoreArray
from sidstream.core.cluster.labels import encode_labels, group_rows
from sidstream.core.index.assignments import find_last_occurrences
from sidstream.executors.datasets import read_segment_rows
from sidstream.executors.factory import open_executor
from sidstream.runtime.backends import Backends
from sidstream.runtime.build_stage import build_stage
from sidstream.storage import requests, segments, tables
from sidstream.storage.model import FileEdit, Manifest, StoredFile
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.snapshot import Snapshot

# A restart reads every file, so small files are merged between rebuilds once that eliminates this many.
MIN_FILES_SAVED = 200
_SMALL_FILE_BYTES = segments.FILE_BYTES // 8
_FILES_PER_TASK = 8
# Longer than a request can still add a file to the manifest, even with hours of clock skew.
_GC_GRACE_SECONDS = 2 * requests.FILE_LIFETIME_SECONDS

# A vector file, and which of its records to retain.
type _FilteredFile = tuple[StoredFile, Mask]


def is_merge_due(manifest: Manifest) -> bool:
    """Whether a merge is due between rebuilds."""
    saved_count = sum(len(run) - 1 for files in manifest.files.values() for run in _find_small_runs(files))
    has_grown_attributes = _has_outgrown_last_merge(manifest.files.get(tables.ATTRIBUTES, ()), purge_deleted=False)
    return saved_count >= MIN_FILES_SAVED or _has_high_space_amplification(manifest) or has_grown_attributes


@build_stage()
def merge_segments(backends: Backends, purge_deleted: bool) -> None:
    """Merge small files. With `purge_deleted`, also rewrite every file that contains a deleted item's vector."""
    storage = backends.storage
    # Computed before the snapshot, so that files referenced later survive, however long this process is paused.
    gc_cutoff = backends.now() - _GC_GRACE_SECONDS
    snapshot = take_published_snapshot(backends)
    _delete_orphaned_files(storage, snapshot.manifest, gc_cutoff)
    edits = []
    for table_name, files in snapshot.manifest.files.items():
        if table_name == tables.VECTORS and (purge_deleted or _has_high_space_amplification(snapshot.manifest)):
            item_count = snapshot.commit_state.live_items
            with open_executor(backends.settings, item_count, snapshot.spec.dimension) as executor:
                edits += _drop_obsolete_vectors(storage, backends.now, executor, snapshot, files, purge_deleted)
        elif table_name == tables.ATTRIBUTES and _has_outgrown_last_merge(files, purge_deleted):
            edits.append(_merge_run(storage, backends.now, snapshot, table_name, files))
        elif not table_name.endswith("codebooks"):
            runs = [files] if purge_deleted and _needs_full_merge(table_name, files) else _find_small_runs(files)
            edits += [_merge_run(storage, backends.now, snapshot, table_name, run) for run in runs]
    if edits:
        # The new files are left to garbage collection: after a Redis rollback, a rejected merge may have been applied.
        with suppress(RequestRejected):
            submit_request(backends, requests.Merge(edits))


def _delete_orphaned_files(storage: ObjectStore, manifest: Manifest, cutoff: float) -> None:
    """Delete unreferenced files written before `cutoff`, which crashes and rejected candidates leave behind."""
    referenced = segments.get_segment_names(manifest) | manifest.replaced.keys()
    storage.delete_partial_writes(cutoff)
    for name in storage.list_names(segments.SEGMENTS):
        write_time = segments.parse_write_time(name)
        if name not in referenced and write_time is not None and write_time < cutoff:
            storage.delete(name)


def _has_high_space_amplification(manifest: Manifest) -> bool:
    """Whether two thirds of the stored vectors are obsolete, as when a catalog is sent again each night."""
    live_bytes = manifest.commit_state.live_items * (2 * manifest.spec.dimension + 8)
    return sum(file.size for file in manifest.files.get(tables.VECTORS, ())) > 3 * live_bytes + _SMALL_FILE_BYTES


def _has_outgrown_last_merge(files: Sequence[StoredFile], purge_deleted: bool) -> bool:
    """Whether a table has tripled since its last full merge or, with `purge_deleted`, may have changed at all."""
    # The files of a full merge, or of a load, come first and share one write time.
    write_times = [segments.parse_write_time(file.name) for file in files]
    merged_bytes = sum(file.size for file, time in zip(files, write_times, strict=True) if time == write_times[0])
    return len(files) > 1 if purge_deleted else sum(file.size for file in files) > 3 * merged_bytes + _SMALL_FILE_BYTES


def _needs_full_merge(table_name: str, files: Sequence[StoredFile]) -> bool:
    """Whether a table whose records supersede each other has grown since its last full merge."""
    return table_name != tables.TOMBSTONES and any(file.size < _SMALL_FILE_BYTES for file in files[:-1])


def _find_small_runs(files: Sequence[StoredFile]) -> Iterator[Sequence[StoredFile]]:
    """Yield runs of small files. Only adjacent files can be merged, since the last record of a row wins."""
    for is_small, group in groupby(files, lambda file: file.size < _SMALL_FILE_BYTES):
        run = list(group) if is_small else []
        # Size-tiered, to bound write amplification: skip leading files that are larger than all later ones together.
        later_bytes = sum(file.size for file in run)
        start = 0
        while start < len(run) and run[start].size > (later_bytes := later_bytes - run[start].size):
            start += 1
        if len(run) - start > 1:
            yield run[start:]


@build_stage()
def _merge_run(
    storage: ObjectStore, clock: Callable[[], float], snapshot: Snapshot, table_name: str, files: Sequence[StoredFile]
) -> FileEdit:
    """Rewrite `files` without the records that later ones among them supersede."""
    chunks: Iterator[pa.Table] = (segments.read_file(storage, file) for file in files)
    if table_name in (tables.VECTORS, tables.ATTRIBUTES):
        latest_masks = _mask_latest_records([segments.read_rows(storage, file) for file in files])
        chunks = map(pa.Table.filter, chunks, latest_masks, strict=False)
    elif table_name == tables.NEIGHBORS and files[0] == snapshot.manifest.files[table_name][0]:
        # With no earlier file, an empty record supersedes nothing and can be dropped.
        chunks = iter([tables.from_knn_edges(tables.to_knn_edges(list(chunks)))])
    elif table_name != tables.TOMBSTONES:
        table = tables.concat_chunks(chunks)
        if table_name in (tables.ITEMS, tables.NEIGHBORS):
            indices = find_last_occurrences(table["row"].to_numpy())
        else:
            indices = tables.to_assignments([table], len(snapshot.spec.codebook_sizes)).find_retained_indices()
        chunks = _take_in_chunks(table, indices)
    added = segments.write_table(storage, table_name, chunks, clock())
    return FileEdit(table_name, added, [file.name for file in files])


def _take_in_chunks(table: pa.Table, indices: Ints) -> Iterator[pa.Table]:
    """Yield `table.take(indices)` in chunks. `take` concatenates all ids, which can overflow 32-bit string offsets."""
    fields = [field.with_type(pa.large_string()) if field.type == pa.string() else field for field in table.schema]
    combined = table.cast(pa.schema(fields)).combine_chunks()
    return (combined.take(indices[chunk]).cast(table.schema) for chunk in segments.iter_slices(len(indices)))


def _drop_obsolete_vectors(
    storage: ObjectStore,
    clock: Callable[[], float],
    executor: Executor,
    snapshot: Snapshot,
    files: Sequence[StoredFile],
    purge_deleted: bool,
) -> list[FileEdit]:
    """Rewrite the files that are small or mostly obsolete or, with `purge_deleted`, contain a deleted item's vector."""
    rows_by_file = list(read_segment_rows(storage, executor, files))
    live_mask = snapshot.read_live_mask()
    selected = []
    has_stale_file = False
    for file, rows, is_latest in zip(files, rows_by_file, _mask_latest_records(rows_by_file), strict=True):
        is_live = live_mask[rows]
        is_stale = 2 * (is_latest & is_live).sum() <= len(rows) or (purge_deleted and not is_live.all())
        if is_stale or file.size < _SMALL_FILE_BYTES:
            selected.append((file, is_latest & is_live))
            has_stale_file |= bool(is_stale)
    if not has_stale_file and len(selected) < 2:
        return []
    # The new files replace the last selected file, so that they follow every record that they supersede.
    *earlier_names, last_name = (file.name for file, _ in selected)
    results = executor.map(partial(_rewrite_files, storage, clock()), _batch_files(selected))
    return [
        FileEdit(tables.VECTORS, [], earlier_names),
        FileEdit(tables.VECTORS, [file for added in results for file in added], [last_name]),
    ]


def _batch_files(files: list[_FilteredFile]) -> list[list[_FilteredFile]]:
    """Split `files` into runs whose retained records fill about _FILES_PER_TASK new files."""
    sizes = [file.size * int(is_retained.sum()) // max(len(is_retained), 1) for file, is_retained in files]
    task_ids = (np.cumsum(sizes) - sizes) // (_FILES_PER_TASK * segments.FILE_BYTES)
    return [[files[index] for index in run] for run in group_rows(encode_labels(task_ids))]


def _rewrite_files(storage: ObjectStore, now: float, _: StoreArray, files: list[_FilteredFile]) -> list[StoredFile]:
    chunks = (segments.read_file(storage, file).filter(is_retained) for file, is_retained in files)
    return segments.write_table(storage, tables.VECTORS, chunks, now)


def _mask_latest_records(rows_by_file: list[Ints]) -> list[Mask]:
    """Return, for each file, which records no later record of the same row supersedes."""
    if not rows_by_file:
        return []
    is_latest = np.zeros(sum(map(len, rows_by_file)), np.bool_)
    is_latest[find_last_occurrences(np.concatenate(rows_by_file))] = True
    return np.split(is_latest, np.cumsum([len(rows) for rows in rows_by_file[:-1]], dtype=np.int64))
