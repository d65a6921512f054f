"""The builder beside its baselines."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import load_catalog, open_derived_catalog
from benchmarks.harness import ResourceUsage, monitor_process
from sidstream.core.arrays import Floats, Ints, normalize_rows
from sidstream.core.build import build
from sidstream.core.layout import BuildOptions, Layout
from sidstream.quality.metrics import compute_silhouette, encode_prefixes

OPTIONS = BuildOptions()
# k-means++ with N/3 centroids takes quadratic time.
SUBSET_ROWS = 12_000


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the minimum of `repeats` runs, which also excludes compilation."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def count_nodes(layout: Layout) -> list[int]:
    return [int(encode_prefixes(layout.sids, depth).max()) + 1 for depth in range(1, len(layout.codebooks))]


def compare_with_faiss(data_directory: Path) -> None:
    """The whole command, from starting Python to its exit, beside faiss with its vectors already in memory."""
    import faiss

    source = data_directory / "catalog200k" / "embeddings.npy"
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "sidstream", "build", str(source), "-o", f"{directory}/sids.parquet"]
        result = measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True), 4)
    # faiss's OpenBLAS selects slow kernels on new processors, unless OPENBLAS_CORETYPE is set when it loads.
    for kernels in ["Haswell", *(["SkylakeX"] if "AVX512_SKX" in faiss.supported_instruction_sets() else [])]:
        with (
            patch.dict(os.environ, OPENBLAS_CORETYPE=kernels),
            ProcessPoolExecutor(1, get_context("spawn")) as executor,
        ):
            baseline = executor.submit(_measure_residual_kmeans, data_directory).result()
        print(
            f"`sidstream build` {result:.2f} s, faiss on {kernels} kernels {baseline:.2f} s: {baseline / result:.2f}x"
        )


def _measure_residual_kmeans(data_directory: Path) -> float:
    import faiss

    vectors = load_catalog(data_directory)

    def fit_residual_kmeans() -> None:
        residuals = normalize_rows(vectors)
        for _ in range(3):
            kmeans = faiss.Kmeans(vectors.shape[1], 256, niter=20)
            kmeans.train(residuals)
            codes = kmeans.assign(residuals)[1]
            centroids = np.asarray(kmeans.centroids)
            for start in range(0, len(codes), 1024):
                residuals[start : start + 1024] -= centroids[codes[start : start + 1024]]

    return measure_seconds(fit_residual_kmeans, 3)


def compare_with_paper(data_directory: Path) -> None:
    vectors = load_catalog(data_directory)[:SUBSET_ROWS]
    schedule = tuple(reversed(count_nodes(build(vectors, OPTIONS))))
    build(vectors[:100], BuildOptions(method="paper-kmeans"))  # Keeps the import out of the timing.
    result = measure_seconds(lambda: build(vectors, OPTIONS), 2)
    baseline = measure_seconds(lambda: build(vectors, BuildOptions(method="paper-kmeans", schedule=schedule)))
    print(
        f"{SUBSET_ROWS:,} items, {schedule}: build {result:.2f} s, Algorithm 1 {baseline:.1f} s: "
        f"{baseline / result:.0f}x"
    )


def iter_kmeans_labels(rows: Floats, count: int) -> Iterator[tuple[str, Ints]]:
    import faiss
    from sklearn.cluster import MiniBatchKMeans, kmeans_plusplus

    seeds = kmeans_plusplus(rows, count, random_state=0)[0]
    for spherical in (False, True):
        for start, centroids in (("random", None), ("k-means++", seeds)):
            kmeans = faiss.Kmeans(rows.shape[1], count, niter=10, spherical=spherical, min_points_per_centroid=1)
            kmeans.train(rows, init_centroids=centroids)
            yield f"faiss, {start} start, spherical={spherical}", kmeans.assign(rows)[1]
    for batch, ratio in ((1024, 0.01), (1024, 0.0), (4096, 0.0)):
        model = MiniBatchKMeans(count, init=seeds, batch_size=batch, reassignment_ratio=ratio, random_state=0)
        yield f"MiniBatchKMeans, batch {batch}, reassignment {ratio}", model.fit_predict(rows)
    streamed = build(rows, BuildOptions(method="paper-kmeans", schedule=(count,)))
    yield "MiniBatchKMeans, streamed as in Algorithm 1", streamed.sids[:, 0]


def measure_interactions_cost(data_directory: Path) -> None:
    """`sidstream build` of a million items, without and with 50 million interactions in a Parquet file."""
    with open_derived_catalog(data_directory, 5) as vectors, tempfile.TemporaryDirectory() as directory:
        log, small, output = (Path(directory, name) for name in ("log.parquet", "small.npy", "sids.parquet"))
        # A first run excludes compilation from the timing.
        np.save(small, vectors[:3000])
        _write_interactions(log, 3000, 100_000)
        _measure_command("build", small, "-o", output, "--interactions", log)
        _write_interactions(log, len(vectors), 50_000_000)
        content_usage = _measure_command("build", vectors.filename, "-o", output)
        interactions_usage = _measure_command("build", vectors.filename, "-o", output, "--interactions", log)
    print(
        f"without interactions {content_usage}; with them {interactions_usage}: "
        f"{interactions_usage.seconds / content_usage.seconds:.2f}x"
    )


def _write_interactions(path: Path, item_count: int, count: int) -> None:
    """In time order, with ids as text. A tenth of the items gets 56% of them, and one user has 2% of them."""
    rng = np.random.default_rng(0)
    step = min(count, 1_000_000)
    by_rank = pa.array(rng.permutation(item_count)).cast(pa.string())
    users = pa.array([f"user-{user:08}" for user in range(count // 25)])
    schema = pa.schema({"user_id": pa.string(), "item_id": pa.string(), "timestamp": pa.int64()})
    with pq.ParquetWriter(path, schema) as file:
        for start in range(0, count, step):
            user_indices = rng.integers(len(users), size=step) * (rng.random(step) > 0.02)
            ranks = (item_count * rng.random(step) ** 4).astype(np.int64)
            file.write(
                pa.table([users.take(user_indices), by_rank.take(ranks), start + np.arange(step)], schema=schema)
            )


def _measure_command(*arguments: object) -> ResourceUsage:
    process = subprocess.Popen([sys.executable, "-m", "sidstream", *map(str, arguments)])
    with monitor_process(process) as usage:
        if process.wait():
            raise SystemExit("the build failed")
    return usage


def compare_silhouettes(data_directory: Path) -> None:
    for name, rows in (("beauty", slice(None)), ("catalog200k", slice(SUBSET_ROWS))):
        vectors = load_catalog(data_directory, name)[rows]
        labels = encode_prefixes(build(vectors, OPTIONS).sids, 3)
        result = compute_silhouette(vectors, labels, len(vectors))
        count = int(labels.max()) + 1
        print(f"{name}, {len(vectors):,} items in {count:,} clusters: silhouette {result:.3f}")
        for method, labels in iter_kmeans_labels(normalize_rows(vectors), count):
            baseline = compute_silhouette(vectors, labels, len(vectors))
            print(f"  {method:50}{baseline:7.3f}{result / baseline:7.2f}x", flush=True)


def measure_growth(data_directory: Path) -> None:
    with open_derived_catalog(data_directory, 10) as large:
        small = large[: len(large) // 10]
        small_seconds = measure_seconds(lambda: build(small, OPTIONS), 2)
        large_seconds = measure_seconds(lambda: build(large, OPTIONS))
    print(
        f"{len(small):,} items {small_seconds:.2f} s, {len(large):,} items {large_seconds:.1f} s: "
        f"{large_seconds / small_seconds:.1f}x"
    )
