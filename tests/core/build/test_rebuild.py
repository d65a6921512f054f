import math
from dataclasses import replace

import numpy as np
import pytest

from sidstream.core.build import PreviousVersion, build, fit_codebooks, rebuild
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.in_memory import stream_into_layout
from sidstream.core.layout import BuildOptions, Layout
from sidstream.demo.catalog import generate_shop_catalog
from sidstream.errors import InvalidInput
from sidstream.quality.metrics import compute_silhouette
from tests.catalogs import make_blobs
from tests.core.build.checks import (
    assert_valid,
    compute_squared_error,
    get_cluster_labels,
    get_max_cluster_size,
    to_previous_version,
)

DEFAULTS = BuildOptions()
VECTORS = make_blobs(4400, 16, group_count=40)[0]


def make_streamed_version(vectors, built_count):
    layout = build(vectors[:built_count], DEFAULTS)
    assignments = stream_into_layout(layout, vectors[:built_count], vectors[built_count:], DEFAULTS.split_threshold)
    return PreviousVersion(
        assignments.sids, assignments.clusters, np.arange(len(vectors)) >= built_count, layout.codebooks
    )


def compute_kept_fraction(previous, layout, rows=slice(None)):
    return (previous.sids[rows] == layout.sids[rows]).all(axis=1).mean()


def score_layout(layout, vectors=VECTORS):
    return compute_silhouette(vectors, get_cluster_labels(layout), len(vectors))


@pytest.fixture(scope="module")
def fresh():
    return build(VECTORS, DEFAULTS)


def test_with_nothing_changed_nearly_nothing_moves(fresh):
    assert (
        compute_kept_fraction(
            to_previous_version(fresh), rebuild(VECTORS, to_previous_version(fresh), BuildOptions(seed=1))
        )
        > 0.98
    )


def test_slight_growth_keeps_most_sids_and_more_than_a_fresh_tree_does(fresh):
    previous = make_streamed_version(VECTORS, 4000)
    layout = rebuild(VECTORS, previous, DEFAULTS)
    assert_valid(layout, VECTORS, DEFAULTS.codebook_sizes)
    assert compute_kept_fraction(previous, layout, slice(4000)) > 0.9
    # Inside a blob there is only noise, so many moves gain a little and the warm start costs more than on real data.
    assert score_layout(layout) > 0.9 * score_layout(fresh)
    assert 0.2 < compute_kept_fraction(previous, rebuild(VECTORS, previous, DEFAULTS, fresh=True), slice(4000)) < 0.8


@pytest.mark.parametrize("built_count", [0, 50])
def test_a_mostly_streamed_tree_becomes_as_good_as_a_fresh_one(built_count, fresh):
    layout = rebuild(VECTORS, make_streamed_version(VECTORS, built_count), DEFAULTS)
    assert_valid(layout, VECTORS, DEFAULTS.codebook_sizes)
    assert score_layout(layout) > 0.95 * score_layout(fresh)
    errors = [compute_squared_error(VECTORS, each.sids, each.codebooks) for each in (layout, fresh)]
    assert errors[0] < 1.15 * errors[1]


@pytest.mark.parametrize("built_fraction", [0, 0.7])
@pytest.mark.parametrize(
    "vectors",
    [
        generate_shop_catalog().vectors,
        make_blobs(300)[0],
        make_blobs(600)[0],
        make_blobs(2500, group_count=125, spread=0.8)[0],
    ],
    ids=["shop", "fifteens", "thirties", "loose twenties"],
)
def test_a_rebuild_of_natural_groups_passes_the_compactors_gate(vectors, built_fraction):
    previous = make_streamed_version(vectors, int(built_fraction * len(vectors)))
    layout = rebuild(vectors, previous, DEFAULTS)
    before = compute_silhouette(vectors, encode_labels(previous.clusters), len(vectors))
    assert score_layout(layout, vectors) > before - 0.005
    assert get_max_cluster_size(layout) <= DEFAULTS.split_threshold


def test_natural_groups_become_clusters_and_stay_so():
    vectors, groups = make_blobs(3000, group_count=250)
    layout = build(vectors, DEFAULTS)
    assert np.array_equal(
        encode_labels(np.column_stack([get_cluster_labels(layout), groups])), get_cluster_labels(layout)
    )
    assert get_cluster_labels(layout).max() == groups.max()
    assert (
        compute_kept_fraction(
            to_previous_version(layout), rebuild(vectors, to_previous_version(layout), BuildOptions(seed=1))
        )
        > 0.98
    )


def test_a_doubled_catalog_gets_nearly_fresh_clusters(fresh):
    assert score_layout(rebuild(VECTORS, make_streamed_version(VECTORS, 2200), DEFAULTS)) > 0.95 * score_layout(fresh)


def test_meaningless_imported_sids_do_not_hold_items_back(fresh):
    sids = fresh.sids[np.random.default_rng(0).permutation(len(VECTORS))]
    imported = Layout(sids, fit_codebooks(VECTORS, sids, DEFAULTS.codebook_sizes))
    assert score_layout(rebuild(VECTORS, to_previous_version(imported), DEFAULTS)) > 0.9 * score_layout(fresh)


def test_a_new_embedding_moves_its_item(fresh):
    vectors, previous = VECTORS.copy(), to_previous_version(fresh)
    vectors[:20] = vectors[100:120]
    previous.is_streamed[:20] = True
    layout = rebuild(vectors, previous, DEFAULTS)
    assert np.array_equal(layout.sids[:20, :-1], layout.sids[100:120, :-1])
    assert compute_kept_fraction(previous, layout, slice(20, None)) > 0.95


def test_a_rebuild_fills_the_gaps_between_kept_last_codes():
    vectors = np.repeat(VECTORS[:1], 6, axis=0)
    layout = build(vectors, DEFAULTS)
    previous = to_previous_version(layout)
    previous.sids[:, -1] = [1, 9, 2, 4, 7, 8]
    previous.sids[[1, 4, 5], 0] += 1 + np.arange(3)
    assert rebuild(vectors, previous, DEFAULTS).sids[:, -1].tolist() == [1, 0, 2, 4, 3, 5]


def test_duplicates_of_one_vector_keep_their_sids_when_some_come_and_go():
    vectors = np.vstack([VECTORS[:500], np.repeat(VECTORS[:1], 1100, axis=0)])
    whole, live = make_streamed_version(vectors, 1500), np.arange(1600) % 20 > 0
    previous = PreviousVersion(whole.sids[live], whole.clusters[live], whole.is_streamed[live], whole.codebooks)
    layout = rebuild(vectors[live], previous, DEFAULTS)
    assert get_max_cluster_size(layout) <= DEFAULTS.split_threshold
    assert compute_kept_fraction(previous, layout, ~previous.is_streamed) > 0.9


@pytest.mark.parametrize("seed", range(40))
def test_any_previous_version_gives_valid_sids_in_its_own_codebooks(seed):
    rng = np.random.default_rng(seed)
    sizes = tuple(rng.integers(1, 10, rng.integers(2, 5)).tolist())
    count = int(rng.integers(min(math.prod(sizes), 400) + 1))
    vectors = VECTORS[rng.integers(rng.choice([3, 1000]), size=count)]
    flat_sids = rng.choice(math.prod(sizes), count, replace=False)
    sids = np.column_stack(np.unravel_index(flat_sids, sizes)).astype(np.int32)
    previous = PreviousVersion(sids, sids[:, :-1], rng.random(count) < 0.2, fit_codebooks(vectors, sids, sizes))
    layout = rebuild(vectors, previous, BuildOptions(split_threshold=4), fresh=seed % 4 == 0)
    assert_valid(layout, vectors, sizes)
    assert get_max_cluster_size(layout) <= max(4, math.ceil(count / math.prod(sizes[:-1])))


def test_a_previous_version_of_other_rows_is_rejected(fresh):
    with pytest.raises(InvalidInput, match="do not match"):
        rebuild(VECTORS, replace(to_previous_version(fresh), sids=fresh.sids[1:]), DEFAULTS)
