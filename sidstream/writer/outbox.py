"""The outbox: committed log entries that are not yet in both Kafka and storage. It does no I/O."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.serde.events import Cursor, get_event_key
from sidstream.storage.model import LogEntry, Manifest, OutboxProgress
from sidstream.storage.segments import get_manifest_name
from sidstream.storage.tables import get_codebooks_table_name


def must_store_first(entry: LogEntry) -> bool:
    """Return whether `entry` must be stored before it is published: it announces a version that is in no manifest.

    That applies to an index's first version. Any other entry is recoverable from its events, or has none.
    """
    return bool(entry.events) and (bool(entry.edits) or get_codebooks_table_name(1) in entry.tables)


@dataclass
class OutboxEntry:
    entry: LogEntry
    size_bytes: int
    committed_at: float
    # The timestamps, in milliseconds, of the input records that were assigned SIDs.
    timestamps: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    # Set on publication: a SID topic cursor that precedes the events of all later entries.
    cursor: Cursor | None = None

    @property
    def entry_id(self) -> int:
        return self.entry.commit_state.entry_id


class Outbox:
    """Thread-safe queues of the unpublished and the unstored entries, with the progress of each.

    Args:
        tail: The committed entries after `manifest`.
    """

    def __init__(self, manifest: Manifest, tail: Sequence[OutboxEntry]) -> None:
        self.manifest = manifest
        self.log_bytes = sum(outbox_entry.size_bytes for outbox_entry in tail)
        self.publisher_wakeup = threading.Event()
        self.archiver_wakeup = threading.Event()
        self._lock = threading.Lock()
        self._unstored = list(tail)
        self._unpublished = list(tail)
        self._published_entry_id = manifest.commit_state.entry_id
        self._cursor = manifest.published
        self._last_request_entry_id = max(
            (outbox_entry.entry_id for outbox_entry in tail if outbox_entry.entry.is_request), default=0
        )
        if manifest.unpublished:
            events = [(get_event_key(value.encode()), value.encode()) for value in manifest.unpublished]
            stored_entry = LogEntry(manifest.commit_state, -1, list(events), lifecycle=manifest.lifecycle)
            self._unpublished.insert(0, OutboxEntry(stored_entry, 0, 0))
            self._published_entry_id -= 1
            self._last_request_entry_id = max(self._last_request_entry_id, manifest.commit_state.entry_id)

    def add(self, outbox_entry: OutboxEntry) -> None:
        with self._lock:
            self._unstored.append(outbox_entry)
            self._unpublished.append(outbox_entry)
            self.log_bytes += outbox_entry.size_bytes
            if outbox_entry.entry.is_request:
                self._last_request_entry_id = outbox_entry.entry_id
        self._notify_workers(outbox_entry.entry.is_request)

    def get_publishable_entries(self) -> list[OutboxEntry]:
        with self._lock:
            group = _get_first_group(self._unpublished)
            is_unstored = group and group[0].entry_id > self.manifest.commit_state.entry_id
            return [] if is_unstored and must_store_first(group[0].entry) else group

    def mark_published(self, group: list[OutboxEntry], cursor: Cursor) -> None:
        last_entry = group[-1]
        has_request = self.has_request
        with self._lock:
            del self._unpublished[: len(group)]
            # A previous leader may have published later entries too, and a repair must still find their events.
            if cursor.seq <= last_entry.entry.commit_state.seq:
                self._cursor = cursor
            self._published_entry_id = last_entry.entry_id
            last_entry.cursor = self._cursor
        self._notify_workers(has_request)

    def get_storable_entries(self) -> tuple[list[OutboxEntry], Cursor] | None:
        """Return the entries and the SID topic cursor for the next manifest, or None if it is up to date.

        The list is empty if only the cursor has advanced.
        """
        with self._lock:
            group = _get_first_group(self._unstored)
            if published_entries := list(
                takewhile(lambda outbox_entry: outbox_entry.entry_id <= self._published_entry_id, group)
            ):
                return published_entries, published_entries[-1].cursor or self._cursor
            if group and must_store_first(group[0].entry) and group[0].entry_id == self._published_entry_id + 1:
                return group, self._cursor
            return ([], self._cursor) if self._cursor != self.manifest.published else None

    def mark_stored(self, group: list[OutboxEntry], manifest: Manifest) -> None:
        with self._lock:
            self.manifest = manifest
            self.log_bytes -= sum(outbox_entry.size_bytes for outbox_entry in group)
            del self._unstored[: len(group)]
        self._notify_workers(include_archiver=True)

    def get_manifest_and_tail(self) -> tuple[Manifest, list[LogEntry]]:
        with self._lock:
            return self.manifest, [outbox_entry.entry for outbox_entry in self._unstored]

    def get_progress(self) -> OutboxProgress:
        with self._lock:
            manifest = self.manifest
            return OutboxProgress(
                self._published_entry_id,
                manifest.commit_state.entry_id,
                self._cursor,
                get_manifest_name(manifest),
                manifest.starts_at,
            )

    @property
    def has_request(self) -> bool:
        """Whether a request's entry is still unpublished or unstored."""
        return self._last_request_entry_id > min(self._published_entry_id, self.manifest.commit_state.entry_id)

    @property
    def is_empty(self) -> bool:
        return not self._unpublished and not self._unstored and self._cursor == self.manifest.published

    def _notify_workers(self, include_archiver: bool) -> None:
        self.publisher_wakeup.set()
        if include_archiver:
            self.archiver_wakeup.set()


def _get_first_group(queue: list[OutboxEntry]) -> list[OutboxEntry]:
    """Return the leading stream entries of `queue`, up to the next request. A request forms its own group."""
    return list(takewhile(lambda outbox_entry: not outbox_entry.entry.is_request, queue)) or queue[:1]
