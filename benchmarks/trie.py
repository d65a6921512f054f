"""The trie's size and speed: python -m benchmarks.trie [structure] [subsets] [where]

In `structure`, the trie and nested Python dicts both start from a list of ids and an array of SIDs in no order.
Memory is what each retains once those are freed, ids included. The dicts are built with the garbage collector off,
which makes them faster. A request is what one search asks of the trie: its filters, then 30 beams at each depth.
"""

import gc
import statistics
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from sidstream.client.filters.expression import Where
from sidstream.client.filters.subset import Subset
from sidstream.client.trie.trie import Trie
from sidstream.core.arrays import Codes

ITEMS = 1_000_000
SIZES = (256, 256, 256, 256)
RUNS = 3
REQUEST_COUNT = 300
CHANGES_PER_SECOND = 5000
CHANGES_PER_BATCH = 25
BRANDS = [f"brand{number}" for number in range(10_000)]
COUNTRIES = [f"country{number}" for number in range(30)]


def make_sids(cluster_size: int, count: int = ITEMS) -> Codes:
    """Return distinct SIDs, with about `cluster_size` items per three-code prefix."""
    rng = np.random.default_rng(0)
    prefixes = rng.choice(256**3, count // cluster_size, replace=False)
    slots = rng.choice(len(prefixes) * 256, count, replace=False)
    return np.column_stack(np.unravel_index(prefixes[slots // 256] * 256 + slots % 256, SIZES)).astype(np.int32)


def make_ids(count: int = ITEMS) -> list[str]:
    """Like Amazon's: B0 and eight random letters or digits."""
    symbols = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", np.uint8)
    tails = np.random.default_rng(0).choice(symbols, (count, 8)).view("S8").ravel()
    return pyarrow.compute.binary_join_element_wise("B0", pa.array(tails).cast(pa.string()), "").to_pylist()


def build_nested_dicts(item_ids: list[str], sids: Codes) -> dict[int, Any]:
    root: dict[int, Any] = {}
    gc.disable()
    for item_id, a, b, c, d in zip(item_ids, *sids.T.tolist(), strict=True):
        root.setdefault(a, {}).setdefault(b, {}).setdefault(c, {})[d] = item_id
    gc.enable()
    return root


def build_trie(item_ids: list[str], sids: Codes) -> Trie:
    return Trie.from_sids(item_ids, sids, SIZES)


def build_mutated_trie(item_ids: list[str], sids: Codes) -> Trie:
    result = build_trie(item_ids, sids)
    result.remove(item_ids[0])
    return result


def measure_ms(call: Callable[..., Any], *arguments: Any, runs: int = RUNS) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = call(*arguments)
        times.append(time.perf_counter() - start)
        del result
    return 1000 * min(times)


def measure_retained_mb(build: Callable[[list[str], Codes], Any], sids: Codes) -> float:
    arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    result = build(make_ids(), sids)
    retained = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow_bytes
    tracemalloc.stop()
    del result
    return retained / 1e6


def run_request(trie: Trie, beams: Codes, exclude: list[str], within: Subset | None, where: Where = None) -> None:
    view = trie.filtered(1, exclude=[exclude], within=within, where=where)
    for depth in range(len(SIZES)):
        view.allowed(beams[:, :depth], np.zeros(len(beams), int))


def measure_subsets() -> None:
    item_ids = make_ids()
    sids = make_sids(3)
    for count in (ITEMS // 10, ITEMS):
        live = build_mutated_trie(item_ids[:count], sids[:count])
        half = Subset("half", item_ids[:count:2])
        print(f"filters at {count:,} items")
        tracemalloc.start()
        live.within(half)
        retained = tracemalloc.get_traced_memory()[0] / 1e6
        tracemalloc.stop()
        half = Subset("half", item_ids[:count:2])
        print(f"  first use of a subset of half: {measure_ms(live.within, half, runs=1):.0f} ms, {retained:.1f} MB")
        for excluded in (0, 20, 1000):
            plain, within = (
                measure_ms(run_request, live, sids[:30], item_ids[:excluded], subset, runs=20)
                for subset in (None, half)
            )
            print(f"  a request with {excluded} excluded: {plain:.2f} ms, and in the subset {within:.2f} ms")


def make_attributes(count: int) -> pa.Table:
    """Return a flag, one of 10,000 brands with Zipf frequencies, 1 to 5 of 30 countries, and a price."""
    rng = np.random.default_rng(count)
    offsets = np.append(0, rng.integers(1, 6, count).cumsum())
    countries = pa.array(COUNTRIES).take(rng.integers(len(COUNTRIES), size=offsets[-1], dtype=np.int8))
    return pa.table(
        {
            "in_stock": rng.random(count) < 0.8,
            "brand": pa.array(BRANDS).take((len(BRANDS) ** rng.random(count)).astype(int) - 1),
            "countries": pa.LargeListArray.from_arrays(offsets, countries),
            "price": rng.lognormal(3, 1, count).round(2),
        }
    )


def time_where_requests(trie: Trie, item_ids: list[str], sids: Codes) -> str:
    """Time requests that each have a new expression on all four attributes, 30 random beams and 20 exclusions."""
    rng = np.random.default_rng(0)
    times = []
    for _ in range(REQUEST_COUNT):
        # The clock makes the expression differ from those of earlier calls too.
        min_price = rng.uniform(5, 30) + time.perf_counter() % 1
        where = {
            "in_stock": True,
            "countries": COUNTRIES[rng.integers(len(COUNTRIES))],
            "price": {"$gte": min_price, "$lt": 2 * min_price},
            "brand": {"$nin": [BRANDS[rng.integers(len(BRANDS))]]},
        }
        rows = rng.integers(len(sids), size=50)
        times.append(
            measure_ms(run_request, trie, sids[rows[:30]], [item_ids[row] for row in rows[30:]], None, where, runs=1)
        )
    return f"median {statistics.median(times):.2f} ms, mean {statistics.mean(times):.2f} ms, max {max(times):.2f} ms"


def apply_changes(trie: Trie, changes: list[tuple[str, Any]], stop_requested: threading.Event) -> None:
    """Apply `changes` at `CHANGES_PER_SECOND` until `stop_requested` is set, and print the rate achieved."""
    start_time = time.perf_counter()
    count = 0
    while not stop_requested.wait(start_time + count / CHANGES_PER_SECOND - time.perf_counter()):
        for index in range(count, count + CHANGES_PER_BATCH):
            trie.set_attributes(*changes[index % len(changes)])
        count += CHANGES_PER_BATCH
    print(f"  another thread made {count / (time.perf_counter() - start_time):,.0f} changes a second")


def measure_where() -> None:
    for count in (ITEMS, 10 * ITEMS):
        item_ids = make_ids(count)
        sids = make_sids(3, count)
        attributes = make_attributes(count)
        start_time = time.perf_counter()
        trie = Trie.from_sids(item_ids, sids, SIZES, attributes)
        print(f"where at {count:,} items, built in {time.perf_counter() - start_time:.1f} s")
        trie.remove(item_ids[0])
        print(f"  a request: {time_where_requests(trie, item_ids, sids)}")
        changes = list(zip(item_ids[:50_000], make_attributes(50_000).to_pylist(), strict=True))
        start_time = time.perf_counter()
        for change in changes[:10_000]:
            trie.set_attributes(*change)
        print(f"  one change of all four attributes: {(time.perf_counter() - start_time) / 10_000 * 1e6:.0f} µs")
        stop_requested = threading.Event()
        writer = threading.Thread(target=apply_changes, args=(trie, changes[10_000:], stop_requested))
        writer.start()
        print(f"  a request during changes: {time_where_requests(trie, item_ids, sids)}")
        stop_requested.set()
        writer.join()
        if count == ITEMS:
            start_time = time.perf_counter()
            for (item_id, values), sid in zip(changes[:20_000], sids[:20_000].tolist(), strict=True):
                trie.remove(item_id)
                trie.add(f"new-{item_id}", sid, values)
            print(f"  one add or delete, merges included: {(time.perf_counter() - start_time) / 40_000 * 1e6:.0f} µs")
            tracemalloc.start()
            trie = Trie.from_sids(item_ids, sids, SIZES, attributes)
            print(f"  memory with the attributes: {tracemalloc.get_traced_memory()[0] / 1e6:.0f} MB")
            tracemalloc.stop()


def measure_structure() -> None:
    item_ids = make_ids()
    for cluster_size in (3, 12):
        sids = make_sids(cluster_size)
        print(f"{cluster_size} items to a cluster")
        base_ms = measure_ms(build_nested_dicts, item_ids, sids)
        base_mb = measure_retained_mb(build_nested_dicts, sids)
        print(f"  nested dicts: {base_ms:,.0f} ms, {base_mb:.1f} MB")
        for name, build in (("trie", build_trie), ("trie and its first change", build_mutated_trie)):
            ms = measure_ms(build, item_ids, sids)
            mb = measure_retained_mb(build, sids)
            print(f"  {name}: {ms:,.0f} ms ({base_ms / ms:.1f}x), {mb:.1f} MB (1/{base_mb / mb:.1f})")

    sids = make_sids(3)
    live = build_mutated_trie(item_ids, sids)
    steps = [measure_ms(live.allowed, sids[:640, :depth], runs=20) for depth in range(len(SIZES))]
    print("allowed codes for 640 beams, by depth:", ", ".join(f"{ms:.2f} ms" for ms in steps))
    start = time.perf_counter()
    for item_id, sid in zip(item_ids[:20_000], sids[:20_000].tolist(), strict=True):
        live.remove(item_id)
        live.add(f"new-{item_id}", sid)
    print(f"one change, re-sorting included: {(time.perf_counter() - start) / 40_000 * 1e6:.0f} µs")


if __name__ == "__main__":
    parts = {"structure": measure_structure, "subsets": measure_subsets, "where": measure_where}
    for part_name in sys.argv[1:] or parts:
        parts[part_name]()
