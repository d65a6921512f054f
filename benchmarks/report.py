"""The report's size and speed on synthetic SIDs: python -m benchmarks.report [ITEMS]"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import Page, sync_playwright

from sidstream.files.sid_table import SidTable, write_parquet
from sidstream.serde.sid import format_sid

_ROUNDS = 5
# Times from the next `start` event until the frame after the page has handled the `end` event is painted.
_TIME_NEXT = """([start, end]) => { window.timed = new Promise(done => addEventListener(start, ({timeStamp}) =>
    addEventListener(end, () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp))),
    {once: true}), {once: true, capture: true})) }"""


def write_inputs(directory: Path, count: int) -> dict[str, str]:
    """Write clusters of about four items, titled with eight random words and a model number. Return queries."""
    rng = np.random.default_rng(0)
    prefixes = rng.integers(0, (256, 128, 8), (count, 3))
    sids = np.column_stack([prefixes, rng.integers(0, 256, count)]).astype(np.int32)
    item_ids = [f"sku{index}" for index in range(count)]
    write_parquet(SidTable(item_ids, sids, (256,) * 4), directory / "sids.parquet")
    words = np.array([bytes(word).decode() for word in rng.integers(97, 123, (20_000, 6), np.uint8)], object)
    models = np.array([f"x{index}" for index in rng.integers(0, count // 4 + 1, count)], object)
    titles = list(map(" ".join, np.column_stack([words[rng.integers(0, len(words), (count, 8))], models])))
    pq.write_table(pa.table({"item_id": item_ids, "title": titles}), directory / "titles.parquet")
    # The page keeps items in SID order, so a search comes to this one last.
    last = int(np.lexsort(sids.T[::-1])[-1])
    return {
        "one letter": "e",
        "one word": words[0],
        "three words": " ".join(titles[last].split()[:3]),
        "a whole title": titles[last],
        "an item id": item_ids[last],
        "an SID": format_sid(sids[last]),
        "no match": f"{words[0]} {words[1]} {words[2]}",
    }


def time_zooms(page: Page) -> dict[str, float]:
    """Return the milliseconds of each zoom down to a cluster, and back to the root."""
    times = {}
    for name in ("to level 1", "to level 2", "to level 3", "to the top"):
        page.evaluate(_TIME_NEXT, ["click", "hashchange"])
        page.locator("#path a" if name == "to the top" else "#tree a").first.click()
        times[name] = page.evaluate("window.timed")
    return times


def time_searches(page: Page, searches: dict[str, str]) -> dict[str, float]:
    times = {}
    for name, query in searches.items():
        page.evaluate(_TIME_NEXT, ["beforeinput", "input"])
        page.fill("#query", query)
        times[name] = page.evaluate("window.timed")
        if (page.inner_text("#listed-heading") == "Nothing found") != (name == "no match"):
            raise SystemExit(f"the search for {name} gave the wrong answer")
    page.fill("#query", "")
    return times


def report_slowest_median(kind: str, rounds: list[dict[str, float]]) -> float:
    """Print each action's times, and return the highest median."""
    medians = []
    for name in rounds[0]:
        times = [round_times[name] for round_times in rounds]
        medians.append(statistics.median(times))
        print(f"{kind} {name}: {medians[-1]:.0f} ms (first {times[0]:.0f}, longest {max(times):.0f})")
    return max(medians)


def measure_page(page_file: Path, searches: dict[str, str]) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1360, "height": 960}, offline=True)
        start_time = time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector("body[data-ready]")
        print(f"opened in {time.perf_counter() - start_time:.1f} s: {page.locator('dd').all_inner_texts()}")
        zooms, search_times = zip(
            *[(time_zooms(page), time_searches(page, searches)) for _ in range(_ROUNDS)], strict=True
        )
        zoom = report_slowest_median("zoom", list(zooms))
        search = report_slowest_median("search for", list(search_times))
        print(f"the slowest search takes {search / zoom:.2f} times as long as the slowest zoom")


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        searches = write_inputs(directory, count)
        start_time = time.perf_counter()
        command = ["report", "sids.parquet", "--titles", "titles.parquet", "-o", "report.html"]
        subprocess.run([sys.executable, "-m", "sidstream", *command], cwd=directory, check=True)
        seconds = time.perf_counter() - start_time
        size = (directory / "report.html").stat().st_size
        peak = getrusage(RUSAGE_CHILDREN).ru_maxrss << 10
        print(f"{size / 1e6:.1f} MB, written in {seconds:.1f} s with {peak / 1e9:.2f} GB of memory")
        measure_page(directory / "report.html", searches)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
