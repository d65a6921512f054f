"""A real Dask scheduler and single-threaded workers, as processes on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Client

_TIMEOUT_SECONDS = 120


class DaskCluster:
    def __init__(self, stack, scheduler_options):
        self._stack = stack
        self.workers = []
        self._directory = stack.enter_context(tempfile.TemporaryDirectory())
        self._executor = stack.enter_context(ThreadPoolExecutor(1))
        scheduler_file = str(Path(self._directory, "scheduler.json"))
        self.scheduler = self._start_process(
            "scheduler", "--port", "0", "--scheduler-file", scheduler_file, *scheduler_options
        )
        client = Client(scheduler_file=scheduler_file, timeout=_TIMEOUT_SECONDS, set_as_default=False)
        self._client = stack.enter_context(client)
        self.address = client.scheduler.address

    def start_worker(self, *extra_options):
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", self._directory, *extra_options]
        self.workers.append(self._start_process("worker", self.address, *options))
        self._client.wait_for_workers(len(self.workers), timeout=_TIMEOUT_SECONDS)

    def count_clients(self):
        return self._client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.clients))

    def kill_worker_when_busy(self):
        """Replace the oldest worker. The future's result is whether it had tasks when it was killed."""
        worker = self.workers.pop(0)
        (address,) = (name for name, pid in self._client.run(os.getpid).items() if pid == worker.pid)
        # A suspended worker is assigned tasks and finishes none.
        worker.send_signal(signal.SIGSTOP)

        def replace_worker():
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while not (tasks := self._client.processing()[address]) and time.monotonic() < deadline:
                time.sleep(0.02)
            worker.kill()
            self.start_worker()
            return bool(tasks)

        return self._executor.submit(replace_worker)

    def _start_process(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments]
        listen_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        environment = {"NUMBA_NUM_THREADS": "1", "DASK_LOGGING__DISTRIBUTED": "error"}
        # A worker may start before the test's S3 server, and must not query the EC2 metadata service.
        environment["AWS_EC2_METADATA_DISABLED"] = "true"
        process = self._stack.enter_context(subprocess.Popen(command + listen_options, env=os.environ | environment))
        self._stack.callback(process.kill)
        return process


@contextmanager
def start_dask_cluster(*scheduler_options):
    with ExitStack() as stack:
        yield DaskCluster(stack, scheduler_options)
