"""Leader takeover: fence previous leaders, determine what has been published, and reconcile Redis with it."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from sidstream.errors import Fenced, NeedsOperator
from sidstream.kafka.broker import Broker, TopicInfo, create_dead_letter_topic, ensure_topic, is_same_topic
from sidstream.observability.logging import log
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.runtime.spec import check_attribute_settings, check_spec, create_spec, require_dimension
from sidstream.serde import events
from sidstream.serde.events import Cursor
from sidstream.serde.records import STORAGE_FORMAT
from sidstream.settings import IndexSettings
from sidstream.storage import leader_commands, redis_commands, segments
from sidstream.storage.lease import Lease
from sidstream.storage.model import CommitState, LogEntry, Manifest
from sidstream.storage.object_store import ObjectStore, create_unmounted_error
from sidstream.storage.redis_store import IndexHeader, RedisStore
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.recovery.from_redis import is_redis_complete
from sidstream.writer.recovery.repair import (
    backfill_deleted_items,
    recover_from_events,
    recover_from_redis,
    rewrite_redis,
)
from sidstream.writer.sid_topic import PublishedEvents, SidTopic, begin_epoch, has_events_before
from sidstream.writer.stream.input_topic import check_start_from, get_initial_offsets


@dataclass(frozen=True)
class RecoveryOptions:
    """The actions that an operator has allowed. A takeover fails if it needs one that is not allowed."""

    create: bool = False
    # Rewrite Redis from storage and the SID topic, regardless of its current contents.
    restore: bool = False
    # Continue although the SID topic has lost records that may be needed.
    accept_loss: bool = False


@dataclass(frozen=True)
class TakeoverResult:
    """The state from which a new leader resumes."""

    manifest: Manifest
    # The log entries after `manifest`.
    log_tail: list[LogEntry]
    sid_topic: SidTopic
    # The last entry whose dead letters are known to be in Kafka.
    last_dead_letter_entry_id: int


def take_over_index(
    backends: Backends, lease: Lease, metrics: WriterMetrics, options: RecoveryOptions
) -> TakeoverResult:
    """Begin a leader epoch, and repair Redis if it has lost writes. The caller holds `lease`.

    A crash at any point leaves the same work to the next leader.

    Raises:
        Fenced: if a newer leader has taken over.
        NeedsOperator: if Redis, storage and the SID topic conflict in a way that `options` does not cover.
    """
    broker = backends.broker
    storage = backends.storage
    topic_name = backends.settings.get_topic("sids")
    store = backends.store
    header = store.find_header()
    initial_manifest = find_index(backends, header, options.restore) or _create_index(backends, options)
    info, loss = _check_sid_topic(broker, topic_name, initial_manifest, header, options)
    create_dead_letter_topic(
        broker, backends.settings.get_topic("dead-letters"), backends.settings.get_topic("embeddings")
    )

    # Fencing check: a process that has lost the lease would otherwise fence its successor with a newer epoch.
    lease.execute_fenced()
    # Begin the epoch before reading: whatever a previous leader published before it is stored or logged by then.
    epoch = begin_epoch(broker, topic_name, initial_manifest.spec.uuid)
    manifest = _read_newest_manifest(storage, backends.settings.index)
    # If the lease is still held now, any later leader has a later epoch.
    lease.execute_fenced()
    log_tail = None if options.restore else _read_log_tail(store, storage, manifest, header)
    if loss is None and epoch < manifest.writer_epoch:
        raise Fenced("fenced by a newer leader epoch on the SID topic")
    generation = manifest.generation + (loss is not None)
    manifest = replace(
        manifest,
        generation=generation,
        writer_epoch=epoch,
        revision=0,
        sids_topic_id=info.id or manifest.sids_topic_id,
    )
    if loss == "stored":
        manifest = _restart_event_stream(manifest, manifest.published.seq)

    published = PublishedEvents(broker, topic_name, manifest.spec.uuid, info, manifest.published, epoch + 1)
    is_logged = _log_has_published_events(manifest, log_tail or [], published)
    if header and published.has_expired_records and published.first_seq is None:
        # If records unknown to Redis have expired, it may have been rolled back together with storage.
        is_logged = info.start_offsets[0] <= header.progress.cursor.offset
    if header and log_tail is not None and is_logged:
        if not log_tail and not manifest.unpublished:
            manifest = replace(manifest, published=published.cursor)
        # This supersedes any manifest that a previous leader may still write.
        segments.write_manifest(storage, manifest)
        _delete_stale_keys(store, lease, manifest)
        backfill_deleted_items(store, lease, Snapshot(storage, manifest, log_tail))
        cursor = published.cursor
        last_dead_letter_entry_id = header.progress.published
    else:
        if header and not options.restore:
            metrics.repairs += 1
            log.warning(
                "Redis has lost acknowledged writes (failover or restored backup); repairing it",
                epoch=epoch,
                published_seq=published.cursor.seq,
            )
        manifest = _recover_manifest(backends, manifest, published, header, options, loss is not None)
        log_tail = []
        rewrite_redis(store, lease, Snapshot(storage, manifest))
        cursor = manifest.published
        last_dead_letter_entry_id = manifest.commit_state.entry_id

    sid_topic = SidTopic(broker, topic_name, manifest, cursor)
    # If there is no newer epoch yet, every later leader will see this manifest.
    sid_topic.check_epoch()
    metrics.takeovers += 1
    return TakeoverResult(manifest, log_tail, sid_topic, last_dead_letter_entry_id)


def find_index(backends: Backends, header: IndexHeader | None, restoring: bool = False) -> Manifest | None:
    """Return the newest manifest, after checking that Redis, storage and the settings refer to the same index.

    Returns None for a new index, which requires that Redis, storage and the SID topic are all empty.
    """
    settings = backends.settings
    storage = backends.storage
    manifest = segments.read_manifest(storage)
    latest = header or manifest
    check_attribute_settings(latest.commit_state.attribute_schema if latest else {}, settings)
    if manifest is None:
        if header is not None or restoring:
            raise NeedsOperator(f"storage at {storage.location} holds no index; is SIDSTREAM_STORAGE__URL right?")
        info = backends.broker.describe_topic(settings.get_topic("sids"))
        if info is not None and info.end_offsets[0] > 0:
            raise NeedsOperator(
                f"topic {settings.get_topic('sids')} has events, but Redis and storage have no index "
                f"{settings.index.name!r}; check their addresses, or delete the topic to start afresh"
            )
        return None
    check_spec(manifest.spec, settings.index)
    if header is not None and header.spec.uuid != manifest.spec.uuid:
        raise NeedsOperator(f"Redis and storage at {storage.location} hold different indexes of the same name")
    if header is None and manifest.lifecycle.versions and not restoring:
        # With an automatic restore, a daemon with a wrong Redis address would compete with the real leader.
        raise NeedsOperator(
            f"index {manifest.spec.name!r} is in storage but not in Redis at {backends.store.connection.address}; "
            "if that Redis is the right one, run `sidstream restore`"
        )
    return manifest


def _create_index(backends: Backends, options: RecoveryOptions) -> Manifest:
    settings = backends.settings
    broker = backends.broker
    if not options.create:
        backends.store.require_header(None)
    # Validate before any topic is created.
    require_dimension(settings.index)
    check_start_from(backends)
    topic_specs = {
        settings.get_topic("sids"): (1, {"cleanup.policy": "delete"}),
        settings.get_topic("embeddings"): (settings.kafka.input_partitions, {}),
        settings.get_topic("remaps"): (1, {"cleanup.policy": "delete"}),
    }
    created = [
        name
        for name, topic_spec in topic_specs.items()
        if not broker.describe_topic(name) and broker.create_topic(name, *topic_spec)
    ]
    topics = {name: ensure_topic(broker, name, *topic_spec) for name, topic_spec in topic_specs.items()}
    dead_letter_topic = settings.get_topic("dead-letters")
    if create_dead_letter_topic(broker, dead_letter_topic, settings.get_topic("embeddings")):
        created.append(dead_letter_topic)
        topics[dead_letter_topic] = ensure_topic(broker, dead_letter_topic)
    sids_topic_id = topics[settings.get_topic("sids")].id
    initial_offsets = get_initial_offsets(broker, settings, topics[settings.get_topic("embeddings")], backends.now())
    manifest = Manifest(
        create_spec(settings.index, sids_topic_id),
        CommitState(settings.index.split_threshold, input=initial_offsets),
        sids_topic_id=sids_topic_id,
        created_topics={name: topics[name].id for name in created},
        writer_epoch=-1,
    )
    segments.write_manifest(backends.storage, manifest)
    return manifest


def _read_newest_manifest(storage: ObjectStore, settings: IndexSettings) -> Manifest:
    if (manifest := segments.read_manifest(storage)) is None:
        raise create_unmounted_error(storage.location)
    check_spec(manifest.spec, settings)
    # A takeover that keeps failing would otherwise leave a manifest each time.
    segments.delete_manifests(storage, segments.list_manifests(storage), older_than=manifest)
    # Formats 2 and 3 only add tables and fields. The format number locks out older writers, which would drop them.
    return replace(manifest, spec=replace(manifest.spec, format=STORAGE_FORMAT))


def _read_log_tail(
    store: RedisStore, storage: ObjectStore, manifest: Manifest, header: IndexHeader | None
) -> list[LogEntry] | None:
    """Return the log entries after `manifest`, or None if Redis has been rolled back to before it."""
    if header is None:
        return None
    if (log_tail := store.read_log_between(manifest.commit_state, header.commit_state)) is not None:
        return log_tail
    if (
        header.progress.manifest > segments.get_manifest_name(manifest)
        and header.progress.stored > manifest.commit_state.entry_id
    ):
        raise NeedsOperator(
            f"storage at {storage.location} is older than Redis; put the current one back, "
            "or run `sidstream restore` to rebuild from this one, Redis and the topics"
        )
    return None


def _check_sid_topic(
    broker: Broker, topic_name: str, manifest: Manifest, header: IndexHeader | None, options: RecoveryOptions
) -> tuple[TopicInfo, Literal["stored", "logged"] | None]:
    """Describe the SID topic, and classify its lost events.

    Returns:
        The topic, and the loss: None, "stored" if events in storage are lost, or "logged" if the log has all of them.

    Raises:
        NeedsOperator: if events are lost and `options.accept_loss` is not set.
    """
    uuid = manifest.spec.uuid
    info = ensure_topic(broker, topic_name) if options.accept_loss else broker.describe_topic(topic_name)
    latest_cursor = manifest.published
    if header and header.progress.manifest >= segments.get_manifest_name(
        replace(manifest, writer_epoch=-1, revision=0)
    ):
        latest_cursor = max(latest_cursor, header.progress.cursor, key=lambda cursor: cursor.offset)
    if info is not None:
        is_same = is_same_topic(manifest.sids_topic_id, info)
        if (
            is_same
            and info.end_offsets[0] > manifest.writer_epoch
            and has_events_before(broker, topic_name, info, uuid, latest_cursor)
        ):
            return info, None
        if options.accept_loss:
            has_stored_events = is_same and has_events_before(broker, topic_name, info, uuid, manifest.published)
            return info, "logged" if has_stored_events else "stored"
    raise NeedsOperator(
        f"topic {topic_name} is not the SID topic that this index has written, or has lost records; "
        "check the Kafka settings, or run `sidstream accept-loss` and start subscribers afresh"
    )


def _restart_event_stream(manifest: Manifest, seq: int) -> Manifest:
    """Restart the event stream at `seq` + 1 after this leader's epoch record, ignoring all earlier records."""
    start = Cursor(seq, manifest.writer_epoch + 1, manifest.writer_epoch)
    return replace(manifest, published=start, starts_at=start)


def _log_has_published_events(manifest: Manifest, log_tail: list[LogEntry], published: PublishedEvents) -> bool:
    """Return whether `log_tail` has every published event after `manifest`. Exhausts `published` to set its cursor."""
    logged_events = [value for entry in log_tail for _, value in entry.events]
    indexed_events = ((event.seq - manifest.commit_state.seq - 1, event) for event in published)
    return not sum(
        event_index >= len(logged_events) or logged_events[event_index] != events.encode_event(event)
        for event_index, event in indexed_events
        if event_index >= 0
    )


def _recover_manifest(
    backends: Backends,
    manifest: Manifest,
    published: PublishedEvents,
    header: IndexHeader | None,
    options: RecoveryOptions,
    has_loss: bool,
) -> Manifest:
    """Write a manifest that covers everything published, from the SID topic if it is complete, else from Redis."""
    cursor = published.cursor
    first_seq = published.first_seq
    has_gap = published.has_expired_records and (first_seq is None or first_seq > manifest.commit_state.seq + 1)
    if (has_gap or has_loss) and options.restore and header and is_redis_complete(backends.store, header, cursor.seq):
        seq = max(cursor.seq, header.progress.cursor.seq)
        if has_loss:
            manifest = _restart_event_stream(manifest, seq)
        return recover_from_redis(backends, manifest, replace(cursor, seq=seq), header)
    if not has_gap:
        return recover_from_events(backends, manifest, published, cursor, header)
    if not options.accept_loss:
        raise NeedsOperator(
            f"neither Redis nor topic {backends.settings.get_topic('sids')} still has all the events after seq "
            f"{manifest.published.seq}, so SIDs that were published may be issued again; "
            "`sidstream restore --accept-loss` goes on all the same"
        )
    manifest = _restart_event_stream(manifest, manifest.published.seq)
    return recover_from_events(backends, manifest, [], manifest.published, header)


def _delete_stale_keys(store: RedisStore, lease: Lease, manifest: Manifest) -> None:
    """Delete the stored log entries and the staged keys that the previous leader left."""
    keys = store.keys
    last_stored_id = manifest.commit_state.entry_id
    stored_ids = [entry_id for entry_id in leader_commands.list_log_entry_ids(store) if entry_id <= last_stored_id]
    for command in redis_commands.trim_log(keys, stored_ids):
        lease.execute_fenced([command])
    lease.execute_fenced(redis_commands.clear_staged(keys))
