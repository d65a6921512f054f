"""Ninety simulated days with one pinned model and 5% turnover a day: python -m benchmarks.turnover DATA

Ends with an error if more than four versions are ever live, or if `status` ever reports a problem.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from benchmarks.data import load_catalog
from benchmarks.harness import get_anonymous_gb
from sidstream.core.arrays import Matrix
from sidstream.storage import segments, tables
from tests.clocked import DAY_SECONDS, ClockedIndex
from tests.deployment import make_item_ids
from tests.servers import Servers

TURNOVER = 0.05
MAX_VERSIONS = 4


@dataclass(frozen=True)
class DayUsage:
    """Sizes are in bytes, at the day's end."""

    number: int
    live_versions: list[int]
    writer: int
    redis_pinned: int
    redis_others: int
    stored_vectors: int
    stored: int
    written: int


def simulate_days(
    deployment: ClockedIndex, vectors: Matrix, item_count: int, day_count: int, steps_a_day: int
) -> Iterator[DayUsage]:
    """At each step, random items are deleted, as many are inserted, and the compactor runs its due tasks."""
    item_ids = make_item_ids(len(vectors))
    rng = np.random.default_rng(0)
    deployment.load(item_ids[:item_count], vectors[:item_count])
    deployment.start_writer(own_process=True)
    deployment.run("pin", 1, "--name", "model")
    live_rows = np.arange(item_count)
    next_row = item_count
    for day in range(1, day_count + 1):
        written = deployment.bytes_written
        for indices in np.array_split(rng.choice(item_count, round(TURNOVER * item_count), replace=False), steps_a_day):
            new_rows = slice(next_row, next_row + len(indices))
            deployment.producer.delete([item_ids[row] for row in live_rows[indices]])
            deployment.stream_items(item_ids[new_rows], vectors[new_rows])
            live_rows[indices] = np.arange(new_rows.start, new_rows.stop)
            next_row = new_rows.stop
            deployment.advance_clock(DAY_SECONDS / steps_a_day)
            deployment.poll_compactor()
            status = deployment.get_status()
            assert not status["problems"], f"day {day}: {status['problems']}"
        redis = {v["version"]: v["redis_bytes"] for v in status["versions"] if v["state"] != "retired"}
        assert 1 in redis
        assert status["items"] == item_count
        manifest = segments.read_manifest(deployment.clocked_backends.storage)
        assert manifest is not None
        stored = {table: sum(file.size for file in files) for table, files in manifest.files.items()}
        remaps = sum(path.stat().st_size for path in deployment.storage_directory.glob("remaps/*.parquet"))
        yield DayUsage(
            day,
            list(redis),
            round(get_anonymous_gb(deployment.writer_pid) * 1e9),
            redis[1],
            sum(redis.values()) - redis[1],
            stored[tables.VECTORS],
            sum(stored.values()) + remaps,
            deployment.bytes_written - written,
        )
    assert get_max_live_versions(deployment) <= MAX_VERSIONS
    deployment.assert_verified()


def get_max_live_versions(deployment: ClockedIndex) -> int:
    """From the SID topic, which also shows the moment between a new version and the retirement after it."""
    states = {}
    max_count = 0
    for event in deployment.read_events("version"):
        states[event["version"]] = event["state"]
        max_count = max(max_count, sum(state != "retired" for state in states.values()))
    return max_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds catalog200k/")
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--days", type=int, default=90)
    parser.add_argument("--steps-a-day", type=int, default=12)
    arguments = parser.parse_args()
    vectors = load_catalog(arguments.data)
    item_count = arguments.items
    if (required_count := item_count + arguments.days * round(TURNOVER * item_count)) > len(vectors):
        parser.error(f"--items and --days require {required_count:,} vectors, but the catalog has {len(vectors):,}")
    with (
        Servers() as servers,
        tempfile.TemporaryDirectory() as directory,
        ClockedIndex(servers.environment, directory, index__dimension=vectors.shape[1]) as deployment,
    ):
        print("MB: day, writer, Redis pinned, Redis others, stored vectors, stored in all, written; live versions")
        for day in simulate_days(
            deployment, vectors[:required_count], item_count, arguments.days, arguments.steps_a_day
        ):
            day_number, live_versions, *sizes = astuple(day)
            print(f"{day_number:3}", *(f"{size / 1e6:7.1f}" for size in sizes), live_versions, flush=True)
        print(f"status was OK throughout; at most {get_max_live_versions(deployment)} versions were live")
        for version in deployment.get_status()["versions"][1:]:
            build = version["build"]
            gain = build["silhouette_after"] - build["silhouette_before"]
            print(f"version {version['version']}: silhouette {gain:+.3f}, churn {build['churn'][-1]:.1%}")


if __name__ == "__main__":
    main()
