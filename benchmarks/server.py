"""The overhead of HTTP in `sidstream serve`, for a million items: python -m benchmarks.server

The real application and uvicorn serve a replica whose table is filled directly, without Kafka. A second process
sends requests one at a time on a keep-alive socket, with a token. Each figure is the median over interleaved rounds.
"""

import gc
import json
import socket
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.trie import SIZES, make_ids, make_sids
from sidstream.client.replica import Replica
from sidstream.client.replica_table import ReplicaTable
from sidstream.runtime.process import configure_process
from sidstream.server.app import create_app
from sidstream.server.metrics import ServerMetrics
from sidstream.server.operations import ServedVersion
from sidstream.server.service import bind_socket, run_http_thread
from sidstream.settings import ServerSettings

TOKEN = "a-token-for-the-benchmark"
ROUNDS = 7
REQUESTS_PER_ROUND = 80


class StaticReplica(Replica):
    def __init__(self, item_ids: list[str], sids: list[list[int]]) -> None:
        self.version = 1
        self._consumer = mock.Mock(needs_reload=False, sequencer=mock.Mock(seq=1))
        self._bound_version = mock.Mock()
        self._table = table = ReplicaTable(SIZES)
        table.has_earlier_deletes = True
        table.items = dict(zip(item_ids, map(tuple, sids), strict=True))
        table.attribute_schema = {"in_stock": "bool", "price": "number"}
        table.attributes = {
            item_id: f'{{"in_stock":{"true" if row % 5 else "false"},"price":{row * 37 % 1000 / 10}}}'
            for row, item_id in enumerate(item_ids)
        }


def time_http_requests(port: int, endpoint: str, bodies: list[dict[str, Any]]) -> list[float]:
    """Return the seconds from sending each request to receiving its whole response."""
    durations = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for body in map(json.dumps, bodies):
            headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
            request = f"POST /versions/1/{endpoint} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()
            started_at = time.perf_counter()
            connection.sendall(request)
            response = b""
            while not response.endswith(b"}"):
                response += connection.recv(1 << 16)
            durations.append(time.perf_counter() - started_at)
            assert response.startswith(b"HTTP/1.1 200"), response
    return durations


def time_python_calls(replica: Replica, bodies: list[dict[str, Any]]) -> list[float]:
    trie = replica.trie()
    durations = []
    for body in bodies:
        prefixes = np.array(body["prefixes"], np.int64)
        request_indices = np.zeros(len(prefixes), np.intp)
        started_at = time.perf_counter()
        trie.filtered(1, exclude=[body["exclude"]], where=body["where"]).allowed(prefixes, request_indices)
        durations.append(time.perf_counter() - started_at)
    return durations


async def return_empty_response(_: Request) -> JSONResponse:
    return JSONResponse({})


def main() -> None:
    configure_process()
    rng = np.random.default_rng(0)
    item_ids = make_ids()
    sids = make_sids(3)
    replica = StaticReplica(item_ids, sids.tolist())
    pending_bodies: list[dict[str, Any]] = []

    async def call_trie_only(_: Request) -> JSONResponse:
        """The lower bound for `allowed`: the Python call in an endpoint that parses and returns nothing."""
        time_python_calls(replica, [pending_bodies.pop()])
        return JSONResponse({})

    bare_handlers = {"empty": return_empty_response, "trie": call_trie_only}
    apps = [
        create_app({1: ServedVersion(replica, None, {})}, TOKEN, ServerMetrics("benchmark", 30)),
        Starlette(
            routes=[Route(f"/versions/1/{name}", handler, methods=["POST"]) for name, handler in bare_handlers.items()]
        ),
    ]
    gc.freeze()

    def sample_ids(count: int) -> list[str]:
        return [item_ids[row] for row in rng.integers(len(item_ids), size=count)]

    def sample_lookups(item_count: int) -> list[dict[str, Any]]:
        return [{"item_ids": sample_ids(item_count)} for _ in range(REQUESTS_PER_ROUND)]

    def sample_decoding_steps(depth: int) -> list[dict[str, Any]]:
        """Each has 30 beams (one at depth 0), 20 exclusions and a new expression."""
        return [
            {
                "prefixes": sids[rng.integers(len(sids), size=30 if depth else 1), :depth].tolist(),
                "where": {"in_stock": True, "price": {"$gte": low_price, "$lt": low_price + 40}},
                "exclude": sample_ids(20),
            }
            for low_price in rng.uniform(0, 60, REQUESTS_PER_ROUND).tolist()
        ]

    durations: dict[str, list[float]] = defaultdict(list)
    settings = ServerSettings(port=0)
    with ExitStack() as resources:
        listeners = [resources.enter_context(bind_socket(settings)) for _ in apps]
        for app, listener in zip(apps, listeners, strict=True):
            resources.enter_context(run_http_thread(app, listener, settings))
        port, empty_port = (listener.getsockname()[1] for listener in listeners)
        client = resources.enter_context(ProcessPoolExecutor(1))
        for _ in range(ROUNDS):
            cases: list[tuple[str, int, str, list[dict[str, Any]]]] = [
                ("empty endpoint", empty_port, "empty", [{}] * REQUESTS_PER_ROUND),
                *((f"lookup of {count}", port, "lookup", sample_lookups(count)) for count in (1, 20)),
                *(
                    (f"allowed, depth {depth}, HTTP", port, "allowed", sample_decoding_steps(depth))
                    for depth in range(4)
                ),
            ]
            for name, case_port, endpoint, bodies in cases:
                durations[name] += client.submit(time_http_requests, case_port, endpoint, bodies).result()
            for depth in range(4):
                pending_bodies += sample_decoding_steps(depth)
                future = client.submit(time_http_requests, empty_port, "trie", [{}] * REQUESTS_PER_ROUND)
                durations[f"allowed, depth {depth}, bare"] += future.result()
                durations[f"allowed, depth {depth}, Python"] += time_python_calls(replica, sample_decoding_steps(depth))
    medians = {name: statistics.median(values) * 1e6 for name, values in durations.items()}
    for depth in range(4):
        name = f"allowed, depth {depth}"
        medians[f"{name}, added"] = medians[f"{name}, HTTP"] - medians[f"{name}, Python"]
    for name, microseconds in sorted(medians.items()):
        print(f"{name:<28}{microseconds:8.0f} µs {microseconds / medians['empty endpoint']:6.2f}x")


if __name__ == "__main__":
    main()
