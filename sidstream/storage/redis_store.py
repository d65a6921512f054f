"""Reads of an index's state in Redis, and the request queue of its leader."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from redis.exceptions import ResponseError

from sidstream.errors import NeedsOperator, NoSuchIndex
from sidstream.serde.attributes import AttributeSchema
from sidstream.serde.events import Neighbor
from sidstream.storage import scripts
from sidstream.storage.connection import RedisConnection
from sidstream.storage.keys import RedisKeys
from sidstream.storage.model import CommitState, IndexSpec, Lifecycle, LogEntry, OutboxProgress, decode_spec
from sidstream.storage.requests import Envelope, Reply


class Command(NamedTuple):
    name: str
    key: str
    # Strings only: the MessagePack decoder in Redis has no binary type.
    arguments: Sequence[str] = ()


@dataclass(frozen=True)
class IndexHeader:
    """An index's metadata, read atomically."""

    spec: IndexSpec
    commit_state: CommitState
    lifecycle: Lifecycle
    progress: OutboxProgress
    # "host:pid" of the lease's owner, and its stall reason. None if there is none.
    leader: str | None
    stall: str | None

    @property
    def attribute_schema(self) -> AttributeSchema:
        return self.commit_state.attribute_schema


def pack_commands(commands: Sequence[Command], keys: list[str]) -> bytes:
    """Encode `commands` as the scripts' MessagePack argument, and append their keys to `keys`."""

    def get_key_index(key: Any) -> int:
        if key not in keys:
            keys.append(key)
        return keys.index(key) + 1

    packed = [
        (name, get_key_index(key), [get_key_index(arguments[0])] if name == "REPLACE" else arguments)
        for name, key, arguments in commands
    ]
    return msgspec.msgpack.encode(packed)


class RedisStore:
    """Reads an index's state in Redis, and queues requests for its leader. Commits go through a `Lease`."""

    def __init__(self, connection: RedisConnection, index_name: str) -> None:
        self.connection = connection
        self.index = index_name
        self.keys = RedisKeys(index_name)
        self._scripts: dict[str, Any] = {}

    def run_script(self, script: str, keys: Sequence[str], arguments: Sequence[Any]) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.connection.client.register_script(script)
        with self.connection.translate_errors():
            return self._scripts[script](keys, arguments)

    def execute_command(self, name: str, *arguments: Any) -> Any:
        with self.connection.translate_errors():
            return self.connection.client.execute_command(name, *arguments)

    def read_atomically(self, *commands: Command) -> list[Any]:
        """Run read-only `commands` in one script, and return their replies."""
        keys: list[str] = []
        packed = pack_commands(commands, keys)
        return self.run_script(scripts.READ, keys, [packed])

    def read_with_header(self, *commands: Command) -> tuple[IndexHeader | None, list[Any]]:
        """Atomically read the header, which is None if the index does not exist, and the replies to `commands`."""
        header_commands = [
            Command("HMGET", self.keys.state, ["spec", "position", "lifecycle", "progress"]),
            Command("HMGET", self.keys.lease, ["owner", "stall"]),
        ]
        (spec, commit_state, lifecycle, progress), lease, *replies = self.read_atomically(*header_commands, *commands)
        if spec is None:
            return None, replies
        header = IndexHeader(
            decode_spec(spec, f"index {self.index!r} in Redis"),
            self._decode_json(commit_state, CommitState),
            self._decode_json(lifecycle, Lifecycle),
            self._decode_json(progress, OutboxProgress),
            *(field.decode() if field else None for field in lease),
        )
        return header, replies

    def find_header(self) -> IndexHeader | None:
        return self.read_with_header()[0]

    def get_header(self) -> IndexHeader:
        return self.require_header(self.find_header())

    def require_header(self, header: IndexHeader | None) -> IndexHeader:
        if header is None:
            raise NoSuchIndex(
                f"Redis at {self.connection.address} has no index {self.index!r}; "
                "`sidstream load` or `sidstream run` creates one, and `sidstream restore` brings back a lost one"
            )
        return header

    def read_log_between(self, start: CommitState, end: CommitState) -> list[LogEntry] | None:
        """Return the log entries after `start` up to `end`, or None if they are missing or of another history."""
        entries = []
        epoch = start.epoch
        for entry_id in range(start.entry_id + 1, end.entry_id + 1):
            data = self.execute_command("HGET", self.keys.log, entry_id)
            try:
                entry = msgspec.msgpack.decode(data or b"", type=LogEntry)
            except msgspec.DecodeError:
                return None
            if entry.previous_epoch != epoch:
                return None
            entries.append(entry)
            epoch = entry.commit_state.epoch
        return entries if end.entry_id >= start.entry_id and end.epoch == epoch else None

    def scan_hash(self, key: str) -> Iterator[dict[bytes, bytes]]:
        """Yield the pages of an HSCAN. A field may repeat."""
        cursor = None
        while cursor != 0:
            with self.connection.translate_errors():
                cursor, page = self.connection.client.hscan(key, cursor or 0, count=5000)
            yield page

    def has_key(self, key: str) -> bool:
        return bool(self.execute_command("EXISTS", key))

    def is_hash_or_missing(self, key: str) -> bool:
        return self.execute_command("TYPE", key) in (b"hash", b"none")

    def list_keys(self) -> list[bytes]:
        """Return all keys of the index except the lease, sorted."""
        with self.connection.translate_errors():
            keys = set(self.connection.client.scan_iter(self.keys.pattern, count=1000))
        return sorted(keys - {self.keys.lease.encode()})

    def delete_keys(self, keys: Sequence[bytes]) -> None:
        if keys:
            self.execute_command("UNLINK", *keys)

    def get_neighbors(self, item_id: str) -> list[Neighbor]:
        data = self.execute_command("HGET", self.keys.neighbors, item_id)
        return msgspec.json.decode(data or b"[]", type=list[Neighbor])

    def get_heartbeat(self) -> list[bytes | None]:
        """Return the lease's owner and its renewal count. Both are None if there is no lease."""
        return self.read_atomically(Command("HMGET", self.keys.lease, ["owner", "renewals"]))[0]

    def send_request(self, request_id: str, envelope: Envelope) -> None:
        self.execute_command("HSET", self.keys.requests, request_id, msgspec.json.encode(envelope))

    def list_pending_requests(self) -> list[tuple[str, bytes]]:
        """Return (request id, encoded envelope) pairs, oldest first."""
        return sorted(
            (key.decode(), value) for key, value in self.execute_command("HGETALL", self.keys.requests).items()
        )

    def get_request_status(self, request_id: str) -> tuple[IndexHeader | None, bool, Reply | None]:
        """Atomically read the header, whether the request is pending, and its reply."""
        header, (is_pending, reply) = self.read_with_header(
            Command("HEXISTS", self.keys.requests, [request_id]),
            Command("HGET", self.keys.replies, [request_id]),
        )
        return header, bool(is_pending), reply and self._decode_json(reply, Reply)

    def delete_request(self, request_id: str) -> None:
        self.execute_command("HDEL", self.keys.requests, request_id)
        self.execute_command("HDEL", self.keys.replies, request_id)

    def check_memory(self) -> None:
        """Raise RedisFull if Redis rejects writes because it is out of memory."""
        self.run_script(scripts.MEMORY_CHECK, [self.keys.state], [])

    def get_memory_bytes(self, keys: Sequence[str]) -> int | None:
        """Return the memory usage of `keys`, or None if the server or the ACL does not allow MEMORY USAGE."""
        with self.connection.translate_errors(), suppress(ResponseError):
            return sum(self.connection.client.memory_usage(key, samples=100) or 0 for key in keys)
        return None

    def check_durability(self) -> bool:
        """Check that Redis cannot drop keys. Return False if INFO or CONFIG is unavailable, so that this is unknown.

        Raises:
            NeedsOperator: if Redis is older than 7, has an allkeys-* eviction policy, or has no persistence.
        """
        with self.connection.translate_errors():
            client = self.connection.client
            if hasattr(client, "get_node_from_key"):
                client = client.get_redis_connection(client.get_node_from_key(self.keys.state))
            info = _read_if_permitted(client.info)
            config = _read_if_permitted(client.config_get, "save")
        server = f"Redis at {self.connection.address}"
        version = str(info.get("redis_version", "7"))
        if int(version.partition(".")[0]) < 7:
            raise NeedsOperator(f"{server} is version {version}; sidstream needs 7 or later")
        if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise NeedsOperator(f"{server} may evict SIDs (maxmemory-policy {policy}); set it to noeviction")
        if info.get("aof_enabled") == 0 and config.get("save") == "":
            raise NeedsOperator(f"{server} has no persistence; set appendonly yes")
        return bool(policy and (info.get("aof_enabled") or config.get("save")))

    def _decode_json(self, data: bytes | None, struct_type: Any) -> Any:
        try:
            return msgspec.json.decode(data or b"", type=struct_type)
        except msgspec.DecodeError as error:
            raise NeedsOperator(
                f"{self.keys.state} is damaged ({error}); delete it and run `sidstream restore`"
            ) from None


def _read_if_permitted(command: Any, *arguments: str) -> dict[str, Any]:
    try:
        return command(*arguments)
    except ResponseError:
        return {}
