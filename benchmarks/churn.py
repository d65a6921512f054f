"""SID churn and silhouette of rebuilds: python -m benchmarks.churn DATA [CATALOG ...]"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

from sidstream.core.arrays import Codes, Ints, Mask, Matrix
from sidstream.core.build import PreviousVersion, build, rebuild
from sidstream.core.in_memory import stream_into_layout
from sidstream.core.layout import BuildOptions, Layout
from sidstream.files.sid_table import read_sids
from sidstream.quality.metrics import compute_churn, compute_silhouette, encode_prefixes

OPTIONS = BuildOptions()
SAMPLE_SIZE = 4000


def get_new_category_mask(directory: Path, count: int) -> Mask:
    """Return the items inserted last in the new-category case: hair care in Beauty, films in catalog200k."""
    if directory.name == "beauty":
        lines = (directory / "items.jsonl").read_text().splitlines()
        return np.array([json.loads(line)["categories"][:1] == ["Hair Care"] for line in lines])
    with gzip.open(directory / "categories.txt.gz", "rt") as file:
        return np.array([line.startswith("movies") for line in file][:count])


def make_cases(directory: Path, count: int) -> dict[str, tuple[Ints, int]]:
    """Return each case's insertion order, and how many leading rows the initial build has."""
    shuffled = np.random.default_rng(0).permutation(count)
    is_new_category = get_new_category_mask(directory, count)[shuffled]
    return {
        "no change": (shuffled, count),
        "10% growth": (shuffled, round(count / 1.1)),
        "100% growth": (shuffled, count // 2),
        "new category": (shuffled[np.argsort(is_new_category, kind="stable")], int((~is_new_category).sum())),
        "from empty": (shuffled, 0),
    }


def make_streamed_version(layout: Layout, vectors: Matrix) -> PreviousVersion:
    built_count = len(layout.sids)
    assignments = stream_into_layout(layout, vectors[:built_count], vectors[built_count:], OPTIONS.split_threshold)
    return PreviousVersion(
        assignments.sids, assignments.clusters, np.arange(len(vectors)) >= built_count, layout.codebooks
    )


def compute_silhouettes(vectors: Matrix, order: Ints, prefixes: Codes) -> Matrix:
    """Return the silhouette by depth of `prefixes`, which are in `order`. Every case is scored on the same items."""
    by_row = prefixes[np.argsort(order)]
    depths = range(1, prefixes.shape[1] + 1)
    return np.array([compute_silhouette(vectors, encode_prefixes(by_row, depth), SAMPLE_SIZE) for depth in depths])


def measure_repeated_rebuilds(vectors: Matrix, reference: Matrix) -> None:
    """Measure whether the warm start's quality loss accumulates: 14 consecutive rebuilds, each after 10% growth."""
    order = np.random.default_rng(0).permutation(len(vectors))
    counts = [round(len(vectors) / 1.1**steps) for steps in range(14, -1, -1)]
    layout = build(vectors[order[: counts[0]]], OPTIONS)
    retention = []
    for built_count, count in pairwise(counts):
        previous = make_streamed_version(layout, vectors[order[:count]])
        layout = rebuild(vectors[order[:count]], previous, OPTIONS)
        retention.append(1 - compute_churn(previous.sids[:built_count], layout.sids[:built_count])[-1])
    ratios = compute_silhouettes(vectors, order, layout.sids[:, :-1]) / reference
    print(
        f"repeated: {min(retention):.1%} to {max(retention):.1%} keep their SID; silhouette / fresh {ratios.round(3)}"
    )


def measure_build_command(vectors: Matrix, reference: Matrix) -> None:
    """Measure 10% growth through `sidstream build`, whose warm start has only the old SIDs."""
    order = np.random.default_rng(0).permutation(len(vectors))
    built_count = round(len(vectors) / 1.1)
    with tempfile.TemporaryDirectory() as directory:

        def build_sids(count: int, output: str, *options: str) -> Codes:
            np.save(Path(directory, "items.npy"), vectors[order[:count]])
            command = [sys.executable, "-m", "sidstream", "build", "items.npy", "-o", output, *options]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
            return read_sids(Path(directory, output)).sids

        old = build_sids(built_count, "old.parquet")
        for options in (["--previous", "old.parquet"], []):
            new = build_sids(len(vectors), "new.parquet", *options)
            retention = 1 - compute_churn(old, new[:built_count])[-1]
            ratios = compute_silhouettes(vectors, order, new[:, :-1]) / reference
            print(
                f"{' '.join(['build', *options])}: {retention:.1%} keep their SID; silhouette / fresh {ratios.round(3)}"
            )


def run(directory: Path, selected_cases: list[str]) -> None:
    vectors = np.load(directory / "embeddings.npy")
    reference = compute_silhouettes(vectors, np.arange(len(vectors)), build(vectors, OPTIONS).sids[:, :-1])
    print(f"\n{directory.name}: {len(vectors):,} items; a fresh build's silhouette by depth: {reference.round(3)}")
    print(f"{'case':28}{'method':10}{'old items that keep 1..4 codes':>32}{'silhouette / fresh, by depth':>32}")
    for name, (order, built_count) in make_cases(directory, len(vectors)).items():
        if selected_cases and name not in selected_cases:
            continue
        ordered_vectors = vectors[order]
        previous = make_streamed_version(build(ordered_vectors[:built_count], OPTIONS), ordered_vectors)
        old = slice(built_count or len(vectors))
        for method, fresh in (("rebuild", False), ("--fresh", True)):
            sids = rebuild(ordered_vectors, previous, OPTIONS, fresh).sids
            retention = " ".join(f"{1 - churn:6.1%}" for churn in compute_churn(previous.sids[old], sids[old]))
            ratios = " ".join(
                f"{ratio:6.1%}" for ratio in compute_silhouettes(vectors, order, sids[:, :-1]) / reference
            )
            print(f"{f'{name} (+{len(vectors) - built_count:,})':28}{method:10}{retention:>32}{ratios:>32}", flush=True)
    if not selected_cases or "repeated" in selected_cases:
        measure_repeated_rebuilds(vectors, reference)
    if not selected_cases or "files" in selected_cases:
        measure_build_command(vectors, reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("catalogs", nargs="*", default=["beauty", "catalog200k"])
    parser.add_argument("--case", action="append", default=[], help="run only this case; may be repeated")
    arguments = parser.parse_args()
    for name in arguments.catalogs:
        run(arguments.data / name, arguments.case)


if __name__ == "__main__":
    main()
