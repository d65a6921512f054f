"""The writer's main loop, shared by the daemon, temporary leaders and the simulation."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from sidstream.errors import Unavailable
from sidstream.observability.health import Health
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.runtime.workers import Workers
from sidstream.storage.lease import Lease
from sidstream.writer.assembly import Writer, create_writer
from sidstream.writer.publisher import REPORT_INTERVAL_SECONDS
from sidstream.writer.takeover import RecoveryOptions

_POLL_SECONDS = 0.05
_BUSY_SECONDS = 0.005
# Polling for requests flushes the commit pipeline, so it is less frequent during a backlog.
_BACKLOG_POLL_SECONDS = 1


@contextmanager
def hold_lease(lease: Lease, workers: Workers, health: Health) -> Iterator[Workers]:
    """Renew an acquired `lease` until exit, then stop `workers` and release it."""
    try:
        with closing(workers):
            # Frequent renewals detect a rollback of Redis quickly, and `status` waits for one.
            workers.start_periodic(
                "lease", lambda: lease.renew(health.describe_stalls()), min(lease.ttl_seconds / 4, 0.25)
            )
            yield workers
    finally:
        with suppress(Unavailable):
            lease.release()


def run_writer(
    backends: Backends,
    lease: Lease,
    metrics: WriterMetrics,
    workers: Workers,
    recovery_options: RecoveryOptions,
    consume: bool,
) -> Generator[Writer]:
    """Take over the index, then yield before each step of the main thread, so that the caller decides when to stop.

    Args:
        consume: Whether to consume the input topic. A temporary leader only serves requests.
    """
    settings = backends.settings
    health = metrics.health
    # Only a daemon's setting changes the split threshold, never a command's.
    sets_threshold = consume and "split_threshold" in settings.index.model_fields_set
    split_threshold = settings.index.split_threshold if sets_threshold else None
    writer = create_writer(backends, lease, metrics, recovery_options, workers.executor, split_threshold)
    requests = writer.requests
    outbox = writer.outbox
    if consume:
        requests.ensure_version(settings.build.seed)
        requests.declare_attributes(settings.index.attributes)
        writer.index.load()
        workers.start_periodic("input", writer.monitor.poll, 1)
    workers.start_periodic(
        "publish", writer.publisher.publish_entries, REPORT_INTERVAL_SECONDS, outbox.publisher_wakeup
    )
    workers.start_periodic("storage", writer.archiver.archive_entries, 0.25, outbox.archiver_wakeup)
    workers.start_periodic("files", requests.file_jobs.run_pending_job, 0.25, requests.file_jobs.wakeup)
    last_request_poll = 0.0
    try:
        while True:
            yield writer
            workers.raise_if_failed()
            poll_interval_seconds = _BACKLOG_POLL_SECONDS if writer.reader.has_backlog else _POLL_SECONDS
            if requests.is_busy or not consume or abs(backends.now() - last_request_poll) >= poll_interval_seconds:
                health.try_step("requests", requests.run_next_step)
                last_request_poll = backends.now()
            timeout_seconds = _BUSY_SECONDS * requests.is_waiting if requests.is_busy else _POLL_SECONDS
            if not (consume and health.try_step("stream", partial(_process_batch, writer, timeout_seconds))):
                workers.wait_idle(_POLL_SECONDS if consume and not requests.is_busy else _BUSY_SECONDS)
    finally:
        health.clear_failures("stream", "requests")
        writer.reader.close()


def _process_batch(writer: Writer, timeout_seconds: float) -> None:
    writer.stream.process_batch(timeout_seconds)
    writer.monitor.snapshot_tree()


def shut_down_writer(writer: Writer, workers: Workers) -> None:
    """Stop the worker threads and drain the outbox, so that the next leader finds an empty log."""
    workers.stop_threads("input", "files", "publish", "storage")
    writer.drain_outbox()
