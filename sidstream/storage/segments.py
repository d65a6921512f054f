"""Segments, the immutable Parquet files of an index, and the manifests that list them."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c

from sidstream.core.arrays import Floats, Ints
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.vector_store import Float16Vectors
from sidstream.errors import NeedsOperator, Unavailable
from sidstream.serde.events import Cursor
from sidstream.storage import tables
from sidstream.storage.model import BuildInfo, FileEdit, Manifest, RemapInfo, StoredFile, decode_spec
from sidstream.storage.object_store import MissingFile, ObjectStore

# A file is read completely to verify its checksum, so this size bounds a reader's memory.
FILE_BYTES = 64 << 20
SEGMENTS = "segments"
MANIFESTS = "manifests"
REMAPS = "remaps"
_ROWS_PER_SLICE = 1 << 18


def write_file(storage: ObjectStore, name: str, table: pa.Table) -> StoredFile:
    sink = pa.BufferOutputStream()
    # Vectors are incompressible, and compression would dominate the time to write them.
    compression = "none" if "vector" in table.column_names else "zstd"
    pq.write_table(table, sink, compression=compression, use_dictionary=False, write_statistics=False)
    data = memoryview(sink.getvalue())
    storage.put(name, data)
    return StoredFile(name, len(data), crc32c(data))


def write_table(storage: ObjectStore, table_name: str, chunks: Iterable[pa.Table], now: float) -> list[StoredFile]:
    """Write `chunks` in order as segments of about `FILE_BYTES`. Each file name contains `now` and `table_name`."""
    files: list[StoredFile] = []
    pending: list[pa.Table] = []

    def flush_pending() -> None:
        file_name = f"{SEGMENTS}/{int(now)}-{secrets.token_hex(6)}.{table_name}.parquet"
        files.append(write_file(storage, file_name, tables.concat_chunks(pending)))
        pending.clear()

    pending_bytes = 0
    for chunk in chunks:
        row_bytes = chunk.nbytes // max(len(chunk), 1) + 1
        for start in range(0, len(chunk), step := max(FILE_BYTES // row_bytes, 1)):
            table_slice = chunk.slice(start, step)
            if pending and pending_bytes + len(table_slice) * row_bytes > FILE_BYTES:
                flush_pending()
                pending_bytes = 0
            pending.append(table_slice)
            pending_bytes += len(table_slice) * row_bytes
    if pending:
        flush_pending()
    return files


def iter_slices(row_count: int) -> Iterator[slice]:
    """Split `range(row_count)` into slices, to build a large table in bounded memory."""
    return (slice(start, min(start + _ROWS_PER_SLICE, row_count)) for start in range(0, row_count, _ROWS_PER_SLICE))


def write_version(
    storage: ObjectStore,
    version_id: int,
    codebooks: list[Floats],
    assignments: Assignments,
    item_ids: pa.Array,
    now: float,
) -> dict[str, list[StoredFile]]:
    """Write a version's tables, and return their files by table name. `item_ids` has one id per assignment."""
    chunks = (tables.from_assignments(assignments[span], item_ids[span]) for span in iter_slices(len(assignments)))
    version_table = tables.get_version_table_name(version_id)
    codebooks_table = tables.get_codebooks_table_name(version_id)
    return {
        version_table: write_table(storage, version_table, chunks, now),
        codebooks_table: write_table(storage, codebooks_table, [tables.from_codebooks(codebooks)], now),
    }


def write_remap(
    storage: ObjectStore, name: str, table: pa.Table, version_id: int, build: BuildInfo, checksum: str, valid_at: Cursor
) -> RemapInfo:
    metadata = {"from": build.base, "to": version_id, "seq": valid_at.seq, "checksum": checksum, **build.quality}
    table = table.replace_schema_metadata({"sidstream": msgspec.json.encode(metadata)})
    return RemapInfo(write_file(storage, f"{REMAPS}/{name}", table), len(table), checksum, valid_at)


def parse_write_time(name: str) -> int | None:
    """Return the Unix time in the name of a file from `write_table`, or None for any other name."""
    timestamp = name.removeprefix(f"{SEGMENTS}/").partition("-")[0]
    return int(timestamp) if timestamp.isdigit() and name.endswith(".parquet") else None


def read_bytes(storage: ObjectStore, file: StoredFile) -> bytes:
    """Read `file` and verify its size and checksum. Raises NeedsOperator on a mismatch."""
    data = storage.get(file.name)
    if len(data) != file.size or crc32c(data) != file.crc32c:
        raise NeedsOperator(f"{storage.location}/{file.name} is damaged; put it back from a backup")
    return data


def read_file(storage: ObjectStore, file: StoredFile, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(read_bytes(storage, file))).read(columns, use_threads=False)


def read_batches(storage: ObjectStore, file: StoredFile, batch_size: int) -> Iterator[pa.RecordBatch]:
    return pq.ParquetFile(pa.BufferReader(read_bytes(storage, file))).iter_batches(batch_size, use_threads=False)


def read_rows(storage: ObjectStore, file: StoredFile) -> Ints:
    return read_file(storage, file, ["row"])["row"].to_numpy()


def read_vectors(storage: ObjectStore, file: StoredFile) -> Float16Vectors:
    return tables.to_vectors(read_file(storage, file))[1]


def apply_edits[Chunk](
    chunks_by_table: Mapping[str, Sequence[StoredFile | Chunk]], edits: Sequence[FileEdit]
) -> dict[str, list[StoredFile | Chunk]]:
    """Return the chunks of each table after `edits`. Added files take the index of the first removed file, or 0."""
    result = {name: list(chunks) for name, chunks in chunks_by_table.items()}
    for edit in edits:
        chunks = [] if edit.removed is None else result.get(edit.table, [])
        removed = set(edit.removed or ())
        removed_mask = [isinstance(chunk, StoredFile) and chunk.name in removed for chunk in chunks]
        index = removed_mask.index(True) if any(removed_mask) else 0
        kept = [chunk for chunk, is_removed in zip(chunks, removed_mask, strict=True) if not is_removed]
        result[edit.table] = [*kept[:index], *edit.added, *kept[index:]]
    return result


def get_segment_names(manifest: Manifest) -> set[str]:
    return {file.name for files in manifest.files.values() for file in files}


def get_manifest_name(manifest: Manifest) -> str:
    """Names sort by (generation, epoch, revision), so a fenced leader's late manifest is never the newest."""
    return f"{MANIFESTS}/{manifest.generation:04d}-{manifest.writer_epoch + 1:020d}-{manifest.revision:012d}.json"


class _ChecksummedManifest(msgspec.Struct):
    crc32c: int
    manifest: msgspec.Raw


class _ManifestSpec(msgspec.Struct):
    spec: msgspec.Raw


def write_manifest(storage: ObjectStore, manifest: Manifest) -> None:
    body = msgspec.json.encode(manifest)
    storage.put(get_manifest_name(manifest), msgspec.json.encode(_ChecksummedManifest(crc32c(body), msgspec.Raw(body))))


def list_manifests(storage: ObjectStore) -> list[str]:
    return [name for name in storage.list_names(MANIFESTS) if name.endswith(".json")]


def delete_manifests(storage: ObjectStore, names: Iterable[str], older_than: Manifest) -> None:
    """Best effort: a later call deletes whatever this one cannot."""
    with suppress(Unavailable):
        for name in names:
            if name < get_manifest_name(older_than):
                storage.delete(name)


def read_manifest(storage: ObjectStore) -> Manifest | None:
    """Return the newest manifest, or None if `storage` has no index. Raises NeedsOperator if it is corrupt."""
    names = list_manifests(storage)
    while names:
        try:
            if data := storage.get(names[-1]):
                return _decode_manifest(data, f"{storage.location}/{names[-1]}")
            # An interrupted S3 upload by release 0.1.0 could leave an empty manifest. No later state depends on it.
            names.pop()
        except MissingFile:
            # The leader has deleted it since the listing.
            names, previous_names = list_manifests(storage), names
            if names == previous_names:
                raise
    return None


def _decode_manifest(data: bytes, source: str) -> Manifest:
    try:
        checksummed = msgspec.json.decode(data, type=_ChecksummedManifest)
        decode_spec(msgspec.json.decode(checksummed.manifest, type=_ManifestSpec).spec, source)
        if crc32c(bytes(checksummed.manifest)) == checksummed.crc32c:
            return msgspec.json.decode(checksummed.manifest, type=Manifest)
    except ValueError:
        pass
    raise NeedsOperator(f"{source} is damaged; put it back from a backup")
