"""Publish a version's remap: first as a Parquet file, then as records on the remaps topic."""

import secrets
from itertools import islice

import numpy as np

from sidstream.admin.submit import submit_request, take_published_snapshot
from sidstream.files.checksum import compute_checksum
from sidstream.files.remap import build_remap_table
from sidstream.kafka.broker import append_in_batches, ensure_topic
from sidstream.runtime.backends import Backends
from sidstream.runtime.memory import release_freed_memory
from sidstream.serde import remap_chunks, remaps
from sidstream.serde.records import Message, build_index_headers
from sidstream.storage import requests, segments, tables
from sidstream.storage.model import BuildInfo, RemapInfo
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.snapshot import Snapshot

_ROWS_PER_BATCH = 50_000


def publish_due_remaps(backends: Backends) -> None:
    """Publish every pending remap, including that of an interrupted compactor or load. Safe to call concurrently."""
    for version_id, record in backends.store.get_header().lifecycle.versions.items():
        if record.remap_due:
            _publish_remap(backends, version_id)


def _publish_remap(backends: Backends, version_id: int) -> None:
    # Only a published snapshot is authoritative: Redis may be ahead of it, or have rolled back.
    snapshot = take_published_snapshot(backends)
    record = snapshot.lifecycle.versions.get(version_id)
    if record is None or not record.remap_due:
        return
    if record.remap is None:
        request = requests.RecordRemap(version_id, _write_remap_file(backends.storage, snapshot, version_id))
        record = take_published_snapshot(backends, request).lifecycle.get_version(version_id)
    if remap := record.remap:
        # Delete the remap files of other compactors and of interrupted attempts.
        for name in backends.storage.list_names(segments.REMAPS):
            if (
                name.startswith(f"{segments.REMAPS}/{_get_file_stem(record.build, version_id)}")
                and name != remap.file.name
            ):
                backends.storage.delete(name)
        offset = _send_remap(backends, version_id, record.build, remap)
        submit_request(backends, requests.RemapPublished(version_id, offset, backends.settings.compaction.auto_promote))


def _get_file_stem(build: BuildInfo, version_id: int) -> str:
    return f"v{build.base or 0}-to-v{version_id}."


def _write_remap_file(storage: ObjectStore, snapshot: Snapshot, version_id: int) -> RemapInfo:
    build = snapshot.lifecycle.versions[version_id].build
    valid_at = snapshot.manifest.published
    rows, sids = snapshot.read_live_sids(version_id)
    old_sids = sids[:0]
    had_sid = np.zeros(len(rows), np.bool_)
    if build.base is not None:
        old_rows, old_sids = snapshot.read_live_sids(build.base)
        had_sid = np.isin(rows, old_rows, kind="table")
        old_sids = old_sids.compress(np.isin(old_rows, rows, kind="table"), axis=0)
    item_ids = tables.build_id_column(snapshot.items, rows)
    # Otherwise the snapshot's cached item table would stay in memory.
    del snapshot.items, rows
    release_freed_memory()
    checksum = compute_checksum(item_ids, sids)
    table = build_remap_table(item_ids, had_sid, old_sids, sids)
    name = f"{_get_file_stem(build, version_id)}{secrets.token_hex(4)}.parquet"
    return segments.write_remap(storage, name, table, version_id, build, checksum, valid_at)


def _send_remap(backends: Backends, version_id: int, build: BuildInfo, remap: RemapInfo) -> int:
    """Send `remap` to the remaps topic, and return the offset of its `begin` record."""
    broker = backends.broker
    topic = backends.settings.get_topic("remaps")
    headers = build_index_headers(backends.store.get_header().spec.uuid)
    ensure_topic(broker, topic)

    def append_values(*values: bytes) -> list[tuple[int, int]]:
        return list(append_in_batches(broker, topic, 0, [Message(None, value, headers) for value in values]))

    ((offset, _),) = append_values(remaps.encode_message(remaps.Begin(build.base, version_id)))
    chunks = remap_chunks.encode_remap_chunks(
        build.base, version_id, segments.read_batches(backends.storage, remap.file, _ROWS_PER_BATCH)
    )
    chunk_count = 0
    while values := list(islice(chunks, 8)):
        append_values(*values)
        chunk_count += len(values)
    commit = remaps.Commit(
        old=build.base,
        new=version_id,
        chunks=chunk_count,
        count=remap.count,
        checksum=remap.checksum,
        seq=remap.valid_at.seq,
        offset=remap.valid_at.offset,
        epoch=remap.valid_at.epoch,
        location=f"{backends.storage.location}/{remap.file.name}",
        **build.quality,
    )
    append_values(remaps.encode_message(commit))
    return offset
