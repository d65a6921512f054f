"""Steps 4 and 5: write entries to storage as segment files and a manifest, then trim them from the log."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from sidstream.errors import Fenced
from sidstream.observability.metrics import WriterMetrics
from sidstream.serde.events import Cursor
from sidstream.settings import Settings
from sidstream.storage import segments, tables
from sidstream.storage.keys import RedisKeys
from sidstream.storage.lease import Lease
from sidstream.storage.model import Manifest, StoredFile
from sidstream.storage.object_store import ObjectStore, create_unmounted_error
from sidstream.storage.redis_commands import trim_log
from sidstream.writer.outbox import Outbox, OutboxEntry, must_store_first

_FLUSH_BYTES = 32 << 20
# Low throughput produces many small entries, which recovery reads one at a time.
_FLUSH_ENTRIES = 5000


@dataclass(frozen=True)
class _Flush:
    """A flush in progress. It survives failures, so that a retry reuses the segment files already written."""

    entries: list[OutboxEntry]
    published: Cursor
    files: dict[str, list[StoredFile]] = field(default_factory=dict)


class Archiver:
    """Drains the outbox into storage.

    Args:
        check_epoch: Raises Fenced if the SID topic has a newer leader epoch after the cursor.
    """

    def __init__(
        self,
        storage: ObjectStore,
        settings: Settings,
        keys: RedisKeys,
        lease: Lease,
        metrics: WriterMetrics,
        outbox: Outbox,
        check_epoch: Callable[[Manifest, Cursor], None],
        clock: Callable[[], float],
    ) -> None:
        self._storage = storage
        self._settings = settings
        self._keys = keys
        self._lease = lease
        self._metrics = metrics
        self._outbox = outbox
        self._check_epoch = check_epoch
        self._clock = clock
        self._flush: _Flush | None = None
        self._trimmed_entry_id = outbox.manifest.commit_state.entry_id

    def archive_entries(self, force: bool = False) -> None:
        """Flush the storable entries if a flush is due or `force` is set, and trim stored entries from the log."""
        if (
            self._flush is None
            and (storable := self._outbox.get_storable_entries())
            and (force or self._is_flush_due(storable[0]))
        ):
            self._flush = _Flush(*storable)
        manifest = self._outbox.manifest
        if self._flush is None and self._find_expired_files(manifest) and not manifest.unpublished:
            self._flush = _Flush([], manifest.published)
        if self._flush is not None:
            with self._metrics.time_stage("store"):
                self._write_flush(self._flush)
            self._flush = None
        stored_entry_id = self._outbox.manifest.commit_state.entry_id
        for command in trim_log(self._keys, range(self._trimmed_entry_id + 1, stored_entry_id + 1)):
            self._lease.execute_fenced([command])
        self._trimmed_entry_id = stored_entry_id

    def _is_flush_due(self, entries: list[OutboxEntry]) -> bool:
        settings = self._settings
        return (
            not entries
            or self._outbox.has_request
            or self._outbox.log_bytes >= min(_FLUSH_BYTES, settings.writer.max_log_bytes // 2)
            or len(entries) >= _FLUSH_ENTRIES
            or self._clock() - entries[0].committed_at >= settings.storage.flush_seconds
        )

    def _find_expired_files(self, manifest: Manifest) -> list[str]:
        cutoff_time = self._clock() - self._settings.storage.keep_replaced_seconds
        return [name for name, replaced_at in manifest.replaced.items() if replaced_at <= cutoff_time]

    def _write_flush(self, flush: _Flush) -> None:
        storage = self._storage
        old_manifest = self._outbox.manifest
        manifest_names = segments.list_manifests(storage)
        if manifest_names and manifest_names[-1] < segments.get_manifest_name(old_manifest):
            # Step down: the next takeover then stalls without the lease, which `restore` needs.
            raise Fenced(f"storage at {storage.location} has been rolled back to an older copy")
        if not manifest_names:
            # Continuing in an empty directory would trim the log although the older segments are missing.
            raise create_unmounted_error(storage.location)
        tables_by_entry = [outbox_entry.entry.tables for outbox_entry in flush.entries]
        for name in sorted(set().union(*tables_by_entry) - flush.files.keys()):
            table = tables.concat_chunks(
                tables.from_ipc(entry_tables[name]) for entry_tables in tables_by_entry if name in entry_tables
            )
            flush.files[name] = segments.write_table(storage, name, [table.combine_chunks()], self._clock())
        for name in (expired_files := self._find_expired_files(old_manifest)):
            storage.delete(name)
        new_manifest = _build_next_manifest(old_manifest, flush)
        replaced = {
            name: replaced_at for name, replaced_at in old_manifest.replaced.items() if name not in expired_files
        }
        replaced |= dict.fromkeys(
            sorted(segments.get_segment_names(old_manifest) - segments.get_segment_names(new_manifest)), self._clock()
        )
        new_manifest = replace(new_manifest, replaced=replaced)
        segments.write_manifest(storage, new_manifest)
        if flush.entries and flush.entries[0].entry.is_request:
            # The request is about to be acknowledged, so every later leader must see this manifest.
            self._check_epoch(new_manifest, self._outbox.get_progress().cursor)
        self._outbox.mark_stored(flush.entries, new_manifest)
        segments.delete_manifests(storage, manifest_names, older_than=old_manifest)


def _build_next_manifest(old_manifest: Manifest, flush: _Flush) -> Manifest:
    new_manifest = replace(old_manifest, published=flush.published, unpublished=[], revision=old_manifest.revision + 1)
    if not flush.entries:
        return new_manifest
    # Only requests have edits, and they are flushed alone.
    last_entry = flush.entries[-1].entry
    files: dict[str, list[StoredFile]] = segments.apply_edits(old_manifest.files, last_entry.edits)
    for name, added_files in flush.files.items():
        files.setdefault(name, []).extend(added_files)
    unpublished = [value.decode() for _, value in last_entry.events] if must_store_first(last_entry) else []
    lifecycle = last_entry.lifecycle or old_manifest.lifecycle
    return replace(
        new_manifest, commit_state=last_entry.commit_state, lifecycle=lifecycle, files=files, unpublished=unpublished
    )
