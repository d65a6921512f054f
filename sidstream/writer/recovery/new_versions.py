"""Recover the tables of versions that went live after the snapshot, which the SID topic does not carry."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sidstream.core.cluster.labels import encode_labels
from sidstream.core.index.catalog import Catalog, StoredVersion
from sidstream.core.index.catch_up import VersionCatchUp
from sidstream.core.index.sid_assigner import SidAssigner, SplitPolicy
from sidstream.errors import NeedsOperator
from sidstream.kafka.broker import read_range
from sidstream.observability.logging import log
from sidstream.runtime.backends import Backends
from sidstream.serde import remaps
from sidstream.serde.events import Cursor
from sidstream.storage import lifecycle as rules
from sidstream.storage import segments, tables
from sidstream.storage.model import Manifest
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.redis_store import IndexHeader
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.recovery.from_redis import read_issued_sids
from sidstream.writer.recovery.recovered_index import RecoveredIndex


def recover_version_tables(backends: Backends, index: RecoveredIndex, header: IndexHeader | None) -> None:
    """Recover each table from the remaps topic and from Redis, as far as they have it."""
    _recover_remaps(backends, index)
    snapshot = index.snapshot
    for version_id, record in index.lifecycle.versions.items():
        redis_record = header.lifecycle.versions.get(version_id) if header else None
        if header and redis_record and redis_record.build.id == record.build.id:
            if version_id in index.incomplete_versions:
                rows, sids = read_issued_sids(index, backends.store, version_id)
                is_missing = index.get_version_table(version_id).is_unassigned(rows)
                index.get_version_table(version_id).merge_sids(rows[is_missing], sids[is_missing])
                is_remap_due = record.remap_due and redis_record.remap_due
                index.lifecycle = rules.update_version(index.lifecycle, version_id, remap_due=is_remap_due)
            if header.commit_state.entry_id > snapshot.commit_state.entry_id and record.state != "retired":
                index.lifecycle = rules.update_version(
                    index.lifecycle, version_id, pins=record.pins | redis_record.pins
                )
        if (
            version_id in index.incomplete_versions
            and index.get_version_table(version_id).is_unassigned(index.items.get_live_rows()).any()
        ):
            _check_unpublished(index, version_id)


def complete_versions(
    storage: ObjectStore, index: RecoveredIndex, manifest: Manifest, clock: Callable[[], float]
) -> Manifest:
    """Redo the steps of adoption that publish no event: assign SIDs to late items, and split oversized clusters."""
    if not (version_ids := sorted(index.incomplete_versions.intersection(manifest.lifecycle.live))):
        return manifest
    snapshot = Snapshot(storage, manifest)
    live_rows = index.items.get_live_rows()
    complete_version_id = max(
        version_id
        for version_id in manifest.lifecycle.live
        if not index.get_version_table(version_id).is_unassigned(live_rows).any()
    )
    policy = SplitPolicy(manifest.commit_state.split_threshold)
    catalog = Catalog(
        snapshot.items,
        snapshot.iter_vector_chunks(),
        {
            complete_version_id: StoredVersion(
                snapshot.read_codebooks(complete_version_id), snapshot.read_assignments(complete_version_id), policy
            )
        },
        uses_interactions=manifest.lifecycle.versions[complete_version_id].build.behavioural,
    )
    files = dict(manifest.files)
    usage = dict(manifest.commit_state.usage)
    lifecycle = manifest.lifecycle
    for version_id in version_ids:
        assignments = snapshot.read_assignments(version_id)
        name = tables.get_version_table_name(version_id)
        assigner = SidAssigner(
            snapshot.read_codebooks(version_id), assignments, catalog.items.is_live, catalog.vectors, policy
        )
        catch_up = VersionCatchUp(catalog, assigner, int(catalog.items.changed_at.max(initial=0)))
        while assigner.split_oversized() or not catch_up.apply_changes(max_items=10_000):
            pass
        new_assignments = assigner.take_changes().assignments
        table = tables.from_assignments(new_assignments, snapshot.items.get_item_ids(new_assignments.rows))
        files[name] = files.get(name, []) + segments.write_table(storage, name, [table], clock())
        usage[version_id] = replace(usage[version_id], issued=assigner.issued_count)
        if not (build := lifecycle.versions[version_id].build).clusters:
            cluster_count = int(encode_labels(assignments.clusters).max(initial=-1)) + 1
            lifecycle = rules.update_version(lifecycle, version_id, build=replace(build, clusters=cluster_count))
    return replace(manifest, files=files, lifecycle=lifecycle, commit_state=replace(manifest.commit_state, usage=usage))


def _check_unpublished(index: RecoveredIndex, version_id: int) -> None:
    """Raise NeedsOperator if the version's missing SIDs may have been published, since they cannot be reassigned."""
    lifecycle = index.lifecycle
    record = index.lifecycle.versions[version_id]
    if record.state == "retired":
        if not record.remap:
            log.warning("the final table of a retired version is incomplete", version=version_id)
    elif not (
        index.snapshot.lifecycle.has_prepared(version_id, record.build.id)
        and record.remap_due
        and version_id == max(lifecycle.versions)
        and lifecycle.active == index.snapshot.lifecycle.active
    ):
        raise NeedsOperator(
            f"storage is older than version {version_id}, and neither Redis nor the remaps topic has its table; "
            "a newer copy of storage is needed"
        )


def _recover_remaps(backends: Backends, index: RecoveredIndex) -> None:
    stored_versions = index.snapshot.lifecycle.versions
    topic = backends.settings.get_topic("remaps")
    missing_version_ids = {
        version_id
        for version_id, record in index.lifecycle.versions.items()
        if record.remap is None and (version_id not in stored_versions or stored_versions[version_id].remap_due)
    }
    if not missing_version_ids or (info := backends.broker.describe_topic(topic)) is None:
        return
    chunks: dict[int, dict[int, pa.Table]] = defaultdict(dict)
    begin_offsets: dict[int, int] = {}
    for record in read_range(backends.broker, topic, {0: info.start_offsets[0]}, info.end_offsets):
        message = remaps.parse_record(record, index.snapshot.spec.uuid)
        if message is None or message.new not in missing_version_ids:
            continue
        if isinstance(message, remaps.Chunk):
            chunks[message.new][message.number] = tables.from_remap_rows(message.items)
        elif isinstance(message, remaps.Begin):
            begin_offsets.setdefault(message.new, record.offset)
        elif all(version_id in chunks[message.new] for version_id in range(message.chunks)):
            version_chunks = chunks.pop(message.new)
            table = pa.concat_tables([tables.from_remap_rows([]), *map(version_chunks.get, range(message.chunks))])
            _apply_remap(backends.storage, index, message, table, begin_offsets.get(message.new))
            missing_version_ids.remove(message.new)


def _apply_remap(
    storage: ObjectStore, index: RecoveredIndex, commit: remaps.Commit, table: pa.Table, offset: int | None
) -> None:
    """Apply a complete remap to `index`, and rewrite its file under the published name."""
    version_id = commit.new
    build = index.lifecycle.versions[commit.new].build
    if version_id in index.incomplete_versions:
        rows = index.items.find_rows(table["item_id"].to_pylist())
        sids = tables.to_codes(table["new_sid"], len(index.snapshot.spec.codebook_sizes))
        indices = np.flatnonzero(rows >= 0)
        indices = indices[index.get_version_table(version_id).is_unassigned(rows[indices])]
        index.get_version_table(version_id).merge_sids(rows[indices], sids[indices])
    build = replace(
        build,
        churn=commit.churn,
        silhouette_before=commit.silhouette_before,
        silhouette_after=commit.silhouette_after,
        behavioural=commit.behavioural,
        traffic_churn=commit.traffic_churn,
    )
    name = commit.location.rpartition("/")[2]
    valid_at = Cursor(commit.seq, commit.offset, commit.epoch)
    remap = segments.write_remap(storage, name, table, version_id, build, commit.checksum, valid_at)
    index.lifecycle = rules.update_version(
        index.lifecycle, version_id, build=build, remap=replace(remap, offset=offset), remap_due=False
    )
