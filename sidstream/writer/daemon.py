"""`sidstream run`: acquire the lease, run as the leader while holding it, and drain the outbox on shutdown."""

import threading
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from sidstream.core.in_memory import stream_into_layout
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.sid_tree import create_random_codebooks
from sidstream.core.layout import Layout
from sidstream.errors import DiskFull, Fenced, NeedsOperator, Unavailable
from sidstream.observability.health import RETRYABLE_ERRORS, serve_metrics
from sidstream.observability.logging import log
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.runtime.input_format import create_input_format
from sidstream.runtime.process import collect_garbage, configure_process
from sidstream.runtime.workers import Workers
from sidstream.serde.decoder import compile_decoder
from sidstream.storage.leader_commands import register_leader, unregister_leader
from sidstream.storage.lease import Lease
from sidstream.writer.assembly import Writer
from sidstream.writer.loop import hold_lease, run_writer, shut_down_writer
from sidstream.writer.takeover import RecoveryOptions

DEFAULT_PORT = 9464
_STANDBY_POLL_SECONDS = 0.2
# Leaves the lease free after a failed takeover, since the command that fixes the cause needs the lease.
_TAKEOVER_BACKOFF_SECONDS = 2


class Daemon:
    """The leader while it holds the lease, and otherwise a standby."""

    def __init__(self, backends: Backends, stop: threading.Event) -> None:
        self._backends = backends
        self._stop = stop
        self._metrics = WriterMetrics(backends.settings.index.name, backends.monotonic)
        self._health = self._metrics.health
        # Cleared after the first term: an index that is missing later was lost, and must not be re-created empty.
        self._may_create = True
        self._log = log

    def run(self) -> None:
        """Run until `stop` is set. Startup errors are raised, since a setting is the likely cause. Later ones stall."""
        settings = self._backends.settings.metrics
        self._backends.check_reachable()
        # Fail now on a missing extra or certificate, rather than at a failover.
        create_input_format(self._backends.settings)
        if not self._backends.store.check_durability():
            log.warning("Redis hides its settings; make sure that it persists, and never evicts keys")
        port = DEFAULT_PORT if settings.port is None else settings.port
        configure_process()
        with serve_metrics(settings.host, port, self._health, self._metrics.create_registry()) as url:
            log.info("starting; compiling kernels, which takes up to a minute unless they are cached")
            self._log = log.bind(metrics=url)
            _compile_kernels()
            role = self._health.role
            for pause_seconds in self.iter_steps():
                if role != self._health.role:
                    role = self._health.role
                    collect_garbage()
                self._stop.wait(pause_seconds)
        log.info("shutdown complete")

    def iter_steps(self) -> Iterator[float]:
        """Run the main thread one step at a time, and yield the seconds to wait before the next step."""
        while not self._stop.is_set():
            lease = Lease(self._backends.store, self._backends.settings.writer.lease_seconds)
            if self._try_acquire_lease(lease):
                yield from self._run_term(lease)
                was_leader = self._health.role == "writer"
                self._health.role = "recovering"
                yield _STANDBY_POLL_SECONDS if was_leader else _TAKEOVER_BACKOFF_SECONDS
            else:
                yield _STANDBY_POLL_SECONDS

    def _try_acquire_lease(self, lease: Lease) -> bool:
        health = self._health
        if health.try_step("lease", lambda: lease.acquire("daemon")) and not lease.acquired:
            health.clear_failures("recovery")
            if health.role != "standby":
                self._log.info("running as standby; another process is the leader")
                health.role = "standby"
        return lease.acquired

    def _run_term(self, lease: Lease) -> Iterator[float]:
        backends = self._backends
        metrics = self._metrics
        health = self._health
        is_starting = health.role == "starting"
        health.role = "recovering"
        self._log = self._log.try_unbind("epoch")
        recovery_options = RecoveryOptions(create=self._may_create)
        try:
            with (
                hold_lease(lease, backends.create_workers(health), health) as workers,
                closing(run_writer(backends, lease, metrics, workers, recovery_options, consume=True)) as writer_steps,
            ):
                # At start-up an error most likely means a wrong setting, and ends the process. A full disk does not.
                retryable_errors = (DiskFull,) if is_starting else RETRYABLE_ERRORS
                if not health.try_step(
                    "recovery", lambda: self._begin_term(lease, next(writer_steps)), retryable_errors
                ):
                    return
                for writer in writer_steps:
                    if self._stop.is_set():
                        return self._end_term(lease, writer, workers)
                    yield 0
        except Fenced as error:
            self._log.warning("lost leadership", cause=str(error))
        finally:
            metrics.get_gauges = None

    def _begin_term(self, lease: Lease, writer: Writer) -> None:
        self._may_create = False
        failed_leader = register_leader(self._backends.store, lease)
        self._metrics.get_gauges = writer.monitor.get_gauges
        self._health.role = "writer"
        self._log = self._log.bind(epoch=writer.outbox.manifest.writer_epoch)
        if failed_leader:
            self._log.warning(
                "failover: the previous leader crashed, or its lease expired", previous_leader=failed_leader
            )
        self._log.info("acquired leadership", items=writer.pipeline.commit_state.live_items)

    def _end_term(self, lease: Lease, writer: Writer, workers: Workers) -> None:
        try:
            shut_down_writer(writer, workers)
            unregister_leader(self._backends.store.keys, lease)
            writer.monitor.check_topics()
        except (Unavailable, NeedsOperator) as error:
            self._log.warning("graceful shutdown failed; the next leader replays the log", cause=str(error))
        else:
            self._log.info("released leadership")


def _compile_kernels() -> None:
    """Trigger JIT compilation before acquiring the lease, so that it does not delay a failover."""
    compile_decoder()
    ItemTable.from_ids([""]).get_item_ids(np.arange(1))
    empty_layout = Layout(np.zeros((0, 2), np.int32), create_random_codebooks((8, 8), 4, seed=0))
    vectors = np.random.default_rng(0).standard_normal((8, 4))
    stream_into_layout(empty_layout, vectors[:0], vectors, split_threshold=4)
