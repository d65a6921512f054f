"""Pauses in the stream: after a restart, after a crash, and while a new version is adopted."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.data import load_catalog, load_stream_vectors, open_derived_catalog
from benchmarks.harness import make_binary_events, open_deployment
from benchmarks.hnsw import HnswBaseline
from benchmarks.parts.latency import EVENTS_PER_SECOND, WARM_UP_EVENTS, measure_delays_ms
from tests.servers import Servers


def measure_restart(data_directory: Path, servers: Servers) -> None:
    """From starting the process to the first published SID, with a million items."""
    with open_derived_catalog(data_directory, 5) as vectors:
        with open_deployment(servers) as deployment:
            deployment.load_matrix(vectors)
            deployment.wait_for_aof_rewrite()
            deployment.producer.send_records(make_binary_events(load_stream_vectors(data_directory)[:1]))
            start_time = time.perf_counter()
            deployment.start("run")
            deployment.wait_until_caught_up()
            seconds = time.perf_counter() - start_time
        baseline_seconds = HnswBaseline(vectors).build_seconds
    print(
        f"restart at {len(vectors):,} items: {seconds:.1f} s, bare graph {baseline_seconds:.0f} s, "
        f"{baseline_seconds / seconds:.0f}x"
    )


def measure_takeover(data_directory: Path, servers: Servers) -> None:
    """From kill -9 of a writer with a full log to the standby's first published SID."""
    events = make_binary_events(load_stream_vectors(data_directory)[:30_001])
    with open_deployment(servers) as deployment:
        deployment.load_matrix(load_catalog(data_directory))
        writer = deployment.start_daemon()
        deployment.start("run").wait_until_ready("standby")
        deployment.measure_rate(writer, events[:-1])
        writer.kill()
        start_time = time.perf_counter()
        deployment.producer.send_records(events[-1:])
        deployment.wait_until_caught_up()
        lease = deployment.settings.writer.lease_seconds
        print(f"takeover: {time.perf_counter() - start_time:.1f} s, with a lease of {lease:.0f} s")


def measure_adoption(data_directory: Path, servers: Servers) -> None:
    """A whole compaction, and retiring the old version, under a steady stream, at two sizes."""
    small, large = (_measure_max_delay_ms(data_directory, servers, copies) for copies in (1, 10))
    print(f"the longest wait at ten times the items: {large / small:.1f}x")


def _measure_max_delay_ms(data_directory: Path, servers: Servers, copies: int) -> float:
    rotations = range(copies)
    events = [
        event
        for rotation in rotations
        for event in make_binary_events(load_stream_vectors(data_directory, copies, rotation), f"{rotation}-")
    ]
    with open_deployment(servers) as deployment, ThreadPoolExecutor(1) as executor:
        with open_derived_catalog(data_directory, copies) as vectors:
            deployment.load_matrix(vectors)
        deployment.start_daemon()
        deployment.wait_for_aof_rewrite()
        deployment.redis.config_set("slowlog-log-slower-than", 1000)
        deployment.redis.config_set("slowlog-max-len", 100_000)
        deployment.redis.slowlog_reset()

        def run_compaction() -> float:
            time.sleep(WARM_UP_EVENTS / EVENTS_PER_SECOND)
            usage = deployment.measure_command("compact", "--once", "--force")
            deployment.measure_command("retire", 1)
            return usage.seconds

        compaction = executor.submit(run_compaction)
        delays = measure_delays_ms(deployment, events, compaction.done)
        if not compaction.done():
            raise SystemExit("the stream ended before the compaction did")
        slowest = max(entry["duration"] for entry in deployment.redis.slowlog_get(-1)) / 1000
        print(
            f"compaction of {len(vectors):,} under load: {compaction.result():.1f} s; the longest wait for an SID "
            f"{delays.max():.0f} ms (p99 {np.percentile(delays, 99):.0f}), the longest Redis command {slowest:.0f} ms"
        )
    return float(delays.max())
