"""The real writer and compactor, on real servers, with a clock that can be advanced."""

import multiprocessing
import threading
import time
from dataclasses import replace

from sidstream.admin.status import get_index_status
from sidstream.compactor.worker import Compactor
from sidstream.observability.metrics import CompactorMetrics
from sidstream.runtime.backends import open_backends
from sidstream.writer.daemon import Daemon
from tests.deployment import Deployment, wait_until

DAY_SECONDS = 86_400
_PROCESSES = multiprocessing.get_context("spawn")


class _CountingObjectStore:
    def __init__(self, storage, bytes_written):
        self._storage = storage
        self._bytes_written = bytes_written

    def __getattr__(self, name):
        return getattr(self._storage, name)

    def put(self, name, data):
        self._storage.put(name, data)
        with self._bytes_written.get_lock():
            self._bytes_written.value += len(data)


def _wrap_backends(backends, clock_offset, bytes_written):
    storage = _CountingObjectStore(backends.storage, bytes_written)
    return replace(backends, storage=storage, now=lambda: time.time() + clock_offset.value)


def _run_writer(settings, clock_offset, bytes_written, stop):
    with open_backends(settings) as backends:
        daemon = Daemon(_wrap_backends(backends, clock_offset, bytes_written), stop)
        if threading.current_thread() is threading.main_thread():
            daemon.run()
        else:
            # `run` also tunes the interpreter, which a thread shares with the tests.
            for pause_seconds in daemon.iter_steps():
                stop.wait(pause_seconds)


class ClockedIndex(Deployment):
    """The compactor runs in the caller's thread, once per `poll_compactor` call."""

    def __init__(self, server_environment, directory, **settings):
        super().__init__(server_environment, directory, metrics__port=0, **settings)
        self._clock_offset = _PROCESSES.RawValue("d")
        self._bytes_written = _PROCESSES.Value("q")
        self.clocked_backends = _wrap_backends(self.open_backends(), self._clock_offset, self._bytes_written)
        self.metrics = CompactorMetrics(self.name)
        self.poll_compactor = Compactor(self.clocked_backends, self.metrics).run_due_tasks

    @property
    def bytes_written(self):
        """The bytes that the writer and the compactor have written to storage."""
        return self._bytes_written.value

    @property
    def writer_pid(self):
        """Requires `start_writer(own_process=True)`."""
        return self._writer.pid

    def start_writer(self, own_process=False):
        self._stop = (_PROCESSES if own_process else threading).Event()
        worker_class = _PROCESSES.Process if own_process else threading.Thread
        self._writer = worker_class(
            target=_run_writer, args=(self.settings, self._clock_offset, self._bytes_written, self._stop)
        )
        self._writer.start()
        self.callback(self.stop_writer)
        wait_until(
            lambda: (header := self.clocked_backends.store.read_with_header()[0]) and header.leader, 300, "the writer"
        )

    def stop_writer(self):
        self._stop.set()
        self._writer.join()

    def advance_clock(self, seconds):
        self._clock_offset.value += seconds

    def get_status(self):
        backends = self.clocked_backends
        return get_index_status(backends.store, backends.broker, backends.settings, backends.now)
