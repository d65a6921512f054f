"""`sidstream verify`: check an index's invariants in storage, Redis and the SID topic."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress, islice

import numpy as np

from sidstream.core.cluster.labels import encode_labels
from sidstream.core.index.assignments import Assignments
from sidstream.errors import NeedsOperator
from sidstream.kafka.broker import read_range
from sidstream.runtime.backends import Backends
from sidstream.serde import events
from sidstream.serde.attributes import encode_attributes
from sidstream.serde.event_encoder import encode_neighbor_lists
from sidstream.serde.events import Cursor, EventSequencer
from sidstream.serde.sid import format_sid
from sidstream.storage import segments
from sidstream.storage.object_store import MissingFile, ObjectStore
from sidstream.storage.redis_commands import format_sids, read_active_and_seq, read_hash_fields
from sidstream.storage.redis_store import RedisStore
from sidstream.storage.snapshot import Snapshot

_MAX_EXAMPLES = 5
_MAX_RECHECKED_FIELDS = 2000

# Redis key -> hash field -> the actual value, which is None for a missing field.
_Mismatches = dict[str, dict[bytes, bytes | None]]


@dataclass
class VerificationResult:
    """The output of `verify --json`: what was checked, and the problems found."""

    items: int = 0
    versions: list[int] = field(default_factory=list)
    events: int = 0
    problems: list[str] = field(default_factory=list)


def verify_index(backends: Backends, check_topic: bool = True) -> VerificationResult:
    """Check the index. Read-only, and free of false positives while the leader commits."""
    while True:
        manifest_names = segments.list_manifests(backends.storage)
        try:
            return _verify_snapshot(backends, check_topic)
        except MissingFile as error:
            # Retry if a concurrent merge has replaced the file.
            manifest = segments.read_manifest(backends.storage)
            is_referenced = manifest and any(name in str(error) for name in segments.get_segment_names(manifest))
            if is_referenced or manifest_names == segments.list_manifests(backends.storage):
                return VerificationResult(problems=[str(error)])
        except NeedsOperator as error:
            return VerificationResult(problems=[str(error)])


def _verify_snapshot(backends: Backends, check_topic: bool) -> VerificationResult:
    keys = backends.store.keys
    info = backends.broker.describe_topic(backends.settings.get_topic("sids")) if check_topic else None
    snapshot, _, replies = backends.read_index(*read_active_and_seq(keys))
    lifecycle = snapshot.lifecycle
    items = snapshot.items
    result = VerificationResult(int(items.is_live.sum()), lifecycle.live)
    problems = result.problems
    if replies != [lifecycle.active and b"%d" % lifecycle.active, b"%d" % snapshot.commit_state.seq]:
        problems.append(f"{keys.active} and {keys.seq} should be {lifecycle.active} and {snapshot.commit_state.seq}")
    problems += _check_files(backends.storage, snapshot)
    for version_id in lifecycle.versions:
        problems += (f"version {version_id}: {problem}" for problem in _check_version(snapshot, version_id))
    problems += _check_redis(backends, snapshot)
    if check_topic and info is None:
        problems.append(f"there is no topic {backends.settings.get_topic('sids')}")
    elif info is not None:
        problems += islice(
            _check_topic(backends, snapshot, info.start_offsets, info.end_offsets, result), _MAX_EXAMPLES
        )
    return result


def _check_files(storage: ObjectStore, snapshot: Snapshot) -> Iterator[str]:
    items = snapshot.items
    if (items.item_ids.find_rows(items.item_ids.take(all_rows := np.arange(len(items)))) != all_rows).any():
        yield "an item id has more than one row"
    has_vector = np.zeros(len(items), np.bool_)
    for rows, _ in snapshot.iter_vector_chunks():
        has_vector[rows] = True
    if (missing_rows := np.flatnonzero(items.is_live & ~has_vector)).size:
        yield f"{len(missing_rows):,} live items have no stored vector, such as {items.item_ids[missing_rows[0]]!r}"
    texts = snapshot.read_attribute_column("values")
    if (deleted_rows := np.flatnonzero(texts.astype(np.bool_) & ~items.is_live[: len(items)])).size:
        yield f"{len(deleted_rows):,} deleted items have attributes, such as {items.item_ids[deleted_rows[0]]!r}"
    for version_id, record in snapshot.lifecycle.versions.items():
        snapshot.read_codebooks(version_id)
        if record.remap:
            segments.read_bytes(storage, record.remap.file)


def _check_version(snapshot: Snapshot, version_id: int) -> Iterator[str]:
    assignments = snapshot.read_assignments(version_id)
    items = snapshot.items
    sizes = snapshot.spec.codebook_sizes
    if ((assignments.sids < 0) | (assignments.sids >= sizes)).any():
        yield f"a code is outside the codebook sizes {list(sizes)}"
        return
    labels = encode_labels(assignments.sids)
    if (duplicate_labels := np.flatnonzero(np.bincount(labels) > 1)).size:
        indices = np.flatnonzero(labels == duplicate_labels[0])
        owner_ids = items.get_item_ids(assignments.rows[indices])
        yield f"SID {format_sid(assignments.sids[indices[0]])} belongs to {owner_ids}"
    if not snapshot.spec.reissue_on_split and len(assignments.select_current()) != len(assignments):
        yield "an item's SID has changed"
    if version_id not in snapshot.lifecycle.live:
        return
    if (missing_rows := np.setdiff1d(items.get_live_rows(), assignments.rows)).size:
        yield f"{len(missing_rows):,} live items have no SID, such as {items.item_ids[missing_rows[0]]!r}"
    prefixes, counts = assignments.count_cluster_members(items.is_live)
    if counts.max(initial=0) > snapshot.commit_state.split_threshold and _has_unused_prefix(assignments, snapshot):
        yield f"cluster {format_sid(prefixes[counts.argmax()])} has {counts.max()} members, above split_threshold"


def _has_unused_prefix(assignments: Assignments, snapshot: Snapshot) -> bool:
    used_count = encode_labels(np.concatenate([assignments.sids[:, :-1], assignments.clusters])).max() + 1
    return bool(int(used_count) < snapshot.spec.capacity // snapshot.spec.codebook_sizes[-1])


def _iter_expected_hashes(store: RedisStore, snapshot: Snapshot) -> Iterator[tuple[str, dict[bytes, bytes]]]:
    """Yield (key, expected contents) for each public hash, one at a time to bound memory."""

    def encode_hash(fields: Iterable[str], values: Iterable[str]) -> dict[bytes, bytes]:
        return dict(zip(map(str.encode, fields), map(str.encode, values), strict=True))

    items = snapshot.items
    versions = snapshot.lifecycle.versions
    yield store.keys.versions, encode_hash(map(str, versions), (record.state for record in versions.values()))
    edges = snapshot.read_knn_edges()
    yield store.keys.neighbors, encode_hash(items.get_item_ids(edges.rows), encode_neighbor_lists(edges, items))
    texts = snapshot.read_attribute_column("values")
    rows = np.flatnonzero(texts)
    yield store.keys.attributes, encode_hash(items.get_item_ids(rows), texts[rows])
    for version_id in snapshot.lifecycle.live:
        keys = store.keys.get_version_keys(version_id)
        assignments = snapshot.read_assignments(version_id)
        item_ids = items.get_item_ids(assignments.rows)
        sids = format_sids(assignments.sids)
        is_live = items.is_live[assignments.rows]
        yield keys.items, encode_hash(compress(item_ids, is_live), compress(sids, is_live))
        yield keys.sids, encode_hash(compress(sids, is_live), compress(item_ids, is_live))
        yield keys.deleted, encode_hash(compress(sids, ~is_live), compress(item_ids, ~is_live))
        # A format 1 index lacks this key until a leader has migrated it.
        if store.has_key(keys.deleted_items):
            yield keys.deleted_items, encode_hash(compress(item_ids, ~is_live), compress(sids, ~is_live))
        prefixes, counts = assignments.count_cluster_members(items.is_live)
        yield keys.clusters, encode_hash(format_sids(prefixes), map(str, counts.tolist()))


def _check_redis(backends: Backends, snapshot: Snapshot) -> Iterator[str]:
    store = backends.store
    mismatches: _Mismatches = {}
    for key, expected in _iter_expected_hashes(store, snapshot):
        if not store.is_hash_or_missing(key):
            yield f"{key} is not a hash"
            continue
        unseen = set(expected)
        differing: dict[bytes, bytes | None] = {}
        for page in store.scan_hash(key):
            unseen.difference_update(page)
            differing.update(_find_mismatches(page, expected))
        if differing := differing | dict.fromkeys(unseen):
            mismatches[key] = differing
    if any(len(fields) > _MAX_RECHECKED_FIELDS for fields in mismatches.values()):
        # Under load, most mismatches are writes that are newer than `snapshot`.
        mismatches = dict(_filter_mismatches(store, backends.read_index()[0], mismatches))
    if not mismatches:
        return
    # Reread the mismatched fields atomically with a new snapshot, to rule out concurrent writes.
    fields = {
        key: [name.decode(errors="replace") for name in islice(actual, _MAX_RECHECKED_FIELDS)]
        for key, actual in mismatches.items()
    }
    snapshot, _, replies = backends.read_index(*read_hash_fields(fields))
    for key, values in zip(fields, replies, strict=True):
        reread = dict(zip(map(str.encode, fields[key]), values, strict=True))
        mismatches[key] = {
            name: reread.get(name, value) for name, value in islice(mismatches[key].items(), _MAX_RECHECKED_FIELDS)
        }
    for key, expected in _iter_expected_hashes(store, snapshot):
        mismatched = _find_mismatches(mismatches.get(key, {}), expected)
        for name, value in islice(mismatched.items(), _MAX_EXAMPLES):
            expected_value = _format_value(expected.get(name))
            yield f"{key}: field {_format_value(name)} is {_format_value(value)}, but should be {expected_value}"
        if len(mismatched) > _MAX_EXAMPLES:
            yield f"{key}: at least {len(mismatched) - _MAX_EXAMPLES:,} more fields are wrong"


def _filter_mismatches(
    store: RedisStore, snapshot: Snapshot, mismatches: _Mismatches
) -> Iterator[tuple[str, dict[bytes, bytes | None]]]:
    for key, expected in _iter_expected_hashes(store, snapshot):
        if mismatched := _find_mismatches(mismatches.get(key, {}), expected):
            yield key, mismatched


def _find_mismatches(actual: Mapping[bytes, bytes | None], expected: dict[bytes, bytes]) -> dict[bytes, bytes | None]:
    return {name: value for name, value in actual.items() if expected.get(name) != value}


def _format_value(value: bytes | None) -> str:
    return "absent" if value is None else repr(value.decode(errors="replace"))


def _check_topic(
    backends: Backends,
    snapshot: Snapshot,
    start_offsets: dict[int, int],
    end_offsets: dict[int, int],
    result: VerificationResult,
) -> Iterator[str]:
    """Check the SIDs and attributes in the retained events against the stored tables."""
    owners: dict[int, dict[str, str]] = {}
    for version_id in snapshot.lifecycle.live:
        assignments = snapshot.read_assignments(version_id)
        owners[version_id] = dict(
            zip(format_sids(assignments.sids), snapshot.items.get_item_ids(assignments.rows), strict=True)
        )
    start = max(start_offsets[0], (snapshot.manifest.starts_at or Cursor()).offset)
    published_attributes: dict[str, str] = {}
    sequencer = EventSequencer(snapshot.spec.uuid, Cursor(offset=start))
    for record in read_range(backends.broker, backends.settings.get_topic("sids"), {0: start}, end_offsets):
        event = sequencer.accept(record) if result.events else sequencer.accept_first(record)
        if event is None:
            continue
        result.events += 1
        if isinstance(event, events.Assigned | events.AttributesChanged | events.Deleted) and snapshot.attribute_schema:
            attributes = {} if isinstance(event, events.Deleted) else event.attributes
            published_attributes[event.item_id] = encode_attributes(attributes)
        if isinstance(event, events.Assigned | events.Moved):
            issued = event.sids if isinstance(event, events.Assigned) else {event.version: event.new}
            for version_id in issued.keys() & owners.keys():
                if owners[version_id].get(sid := format_sid(issued[version_id])) != event.item_id:
                    yield f"version {version_id}: {event.item_id!r} does not own SID {sid} from event {event.seq}"
    # Before the snapshot's last event, an item's last published attributes may be outdated.
    if published_attributes and sequencer.seq == snapshot.commit_state.seq:
        texts = snapshot.read_attribute_column("values")[snapshot.items.find_rows(list(published_attributes))]
        for (item_id, published_text), text in zip(published_attributes.items(), texts, strict=True):
            if published_text != text:
                yield f"{item_id!r} has the attributes {text or '{}'}, but its last event has {published_text or '{}'}"
    if sequencer.seq > snapshot.commit_state.seq:
        yield f"the SID topic is at seq {sequencer.seq}, but Redis only at {snapshot.commit_state.seq}"
    if sequencer.out_of_order_seq:
        yield f"the SID topic has no event with seq {sequencer.seq + 1}"
