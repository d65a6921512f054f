"""Recover the changes that are missing from storage by replaying the SID topic."""

from collections.abc import Iterable

from msgspec.structs import replace

from sidstream.core.index.conflict_resolver import ConflictResolver
from sidstream.errors import NeedsOperator, Unavailable
from sidstream.serde import events
from sidstream.serde.attributes import encode_attributes
from sidstream.serde.events import Event
from sidstream.storage import lifecycle as rules
from sidstream.storage.model import BuildInfo
from sidstream.writer.attributes import StoredAttributes
from sidstream.writer.recovery.recovered_index import RecoveredIndex


def replay_events(index: RecoveredIndex, published: Iterable[Event], now: float) -> None:
    """Apply the `published` events after the seq of `index`, and mark their input records for replay."""
    seq = index.commit_state.seq
    change_count = index.commit_state.change_count
    replay_until = dict(index.commit_state.input.replay_until)
    index.items.tombstones = index.snapshot.read_tombstones(index.commit_state.tombstones_since)
    for event in published:
        if event.seq <= seq:
            continue
        if event.seq > (seq := seq + 1):
            raise Unavailable(f"event {seq} expired while it was being read")
        if isinstance(event, events.Assigned | events.Deleted | events.AttributesChanged):
            partition, offset = event.source
            replay_until[partition] = max(replay_until.get(partition, 0), offset + 1)
            if index.commit_state.attribute_schema:
                _apply_attributes(index, event)
        match event:
            case events.Assigned() | events.Deleted():
                change_count += 1
                _apply_item_event(index, event, change_count)
            case events.SchemaChanged():
                index.commit_state = replace(index.commit_state, attribute_schema=event.attributes)
            case events.Split():
                index.get_version_table(event.version).set_cluster(index.get_or_add_rows(event.items), event.new)
                _increment_usage(index, event.version, splits=1)
            case events.Moved():
                for sid in (event.old, event.new):
                    index.get_version_table(event.version).set_sid(index.get_or_add_rows([event.item_id]).item(), sid)
            case events.VersionChanged():
                _apply_version_event(index, event, change_count, now)
    commit_state = index.commit_state
    index.commit_state = replace(
        commit_state, seq=seq, change_count=change_count, input=replace(commit_state.input, replay_until=replay_until)
    )


def _apply_item_event(index: RecoveredIndex, event: events.Assigned | events.Deleted, change_count: int) -> None:
    rows = index.get_or_add_rows([event.item_id])
    index.set_live(rows, isinstance(event, events.Assigned), event.source[0], change_count)
    # This includes deletes: one may be the only event with the item's SID in a new version.
    for version_id, sid in event.sids.items():
        index.get_version_table(version_id).set_sid(rows.item(), sid)
    if isinstance(event, events.Assigned):
        index.set_neighbors(rows, [event.neighbours], change_count)
        for version_id in event.sids:
            _increment_usage(index, version_id, added=1)


def _apply_attributes(
    index: RecoveredIndex, event: events.Assigned | events.Deleted | events.AttributesChanged
) -> None:
    """Set the item's values, and record for the replay that they include the event's input record."""
    # The stamp of the item's last delete, read before the item gets a row or a new stamp.
    resolver = ConflictResolver(index.items)
    resolver.load_states([event.item_id] if isinstance(event, events.Assigned) else [])
    row = index.get_or_add_rows([event.item_id]).item()
    stamps = index.attributes[row].decode_stamps()
    if isinstance(event, events.Assigned):
        stamps.default = resolver.states[event.item_id][1]
    elif isinstance(event, events.Deleted):
        stamps.by_name = {}
    stamps.applied_offsets[event.source[0]] = event.source[1]
    text = "" if isinstance(event, events.Deleted) else encode_attributes(event.attributes)
    index.set_attributes(row, StoredAttributes.from_stamps(text, stamps))


def _apply_version_event(index: RecoveredIndex, event: events.VersionChanged, change_count: int, now: float) -> None:
    lifecycle = index.lifecycle
    version_id = event.version
    if version_id == 1 and event.state == "live" and len(lifecycle.versions) <= 1:
        raise NeedsOperator(
            f"storage is older than the first version, which was made at seq {event.seq}; "
            "a newer copy of storage is needed"
        )
    if version_id in lifecycle.versions:
        index.lifecycle = rules.apply_state_event(lifecycle, version_id, event.state, now)
        return
    index.add_version(version_id, event.build)
    build = BuildInfo(base=lifecycle.active, changes=change_count, items=int(index.items.is_live.sum()), id=event.build)
    if lifecycle.prepared and lifecycle.has_prepared(version_id, event.build):
        build = lifecycle.prepared.build
    index.lifecycle = rules.add_version(lifecycle, version_id, build, now)


def _increment_usage(index: RecoveredIndex, version_id: int, added: int = 0, splits: int = 0) -> None:
    commit_state = index.commit_state
    old_usage = commit_state.usage[version_id]
    usage = replace(old_usage, added=old_usage.added + added, splits=old_usage.splits + splits)
    index.commit_state = replace(commit_state, usage={**commit_state.usage, version_id: usage})
