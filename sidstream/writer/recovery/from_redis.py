"""Recover from Redis the changes that are missing from an older copy of storage."""

import msgspec
import numpy as np
from msgspec.structs import replace

from sidstream.core.arrays import Codes, Ints
from sidstream.core.groups import NONE
from sidstream.errors import NeedsOperator
from sidstream.serde.events import Neighbor
from sidstream.serde.sid import parse_stored_sids
from sidstream.storage.leader_commands import read_log_entry
from sidstream.storage.redis_store import IndexHeader, RedisStore
from sidstream.writer.attributes import StoredAttributes
from sidstream.writer.recovery.recovered_index import RecoveredIndex

# Redis does not store an item's partition. Any value works, since every record supersedes a missing timestamp.
_ANY_PARTITION = 0


def is_redis_complete(store: RedisStore, header: IndexHeader, published_seq: int) -> bool:
    """Return whether Redis has reached `published_seq`, and each live version has the committed number of items."""
    # HLEN would be faster, but the documented ACL does not allow it.
    counts = (
        len(set().union(*store.scan_hash(store.keys.get_version_keys(version_id).items)))
        for version_id in header.lifecycle.live
    )
    return header.commit_state.seq >= published_seq and all(count == header.commit_state.live_items for count in counts)


def import_redis_state(index: RecoveredIndex, store: RedisStore, header: IndexHeader) -> None:
    """Copy the state in Redis into `index`, for when the SID topic has lost the events after the snapshot."""
    old_lifecycle = index.lifecycle
    items = index.items
    change_count = header.commit_state.change_count
    if (
        1 not in old_lifecycle.versions
        or old_lifecycle.versions[1].build.items != header.lifecycle.versions[1].build.items
    ):
        raise NeedsOperator("storage is older than the first version; a newer copy of storage is needed")
    items_key = store.keys.get_version_keys(header.lifecycle.live[0]).items
    live_rows = np.concatenate(
        [
            np.zeros(0, np.int64),
            *(index.get_or_add_rows([item_id.decode() for item_id in page]) for page in store.scan_hash(items_key)),
        ]
    )
    old_live_rows = items.get_live_rows()
    index.set_live(np.setdiff1d(old_live_rows, live_rows), False, _ANY_PARTITION, change_count)
    index.set_live(np.setdiff1d(live_rows, old_live_rows), True, _ANY_PARTITION, change_count)

    versions = {}
    for version_id, record in header.lifecycle.versions.items():
        if version_id not in old_lifecycle.versions:
            index.add_version(version_id, record.build.id)
        if record.state != "retired":
            index.incomplete_versions.add(version_id)
            index.get_version_table(version_id).merge_sids(*read_issued_sids(index, store, version_id, add_items=True))
        # Remap files newer than the snapshot are lost.
        remap = old_lifecycle.versions[version_id].remap if version_id in old_lifecycle.versions else None
        versions[version_id] = replace(record, remap=remap, entry_id=0)
    index.lifecycle = replace(header.lifecycle, versions=versions, prepared=None)

    index.clear_neighbors()
    is_seen = np.zeros(len(items), np.bool_)
    for page in store.scan_hash(store.keys.neighbors):
        rows = items.find_rows([item_id.decode() for item_id in page])
        neighbor_lists = [msgspec.json.decode(value, type=list[Neighbor]) for value in page.values()]
        indices = np.flatnonzero((rows != NONE) & ~is_seen[rows])
        index.set_neighbors(
            rows[indices], [neighbor_lists[page_index] for page_index in indices.tolist()], change_count
        )
        is_seen[rows[indices]] = True

    consumed = header.commit_state.input
    if header.attribute_schema:
        _import_attributes(index, store, consumed.offsets)
    replay_until = {
        partition: max(offset, consumed.replay_until.get(partition, 0))
        for partition, offset in consumed.offsets.items()
    }
    applied_until = {
        partition: max(offset, consumed.applied_until.get(partition, 0))
        for partition, offset in consumed.offsets.items()
    }
    stored_state = index.commit_state
    index.commit_state = replace(
        header.commit_state,
        entry_id=stored_state.entry_id,
        input=replace(stored_state.input, replay_until=replay_until, applied_until=applied_until),
    )


def _import_attributes(index: RecoveredIndex, store: RedisStore, end_offsets: dict[int, int]) -> None:
    """Replace every item's attributes with those in Redis, which include all input records before `end_offsets`."""
    texts: dict[int, str] = {}
    for page in store.scan_hash(store.keys.attributes):
        rows = index.items.find_rows([item_id.decode() for item_id in page])
        texts.update(zip(rows.tolist(), map(bytes.decode, page.values()), strict=True))
    last_offsets = {partition: offset - 1 for partition, offset in end_offsets.items()}
    for row, is_live in enumerate(index.items.is_live[: len(index.items)].tolist()):
        stamps = replace(index.attributes[row].decode_stamps(), applied_offsets=last_offsets)
        record = StoredAttributes.from_stamps(texts.get(row, ""), stamps) if is_live else StoredAttributes()
        index.set_attributes(row, record)


def read_issued_sids(
    index: RecoveredIndex, store: RedisStore, version_id: int, add_items: bool = False
) -> tuple[Ints, Codes]:
    """Read every SID of a version from Redis. An item's current SID follows its former ones.

    Args:
        add_items: Whether to add unknown items to `index`. Otherwise their SIDs are skipped.

    Returns:
        The items' rows [n], and the SIDs [n, levels].
    """
    keys = store.keys.get_version_keys(version_id)
    level_count = len(index.snapshot.spec.codebook_sizes)
    rows = [np.zeros(0, np.int64)]
    sids = [np.zeros((0, level_count), np.int32)]
    for key in (keys.deleted, keys.sids, keys.items):
        for page in store.scan_hash(key):
            encoded_ids, encoded_sids = (
                (page.keys(), page.values()) if key == keys.items else (page.values(), page.keys())
            )
            item_ids = [item_id.decode() for item_id in encoded_ids]
            page_rows = index.get_or_add_rows(item_ids) if add_items else index.items.find_rows(item_ids)
            if add_items and key == keys.deleted:
                index.set_live(
                    page_rows[~index.items.is_live[page_rows]], False, _ANY_PARTITION, index.commit_state.change_count
                )
            rows.append(page_rows[page_rows != NONE])
            page_sids = np.array(list(parse_stored_sids(list(encoded_sids))), np.int32).reshape(-1, level_count)
            sids.append(page_sids[page_rows != NONE])
    return np.concatenate(rows), np.concatenate(sids)


def read_logged_events(store: RedisStore, header: IndexHeader, after_seq: int) -> list[str]:
    """Return the encoded events after `after_seq` from the log in Redis."""
    logged_events: list[str] = []
    for entry_id in range(header.commit_state.entry_id, 0, -1):
        if len(logged_events) >= header.commit_state.seq - after_seq:
            break
        if (entry := read_log_entry(store, entry_id)) is None:
            raise NeedsOperator(f"the log in Redis is missing the unpublished entry {entry_id}")
        logged_events[:0] = (value.decode() for _, value in entry.events)
    return logged_events[len(logged_events) - (header.commit_state.seq - after_seq) :]
