"""Runs a build's tasks on threads. Scratch arrays go to temporary files, which cannot outlive the process."""

import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from sidstream.core.build.executor import InlineExecutor
from sidstream.core.threads import THREAD_COUNT
from sidstream.errors import Unavailable
from sidstream.executors.scratch import ReadRange, ScratchArray

# Each task uses all threads. A second task overlaps its serial phases, and a third would only cost memory.
_MAX_CONCURRENT_TASKS = min(THREAD_COUNT, 2)
# A large build keeps every core busy for minutes. A daemon on the same machine has priority.
_NICENESS = 10


class LocalExecutor(InlineExecutor):
    """Runs up to two tasks at a time, at a low priority. Stored arrays go to files; shared ones are not copied."""

    def map[Result](self, task: Callable[..., Result], *iterables: Iterable[Any]) -> Iterator[Result]:
        store = partial(ScratchArray.from_array, _RoundFile().append)
        running: deque[Future[Result]] = deque()
        threads = ThreadPoolExecutor(_MAX_CONCURRENT_TASKS, "build", os.nice, (_NICENESS,))
        try:
            for arguments in zip(*iterables, strict=True):
                running.append(threads.submit(task, store, *arguments))
                if len(running) > 2 * _MAX_CONCURRENT_TASKS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            threads.shutdown(cancel_futures=True)


class _RoundFile:
    """An unlinked file with the arrays of one round of tasks. It is closed once none of them is referenced."""

    def __init__(self) -> None:
        with _translate_disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._size = 0
        self._lock = threading.Lock()

    def append(self, data: memoryview) -> ReadRange:
        with self._lock:
            start = self._size
            self._size += len(data)
        written = 0
        with _translate_disk_errors():
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], start + written)
        return lambda offset, size: os.pread(self._file.fileno(), size, start + offset)


@contextmanager
def _translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"cannot write the build's scratch files in {tempfile.gettempdir()} ({error.strerror}); set TMPDIR"
        ) from None
