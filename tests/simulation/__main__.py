"""`python -m tests.simulation FIRST [COUNT]`: run seeds, or replay one with its trace."""

import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import structlog
from threadpoolctl import threadpool_limits

from sidstream.demo.processes import start_redis
from tests.simulation.world import STEP_COUNT, World


def main(first_seed, seed_count=1):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    failed_seeds = []
    totals = Counter()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as directory, start_redis(Path(directory), "--appendfsync", "no") as redis:
        for seed in range(first_seed, first_seed + seed_count):
            world = World(seed, redis.port)
            try:
                world.run(STEP_COUNT)
            except Exception as error:  # noqa: BLE001 (any failure is a finding, and the other seeds go on)
                failed_seeds.append(seed)
                print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
                if seed_count == 1:
                    print("\n".join(world.trace), traceback.format_exc(), sep="\n")
            totals += world.counts
    print(f"{seed_count:,} seeds in {time.monotonic() - started:.0f} s; failed: {failed_seeds}")
    print(", ".join(f"{total:,} {name}" for name, total in totals.most_common()))
    return bool(failed_seeds)


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main(*map(int, sys.argv[1:])))
