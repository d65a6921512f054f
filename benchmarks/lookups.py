"""The client's lookups beside a raw HMGET, on a real Redis: python -m benchmarks.lookups

The raw call is redis-py's `hmget` with hiredis. Its fields are formatted in advance, and returns bytes.
Both alternate on new random batches, and the medians are compared.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import redis

from benchmarks.trie import ITEMS, make_ids, make_sids
from sidstream import Client
from sidstream.demo.processes import start_redis
from sidstream.storage.keys import RedisKeys
from sidstream.storage.redis_commands import format_sids

BATCHES = {1: 2000, 20: 2000, 200: 500, 2000: 100, 10_000: 30}
KEYS = RedisKeys("default")

# A lookup, and a function from rows to its argument.
Case = tuple[Callable[..., Any], Callable[..., Any]]


def populate_redis(raw: redis.Redis, item_ids: list[str], texts: list[str]) -> None:
    raw.set(KEYS.active, 1)
    raw.hset(KEYS.versions, "1", "active")
    for start in range(0, ITEMS, 10_000):
        pairs = list(zip(item_ids[start : start + 10_000], texts[start : start + 10_000], strict=True))
        raw.hset(KEYS.get_version_keys(1).items, mapping=dict(pairs))
        raw.hset(KEYS.get_version_keys(1).sids, mapping={text: item_id for item_id, text in pairs})


def measure_microseconds(cases: list[Case], size: int) -> list[float]:
    rng = np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in cases]
    for _ in range(BATCHES[size]):
        for (lookup, make_argument), case_times in zip(cases, times, strict=True):
            argument = make_argument(rng.integers(ITEMS, size=size))
            start = time.perf_counter()
            result = lookup(argument)
            case_times.append(time.perf_counter() - start)
            assert len(result) == size
            del result
    return [1e6 * statistics.median(case_times) for case_times in times]


def measure_start_up_ms(arguments: list[str], url: str, bytecode_directory: str) -> float:
    """With bytecode cached, as it is from a program's second run."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SIDSTREAM_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    environment = inherited | {"SIDSTREAM_REDIS__URL": url, "PYTHONPYCACHEPREFIX": bytecode_directory}
    times = []
    for _ in range(9):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    # Arrays, so that each batch is made of new objects, as a caller's would be.
    item_ids = np.array(make_ids())
    sids = make_sids(3)
    texts = np.array(format_sids(sids))
    with tempfile.TemporaryDirectory() as directory, start_redis(Path(directory), "--appendonly", "no") as server:
        url = f"redis://127.0.0.1:{server.port}/0"
        raw = redis.Redis.from_url(url, protocol=2)
        version = KEYS.get_version_keys(1)
        populate_redis(raw, item_ids.tolist(), texts.tolist())
        client = Client(url).active()
        assert client.get(item_ids[7]) == tuple(sids[7])
        assert client.resolve(sids[7]) == ("live", item_ids[7])

        def get_item_ids(rows: Any) -> list[str]:
            return item_ids[rows].tolist()

        def get_partly_unknown_sids(rows: Any) -> Any:
            return sids[rows] + 256 * (rows % 10 == 0)[:, None]

        cases: dict[str, Case] = {
            "HMGET items": (partial(raw.hmget, version.items), get_item_ids),
            "get_many": (client.get_many, get_item_ids),
            "HMGET sids": (partial(raw.hmget, version.sids), lambda rows: texts[rows].tolist()),
            "resolve_many, lists": (client.resolve_many, lambda rows: sids[rows].tolist()),
            "resolve_many, an array": (client.resolve_many, lambda rows: sids[rows]),
            "resolve_many, a tenth unknown": (client.resolve_many, lambda r: get_partly_unknown_sids(r).tolist()),
        }
        for size in BATCHES:
            print(f"batches of {size:,}")
            for name, duration in zip(cases, measure_microseconds(list(cases.values()), size), strict=True):
                if name.startswith("HMGET"):
                    baseline = duration
                print(f"  {name}: {duration:,.0f} µs ({duration / baseline:.2f}x)")

        baseline_script = f"import redis; redis.from_url({url!r}).hget({version.items!r}, '{item_ids[0]}')"
        for name, arguments in {
            "sidstream --help": ["-m", "sidstream", "--help"],
            "sidstream get": ["-m", "sidstream", "get", item_ids[0]],
            "a Python script with one HGET": ["-c", baseline_script],
        }.items():
            print(f"{name}: {measure_start_up_ms(arguments, url, directory):.0f} ms")


if __name__ == "__main__":
    main()
