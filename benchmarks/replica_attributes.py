"""Attribute changes reaching a serving replica: python -m benchmarks.replica_attributes [ITEMS]

A process sends 5,000 changes a second through `Producer.update`. The latency runs from a change's scheduled send
time until the replica's trie has it. The main thread serves a request every 5 ms, each with a new `where`.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import open_deployment
from sidstream.client.producer import Producer
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Codes
from sidstream.serde.attributes import AttributeValues
from sidstream.settings import Settings
from tests.deployment import make_item_ids, wait_until
from tests.servers import Servers

CHANGES_PER_SECOND = 5000
_BATCH_SIZE = 50
_DIMENSION = 16
_WARM_UP_SECONDS = 4
_MEASURED_SECONDS = 6
_CHANGE_COUNT = CHANGES_PER_SECOND * (_WARM_UP_SECONDS + _MEASURED_SECONDS)


def write_catalog(path: Path, item_count: int) -> Path:
    rng = np.random.default_rng(0)
    values = rng.standard_normal(item_count * _DIMENSION, np.float32)
    columns = {
        "item_id": make_item_ids(item_count),
        "embedding": pa.FixedSizeListArray.from_arrays(values, _DIMENSION),
        "in_stock": rng.random(item_count) < 0.8,
        "price": rng.uniform(0, 100, item_count),
    }
    pq.write_table(pa.table(columns), path)
    return path


def send_changes(settings: Settings, item_count: int) -> None:
    rng = np.random.default_rng(1)
    with Producer.from_settings(settings) as producer:
        producer.update(["unknown"], attributes={"price": [0]})
        send_times = time.time() + np.arange(_CHANGE_COUNT) // _BATCH_SIZE * _BATCH_SIZE / CHANGES_PER_SECOND
        start = 0
        while start < _CHANGE_COUNT:
            time.sleep(max(send_times[start] - time.time(), 0))
            stop = int(send_times.searchsorted(time.time(), "right"))
            item_ids = [f"item{row}" for row in rng.integers(item_count, size=stop - start).tolist()]
            prices = rng.uniform(0, 100, stop - start)
            producer.update(item_ids, attributes={"price": prices, "sent_at": send_times[start:stop]})
            start = stop


def measure_requests_ms(trie: Trie, beams: Codes, seconds: float) -> list[float]:
    rng = np.random.default_rng(2)
    excluded_ids = make_item_ids(20)
    durations = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        where = {"in_stock": True, "price": {"$lt": rng.uniform(10, 90)}}
        start_time = time.perf_counter()
        filtered = trie.filtered(1, exclude=[excluded_ids], where=where)
        for depth in range(beams.shape[1]):
            filtered.allowed(beams[:, :depth], np.zeros(len(beams), int))
        durations.append(1000 * (time.perf_counter() - start_time))
        time.sleep(0.005)
    return durations


def main(item_count: int) -> None:
    schema = "in_stock=bool,price=number,sent_at=number"
    with Servers() as servers, open_deployment(servers, _DIMENSION, index__attributes=schema) as deployment:
        deployment.run("load", write_catalog(deployment.directory / "items.parquet", item_count))
        deployment.start_daemon()
        replica = deployment.enter_context(deployment.open_client().subscribe(1, follow=True))
        trie = replica.trie()
        beams = np.array([replica.get(item_id) for item_id in make_item_ids(30)])
        set_attributes = trie.set_attributes
        delays = []

        def record_delay(item_id: str, values: AttributeValues) -> None:
            set_attributes(item_id, values)
            delays.append(1000 * (time.time() - values["sent_at"]))  # type: ignore[operator]

        trie.set_attributes = record_delay  # type: ignore[method-assign, assignment]
        idle_ms = measure_requests_ms(trie, beams, 2)[20:]
        arguments = (deployment.settings, item_count)
        multiprocessing.get_context("spawn").Process(target=send_changes, args=arguments, daemon=True).start()
        warm_up_count = _WARM_UP_SECONDS * CHANGES_PER_SECOND
        wait_until(lambda: len(delays) >= warm_up_count)
        busy_ms = measure_requests_ms(trie, beams, _MEASURED_SECONDS - 1)
        wait_until(lambda: len(delays) >= _CHANGE_COUNT)
        print(f"{item_count:,} items; latency p50, p99: {np.percentile(delays[warm_up_count:], [50, 99]).round(1)} ms")
        for name, durations in (("idle", idle_ms), ("with changes", busy_ms)):
            percentiles = np.percentile(durations, [50, 99]).round(2)
            print(f"request, {name}: mean {np.mean(durations):.2f} ms; p50, p99: {percentiles} ms", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
