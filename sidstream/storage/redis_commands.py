"""Builders of Redis commands. They do no I/O: a `Lease` or a `RedisStore` executes the result."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import msgspec
import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Codes, Ints, Mask
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.core.index.sid_assigner import VersionChanges
from sidstream.limits import MAX_CODEBOOK_SIZE
from sidstream.serde.event_encoder import encode_neighbor_lists
from sidstream.storage.keys import RedisKeys, VersionKeys
from sidstream.storage.model import CommitState, Lifecycle
from sidstream.storage.redis_store import Command

# Lua's `unpack` fails at 8,000 values.
_ARGUMENTS_PER_COMMAND = 4000
# Limits a script to a few milliseconds. Redis is single-threaded, so stream commits wait for each script.
ROWS_PER_WRITE = 2000
MAX_ATTRIBUTE_BYTES_PER_WRITE = 4 << 20
# A table lookup takes a third of the time of formatting a code.
_CODE_STRINGS = np.array(list(map(str, range(MAX_CODEBOOK_SIZE))), object)


def format_sids(sids: Codes) -> list[str]:
    return list(map("-".join, zip(*_CODE_STRINGS[sids.T].tolist(), strict=True)))


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def write_lookups(
    keys: VersionKeys, item_ids: list[str], codes: Codes, is_live: Mask, may_undelete: bool
) -> Iterator[Command]:
    """Update the item-to-SID and SID-to-item hashes. If an item repeats, its last SID wins in `keys.items`.

    Args:
        codes: [len(item_ids), levels], the SID of each entry.
        is_live: [len(item_ids)], False for a deleted item.
        may_undelete: whether a live item may still be in the hashes of deleted items.
    """
    sids = format_sids(codes)
    if not is_live.all():
        deleted_ids, deleted_sids = (list(compress(values, (~is_live).tolist())) for values in (item_ids, sids))
        yield from _chunk_command("HDEL", keys.items, deleted_ids)
        yield from _chunk_command("HDEL", keys.sids, deleted_sids)
        yield from _chunk_command("HSET", keys.deleted, _interleave_pairs(deleted_sids, deleted_ids))
        yield from _chunk_command("HSET", keys.deleted_items, _interleave_pairs(deleted_ids, deleted_sids))
        item_ids, sids = (list(compress(values, is_live.tolist())) for values in (item_ids, sids))
    yield from _chunk_command("HSET", keys.items, _interleave_pairs(item_ids, sids))
    yield from _chunk_command("HSET", keys.sids, _interleave_pairs(sids, item_ids))
    if may_undelete:
        yield from _chunk_command("HDEL", keys.deleted, sids)
        yield from _chunk_command("HDEL", keys.deleted_items, item_ids)


def write_cluster_sizes(keys: VersionKeys, prefixes: Codes, sizes: Ints) -> Iterator[Command]:
    is_nonempty = sizes > 0
    yield from _chunk_command("HDEL", keys.clusters, format_sids(prefixes[~is_nonempty]))
    counts = list(map(str, sizes[is_nonempty].tolist()))
    yield from _chunk_command("HSET", keys.clusters, _interleave_pairs(format_sids(prefixes[is_nonempty]), counts))


def write_version_changes(
    keys: VersionKeys, item_ids: list[str], changes: VersionChanges, may_undelete: bool
) -> list[Command]:
    return [
        *write_lookups(keys, item_ids, changes.assignments.sids, changes.is_live, may_undelete),
        *write_cluster_sizes(keys, changes.prefixes, changes.cluster_sizes),
    ]


def stage_version(
    keys: RedisKeys, items: ItemTable, assignments: Assignments, is_live: Mask
) -> Iterator[list[Command]]:
    """Return the command batches, one per script, that write a whole version to the staged keys.

    `is_live` is indexed by row. The expensive step runs in this call, so that advancing the iterator is cheap.
    """
    prefixes, sizes = assignments.count_cluster_members(is_live)

    def iter_writes() -> Iterator[list[Command]]:
        yield clear_staged(keys)
        for start in range(0, len(prefixes), ROWS_PER_WRITE):
            chunk = slice(start, start + ROWS_PER_WRITE)
            yield list(write_cluster_sizes(keys.staged, prefixes[chunk], sizes[chunk]))
        for start in range(0, len(assignments), ROWS_PER_WRITE):
            batch = assignments[start : start + ROWS_PER_WRITE]
            item_ids = items.get_item_ids(batch.rows)
            yield list(write_lookups(keys.staged, item_ids, batch.sids, is_live[batch.rows], may_undelete=False))

    return iter_writes()


def write_item_texts(key: str, item_ids: list[str], texts: list[str]) -> Iterator[Command]:
    """Write each item's encoded neighbor list or attributes. An empty string deletes the item's field."""
    yield from _chunk_command("HDEL", key, [item_id for item_id, text in zip(item_ids, texts, strict=True) if not text])
    yield from _chunk_command(
        "HSET", key, _interleave_pairs(list(compress(item_ids, texts)), list(filter(None, texts)))
    )


def stage_attributes(keys: RedisKeys, items: ItemTable, texts: NDArray[np.object_]) -> Iterator[list[Command]]:
    """Yield the command batches, one per script, that write `texts`, indexed by row, to the empty staged key."""
    all_rows = np.flatnonzero(texts)
    for start in range(0, len(all_rows), ROWS_PER_WRITE):
        rows = all_rows[start : start + ROWS_PER_WRITE]
        for span in split_by_size([len(text.encode()) for text in texts[rows]], MAX_ATTRIBUTE_BYTES_PER_WRITE):
            item_ids = items.get_item_ids(rows[span])
            yield list(write_item_texts(keys.staged_attributes, item_ids, texts[rows[span]].tolist()))


def publish_staged_attributes(keys: RedisKeys) -> Command:
    return Command("REPLACE", keys.attributes, [keys.staged_attributes])


def split_by_size(sizes: Sequence[int], max_size: int) -> Iterator[slice]:
    """Yield one or more consecutive slices of `sizes`, each with one element or a total of at most `max_size`."""
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if total + size > max_size and index > start:
            yield slice(start, index)
            start = index
            total = 0
        total += size
    yield slice(start, len(sizes))


def replace_neighbors(keys: RedisKeys, items: ItemTable, edges: KnnEdges) -> Iterator[list[Command]]:
    """Yield the command batches, one per script, that replace the whole neighbors hash atomically."""
    staged = keys.staged.items
    yield clear_staged(keys)
    for start in range(0, len(edges), ROWS_PER_WRITE):
        chunk = edges[start : start + ROWS_PER_WRITE]
        yield list(write_item_texts(staged, items.get_item_ids(chunk.rows), encode_neighbor_lists(chunk, items)))
    yield [Command("REPLACE", keys.neighbors, [staged])]


def replace_deleted_items(keys: RedisKeys, version_id: int, item_ids: list[str], sids: Codes) -> Iterator[Command]:
    """Yield the commands, one per script, that replace a version's `deleted_items` atomically."""
    yield from _chunk_command("HSET", keys.staged.deleted_items, _interleave_pairs(item_ids, format_sids(sids)))
    yield Command("REPLACE", keys.get_version_keys(version_id).deleted_items, [keys.staged.deleted_items])


def clear_staged(keys: RedisKeys) -> list[Command]:
    return [Command("UNLINK", key) for key in (*keys.staged, keys.staged_attributes)]


def publish_staged(keys: RedisKeys, version_id: int) -> list[Command]:
    """Rename the staged keys to the keys of `version_id`."""
    return [
        Command("REPLACE", key, [staged])
        for key, staged in zip(keys.get_version_keys(version_id), keys.staged, strict=True)
    ]


def trim_log(keys: RedisKeys, entry_ids: Iterable[int]) -> Iterator[Command]:
    return _chunk_command("HDEL", keys.log, list(map(str, entry_ids)))


def write_commit_state(keys: RedisKeys, commit_state: CommitState) -> list[Command]:
    return [
        Command("SET", keys.seq, [str(commit_state.seq)]),
        Command("HSET", keys.state, ["position", encode_json(commit_state)]),
    ]


def write_lifecycle(keys: RedisKeys, lifecycle: Lifecycle, retired_ids: Sequence[int]) -> list[Command]:
    """Write `lifecycle` and the public keys derived from it, and unlink the keys of `retired_ids`."""
    states = [text for version_id, record in lifecycle.versions.items() for text in (str(version_id), record.state)]
    return [
        Command("HSET", keys.state, ["lifecycle", encode_json(lifecycle)]),
        Command("SET", keys.active, [str(lifecycle.active)]) if lifecycle.active else Command("DEL", keys.active),
        Command("DEL", keys.versions),
        *_chunk_command("HSET", keys.versions, states),
        *(Command("UNLINK", key) for version_id in retired_ids for key in keys.get_version_keys(version_id)),
    ]


def read_active_and_seq(keys: RedisKeys) -> list[Command]:
    return [Command("GET", keys.active), Command("GET", keys.seq)]


def read_hash_fields(fields_by_key: dict[str, list[str]]) -> list[Command]:
    return [Command("HMGET", key, fields) for key, fields in fields_by_key.items()]


def _interleave_pairs(fields: list[str], values: list[str]) -> list[str]:
    pairs = fields + values
    pairs[::2] = fields
    pairs[1::2] = values
    return pairs


def _chunk_command(name: str, key: str, arguments: list[str]) -> Iterator[Command]:
    for start in range(0, len(arguments), _ARGUMENTS_PER_COMMAND):
        yield Command(name, key, arguments[start : start + _ARGUMENTS_PER_COMMAND])
