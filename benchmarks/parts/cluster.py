"""Builds in shards: on a Dask cluster of two worker processes, and beside a single-shard build.

The catalog is 29 copies of catalog200k, or COPIES from the environment. SHARD_ITEMS sets the shard size.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.data import load_stream_vectors, open_derived_catalog
from benchmarks.harness import (
    BenchmarkDeployment,
    get_cpu_seconds,
    make_binary_events,
    monitor_process,
    open_deployment,
)
from sidstream.core.arrays import Codes, Matrix
from sidstream.core.build import Dataset, PreviousVersion, build, rebuild
from sidstream.core.build.dataset import get_default_shard_items
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.groups import NONE
from sidstream.core.layout import BuildOptions
from sidstream.executors.local import LocalExecutor
from sidstream.files.sid_table import read_sids
from sidstream.quality.gate import compute_gate_silhouettes
from tests.dask_cluster import DaskCluster, start_dask_cluster
from tests.servers import Servers

COPIES = int(os.environ.get("COPIES", "29"))
SHARD_ITEMS = int(os.environ.get("SHARD_ITEMS", get_default_shard_items(384)))


def measure_dask_build(data_directory: Path, servers: Servers) -> None:
    with (
        open_derived_catalog(data_directory, COPIES) as vectors,
        open_deployment(servers, build__shard_items=SHARD_ITEMS) as deployment,
        start_dask_cluster() as cluster,
    ):
        file = vectors.filename
        output = deployment.directory / "sids.parquet"
        print(
            f"{len(vectors):,} items; local build: {deployment.measure_command('build', file, '-o', output)}",
            flush=True,
        )
        local = read_sids(output).sids
        deployment.update_settings(build__dask_scheduler=cluster.address)
        cluster.start_worker()
        cluster.start_worker()

        _measure_command(deployment, cluster, "build", file, "-o", output)
        print(f"  the local SIDs: {np.array_equal(read_sids(output).sids, local)}", flush=True)
        output.unlink()
        with _kill_one_worker(cluster, deployment.directory / "storage" / "scratch", 4 * vectors.nbytes):
            deployment.measure_command("build", file, "-o", output)
        print(f"  with a worker killed midway: {np.array_equal(read_sids(output).sids, local)}", flush=True)

        daemon = deployment.start_daemon()
        _measure_command(deployment, cluster, "load", file)
        deployment.measure_rate(daemon, make_binary_events(load_stream_vectors(data_directory, COPIES)))
        _measure_command(deployment, cluster, "compact", "--once", "--force")
        record = deployment.open_backends().store.get_header().lifecycle.get_version(2).build
        assert record.churn is not None
        print(
            f"  silhouette {record.silhouette_before:.4f} before and {record.silhouette_after:.4f} after; "
            f"{1 - record.churn[-1]:.1%} of SIDs kept"
        )


def _measure_command(deployment: BenchmarkDeployment, cluster: DaskCluster, *arguments: object) -> None:
    """Counts the time of the command, the scheduler and the workers, but not of Redis, Kafka or the daemon."""

    def get_cpu_times() -> tuple[float, float]:
        times = os.times()
        others = (cluster.scheduler, *cluster.workers)
        return times.children_user + times.children_system, sum(get_cpu_seconds(process.pid) for process in others)

    with ExitStack() as stack:
        workers = [stack.enter_context(monitor_process(worker)) for worker in cluster.workers]
        before = get_cpu_times()
        usage = deployment.measure_command(*arguments)
        caller, others = np.subtract(get_cpu_times(), before)
    print(
        f"{arguments[0]}: {usage}; the caller took {caller:.1f} of {caller + others:.1f} core-seconds "
        f"({caller / (caller + others):.1%}); workers at most {max(w.peak_gb for w in workers):.2f} GB",
        flush=True,
    )


@contextmanager
def _kill_one_worker(cluster: DaskCluster, scratch: Path, after_bytes: int) -> Iterator[None]:
    """Kill a worker once `scratch` exceeds `after_bytes`, when the shards are written and being clustered."""
    done = threading.Event()
    kills = []

    def watch_scratch() -> None:
        while not done.wait(0.2):
            if sum(file.stat().st_size for file in scratch.glob("*.bin")) > after_bytes:
                return kills.append(cluster.kill_worker_when_busy())

    (thread := threading.Thread(target=watch_scratch)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if not (kills and kills[0].result()):
        raise SystemExit("no worker was killed while it held a task")


def compare_with_one_shard(data_directory: Path) -> None:
    """A build of ten in eleven items, and a rebuild of all."""
    with open_derived_catalog(data_directory, COPIES) as vectors:
        had_sid = np.arange(len(vectors)) % 11 > 0
        for name, shard_items in (("shards", SHARD_ITEMS), ("one shard", len(vectors))):
            start_time = time.process_time()
            before, after, old, new = _build_and_rebuild(vectors, had_sid, shard_items)
            print(
                f"{name}: silhouette {before:.4f}, and {after:.4f} after a rebuild that keeps "
                f"{(old == new).all(axis=1).mean():.1%} of SIDs; {time.process_time() - start_time:.0f} core-seconds",
                flush=True,
            )


def _build_and_rebuild(vectors: Matrix, had_sid: Matrix, shard_items: int) -> tuple[float, float, Codes, Codes]:
    executor = LocalExecutor()
    dataset = Dataset.from_array(vectors[had_sid], executor, shard_items)
    old = build(dataset, BuildOptions())
    (before,) = compute_gate_silhouettes(dataset, [encode_labels(old.sids[:, :-1])])
    sids = np.full((len(vectors), old.sids.shape[1]), NONE, np.int32)
    sids[had_sid] = old.sids
    dataset = Dataset.from_array(vectors, executor, shard_items)
    new = rebuild(dataset, PreviousVersion(sids, sids[:, :-1], ~had_sid, old.codebooks), BuildOptions())
    (after,) = compute_gate_silhouettes(dataset, [encode_labels(new.sids[:, :-1])])
    return before, after, old.sids, new.sids[had_sid]
