"""The daemon's rate and latency for attribute changes, and what attributes cost it."""

import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.data import load_catalog, load_stream_vectors
from benchmarks.harness import ROUNDS, get_anonymous_gb, make_binary_events, open_deployment
from benchmarks.parts.latency import measure_delays_ms
from sidstream.serde.records import ATTRIBUTES_HEADER, BINARY_CONTENT_TYPE, OP_HEADER, Message
from tests.servers import Servers

_ITEM_COUNT = 100_000
_UPDATES_PER_ROUND = 20_000
_ADDS_PER_ROUND = 6000
_CHANGES_PER_SECOND = 5000
_RNG = np.random.default_rng(0)
_SCHEMA = "in_stock=bool,brand=keyword,countries=keywords,price=number"
_VALUES = {"in_stock": True, "brand": "brand-123", "countries": ["DE", "FR", "US"], "price": 0}


def make_updates(item_count: int, attributes: dict[str, object], is_json: bool = False) -> list[Message]:
    """Return an update for each of `item_count` loaded items. Each gets a new price, so that it is a change."""
    updates = []
    for row in _RNG.choice(_ITEM_COUNT, item_count, replace=False).tolist():
        values = attributes | {"price": round(_RNG.uniform(1, 1000), 6)}
        if is_json:
            updates.append(Message(b"%d" % row, json.dumps({"op": "update", "attributes": values}).encode(), []))
        else:
            headers = [("content-type", BINARY_CONTENT_TYPE), (OP_HEADER, b"update")]
            updates.append(Message(b"%d" % row, b"", [*headers, (ATTRIBUTES_HEADER, json.dumps(values).encode())]))
    return updates


def measure_attribute_changes(data_directory: Path, servers: Servers) -> None:
    with open_deployment(servers, index__attributes=_SCHEMA) as deployment:
        deployment.load_matrix(load_catalog(data_directory)[:_ITEM_COUNT])
        daemon = deployment.start_daemon()
        # First, because the consumer reads the SID topic from its start.
        updates = make_updates(8 * _CHANGES_PER_SECOND, _VALUES)
        delays = measure_delays_ms(deployment, updates, events_per_second=_CHANGES_PER_SECOND)
        p50, p99 = np.percentile(delays, [50, 99])
        print(f"latency at {_CHANGES_PER_SECOND:,} changes/s: p50 {p50:.1f} ms, p99 {p99:.1f} ms")
        rate = deployment.measure_rate(daemon, make_updates(_ITEM_COUNT, _VALUES))
        redis_bytes = deployment.redis.memory_usage(deployment.get_key("attributes"), samples=1000)
        print(f"four attributes: {rate:,.0f} changes/s; {redis_bytes / _ITEM_COUNT:.0f} bytes an item in Redis")
        print(f"daemon: {get_anonymous_gb(daemon.process.pid):.2f} GB")
        for name, is_json in [("raw", False), ("JSON", True)]:
            rates = [
                deployment.measure_rate(daemon, make_updates(_UPDATES_PER_ROUND, {}, is_json)) for _ in range(ROUNDS)
            ]
            print(f"one attribute, {name}: {statistics.median(rates):,.0f} changes/s")
        vectors = load_stream_vectors(data_directory)[: 2 * ROUNDS * _ADDS_PER_ROUND]
        rates = []
        for round_index, chunk in enumerate(np.split(vectors, 2 * ROUNDS)):
            events = make_binary_events(chunk, f"new{round_index}-")
            if round_index % 2:
                events = [
                    event._replace(headers=[*event.headers, update.headers[-1]])
                    for event, update in zip(events, make_updates(len(events), _VALUES), strict=True)
                ]
            rates.append(deployment.measure_rate(daemon, events))
        without_rate, with_rate = map(statistics.median, (rates[::2], rates[1::2]))
        print(f"adds: {without_rate:,.0f} items/s without attributes, {with_rate:,.0f} with four")
