"""Repair: bring storage, and then Redis, up to date with everything that has been published.

Storage may miss a minute of changes or, if it is a backup, weeks. `RecoveredIndex` accumulates them from the SID
topic (`from_events.py`) or, if the topic has lost them, from Redis (`from_redis.py`). `new_versions.py` recovers
the tables of versions that are missing from storage.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from sidstream.runtime.backends import Backends
from sidstream.serde.events import Cursor, Event
from sidstream.serde.records import PUBLIC_FORMAT
from sidstream.storage import leader_commands, redis_commands, segments
from sidstream.storage.lease import Lease
from sidstream.storage.model import Manifest, OutboxProgress
from sidstream.storage.redis_store import IndexHeader, RedisStore
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.recovery import from_redis
from sidstream.writer.recovery.from_events import replay_events
from sidstream.writer.recovery.new_versions import complete_versions, recover_version_tables
from sidstream.writer.recovery.recovered_index import RecoveredIndex


def recover_from_events(
    backends: Backends, manifest: Manifest, published: Iterable[Event], cursor: Cursor, header: IndexHeader | None
) -> Manifest:
    """Write a manifest that includes the `published` events. Their vectors follow when the input is replayed."""
    index = RecoveredIndex(Snapshot(backends.storage, manifest))
    replay_events(index, published, backends.now())
    unpublished = manifest.unpublished[len(manifest.unpublished) - (index.commit_state.seq - cursor.seq) :]
    return _write_recovered_index(backends, index, header, cursor, unpublished)


def recover_from_redis(backends: Backends, manifest: Manifest, cursor: Cursor, header: IndexHeader) -> Manifest:
    """Write a manifest that matches the state in Redis."""
    index = RecoveredIndex(Snapshot(backends.storage, manifest))
    from_redis.import_redis_state(index, backends.store, header)
    return _write_recovered_index(
        backends, index, header, cursor, from_redis.read_logged_events(backends.store, header, cursor.seq)
    )


def _write_recovered_index(
    backends: Backends, index: RecoveredIndex, header: IndexHeader | None, cursor: Cursor, unpublished: list[str]
) -> Manifest:
    recover_version_tables(backends, index, header)
    manifest = index.write_tables(backends.storage, backends.now)
    manifest = complete_versions(backends.storage, index, manifest, backends.now)
    # With a new entry id, Redis matches no manifest until it is fully rewritten, so a crash repeats the repair.
    commit_state = replace(
        manifest.commit_state, entry_id=manifest.commit_state.entry_id + 1, epoch=manifest.writer_epoch
    )
    manifest = replace(manifest, commit_state=commit_state, published=cursor, unpublished=unpublished)
    segments.write_manifest(backends.storage, manifest)
    return manifest


def rewrite_redis(store: RedisStore, lease: Lease, snapshot: Snapshot) -> None:
    """Rewrite Redis from `snapshot`. Each version's keys are replaced atomically, so readers see no partial state."""
    keys = store.keys
    manifest = snapshot.manifest
    for version_id in snapshot.lifecycle.live:
        for commands in redis_commands.stage_version(
            keys, snapshot.items, snapshot.read_assignments(version_id), snapshot.items.is_live
        ):
            lease.commit(commands)
        lease.commit(redis_commands.publish_staged(keys, version_id))
    for commands in redis_commands.replace_neighbors(keys, snapshot.items, snapshot.read_knn_edges()):
        lease.commit(commands)
    if snapshot.attribute_schema:
        for commands in redis_commands.stage_attributes(keys, snapshot.items, snapshot.read_attribute_column("values")):
            lease.commit(commands)
    version_ids = {*leader_commands.list_version_ids(store), *snapshot.lifecycle.versions}
    entry_id = manifest.commit_state.entry_id
    spec = replace(snapshot.spec, format=PUBLIC_FORMAT)
    progress = OutboxProgress(
        entry_id - bool(manifest.unpublished), entry_id, manifest.published, "", manifest.starts_at
    )
    lease.commit(
        [
            redis_commands.publish_staged_attributes(keys),
            *leader_commands.reset_state(keys, spec, progress),
            *redis_commands.write_lifecycle(
                keys, snapshot.lifecycle, sorted(version_ids - set(snapshot.lifecycle.live))
            ),
            *redis_commands.write_commit_state(keys, snapshot.commit_state),
        ]
    )


def backfill_deleted_items(store: RedisStore, lease: Lease, snapshot: Snapshot) -> None:
    """Part of the migration from format 1, which had `deleted` but not `deleted_items`."""
    for version_id in leader_commands.find_versions_without_deleted_items(store, snapshot.lifecycle.live):
        current = snapshot.read_assignments(version_id).select_current()
        deleted = current[~snapshot.items.is_live[current.rows]]
        item_ids = snapshot.items.get_item_ids(deleted.rows)
        for command in redis_commands.replace_deleted_items(store.keys, version_id, item_ids, deleted.sids):
            lease.execute_fenced([command])
