"""The leader lease. Every write to an index goes through it, and Redis applies the fencing check to each."""

import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any, Literal

from sidstream.errors import Fenced
from sidstream.storage import scripts
from sidstream.storage.connection import RedisFull
from sidstream.storage.redis_store import Command, RedisStore, pack_commands


class Lease:
    """One term of leadership, identified by a random fencing token. Use a new object for each term."""

    def __init__(self, store: RedisStore, ttl_seconds: float) -> None:
        self._store = store
        self.ttl_seconds = ttl_seconds
        self._ttl_ms = str(int(ttl_seconds * 1000))
        self._token = secrets.token_hex(16)
        self.owner = f"{socket.gethostname()}:{os.getpid()}"
        self._commit_count = 0
        self.acquired = False
        # Set while Redis rejects a commit because it is out of memory.
        self._out_of_memory_error: RedisFull | None = None

    def acquire(self, role: Literal["daemon", "stand-in", "command"] = "command") -> bool:
        """Try to acquire the lease, and return whether that succeeded.

        Args:
            role: stored in the lease. "stand-in" marks a temporary leader, which a "daemon" preempts.
        """
        arguments = [self._token, self._ttl_ms, self.owner, role]
        self.acquired = bool(self._store.run_script(scripts.ACQUIRE, [self._store.keys.lease], arguments))
        return self.acquired

    def release(self) -> None:
        self._store.run_script(scripts.RELEASE, [self._store.keys.lease], [self._token])

    def renew(self, stall: str = "") -> None:
        """Reset the lease's TTL, and store the `stall` reason for `sidstream status`."""
        lease_key = self._store.keys.lease
        self.execute_fenced(
            [
                Command("HSET", lease_key, ["stall", stall]),
                # `status` watches this counter as a heartbeat.
                Command("HINCRBY", lease_key, ["renewals", "1"]),
                Command("PEXPIRE", lease_key, [self._ttl_ms]),
            ]
        )

    def commit(self, commands: Sequence[Command], log_entry: tuple[int, bytes] | None = None) -> None:
        """Commit: atomically run `commands` and append `log_entry`, an (entry_id, encoded entry) pair, to the log.

        Raises:
            Fenced: if the fencing check fails. Nothing was written.
            Unavailable: the outcome is unknown. The next commit must repeat this call, which is then idempotent.
        """
        try:
            rejection = self._run_script(scripts.COMMIT, commands, *(log_entry or ()))
        except RedisFull as error:
            self._out_of_memory_error = error
            raise
        self._out_of_memory_error = None
        if rejection:
            raise Fenced(rejection)
        self._commit_count += 1

    def execute_fenced(self, commands: Sequence[Command] = ()) -> None:
        """Run `commands` after the fencing check, even if Redis is out of memory. Thread-safe.

        `commands` must be safe to lose or repeat, because they do not count as a commit.
        """
        if rejection := self._run_script(scripts.EXECUTE_FENCED, commands):
            # At maxmemory, a volatile-* policy evicts the lease, the only key with a TTL. It would evict a new lease
            # too, so stall with RedisFull until memory is available.
            if error := self._out_of_memory_error:
                raise RedisFull(str(error))
            self._store.check_memory()
            raise Fenced(rejection)

    def _run_script(self, script: str, commands: Sequence[Command], *extra_arguments: Any) -> str | None:
        """Return the script's rejection reason, or None if it succeeded."""
        keys = [self._store.keys.lease, self._store.keys.log]
        packed = pack_commands(commands, keys)
        result = self._store.run_script(script, keys, [self._token, self._commit_count, packed, *extra_arguments])
        return None if result == 1 else result.decode()
