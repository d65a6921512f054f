"""Runs a build's tasks on a Dask cluster. Vectors travel through storage, not through the scheduler.

A scratch file's name contains the ids of its scheduler and client, and its write time.
"""

import hashlib
import pickle
import pkgutil
import re
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits
lazy from distributed import Client, KilledWorker
lazy from distributed.client import ClosedClientError

from sidstream.core.arrays import Matrix
from sidstream.core.build.executor import StoredArray
from sidstream.errors import InvalidInput, NeedsOperator, SidstreamError, Unavailable
from sidstream.executors.scratch import ReadRange, ScratchArray
from sidstream.extras import require_extra
from sidstream.storage.object_store import ObjectStore

SCRATCH_DIRECTORY = "scratch"
_NAME_PATTERN = re.compile(
    rf"{SCRATCH_DIRECTORY}/(?P<run>(?P<scheduler>[0-9a-f]+)-[0-9a-f]+)-(?P<time>\d+)-[0-9a-f]+\.bin"
)
# Another scheduler cannot be queried, so its builds count as abandoned after this long without a write.
_ABANDONED_SECONDS = 24 * 3600
# A larger task goes through storage, which spares the scheduler's memory.
_MAX_TASK_BYTES = 1 << 20
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class _Scratch:
    """The scratch files of one build."""

    storage: ObjectStore
    run_id: str

    def write(self, data: memoryview) -> ReadRange:
        name = f"{SCRATCH_DIRECTORY}/{self.run_id}-{int(time.time())}-{uuid.uuid4().hex}.bin"
        self.storage.put(name, data)
        return partial(self.storage.get_range, name)

    def store_array(self, array: StoredArray) -> StoredArray:
        return ScratchArray.from_array(self.write, array)


@dataclass(frozen=True)
class _Task:
    """A pickled call, or a function that reads it. It has no repr, since Dask logs it and it can hold credentials."""

    call: bytes | Callable[[], bytes] = field(repr=False)
    sha256: bytes = field(repr=False)

    def __call__(self) -> Any:
        call = self.call if isinstance(self.call, bytes) else self.call()
        # Write access to storage must not allow code execution on the workers.
        if hashlib.sha256(call).digest() != self.sha256:
            raise Unavailable("a scratch file of the build is damaged: its SHA-256 does not match")
        task = pickle.loads(call)
        # One BLAS thread gives the rounding of a local build. Not restored, since other tasks may be running.
        threadpool_limits(1, "blas")
        return task()


class DaskExecutor:
    """Raises Unavailable when the cluster has had no worker for `timeout_seconds`."""

    is_remote = True

    def __init__(self, client: Any, storage: ObjectStore, timeout_seconds: float) -> None:
        self._client = client
        self._timeout_seconds = timeout_seconds
        self._scheduler_id = _hash_id(client.scheduler_info()["id"])
        self._scratch = _Scratch(storage, f"{self._scheduler_id}-{_hash_id(client.id)}")
        self._last_heartbeat_time = time.monotonic()

    def share_array(self, array: Matrix) -> StoredArray:
        return self._scratch.store_array(array)

    def map[Result](self, task: Callable[..., Result], *iterables: Iterable[Any]) -> Iterator[Result]:
        running: deque[Any] = deque()
        with _translate_errors():
            window = _TASKS_PER_THREAD * max(sum(self._client.nthreads().values()), 2)
        for arguments in zip(*iterables, strict=True):
            running.append(self._submit_task(partial(task, self._scratch.store_array, *arguments)))
            if len(running) > window:
                yield self._wait_for_result(running.popleft())
        while running:
            yield self._wait_for_result(running.popleft())

    def delete_scratch_files(self, include_own: bool) -> None:
        """Delete the scratch files of finished or abandoned builds and, with `include_own`, those of this build."""
        storage = self._scratch.storage
        cutoff = time.time() - _ABANDONED_SECONDS
        runs: dict[str, list[re.Match[str]]] = defaultdict(list)
        for file in filter(None, map(_NAME_PATTERN.fullmatch, storage.list_names(SCRATCH_DIRECTORY))):
            runs[file["run"]].append(file)
        for file in runs.pop(self._scratch.run_id, []) if include_own else []:
            storage.delete(file.string)
        # Queried after the listing: a build connects before it writes, so none that is listed can be missed.
        with _translate_errors():
            clients = self._client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients))
        connected = {f"{self._scheduler_id}-{_hash_id(client)}" for client in clients}
        for run_id, files in runs.items():
            is_old = all(int(file["time"]) < cutoff for file in files)
            if run_id not in connected and (is_old or files[0]["scheduler"] == self._scheduler_id):
                for file in files:
                    storage.delete(file.string)
        storage.delete_partial_writes(cutoff)

    def _submit_task(self, call: Callable[[], Any]) -> Any:
        data = pickle.dumps(call, pickle.HIGHEST_PROTOCOL)
        is_large = len(data) > _MAX_TASK_BYTES
        stored = partial(self._scratch.write(memoryview(data)), 0, len(data)) if is_large else data
        task = _Task(stored, hashlib.sha256(data).digest())
        with _translate_errors():
            return self._client.submit(task, key=f"sidstream-{uuid.uuid4().hex}", retries=2)

    def _wait_for_result(self, future: Any) -> Any:
        with _translate_errors():
            while True:
                with suppress(TimeoutError):
                    return future.result(timeout=self._timeout_seconds)
                if not self._client.nthreads():
                    raise Unavailable(f"it has no workers after {self._timeout_seconds:g} s")
                # A heartbeat, so that a build that is queued on a busy cluster does not count as abandoned.
                if time.monotonic() - self._last_heartbeat_time > _ABANDONED_SECONDS / 24:
                    self._scratch.write(memoryview(b""))
                    self._last_heartbeat_time = time.monotonic()


@contextmanager
def open_dask_executor(
    scheduler_address: str, storage: ObjectStore, timeout_seconds: float = 60
) -> Iterator[DaskExecutor]:
    """Connect to a scheduler. It and its workers need sidstream, and workers must reach `storage` at the same URL."""
    with require_extra("dask"):
        client_class = Client
    try:
        client = client_class(scheduler_address, timeout=timeout_seconds, set_as_default=False)
    except ValueError as error:
        raise InvalidInput(f"{scheduler_address!r} is not a Dask scheduler's address: {error}") from None
    except OSError:
        raise Unavailable(f"cannot reach the Dask scheduler at {scheduler_address}") from None
    with client:
        _check_workers(client)
        executor = DaskExecutor(client, storage, timeout_seconds)
        executor.delete_scratch_files(include_own=False)
        try:
            yield executor
        finally:
            # A failed cleanup must neither mask the error of a failed build nor fail a successful one.
            with suppress(Unavailable):
                executor.delete_scratch_files(include_own=True)


def _check_workers(client: Any) -> None:
    """Raise Unavailable if a worker cannot import sidstream. Its first task would crash it."""
    with _translate_errors():
        results = client.run(pkgutil.resolve_name, "sidstream:__name__", on_error="return")
        for address, result in results.items():
            if isinstance(result, ImportError):
                raise Unavailable(f"worker {address} cannot import sidstream; install it there")


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InvalidInput, NeedsOperator:
        raise
    except (CancelledError, ClosedClientError, KilledWorker, OSError, SidstreamError, ImportError) as error:
        raise Unavailable(f"cannot build on the Dask cluster: {error}") from None
    except RuntimeError as error:
        # Dask has no exception type for this. Any other RuntimeError comes from a task.
        if "deserialization of the task graph" not in str(error):
            raise
        raise Unavailable(
            "cannot build on the Dask cluster: its scheduler cannot unpickle a task; "
            "install the same versions of Python and sidstream on the scheduler as on the client"
        ) from None


def _hash_id(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:16]
