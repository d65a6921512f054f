"""More items, more dimensions, and very few items."""

import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.assignment_accuracy import AssignmentAccuracy
from benchmarks.data import lift_dimension, load_catalog, load_stream_vectors, open_derived_catalog
from benchmarks.harness import (
    ROUNDS,
    BenchmarkDeployment,
    get_anonymous_gb,
    make_binary_events,
    monitor_process,
    open_deployment,
)
from benchmarks.hnsw import HnswBaseline
from sidstream.core.arrays import normalize_rows
from tests.deployment import Service, wait_until
from tests.servers import Servers


def measure_growth(data_directory: Path, servers: Servers) -> None:
    """The stream's rate and accuracy at ten times the items, and what each further million costs."""
    (small_rate, small_size), (large_rate, large_size) = (
        _measure_stream(data_directory, servers, copies) for copies in (1, 10)
    )
    print(f"rate at ten times the items: {large_rate / small_rate:.0%}")
    millions, *added = np.subtract(large_size, small_size)
    costs = zip(("load", "Redis", "storage"), added, strict=True)
    print("per million items:", ", ".join(f"{name} {gb / millions:.2f} GB" for name, gb in costs))


def _measure_stream(data_directory: Path, servers: Servers, copies: int) -> tuple[float, list[float]]:
    """Return the median rate, and the millions of items and gigabytes in use before the stream."""
    new_vectors = load_stream_vectors(data_directory, copies)
    rates = []
    with open_derived_catalog(data_directory, copies) as vectors, open_deployment(servers) as deployment:
        load = deployment.load_matrix(vectors)
        daemon = deployment.start_daemon()
        size = [len(vectors) / 1e6, load.peak_gb, *_get_stored_gb(deployment)]
        started_gb = _measure_idle_gb(daemon)
        accuracy = AssignmentAccuracy(deployment, vectors, new_vectors)
        for round_index in range(ROUNDS):
            rates.append(
                deployment.measure_rate(
                    daemon, events := make_binary_events(new_vectors, f"{round_index}-" if round_index else "new")
                )
            )
            if not round_index:
                accuracy.record_events()
            deployment.revert_events(events, vectors)
        print(
            f"{len(vectors):,} items: load {load}; daemon {started_gb:.2f} GB; "
            f"items/s {', '.join(f'{r:,.0f}' for r in rates)}; {accuracy.format_report({})}",
            flush=True,
        )
    return statistics.median(rates), size


def measure_large_index(data_directory: Path, servers: Servers, copies: int) -> None:
    """Run `copies` times 200,000 items through load, streaming and a compaction."""
    with open_deployment(servers) as deployment:
        with open_derived_catalog(data_directory, copies) as vectors:
            print(f"load of {len(vectors):,} items: {deployment.load_matrix(vectors)}", flush=True)
        # The file takes disk space for as long as it is mapped.
        del vectors
        start_time = time.perf_counter()
        daemon = deployment.start("run")
        with monitor_process(daemon.process) as writer:
            wait_until(lambda: "acquired leadership" in daemon.log or daemon.process.poll(), 1800, "the daemon")
            seconds = time.perf_counter() - start_time
            print(f"start: {seconds:.0f} s, peak {writer.peak_gb:.2f} GB, then {_measure_idle_gb(daemon):.2f} GB")
            rate = deployment.measure_rate(daemon, make_binary_events(load_stream_vectors(data_directory, copies)))
            print(f"stream: {rate:,.0f} items/s")
            print(f"compaction: {deployment.measure_command('compact', '--once', '--force')}")
        counts = {n: deployment.redis.hlen(deployment.get_key(f"v{n}:items")) for n in deployment.read_hash("versions")}
        deployment.stream_items(["one more"], load_stream_vectors(data_directory)[:1])
        print(f"daemon: peak {writer.peak_gb:.2f} GB, then {_measure_idle_gb(daemon, 17):.2f} GB; by version {counts}")
        print("Redis {:.1f} GB, storage {:.1f} GB".format(*_get_stored_gb(deployment)))


def _measure_idle_gb(daemon: Service, seconds: float = 4) -> float:
    """Wait `seconds` for the daemon to return freed memory to the OS, then measure it."""
    time.sleep(seconds)
    return get_anonymous_gb(daemon.process.pid)


def measure_dimensions(data_directory: Path, servers: Servers) -> None:
    for dimension in (1024, 4096):
        base_vectors = lift_dimension(load_catalog(data_directory)[:20_000], dimension)
        new_vectors = lift_dimension(load_stream_vectors(data_directory)[:10_000], dimension)
        with open_deployment(servers, dimension) as deployment:
            load = deployment.load_matrix(base_vectors)
            rate = deployment.measure_rate(deployment.start_daemon(), make_binary_events(new_vectors))
        baseline_rate = HnswBaseline(base_vectors, len(new_vectors)).stream_vectors(new_vectors)[0]
        print(
            f"{len(base_vectors):,} x {dimension:,}: load {load}; stream {rate:,.0f} items/s, "
            f"bare graph {baseline_rate:,.0f}, {rate / baseline_rate:.1f}x"
        )


def measure_start_up(data_directory: Path, servers: Servers) -> None:
    """Whole commands on 100 items, once Numba's cache is warm."""
    vectors = normalize_rows(load_catalog(data_directory)[:101])
    with open_deployment(servers) as deployment:
        deployment.load_matrix(vectors)
        deployment.start_daemon()
    with open_deployment(servers) as deployment:
        file = deployment.directory / "few.npy"
        np.save(file, vectors[:100])
        seconds = {
            "--help": deployment.measure_command("--help").seconds,
            "build": deployment.measure_command("build", file, "-o", deployment.directory / "sids.parquet").seconds,
            "load": deployment.measure_command("load", file).seconds,
            "get": deployment.measure_command("get", 7).seconds,
            "status": deployment.measure_command("status").seconds,
        }
        deployment.producer.send_records(make_binary_events(vectors[100:]))
        start_time = time.perf_counter()
        deployment.start("run")
        deployment.wait_until_caught_up()
        seconds["run, to its first SID"] = time.perf_counter() - start_time
    print("100 items:", ", ".join(f"{name} {duration:.2f} s" for name, duration in seconds.items()))


def _get_stored_gb(deployment: BenchmarkDeployment) -> tuple[float, float]:
    """Return the size of Redis without its log, which is bounded, and the size of storage."""
    log = deployment.redis.memory_usage(deployment.get_key("log"), samples=0) or 0
    stored = sum(file.stat().st_size for file in deployment.storage_directory.rglob("*") if file.is_file())
    return (deployment.redis.info("memory")["used_memory"] - log) / 1e9, stored / 1e9
