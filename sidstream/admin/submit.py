"""Submit a request to the leader. If there is none, this process becomes a temporary leader and serves it."""

import secrets
from contextlib import closing, suppress

from sidstream.errors import Fenced, InvalidInput, Unavailable
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.storage import requests, segments
from sidstream.storage.lease import Lease
from sidstream.storage.model import Manifest
from sidstream.storage.requests import Envelope, Request
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.loop import hold_lease, run_writer, shut_down_writer
from sidstream.writer.sid_topic import check_epoch
from sidstream.writer.takeover import RecoveryOptions

_MIN_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 0.25
_TIMEOUT_SECONDS = 60
_PREEMPTION_BACKOFF_SECONDS = 1
_NO_RECOVERY = RecoveryOptions()


class RequestRejected(InvalidInput):
    """The leader rejected the request. It may have applied an earlier delivery of the same request."""


def submit_request(backends: Backends, request: Request, recovery: RecoveryOptions = _NO_RECOVERY) -> int:
    """Block until `request` is durable in Redis, storage and the SID topic, and return the id of its log entry.

    Args:
        recovery: applies only if this process becomes the leader.

    Raises:
        RequestRejected: if the leader rejects `request`.
        Unavailable: on timeout or an outage. The request may still take effect.
    """
    store = backends.store
    started_at = backends.now()
    request_id = f"{started_at:020.6f}-{secrets.token_hex(4)}"
    is_long_running = isinstance(request, requests.Adopt | requests.Load)
    deadline = started_at + (requests.LIFETIME_SECONDS if is_long_running else _TIMEOUT_SECONDS)
    try:
        while True:
            header, is_pending, reply = store.get_request_status(request_id)
            if header and reply and reply.entry_id <= min(header.progress.published, header.progress.stored):
                if reply.rejection:
                    raise RequestRejected(reply.rejection)
                return reply.entry_id
            if not is_pending and not reply:
                # The first send, or a resend after Redis has rolled back and lost the request.
                store.send_request(request_id, Envelope(started_at, request))
            if not _serve_as_temporary_leader(backends, recovery):
                if backends.now() > deadline:
                    cause = f": {header.stall}" if header and header.stall else ""
                    raise Unavailable(f"the writer has not finished the request, and may still do so{cause}")
                # This backoff adds at most 5% to the latency.
                backends.sleep(min(max((backends.now() - started_at) / 20, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
    finally:
        with suppress(Unavailable):
            store.delete_request(request_id)


def restore_index(backends: Backends, accept_loss: bool = False) -> None:
    """Rewrite Redis from storage and the SID topic."""
    deadline = backends.now() + 2 * backends.settings.writer.lease_seconds + 5
    backends.store.check_durability()
    while not _serve_as_temporary_leader(backends, RecoveryOptions(restore=True, accept_loss=accept_loss)):
        if backends.now() > deadline:
            raise InvalidInput("a writer is running on this Redis; stop it before a restore")
        backends.sleep(0.1)


def take_published_snapshot(backends: Backends, request: Request | None = None) -> Snapshot:
    """Submit `request`, by default a flush, and return a later snapshot in which every SID is published and final."""
    request = request or requests.Flush()
    while True:
        entry_id = submit_request(backends, request)
        manifest = segments.read_manifest(backends.storage)
        uuid = backends.store.get_header().spec.uuid
        if manifest is None or manifest.spec.uuid != uuid or manifest.commit_state.entry_id < entry_id:
            raise Unavailable(f"storage at {backends.storage.location} is not the one that the writer uses")
        # After a takeover, a manifest may lack the SID topic offset of its last event.
        has_topic_offset = manifest.published.seq == manifest.commit_state.seq
        if has_topic_offset and (manifest.commit_state.entry_id == entry_id or _is_final(backends, manifest)):
            return Snapshot(backends.storage, manifest)
        request = requests.Flush()


def _is_final(backends: Backends, manifest: Manifest) -> bool:
    """Return whether every later leader builds on `manifest`. A fenced leader's late manifest may be ignored."""
    try:
        check_epoch(backends.broker, backends.settings.get_topic("sids"), manifest, manifest.published)
    except Fenced:
        return False
    return True


def _serve_as_temporary_leader(backends: Backends, recovery: RecoveryOptions) -> bool:
    """Acquire the lease and serve all pending requests. Return False if the lease is held or is lost."""
    lease = Lease(backends.store, backends.settings.writer.lease_seconds)
    # A daemon may preempt a temporary leader, but not one with recovery options, whose work it could not do.
    if not lease.acquire("stand-in" if recovery == _NO_RECOVERY else "command"):
        return False
    metrics = WriterMetrics(backends.settings.index.name, backends.monotonic)
    metrics.health.raises_errors = True
    with (
        suppress(Fenced),
        hold_lease(lease, backends.create_workers(metrics.health), metrics.health) as workers,
        closing(run_writer(backends, lease, metrics, workers, recovery, consume=False)) as iterations,
    ):
        for writer in iterations:
            if not writer.requests.is_busy and not backends.store.list_pending_requests():
                shut_down_writer(writer, workers)
                return True
    # Preempted by a daemon. It may have to acquire the lease twice, if this process started a later epoch.
    backends.sleep(_PREEMPTION_BACKOFF_SECONDS)
    return False
