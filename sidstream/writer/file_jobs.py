"""Run a request's slow jobs, such as storage I/O, on the files thread, so that they never block the stream."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

import msgspec

from sidstream.errors import InvalidInput, NeedsOperator, NoSuchVersion, VersionFull
from sidstream.storage.object_store import MissingFile

# These errors reject a request. Any other error is retried.
REJECTION_ERRORS = (InvalidInput, NoSuchVersion, VersionFull, NeedsOperator, MissingFile, msgspec.DecodeError)


class FileJobs:
    """Holds one job at a time, since requests are served one at a time."""

    def __init__(self) -> None:
        self.wakeup = threading.Event()
        self._job: tuple[Callable[[], Any], Future[Any]] | None = None

    def await_job[Result](self, job: Callable[[], Result]) -> Generator[None, None, Result]:
        """Queue `job`, yield until it is done, and return its result. Runs on the main thread."""
        future: Future[Result] = Future()
        self._job = (job, future)
        self.wakeup.set()
        while not future.done():
            yield None
        self._job = None
        return future.result()

    def run_pending_job(self) -> None:
        """Runs on the files thread. Raises during an outage, and then keeps the job for a retry."""
        if (pending_job := self._job) is None or pending_job[1].done():
            return
        job, future = pending_job
        try:
            future.set_result(job())
        except REJECTION_ERRORS as error:
            future.set_exception(error)
