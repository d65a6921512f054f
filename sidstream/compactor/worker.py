"""The compactor: rebuilds from a consistent snapshot, and submits the result to the leader."""

from sidstream.admin.remap import publish_due_remaps
from sidstream.admin.submit import RequestRejected, submit_request, take_published_snapshot
from sidstream.compactor.merge import is_merge_due, merge_segments
from sidstream.compactor.rebuild import Candidate, CompactionResult, build_candidate
from sidstream.compactor.schedule import INTERVAL_REASON, compute_trigger_levels, get_rebuild_reason
from sidstream.core.build import Progress
from sidstream.core.index.assignments import Assignments
from sidstream.errors import NeedsOperator, SidstreamError
from sidstream.observability.logging import log
from sidstream.observability.metrics import CompactorMetrics
from sidstream.runtime.backends import Backends
from sidstream.runtime.build_stage import build_stage
from sidstream.runtime.spec import check_spec
from sidstream.storage import requests, segments, tables
from sidstream.storage.lifecycle import find_expired_versions
from sidstream.storage.model import CompactionAttempt
from sidstream.storage.snapshot import Snapshot


class Compactor:
    """Changes the index only through requests to the leader, so any number can run, and can stop at any point."""

    def __init__(self, backends: Backends, metrics: CompactorMetrics) -> None:
        self._backends = backends
        self._metrics = metrics
        self._settings = backends.settings.compaction
        self._is_waiting = False

    def run_due_tasks(self, fresh: bool = False) -> None:
        """Publish pending remaps, retire expired versions, and compact or merge segments if that is due."""
        backends = self._backends
        metrics = self._metrics
        # The compactor can be started before the index exists.
        if (header := backends.store.find_header()) is None or not header.lifecycle.versions:
            return
        self._advance_lifecycle()
        header = backends.store.get_header()
        metrics.lifecycle = header.lifecycle
        has_interactions = backends.settings.build.interactions is not None
        reason = get_rebuild_reason(header, backends.now(), self._settings, has_interactions)
        was_waiting = self._is_waiting
        self._is_waiting = metrics.is_waiting = bool(reason) and self._has_max_live_versions()
        if self._is_waiting and not was_waiting:
            log.warning("a rebuild is due, but too many versions are live; unpin or retire one", reason=reason)
        if reason and not self._is_waiting:
            log.info("compaction started", reason=reason)
            self.compact(fresh, require_gain=reason == INTERVAL_REASON)
            return
        newest = header.lifecycle.versions[max(header.lifecycle.versions)]
        attempt = header.lifecycle.last_attempt
        compacted_changes = attempt.change_count if attempt and attempt.kind == "unchanged" else newest.build.changes
        if header.commit_state.change_count == compacted_changes:
            metrics.last_success_time = backends.now()
        manifest = segments.read_manifest(backends.storage)
        if manifest and is_merge_due(manifest):
            merge_segments(backends, purge_deleted=False)

    def compact(
        self, fresh: bool = False, force: bool = False, progress: Progress | None = None, require_gain: bool = False
    ) -> CompactionResult:
        """Run one compaction: snapshot, rebuild, adopt, publish the remap, retire versions and merge segments.

        Args:
            fresh: ignore the previous tree, and only reuse its codes.
            force: skip the quality gate.
            require_gain: publish only if the silhouette rises by `compaction.min_silhouette_gain`.

        Raises:
            NeedsOperator: if `compaction.max_live_versions` versions are live.
        """
        backends = self._backends
        metrics = self._metrics
        check_spec(backends.store.get_header().spec, backends.settings.index)
        try:
            self._advance_lifecycle()
            if self._has_max_live_versions():
                raise NeedsOperator(f"{self._settings.max_live_versions} versions are live; unpin or retire one")
            result = self._rebuild_and_submit(fresh, force, progress, require_gain)
            self._advance_lifecycle()
            merge_segments(backends, purge_deleted=True)
        except SidstreamError:
            metrics.runs["failed"] += 1
            raise
        metrics.runs[result.kind] += 1
        metrics.lifecycle = backends.store.get_header().lifecycle
        if result.kind != "dropped":
            metrics.last_success_time = backends.now()
        (log.warning if result.kind == "dropped" else log.info)(f"compaction {result.kind}", detail=result.detail)
        return result

    @build_stage()
    def _rebuild_and_submit(
        self, fresh: bool, force: bool, progress: Progress | None, require_gain: bool
    ) -> CompactionResult:
        backends = self._backends
        snapshot = take_published_snapshot(backends)
        result = build_candidate(
            backends.settings, backends.storage, backends.now, snapshot, fresh, force, progress, require_gain
        )
        if isinstance(result, Candidate):
            return self._submit_candidate(snapshot, result)
        self._record_attempt(snapshot, result)
        return result

    def _submit_candidate(self, snapshot: Snapshot, candidate: Candidate) -> CompactionResult:
        """Write the candidate's files, and ask the leader to adopt them as the next version."""
        backends = self._backends
        build = candidate.build
        version_id = max(snapshot.lifecycle.versions) + 1
        assignments = Assignments.from_sids(candidate.rows, candidate.layout.sids)
        item_ids = tables.build_id_column(snapshot.items, candidate.rows)
        files = segments.write_version(
            backends.storage, version_id, candidate.layout.codebooks, assignments, item_ids, backends.now()
        )
        # The leader stores its own copy of the table, without the items that have changed since the snapshot.
        # No manifest ever references this copy, so it can be deleted whatever the response is.
        temporary_files = files[tables.get_version_table_name(version_id)]
        try:
            submit_request(backends, requests.Adopt(version_id, build, files))
            detail = f"version {version_id}, from version {build.base}"
            result = CompactionResult("published", detail, version_id, build)
        except RequestRejected as rejection:
            result = CompactionResult("superseded", str(rejection))
        for file in temporary_files:
            backends.storage.delete(file.name)
        return result

    def _record_attempt(self, snapshot: Snapshot, result: CompactionResult) -> None:
        state = snapshot.commit_state
        lifecycle = snapshot.lifecycle
        levels = compute_trigger_levels(state, lifecycle, snapshot.spec.capacity) if lifecycle.live else {}
        attempt = CompactionAttempt(self._backends.now(), state.change_count, result.kind, result.detail, levels)
        submit_request(self._backends, requests.NoteAttempt(attempt))

    def _has_max_live_versions(self) -> bool:
        return len(self._backends.store.get_header().lifecycle.live) >= self._settings.max_live_versions

    def _advance_lifecycle(self) -> None:
        """Publish pending remaps and retire expired versions, including those that an interrupted run left."""
        backends = self._backends
        publish_due_remaps(backends)
        lifecycle = backends.store.get_header().lifecycle
        for version_id in find_expired_versions(lifecycle, backends.now(), self._settings.retire_after_seconds):
            try:
                submit_request(backends, requests.Retire(version_id, unless_previous=True))
            except RequestRejected as rejection:
                log.info("version not retired", version=version_id, cause=str(rejection))
