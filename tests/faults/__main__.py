"""The long fault run. Each seed has an index of its own, and injects each kind of fault once, in random order."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from tests.faults.harness import LEASE_SECONDS, FaultHarness
from tests.faults.infrastructure import Infrastructure, get_features
from tests.faults.kinds import FAULTS
from tests.faults.liveness import LIVENESS_TIMEOUT_SECONDS


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, help="the first seed")
    parser.add_argument("faults", type=int, nargs="?", help="how many in all; by default, one of each kind")
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=1)
    parser.add_argument("--s3", action="store_true", help="storage on moto's S3 server, not in a directory")
    parser.add_argument("--one-address", action="store_true", help="Redis behind a proxy, not Sentinel")
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="KIND")
    parser.add_argument("--per-second", type=int, default=300, help="input events")
    parser.add_argument("--within", type=float, default=LIVENESS_TIMEOUT_SECONDS, help="seconds allowed for progress")
    parser.add_argument("--lease", type=float, default=LEASE_SECONDS, help="seconds; raise it on a busy machine")
    options = parser.parse_args()
    features = get_features(options.brokers, options.s3, options.one_address)
    options.only = options.only or [name for name, fault in FAULTS.items() if fault.requires in features]
    for name in options.only:
        if FAULTS[name].requires not in features:
            parser.error(f"{name} needs {FAULTS[name].requires}")
    options.faults = options.faults or len(options.only)
    return options


def run_seed(infrastructure, directory, seed, options, totals, slowest):
    names = random.Random(seed).sample(options.only, len(options.only))[: options.faults - totals["faults"]]
    with FaultHarness(infrastructure, directory, seed, options.per_second, reissue=seed % 4 == 3) as harness:
        harness.update_settings(writer__lease_seconds=options.lease)
        harness.set_up()
        for name in names:
            start_time = time.monotonic()
            print(f"seed {seed}: {name:34}", end="", flush=True)
            totals["faults"] += 1
            seconds = harness.run_fault(FAULTS[name], options.within)
            slowest[name] = max(slowest[name], seconds)
            print(f"progress in {seconds:4.1f} s, over in {time.monotonic() - start_time:4.1f} s", flush=True)
        harness.tear_down()
        totals["events in"] += harness.workload.sent_count
        totals["SID events"] += len(harness.checker.view.events)
        totals["dead letters"] += len(harness.checker.dead_letters)
        totals["versions"] += len(harness.checker.view.states)


def main():
    # The servers have sessions of their own, and would outlive a plain SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    options = parse_arguments()
    directory = Path(tempfile.mkdtemp(prefix="sidstream-faults-"))
    print(f"Logs and data are in {directory}, and stay there after a failure.", flush=True)
    totals = Counter()
    slowest = Counter()
    failed_seeds = []
    start_time = time.monotonic()
    infrastructure = None
    with ExitStack() as servers:
        for seed in count(options.seed):
            if (before := totals["faults"]) >= options.faults:
                break
            infrastructure = infrastructure or servers.enter_context(
                Infrastructure(directory / f"kafka{seed}", options.brokers, options.s3, options.one_address)
            )
            try:
                run_seed(infrastructure, directory / f"seed{seed}", seed, options, totals, slowest)
            except Exception:  # noqa: BLE001 (reported, and the run fails)
                print(f"FAILED\n{traceback.format_exc()}", flush=True)
                failed_seeds.append(seed)
                if totals["faults"] == before:
                    break
                # The fault is still active, so the next seed gets new servers.
                servers.close()
                infrastructure = None
    print(", ".join(f"{total:,} {label}" for label, total in totals.items()), end="")
    print(f"; {len(slowest)} kinds; {time.monotonic() - start_time:.0f} s")
    print("Slowest progress:", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in slowest.most_common(3)))
    if failed_seeds:
        sys.exit(f"FAILED: seeds {failed_seeds}")
    print("No invariant was violated.")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
