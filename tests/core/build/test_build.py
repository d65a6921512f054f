import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, linkage

from sidstream.core.build import build, fit_codebooks
from sidstream.core.cluster.labels import encode_labels, group_rows
from sidstream.core.in_memory import stream_into_layout
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput
from sidstream.quality.metrics import compute_silhouette
from tests.catalogs import make_blobs
from tests.core.build.checks import (
    assert_valid,
    compute_squared_error,
    get_cluster_labels,
    get_max_cluster_size,
    get_max_fan_out,
)

DEFAULTS = BuildOptions()


def build_and_check(vectors, options=DEFAULTS):
    layout = build(vectors, options)
    assert_valid(layout, vectors, options.codebook_sizes)
    unavoidable = math.ceil(len(vectors) / math.prod(options.codebook_sizes[:-1]))
    assert get_max_cluster_size(layout) <= max(options.split_threshold, unavoidable)
    return layout


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_tiny_catalogs_keep_the_whole_vocabulary_with_distinct_code_vectors(count):
    layout = build_and_check(make_blobs(count)[0])
    assert [len(np.unique(codebook, axis=0)) for codebook in layout.codebooks[:-1]] == [256] * 3


@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        ((8, 8, 8), 512),
        ((8, 8, 8), 511),
        ((2,) * 10, 1024),
        ((50, 60), 3000),
        ((1, 1), 1),
        ((1, 3000), 2500),
        ((3000, 1), 2500),
        ((256, 256), 7000),
        ((2,) * 16, 1500),
        ((256,) * 16, 1000),
        ((65_536, 4, 65_536), 1000),
    ],
)
def test_any_codebooks_hold_any_count_up_to_their_product(sizes, count):
    build_and_check(make_blobs(count, 8)[0], BuildOptions(sizes))


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_with_duplicates(seed):
    rng = np.random.default_rng(seed)
    sizes = tuple(rng.integers(1, 12, rng.integers(2, 6)).tolist())
    count = int(rng.integers(1, min(math.prod(sizes), 600) + 1))
    distinct = make_blobs(int(rng.integers(1, count + 1)), int(rng.integers(1, 6)), seed=seed)[0]
    build_and_check(distinct[rng.integers(len(distinct), size=count)], BuildOptions(sizes, int(rng.integers(1, 9))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BuildOptions((4, 4)), "17 items do not fit"),
        (BuildOptions((256,)), "2 to 16 codebooks"),
        (BuildOptions((256, 65_537)), "65537"),
        (BuildOptions(split_threshold=0), "threshold"),
    ],
)
def test_impossible_requests_are_rejected(options, message):
    with pytest.raises(InvalidInput, match=message):
        build(make_blobs(17)[0], options)


@pytest.mark.parametrize("others", [0, 200])
@pytest.mark.parametrize(("count", "noise"), [(3, 0), (4, 1e-6)])
def test_near_duplicates_share_a_prefix(count, noise, others):
    vectors = make_blobs(count + others)[0]
    vectors[:count] = vectors[0] + noise * np.random.default_rng(0).standard_normal((count, 32))
    assert len(set(get_cluster_labels(build_and_check(vectors))[:count])) == 1


@pytest.mark.parametrize(("count", "sizes"), [(20, (8, 8, 8)), (100_000, (256,) * 4)])
def test_only_duplicates(count, sizes):
    build_and_check(np.ones((count, 8), np.int8), BuildOptions(sizes))


def test_duplicates_do_not_harm_the_other_items():
    vectors = make_blobs(5001)[0]
    distinct = vectors[:5000]
    labels = get_cluster_labels(build_and_check(np.vstack([distinct, np.repeat(vectors[5000:], 5000, axis=0)])))[:5000]
    alone = get_cluster_labels(build(distinct, DEFAULTS))
    assert len(set(labels)) == pytest.approx(len(set(alone)), rel=0.02)
    assert compute_silhouette(distinct, labels, 5000) > 0.95 * compute_silhouette(distinct, alone, 5000)


def test_one_big_blob_respects_the_threshold():
    vectors = np.vstack([make_blobs(90, group_count=1, spread=1e-3)[0], make_blobs(10, seed=1)[0]])
    build_and_check(vectors, BuildOptions(split_threshold=10))


def test_every_node_has_free_codes():
    layout = build_and_check(make_blobs(6000, group_count=3)[0], BuildOptions((16, 16, 16, 8)))
    assert all(get_max_fan_out(layout, level) < size for level, size in enumerate(layout.codebook_sizes))


@pytest.mark.parametrize("dimension", [1, 2, 1024, 4096])
def test_first_codes_keep_unlike_items_apart_in_any_dimension(dimension):
    vectors = np.abs(make_blobs(600, dimension, group_count=1, spread=0.05)[0])
    vectors[300:] *= -1
    first = build_and_check(vectors).sids[:, 0]
    assert not set(first[:300]) & set(first[300:])


def test_blocks_lose_little_against_exact_ward():
    vectors = make_blobs(5000, group_count=5)[0]
    labels = get_cluster_labels(build(vectors, DEFAULTS))
    exact = fcluster(linkage(vectors, "ward"), labels.max() + 1, "maxclust")
    assert compute_silhouette(vectors, labels, 5000) > 0.95 * compute_silhouette(vectors, exact, 5000)


def test_codes_mean_more_than_the_same_tree_numbered_at_random():
    vectors = make_blobs(6000)[0]
    layout = build(vectors, DEFAULTS)
    scrambled = layout.sids.copy()
    for level in range(1, 3):
        parents = encode_labels(layout.sids[:, :level])
        scrambled[:, level] += np.random.default_rng(0).integers(256, size=len(vectors))[parents]
    scrambled %= 256

    def compute_refitted_error(sids):
        return compute_squared_error(vectors, sids, fit_codebooks(vectors, sids, layout.codebook_sizes[:-1]))

    error = compute_squared_error(vectors, layout.sids, layout.codebooks)
    assert error < 0.85 * compute_refitted_error(scrambled)
    assert error == pytest.approx(compute_refitted_error(layout.sids), rel=0.02)


def test_last_codes_count_through_a_cluster_and_streamed_items_count_on():
    vectors = make_blobs(900)[0]
    sids = stream_into_layout(build(vectors[:800], DEFAULTS), vectors[:800], vectors[800:], 32).sids
    for rows in group_rows(encode_labels(sids[:, :-1])):
        assert sids[rows, -1].tolist() == list(range(len(rows)))


def test_the_seed_decides_the_sids_and_the_thread_count_does_not(monkeypatch):
    vectors = make_blobs(5000)[0]
    layouts = []
    for threads in (1, 5):
        monkeypatch.setattr("sidstream.core.threads.THREAD_COUNT", threads)
        layouts.append(build(vectors, DEFAULTS))
    assert np.array_equal(layouts[0].sids, layouts[1].sids)
    assert np.array_equal(layouts[0].codebooks, layouts[1].codebooks)
    assert not np.array_equal(layouts[0].sids, build(vectors, BuildOptions(seed=1)).sids)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float64])
def test_type_and_length_of_the_vectors_do_not_matter(dtype, tmp_path):
    whole = (make_blobs(1000)[0] * 40).round()
    np.save(tmp_path / "vectors.npy", (2 * whole).astype(dtype))
    mapped = np.load(tmp_path / "vectors.npy", mmap_mode="r")
    assert np.array_equal(build(mapped, DEFAULTS).sids, build(whole, DEFAULTS).sids)


def test_a_build_needs_less_memory_than_a_float32_copy(monkeypatch):
    monkeypatch.setattr("sidstream.core.threads.THREAD_COUNT", 1)
    vectors = np.random.default_rng(0).integers(-100, 100, (60_000, 384), np.int8).astype(np.float32)
    build(vectors[:3000], DEFAULTS)
    tracemalloc.start()
    try:
        build(vectors, DEFAULTS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * vectors.size


@pytest.mark.parametrize("method", ["ward", "paper-agglomerative"])
def test_progress_rises_to_one(method):
    fractions = []
    build(make_blobs(400)[0], BuildOptions(method=method), lambda stage, fraction: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert (fractions[0], fractions[-1]) == (0, 1)


def test_the_builder_loads_without_scikit_learn():
    code = "import sys, sidstream.core.build; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
