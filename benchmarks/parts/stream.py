"""The daemon's rate, through real Kafka and Redis, and its assignment accuracy."""

import re
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.assignment_accuracy import AssignmentAccuracy
from benchmarks.data import load_catalog, load_stream_vectors
from benchmarks.harness import (
    ROUNDS,
    BenchmarkDeployment,
    make_binary_events,
    make_json_events,
    make_mixed_events,
    open_deployment,
)
from benchmarks.hnsw import HnswBaseline
from benchmarks.parts.build import measure_seconds
from sidstream.core.arrays import Floats, Matrix, normalize_rows
from sidstream.core.build import build
from sidstream.core.in_memory import create_catalog, iter_upsert_batches
from sidstream.core.layout import BuildOptions, Layout
from sidstream.serde.records import Message
from tests.deployment import make_item_ids
from tests.servers import Servers
from tests.subscriber import check_index

_ROUNDS = 5


def measure_throughput(data_directory: Path, servers: Servers) -> None:
    """Binary vectors beside faiss and the bare graph; JSON, mixed events and three live versions beside binary.

    Every round streams into one daemon, and is reverted afterwards. The first finds the daemon just started.
    """
    from benchmarks.ivf import TUNED, UNREDUCED, IvfBaseline

    base_vectors = load_catalog(data_directory)
    new_vectors = load_stream_vectors(data_directory)
    indexes = {
        "faiss, tuned": IvfBaseline(base_vectors, TUNED),
        "faiss, unreduced": IvfBaseline(base_vectors, UNREDUCED),
    }
    layout = build(base_vectors, BuildOptions())
    rates = defaultdict[str, list[float]](list)
    baseline_neighbors = {}
    prefix_counter = count()
    formats: dict[str, Callable[[Floats, str], list[Message]]] = {
        "binary": make_binary_events,
        "JSON": make_json_events,
        "mixed": partial(make_mixed_events, base_vectors),
    }
    with open_deployment(servers) as deployment:
        deployment.load_matrix(base_vectors)
        daemon = deployment.start_daemon()
        accuracy = AssignmentAccuracy(deployment, base_vectors, new_vectors)

        def run_round(format_name: str, name: str) -> None:
            is_first = not rates
            events = formats[format_name](new_vectors, "new" if is_first else f"{next(prefix_counter)}-")
            rates[name].append(deployment.measure_rate(daemon, events))
            if is_first:
                accuracy.record_events()
                _check_promises(deployment)
            deployment.revert_events(events, base_vectors)

        for round_index in range(_ROUNDS):
            # In a fixed order, Redis's log rewrites could fall on the same form each time.
            for format_name in np.roll(list(formats), round_index).tolist():
                run_round(format_name, format_name)
            deployment.wait_for_aof_rewrite()
            for kind, baseline in indexes.items():
                for probes in baseline.config.probes:
                    name = f"{kind}, {probes} probes"
                    baseline_rate, baseline_neighbors[name] = baseline.stream_vectors(new_vectors, probes)
                    rates[name].append(baseline_rate)
            rates["ours, no I/O"].append(_measure_rate_in_memory(layout, base_vectors, new_vectors))
        for _ in range(2):
            deployment.add_version()
        for _ in range(_ROUNDS):
            run_round("binary", "3 versions, adds")
            run_round("mixed", "3 versions, mixed")
    baseline_rate, baseline_neighbors["graph"] = HnswBaseline(base_vectors, len(new_vectors)).stream_vectors(
        new_vectors
    )
    rates["graph"].append(baseline_rate)
    daemon_rate = statistics.median(rates["binary"])
    for name, samples in rates.items():
        median = statistics.median(samples)
        rounds = ", ".join(f"{rate:,.0f}" for rate in samples)
        print(f"{name}: {median:,.0f} items/s, {median / daemon_rate:.0%} of binary (rounds: {rounds})")
    print(accuracy.format_report(baseline_neighbors))


def _measure_rate_in_memory(layout: Layout, base_vectors: Matrix, new_vectors: Floats) -> float:
    """Return the rate of search, insert and SID assignment, in batches of 4,000 like faiss."""
    catalog = create_catalog(layout, make_item_ids(len(base_vectors)), base_vectors, BuildOptions.split_threshold)
    batches = list(iter_upsert_batches(make_item_ids(len(new_vectors), "new"), new_vectors))
    with threadpool_limits(1):
        return len(new_vectors) / measure_seconds(lambda: list(map(catalog.apply_batch, batches)))


def measure_neighbors_cost(data_directory: Path, servers: Servers) -> None:
    """The stream with and without publishing k-NN edges, alternately."""
    base_vectors = load_catalog(data_directory)
    events = make_binary_events(load_stream_vectors(data_directory))
    rates = defaultdict(list)
    for round_number in range(ROUNDS):
        for publishes in (True, False):
            with open_deployment(servers, writer__publish_neighbours=publishes) as deployment:
                deployment.load_matrix(base_vectors)
                rates[publishes].append(deployment.measure_rate(deployment.start_daemon(), events))
                if round_number == 0:
                    redis_bytes = deployment.redis.memory_usage(deployment.get_key("neighbours"), samples=0) or 0
                    kafka_bytes = sum(len(record.value) for record in deployment.read_records("sids"))
                    in_redis = redis_bytes / len(events)
                    in_kafka = kafka_bytes / len(events)
                    print(f"per item: {in_redis:.0f} B of neighbors in Redis, {in_kafka:.0f} B of events")
    for publishes, samples in rates.items():
        rounds = ", ".join(f"{rate:,.0f}" for rate in samples)
        print(f"{'with' if publishes else 'without'} neighbors: {statistics.median(samples):,.0f} items/s ({rounds})")


def measure_empty_start(data_directory: Path, servers: Servers) -> None:
    """Beauty, on which the search was not tuned, in random order into an empty index."""
    vectors = np.random.default_rng(0).permutation(normalize_rows(load_catalog(data_directory, "beauty")))
    with open_deployment(servers) as deployment:
        daemon = deployment.start_daemon()
        accuracy = AssignmentAccuracy(deployment, vectors[:0], vectors)
        daemon_rate = deployment.measure_rate(daemon, make_binary_events(vectors))
        accuracy.record_events()
        _check_promises(deployment)
    baseline_rate, neighbor_rows = HnswBaseline(vectors[:1], len(vectors)).stream_vectors(vectors[1:])
    print(
        f"Beauty from empty: {daemon_rate:,.0f} items/s, bare graph {baseline_rate:,.0f}, "
        f"{daemon_rate / baseline_rate:.1f}x"
    )
    print(accuracy.format_report({"graph": neighbor_rows}))


def measure_metrics_cost(data_directory: Path, servers: Servers) -> None:
    """Processor time in metrics code. Rates with and without it would differ by less than their noise."""
    events = make_binary_events(load_stream_vectors(data_directory))
    done = threading.Event()
    with open_deployment(servers) as deployment:
        deployment.load_matrix(load_catalog(data_directory))
        daemon = deployment.start("run", program=("-m", "benchmarks.metered")).wait_until_ready()

        def scrape_metrics() -> None:
            while not done.wait(1):
                daemon.http_get("/metrics")

        threading.Thread(target=scrape_metrics, daemon=True).start()
        seconds = len(events) / deployment.measure_rate(daemon, events)
        done.set()
        daemon.stop()
        metrics_seconds = float(re.findall(r"metrics took (\S+)", daemon.log)[0])
    print(
        f"metrics, scraped every second: {metrics_seconds * 1000:.1f} ms in {seconds:.2f} s, "
        f"{metrics_seconds / seconds:.2%}"
    )


def _check_promises(deployment: BenchmarkDeployment) -> None:
    """Raises unless a plain subscriber and plain reads of Redis agree and keep the promises."""
    view = check_index(deployment)
    deployment.assert_verified()
    sizes = [int(size) for size in deployment.read_hash("v1:clusters").values()]
    splits = sum(event["type"] == "split" for event in view.events)
    print(
        f"checked {len(view.live_items):,} items: {splits} splits, "
        f"mean cluster size {statistics.mean(sizes):.2f}, largest {max(sizes)}"
    )
