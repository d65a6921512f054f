"""The builder's guarantees, with shards so small that a few thousand items need several."""

from dataclasses import replace

import numpy as np
import pytest

from sidstream.core.build import CollaborativeEmbeddings, Dataset, PreviousVersion, build, fit_codebooks, rebuild
from sidstream.core.build.merge_threshold import allocate_clusters, compute_cost_histogram
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.cluster.ward import Dendrogram
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.in_memory import create_warm_start
from sidstream.core.layout import BuildOptions
from sidstream.executors.local import LocalExecutor
from sidstream.quality.gate import compute_gate_silhouettes
from sidstream.quality.metrics import compute_silhouette
from tests.catalogs import make_blobs
from tests.core.build.checks import (
    assert_valid,
    compute_squared_error,
    get_cluster_labels,
    get_max_cluster_size,
    get_max_fan_out,
    to_previous_version,
)

OPTIONS = BuildOptions((32, 32, 32, 32))
VECTORS = make_blobs(6000)[0]


def make_sharded_dataset(vectors, shard_items=1500):
    return Dataset.from_array(vectors, shard_items=shard_items)


def compute_kept_fraction(old_sids, new_sids):
    return (old_sids == new_sids).all(axis=1).mean()


@pytest.fixture(scope="module")
def layout():
    return build(make_sharded_dataset(VECTORS), OPTIONS)


@pytest.mark.parametrize("seed", range(30))
def test_any_catalog_that_fits_gets_unique_sids_and_keeps_them_unique_in_a_rebuild(seed):
    rng = np.random.default_rng(seed)
    sizes = tuple(rng.integers(2, [40, 12, 7, 5][seed % 4], 2 + seed % 4).tolist())
    count = max(int(np.prod(sizes) * [1, 0.95, 0.3][seed % 3]), 4)
    distinct = max(int(count * rng.choice([1, 1, 0.3, 0])), 1)
    vectors = rng.normal(size=(distinct, 8))[rng.permutation(count) % distinct]
    options = BuildOptions(sizes, int(rng.integers(1, 9)), seed)
    dataset = make_sharded_dataset(vectors, -(-count // int(rng.integers(2, 7))))

    layout = build(dataset, options)
    assert len(dataset.partition.rows) > 1 or count <= 2 * sizes[-1]
    assert_valid(layout, vectors, sizes)
    if count <= np.prod(sizes[:-1]) * min(options.split_threshold, sizes[-1]):
        assert get_max_cluster_size(layout) <= options.split_threshold
    previous = replace(to_previous_version(layout), is_streamed=rng.random(count) < 0.2)
    assert_valid(rebuild(dataset, previous, options, fresh=seed % 5 == 0), vectors, sizes)


@pytest.mark.parametrize("copies", [0, 3000])
def test_every_node_keeps_an_eighth_of_its_codes_free(copies):
    vectors = np.concatenate([VECTORS, VECTORS[[0] * copies]])
    dataset = make_sharded_dataset(vectors)
    layout = build(dataset, BuildOptions((16, 16, 16, 16), split_threshold=8))
    assert max(map(len, dataset.partition.rows)) <= dataset.shard_items
    assert max(get_max_fan_out(layout, level) for level in range(3)) <= 14
    assert get_max_cluster_size(layout) <= 8


def test_a_level_with_far_fewer_nodes_than_points_is_grouped_in_stages():
    vectors, options, stages = make_blobs(9000)[0], BuildOptions((8, 12, 1024, 32)), []
    built = build(make_sharded_dataset(vectors, 3000), options, lambda stage, _: stages.append(stage))
    assert_valid(built, vectors, options.codebook_sizes)
    assert stages.count("clustering level 2") == 2 * stages.count("clustering level 3")
    assert len(np.unique(built.sids[:, :2], axis=0)) == pytest.approx(7 * 10 / 2, abs=3)
    assert (
        compute_kept_fraction(
            built.sids, rebuild(make_sharded_dataset(vectors, 3000), to_previous_version(built), options).sids
        )
        > 0.85
    )


def test_shards_lose_little_quality(layout):
    whole = build(VECTORS, OPTIONS)
    assert compute_silhouette(VECTORS, get_cluster_labels(layout)) > 0.95 * compute_silhouette(
        VECTORS, get_cluster_labels(whole)
    )
    errors = [compute_squared_error(VECTORS, built.sids, built.codebooks) for built in (layout, whole)]
    assert errors[0] < 1.1 * errors[1]


def test_threads_and_scratch_files_change_nothing(layout):
    fractions = []
    again = build(Dataset.from_array(VECTORS, LocalExecutor(), 1500), OPTIONS, lambda _, done: fractions.append(done))
    assert np.array_equal(again.sids, layout.sids)
    assert all(map(np.array_equal, again.codebooks, layout.codebooks, strict=False))
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_a_rebuild_keeps_as_many_sids_in_several_shards_as_in_one():
    had_sid, kept_fractions = np.arange(len(VECTORS)) % 11 > 0, []
    for split in (make_sharded_dataset, np.asarray):
        old = build(split(VECTORS[had_sid]), OPTIONS).sids
        new = rebuild(split(VECTORS), create_warm_start(split(VECTORS), had_sid, old, OPTIONS), OPTIONS)
        assert_valid(new, VECTORS, OPTIONS.codebook_sizes)
        kept_fractions.append(compute_kept_fraction(old, new.sids[had_sid]))
    assert kept_fractions[0] > max(kept_fractions[1] - 0.03, 0.8)


def test_a_fresh_rebuild_is_not_held_back_by_random_old_sids(layout):
    sids = np.random.default_rng(0).permutation(layout.sids)
    previous = PreviousVersion(sids, sids[:, :-1], np.zeros(len(sids), bool), layout.codebooks)
    fresh = rebuild(make_sharded_dataset(VECTORS), previous, OPTIONS, fresh=True)
    assert np.array_equal(*(np.sort(np.bincount(get_cluster_labels(built))) for built in (fresh, layout)))


def test_codebooks_from_chunks_fit_as_well(layout):
    errors = [
        compute_squared_error(VECTORS, layout.sids, fit_codebooks(vectors, layout.sids, OPTIONS.codebook_sizes))
        for vectors in (VECTORS, make_sharded_dataset(VECTORS))
    ]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


def test_interactions_group_items_and_hold_them_in_rebuilds(layout):
    rng = np.random.default_rng(0)
    tastes = np.arange(len(VECTORS)) % 50
    users = rng.integers(len(VECTORS) // 50, size=(2000, 8)) * 50 + rng.integers(50, size=(2000, 1))
    dataset = make_sharded_dataset(VECTORS)
    collaborative = CollaborativeEmbeddings.from_interactions(dataset, Interactions.from_sequences(users))
    assert collaborative.vectors.any(axis=1).all()
    assert (collaborative.confidence == 0).any()

    built = build(dataset, OPTIONS, collaborative_embeddings=collaborative)
    assert_valid(built, VECTORS, OPTIONS.codebook_sizes)
    mixed = [encode_labels(np.column_stack([get_cluster_labels(each), tastes])).max() for each in (built, layout)]
    assert mixed[0] < 0.8 * mixed[1]
    previous = replace(to_previous_version(built), uses_interactions=True)
    for later in (collaborative, None):
        assert (
            compute_kept_fraction(built.sids, rebuild(dataset, previous, OPTIONS, collaborative_embeddings=later).sids)
            > 0.93
        )


@pytest.mark.parametrize("shard_items", [700, None])
@pytest.mark.parametrize("dimension", [8, 96])
def test_the_gate_gives_the_exact_silhouette_also_of_clusters_that_span_shards(shard_items, dimension):
    rng = np.random.default_rng(0)
    near = rng.integers(900, size=3000)
    vectors = rng.normal(size=(900, dimension))[near] + 0.5 * rng.normal(size=(3000, dimension))
    labelings = [encode_labels(labels) for labels in (near, rng.permutation(near), near * 0, np.arange(3000))]
    expected = [compute_silhouette(vectors, labels, sample=3000) for labels in labelings]
    assert compute_gate_silhouettes(make_sharded_dataset(vectors, shard_items), labelings) == pytest.approx(
        expected, abs=2e-4
    )


def test_shards_stop_merging_at_one_threshold():
    costs = [np.float32([1, 2, 3, np.inf]), np.float32([0, 10, 20, 30, np.inf])]
    histograms = [compute_cost_histogram(Dendrogram(np.arange(len(part)), part)) for part in costs]
    assert [allocate_clusters(histograms, count) for count in (1, 4, 6)] == [[1, 1], [1, 3], [2, 4]]


def test_a_few_items_without_interactions_are_imputed_as_they_do_in_one_block():
    vectors, rng = VECTORS[:1003], np.random.default_rng(0)
    warm_rows = rng.permutation(len(vectors))[40:]
    interactions = Interactions.from_sequences([rng.permutation(warm_rows) for _ in range(3)])
    whole, chunked = (
        CollaborativeEmbeddings.from_interactions(source, interactions)
        for source in (vectors, make_sharded_dataset(vectors, 250))
    )
    assert np.count_nonzero(chunked.confidence < 1) == 40
    # Each column's sign is arbitrary.
    products = [embeddings.vectors @ embeddings.vectors.T for embeddings in (whole, chunked)]
    assert abs(products[0] - products[1]).max() < 0.005


@pytest.mark.parametrize("seed", range(4, 8))
def test_a_full_tree_splits_oversized_nodes_and_a_rebuild_keeps_them(seed):
    # Three topics have half of the items, so they exceed the maximum fan-out.
    rng, options = np.random.default_rng(seed), BuildOptions((28, 28, 28, 32))
    topics = np.where(np.arange(2400) % 2, rng.integers(3, size=2400), rng.integers(3, 60, size=2400))
    products = rng.normal(size=(60, 32))[topics] + 0.5 * rng.normal(size=(2400, 32))
    vectors = products.repeat(3, axis=0) + 0.1 * rng.normal(size=(7200, 32))
    built = build(make_sharded_dataset(vectors, 2500), options)
    assert np.mean(np.bincount(get_cluster_labels(built)) == 3) > 0.99
    assert (
        compute_kept_fraction(
            built.sids, rebuild(make_sharded_dataset(vectors, 2500), to_previous_version(built), options).sids
        )
        > 0.98
    )


@pytest.mark.parametrize("shard_items", [7000, None])
def test_no_block_border_separates_an_item_from_its_nearest_neighbor(shard_items):
    # Without topics, the borders of blocks are arbitrary.
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(4000, 64)).repeat(3, axis=0) + 0.6 * rng.normal(size=(12_000, 64))
    triples = get_cluster_labels(build(make_sharded_dataset(vectors, shard_items), BuildOptions())).reshape(-1, 3)
    assert np.mean(triples.min(axis=1) == triples.max(axis=1)) > 0.9


def test_shards_find_natural_groups_and_a_rebuild_keeps_them():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(500, 32)).repeat(12, axis=0) + 0.1 * rng.normal(size=(6000, 32))
    built = build(make_sharded_dataset(vectors), BuildOptions())
    assert np.mean(np.bincount(get_cluster_labels(built)) == 12) > 0.95
    assert (
        compute_kept_fraction(
            built.sids, rebuild(make_sharded_dataset(vectors), to_previous_version(built), BuildOptions()).sids
        )
        > 0.98
    )
