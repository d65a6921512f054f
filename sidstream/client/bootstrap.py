"""The sources of a replica's initial snapshot: a checkpoint file, the remaps topic, or a scan of Redis."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
lazy import numpy as np

from sidstream.errors import InvalidInput, NeedsOperator, RetiredVersion, Unavailable
from sidstream.kafka.broker import Broker, read_range
from sidstream.serde import remaps
from sidstream.serde.attributes import AttributeType
from sidstream.serde.events import Cursor
from sidstream.serde.records import PUBLIC_FORMAT, check_format
from sidstream.serde.sid import Sid, parse_stored_sids
from sidstream.storage.redis_store import Command, IndexHeader, RedisStore
lazy from sidstream.files.checksum import compute_checksum

_decode_neighbor_list = msgspec.json.Decoder(list[tuple[str, float]]).decode

_ARCHIVE_TIMEOUT_SECONDS = 30


class ReplicaSnapshot(msgspec.Struct):
    """One version's table, and the cursor in the SID topic from which to consume. Also the checkpoint format."""

    uuid: str
    version: int
    cursor: Cursor
    items: dict[str, Sid]
    # The tables may include changes up to this `seq`, so they are consistent only once those events are applied.
    consistent_seq: int = msgspec.field(name="exact_at", default=0)
    format: int = PUBLIC_FORMAT
    # Item id -> JSON object. None if the source has none: a remap, or a checkpoint of release 0.2.0.
    attributes: dict[str, str] | None = None
    attribute_schema: dict[str, AttributeType] = {}
    # The writer epoch at which the scan of Redis began. A later leader may have rolled back what it read.
    scan_epoch: int = -1


def read_checkpoint(path: Path, uuid: str, version_id: int) -> ReplicaSnapshot:
    try:
        snapshot = msgspec.msgpack.decode(path.read_bytes(), type=ReplicaSnapshot)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{path} is not a checkpoint: {error}") from None
    check_format(snapshot.format, str(path))
    if (snapshot.uuid, snapshot.version) != (uuid, version_id):
        raise InvalidInput(f"{path} is a checkpoint of another index or version; delete it to start afresh")
    return snapshot


def read_remap_snapshot(
    broker: Broker, remaps_topic: str, sids_start_offset: int, header: IndexHeader, version_id: int
) -> ReplicaSnapshot | None:
    """Read the version's remap. Return None if it or later events have expired, or if a Redis scan is cheaper."""
    remap = header.lifecycle.get_version(version_id).remap
    info = broker.describe_topic(remaps_topic)
    if remap is None or remap.offset is None or info is None:
        return None
    if header.commit_state.seq - remap.valid_at.seq > remap.count:
        return None
    if remap.offset < info.start_offsets[0] or remap.valid_at.offset < sids_start_offset:
        return None
    if (history_start := header.progress.starts_at) and remap.valid_at.seq <= history_start.seq:
        # The SID topic has lost records since the remap.
        return None
    items: dict[str, Sid] = {}
    for record in read_range(broker, remaps_topic, {0: remap.offset}, info.end_offsets):
        message = remaps.parse_record(record, header.spec.uuid)
        if isinstance(message, remaps.Chunk) and message.new == version_id:
            items.update((item_id, sid) for item_id, _, sid in message.items)
        elif isinstance(message, remaps.Commit) and message.new == version_id and len(items) == message.count:
            if compute_checksum(list(items), np.array(list(items.values()), np.int32)) != message.checksum:
                raise NeedsOperator(f"the remap of version {version_id} does not match its checksum")
            return ReplicaSnapshot(header.spec.uuid, version_id, remap.valid_at, items)
    return None


def scan_redis_snapshot(store: RedisStore, version_id: int) -> ReplicaSnapshot:
    header = store.get_header()
    deadline = time.monotonic() + _ARCHIVE_TIMEOUT_SECONDS
    # Until a new version is archived, recovery may change its SIDs without publishing an event.
    while header.progress.stored < header.lifecycle.get_version(version_id).entry_id:
        if time.monotonic() > deadline:
            raise Unavailable(f"version {version_id} is not in storage yet; see `sidstream status`")
        time.sleep(0.05)
        header = store.get_header()
    cursor = header.progress.cursor
    snapshot = ReplicaSnapshot(header.spec.uuid, version_id, cursor, {}, scan_epoch=cursor.epoch)
    key = store.keys.get_version_keys(version_id).items
    for seq, item_ids, sids in _scan_pages(store, version_id, key, snapshot.cursor.seq):
        snapshot.consistent_seq = max(snapshot.consistent_seq, seq)
        snapshot.items.update(zip(map(bytes.decode, item_ids), parse_stored_sids(sids), strict=True))
    return snapshot


def scan_attributes(store: RedisStore, snapshot: ReplicaSnapshot) -> dict[str, str]:
    """Return the attributes in Redis, and set the schema and `consistent_seq` of `snapshot` to match them.

    Every event has an item's whole set, so replaying from any earlier cursor up to `consistent_seq` gives the exact
    state. Call this after the items have been read, because a load publishes no item events.
    """
    header = store.get_header()
    attributes: dict[str, str] = {}
    if not header.attribute_schema:
        return attributes
    if not snapshot.consistent_seq:
        snapshot.scan_epoch = header.progress.cursor.epoch
    snapshot.attribute_schema = dict(header.attribute_schema)
    for seq, item_ids, texts in _scan_pages(store, snapshot.version, store.keys.attributes, snapshot.cursor.seq):
        snapshot.consistent_seq = max(snapshot.consistent_seq, seq)
        attributes.update(zip(map(bytes.decode, item_ids), map(bytes.decode, texts), strict=True))
    return attributes


def scan_deleted_owners(store: RedisStore, version_id: int, min_seq: int) -> dict[Sid, str]:
    """Return the owner of each SID that no live item has, as of `min_seq` or later."""
    owners: dict[Sid, str] = {}
    for _, sids, item_ids in _scan_pages(store, version_id, store.keys.get_version_keys(version_id).deleted, min_seq):
        owners.update(zip(parse_stored_sids(sids), map(bytes.decode, item_ids), strict=True))
    return owners


def scan_neighbors(store: RedisStore, version_id: int, min_seq: int) -> dict[str, list[tuple[str, float]]]:
    """Return the nearest neighbors of each streamed item, as of `min_seq` or later."""
    neighbors: dict[str, list[tuple[str, float]]] = {}
    for _, item_ids, values in _scan_pages(store, version_id, store.keys.neighbors, min_seq):
        neighbors.update(zip(map(bytes.decode, item_ids), map(_decode_neighbor_list, values), strict=True))
    return neighbors


def _scan_pages(
    store: RedisStore, version_id: int, key: str, min_seq: int
) -> Iterator[tuple[int, list[bytes], list[bytes]]]:
    """Yield (seq at the time of the read, fields, values) for each page of the hash `key`."""
    cursor = b""
    while cursor != b"0":
        command = Command("HSCAN", key, [cursor.decode() or "0", "COUNT", "5000"])
        header, ((cursor, page),) = store.read_with_header(command)
        header = store.require_header(header)
        if header.lifecycle.get_version(version_id).state == "retired":
            raise RetiredVersion(f"version {version_id} has been retired")
        if header.commit_state.seq < min_seq:
            raise Unavailable("Redis is behind the SID topic; is `sidstream run` up?")
        yield header.commit_state.seq, page[::2], page[1::2]
