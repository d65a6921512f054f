"""Compare sidstream with its baselines. Needs Linux, Java, Maven and an idle machine."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks.parts import attributes, build, cluster, commands, daily, formats, latency, recovery, scale, stream
from tests.servers import Servers

SERVER_PARTS: dict[str, Callable[[Path, Servers], None]] = {
    "stream": stream.measure_throughput,
    "formats": formats.measure_input_formats,
    "neighbours": stream.measure_neighbors_cost,
    "from-empty": stream.measure_empty_start,
    "metrics": stream.measure_metrics_cost,
    "latency": latency.measure_latency,
    "attribute-changes": attributes.measure_attribute_changes,
    "sync": daily.measure_sync,
    "translate": daily.measure_translate,
    "commands": commands.measure_commands,
    "restart": recovery.measure_restart,
    "takeover": recovery.measure_takeover,
    "adoption": recovery.measure_adoption,
    "growth": scale.measure_growth,
    "dimensions": scale.measure_dimensions,
    "start-up": scale.measure_start_up,
    "paper-scale": partial(scale.measure_large_index, copies=29),
    "twenty-million": partial(scale.measure_large_index, copies=100),
    "cluster": cluster.measure_dask_build,
}
STANDALONE_PARTS = {
    "build": build.compare_with_faiss,
    "algorithm-1": build.compare_with_paper,
    "build-growth": build.measure_growth,
    "build-interactions": build.measure_interactions_cost,
    "python-calls": commands.measure_python_calls,
    "silhouette": build.compare_silhouettes,
    "shards": cluster.compare_with_one_shard,
}


def main() -> None:
    parts = [*STANDALONE_PARTS, *SERVER_PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="holds catalog200k/ and beauty/")
    parser.add_argument("parts", nargs="*", default=parts, help=f"by default all of: {', '.join(parts)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    if not (arguments.data / "catalog200k").is_dir():
        parser.error(f"{arguments.data} has no catalog200k/; see docs/performance.md")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    kernels = {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
    print(f"{os.cpu_count()} cores; BLAS kernels: {', '.join(kernels)}")
    for part in filter(STANDALONE_PARTS.__contains__, arguments.parts):
        STANDALONE_PARTS[part](arguments.data)
    if server_parts := [SERVER_PARTS[part] for part in arguments.parts if part in SERVER_PARTS]:
        with Servers() as servers:
            for run in server_parts:
                run(arguments.data, servers)


if __name__ == "__main__":
    main()
