"""The Redis commands that only the leader uses."""

from collections.abc import Sequence

import msgspec

from sidstream.storage.keys import RedisKeys
from sidstream.storage.lease import Lease
from sidstream.storage.model import IndexSpec, LogEntry, OutboxProgress
from sidstream.storage.redis_commands import encode_json
from sidstream.storage.redis_store import Command, RedisStore
from sidstream.storage.requests import Reply


def register_leader(store: RedisStore, lease: Lease) -> str | None:
    """Record the lease's owner as the leader. Return the previous leader if it did not shut down gracefully."""
    previous_leader = store.execute_command("HGET", store.keys.state, "leader")
    lease.execute_fenced([Command("HSET", store.keys.state, ["leader", lease.owner])])
    return previous_leader.decode() if previous_leader else None


def unregister_leader(keys: RedisKeys, lease: Lease) -> None:
    lease.execute_fenced([Command("HDEL", keys.state, ["leader"])])


def write_progress(keys: RedisKeys, progress: OutboxProgress) -> Command:
    return Command("HSET", keys.state, ["progress", encode_json(progress)])


def write_reply(keys: RedisKeys, request_id: str, reply: Reply) -> list[Command]:
    return [
        Command("HDEL", keys.requests, [request_id]),
        Command("HSET", keys.replies, [request_id, encode_json(reply)]),
    ]


def reset_state(keys: RedisKeys, spec: IndexSpec, progress: OutboxProgress) -> list[Command]:
    """Clear the log, the request queue and the staged keys, and write `spec` and `progress`."""
    return [
        # A request that a rollback brought back could undo a later one. A sender that still waits resends its own.
        *(Command("UNLINK", key) for key in (keys.log, keys.requests, keys.replies, *keys.staged)),
        Command("HSET", keys.state, ["spec", encode_json(spec), "progress", encode_json(progress)]),
    ]


def list_version_ids(store: RedisStore) -> list[int]:
    return list(map(int, store.execute_command("HKEYS", store.keys.versions)))


def list_log_entry_ids(store: RedisStore) -> list[int]:
    return list(map(int, store.execute_command("HKEYS", store.keys.log)))


def read_log_entry(store: RedisStore, entry_id: int) -> LogEntry | None:
    data = store.execute_command("HGET", store.keys.log, entry_id)
    return None if data is None else msgspec.msgpack.decode(data, type=LogEntry)


def find_versions_without_deleted_items(store: RedisStore, version_ids: Sequence[int]) -> list[int]:
    """Return the versions that have the `deleted` hash but not its inverse, `deleted_items`."""
    version_keys = map(store.keys.get_version_keys, version_ids)
    commands = (Command("EXISTS", key) for keys in version_keys for key in (keys.deleted, keys.deleted_items))
    exists = store.read_with_header(*commands)[1]
    return [
        version_id
        for version_id, has_deleted, has_inverse in zip(version_ids, exists[::2], exists[1::2], strict=True)
        if has_deleted and not has_inverse
    ]
