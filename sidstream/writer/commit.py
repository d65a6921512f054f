"""Step 2, the commit: the only path by which the leader modifies an index."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sidstream.storage import redis_commands, tables
from sidstream.storage.keys import RedisKeys
from sidstream.storage.lease import Lease
from sidstream.storage.model import CommitState, Lifecycle, LogEntry
from sidstream.storage.redis_store import Command
from sidstream.writer.outbox import Outbox, OutboxEntry
from sidstream.writer.transaction import Transaction


class SubmittedState(NamedTuple):
    """The index after the last submitted transaction. It is immutable, so any thread may read it."""

    commit_state: CommitState
    lifecycle: Lifecycle


class _Write(NamedTuple):
    commands: Sequence[Command]
    log_entry: tuple[int, bytes] | None = None
    outbox_entry: OutboxEntry | None = None


class CommitPipeline:
    """Commits each transaction with one fenced Redis script, and then hands its log entry to the outbox.

    Writes reach Redis one at a time, in the order of submission. A failed write stays queued, and the next
    `flush` repeats it. Only the main thread calls the methods.

    Args:
        state: The index after the last entry of `outbox`.
        executor: Runs the write that `start_background_write` starts.
        clock: Returns Unix time in seconds.
    """

    def __init__(
        self,
        state: SubmittedState,
        keys: RedisKeys,
        lease: Lease,
        outbox: Outbox,
        executor: Executor,
        clock: Callable[[], float],
    ) -> None:
        self.state = state
        self._keys = keys
        self._lease = lease
        self._outbox = outbox
        self._executor = executor
        self._clock = clock
        self._queue: deque[_Write] = deque()
        self._background_write: Future[None] | None = None
        self._last_write_failed = False

    @property
    def commit_state(self) -> CommitState:
        return self.state.commit_state

    @property
    def lifecycle(self) -> Lifecycle:
        return self.state.lifecycle

    @property
    def log_bytes(self) -> int:
        """The size of the log in Redis, once the queued writes are in it."""
        queued_bytes = sum(write.outbox_entry.size_bytes for write in list(self._queue) if write.outbox_entry)
        return queued_bytes + self._outbox.log_bytes

    def submit_batch(self, transaction: Transaction) -> None:
        """Queue `transaction` as the next log entry, and advance `state`. Does no I/O."""
        commit_state = replace(
            transaction.commit_state,
            entry_id=self.commit_state.entry_id + 1,
            epoch=self._outbox.manifest.writer_epoch,
            seq=self.commit_state.seq + len(transaction.events),
        )
        entry = LogEntry(
            commit_state,
            self.commit_state.epoch,
            transaction.events,
            transaction.dead_letters,
            {name: tables.to_ipc(table) for name, table in transaction.tables.items() if len(table)},
            transaction.edits,
            transaction.lifecycle,
        )
        encoded_entry = msgspec.msgpack.encode(entry)
        self.state = SubmittedState(commit_state, entry.lifecycle or self.lifecycle)
        commands = [*transaction.commands, *redis_commands.write_commit_state(self._keys, commit_state)]
        outbox_entry = OutboxEntry(entry, len(encoded_entry), self._clock(), transaction.timestamps)
        self._queue.append(_Write(commands, (commit_state.entry_id, encoded_entry), outbox_entry))

    def write_staged_keys(self, commands: Sequence[Command]) -> None:
        """Write keys that no reader sees yet. They have no log entry, since the next leader starts them again."""
        self._queue.append(_Write(commands))
        self.flush()

    def start_background_write(self) -> None:
        """Wait for the last background write and, unless it failed, start the oldest queued one."""
        if self._background_write is None or self._background_write.exception() is None:
            self._background_write = self._executor.submit(self._write_oldest) if self._queue else None

    def retry_failed_write(self) -> None:
        """Flush if a write has failed, so that the queue cannot grow during an outage."""
        if self._last_write_failed:
            self.flush()

    def flush(self) -> None:
        """Complete every queued write.

        Raises:
            Unavailable: if the outcome of a write is unknown. The next call repeats it.
            Fenced: if this process no longer holds the lease.
        """
        background_write = self._background_write
        self._background_write = None
        if background_write is not None:
            background_write.result()
        while self._queue:
            self._write_oldest()

    def _write_oldest(self) -> None:
        commands, log_entry, outbox_entry = self._queue[0]
        try:
            # The log in Redis holds the events too, so a crash after this call loses none.
            self._lease.commit(commands, log_entry)
        except BaseException:
            self._last_write_failed = True
            raise
        self._last_write_failed = False
        self._queue.popleft()
        if outbox_entry is not None:
            self._outbox.add(outbox_entry)
