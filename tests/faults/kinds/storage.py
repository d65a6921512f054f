"""Faults of storage."""

import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from pyarrow import fs

from sidstream.admin.submit import submit_request
from sidstream.storage import requests
from sidstream.storage.object_store import open_object_store
from tests.faults.liveness import define_fault
from tests.subscriber import check_invariant

_DIRECTORIES = ("manifests", "segments", "remaps")


@define_fault(publishing=True, stall="File too large", requires="local storage")
def storage_full(harness):
    """As on a full disk, a write fails after its first bytes."""

    def set_file_size_limit(size):
        for service in harness.services:
            with suppress(ProcessLookupError):
                resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    set_file_size_limit(300)
    yield
    harness.prolong_outage()
    set_file_size_limit(resource.RLIM_INFINITY)


@define_fault(publishing=True, stall="Permission denied", requires="local storage")
def storage_unwritable(harness):
    directories = [
        harness.storage_directory / name for name in harness.rng.choice([["manifests"], ["manifests", "segments"]])
    ]
    for directory in directories:
        directory.chmod(0o555)
    yield
    harness.prolong_outage()
    for directory in directories:
        directory.chmod(0o755)


@contextmanager
def _make_storage_unavailable(harness):
    if harness.s3:
        with harness.s3.intercept_requests(lambda request: True):
            yield
    else:
        moved_directory = harness.storage_directory.rename(harness.directory / "unmounted")
        yield
        moved_directory.rename(harness.storage_directory)


@define_fault(publishing=True, stall="storage")
def storage_missing(harness):
    with _make_storage_unavailable(harness):
        yield
        harness.prolong_outage()


@define_fault(publishing=True, stall="storage")
def storage_missing_with_a_request(harness):
    request = harness.rng.choice([requests.Flush(), requests.Pin(1, f"pin{harness.workload.sent_count}")])
    with harness.connect_backends() as backends, ThreadPoolExecutor(1) as executor:
        with _make_storage_unavailable(harness):
            reply = executor.submit(submit_request, backends, request)
            harness.wait_until(harness.has_request, "the request")
            # The writer looks for requests every 50 ms.
            harness.wait_seconds(0.3)
            yield
            check_invariant(not reply.done(), f"a request ended without storage: {reply}")
        harness.wait_until(reply.done, "the reply")
        reply.result()


@define_fault(publishing=True, stall="storage", requires="S3")
def s3_hangs_during_adoption(harness):
    """S3 hangs from the writer's first HEAD request for the compactor's new version."""
    candidates = set()
    triggered = threading.Event()
    released = threading.Event()

    def block_request(request):
        match = re.search(r"\.v(\d+)(-codebooks)?\.parquet$", request["PATH_INFO"])
        if match and request["REQUEST_METHOD"] == "POST" and match[2]:
            candidates.add(match[1])
        elif match and request["REQUEST_METHOD"] == "HEAD" and match[1] in candidates:
            triggered.set()
        if triggered.is_set():
            released.wait()

    with harness.s3.intercept_requests(block_request):
        try:
            harness.wait_until(triggered.is_set, "an adoption")
            yield
        finally:
            released.set()


@define_fault(stall="is damaged", requires="local storage")
def segment_damaged(harness):
    table = harness.rng.choice(["vectors", "items", "v1"])

    def flip_bit(paths):
        for path in paths:
            # A merge may have replaced it.
            with suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(middle := path.stat().st_size // 2)
                byte = file.read(1)[0]
                file.seek(middle)
                file.write(bytes([byte ^ 1]))

    writer = harness.wait_for_leader()
    with harness.suspend_services(*harness.services):
        flip_bit(damaged := set(harness.storage_directory.glob(f"segments/*.{table}.parquet")))
        writer.kill()
    yield
    flip_bit(damaged)


@define_fault(stall="sidstream restore")
def backup_older_than_a_version(harness):
    """Storage is lost, and the only backup is from before a new version. Redis and Kafka hold the rest."""
    view = harness.checker.view
    url = harness.s3.create_bucket_url() if harness.s3 else str(harness.directory / "backup")
    seq = harness.run_json("backup", url)["seq"]
    harness.wait_until(lambda: any(commit["seq"] > seq for commit, _ in view.remaps.values()), "a new version")
    harness.wait_for_new_sids()
    writer = harness.wait_for_leader()
    backup = open_object_store(url, harness.name)
    with harness.suspend_services(*harness.services), harness.connect_backends() as backends:
        writer.kill()
        harness.compactor.kill()
        files, root = fs.FileSystem.from_uri(harness.settings.storage.require_url())
        files.delete_dir_contents(f"{root}/{harness.name}")
        for directory in _DIRECTORIES:
            for name in backup.list_names(directory):
                backends.storage.put(name, backup.get(name))
    yield
    harness.run("restore")
