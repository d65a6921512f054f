"""Builds and rebuilds with interactions."""

from dataclasses import replace

import numpy as np
import pytest

from sidstream.core import threads
from sidstream.core.build import CollaborativeEmbeddings, build, rebuild
from sidstream.core.collaborative import cooccurrence
from sidstream.core.collaborative.cooccurrence import MAX_PER_USER, Cooccurrence
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.in_memory import stream_into_layout
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput
from sidstream.quality.metrics import compute_churn
from tests.catalogs import compute_pairwise_purity, make_blobs, make_user_histories
from tests.core.build.checks import assert_valid, compute_squared_error, get_cluster_labels, to_previous_version

VECTORS, _ = make_blobs(1200, dimension=48, group_count=6, spread=0.8)
SEQUENCES, TASTES = make_user_histories(1200)
OPTIONS = BuildOptions()


def compute_embeddings(sequences, vectors=VECTORS):
    return CollaborativeEmbeddings.from_interactions(vectors, Interactions.from_sequences(sequences))


@pytest.fixture(scope="module")
def layout():
    return build(VECTORS, OPTIONS, collaborative_embeddings=compute_embeddings(SEQUENCES))


def test_a_pass_over_the_sequences_is_a_product_with_the_matrix():
    rng = np.random.default_rng(0)
    sequences = [rng.permutation(30)[:length] for length in rng.integers(1, 15, 40)]
    weights = np.zeros((30, 30))
    for rows in sequences:
        for distance in range(1, 6):
            np.add.at(weights, (rows[distance:], rows[:-distance]), 1 / distance)
    weights += weights.T.copy()
    scales, vectors = (weights.sum(axis=1) + 10) ** -0.5, rng.standard_normal((30, 40), np.float32)
    expected = (scales[:, None] * weights * scales + 0.2 * np.eye(30)) @ vectors
    Cooccurrence(Interactions.from_sequences(sequences), 30).multiply_vectors(
        vectors, cooccurrence.allocate_workspace(*vectors.shape)
    )
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_items_that_are_chosen_together_share_clusters_and_the_most_popular_gets_the_first_code(layout):
    assert_valid(layout, VECTORS, OPTIONS.codebook_sizes)
    assert compute_pairwise_purity(build(VECTORS, OPTIONS).sids, TASTES) < 0.05
    assert compute_pairwise_purity(layout.sids, TASTES) > 0.6
    interaction_counts, labels = np.bincount(SEQUENCES.ravel(), minlength=1200), get_cluster_labels(layout)
    order = np.lexsort((layout.sids[:, -1], labels))
    assert (np.diff(interaction_counts[order])[np.diff(labels[order]) == 0] <= 0).all()


def test_the_codebooks_and_the_stream_go_by_content(layout):
    assert compute_squared_error(VECTORS, layout.sids, layout.codebooks) < 0.7
    streamed = stream_into_layout(layout, VECTORS, VECTORS[:200] + 0.01, 32)
    assert (streamed.sids[1200:, :-1] == layout.sids[:200, :-1]).all(axis=1).mean() > 0.98


def test_an_item_with_no_interactions_joins_its_neighbor_by_content():
    twins = VECTORS[:200] + np.random.default_rng(0).normal(0, 0.02, (200, 48))
    vectors = np.vstack([VECTORS, twins])
    labels = get_cluster_labels(
        build(vectors, OPTIONS, collaborative_embeddings=compute_embeddings(SEQUENCES, vectors))
    )
    assert (labels[:200] == labels[1200:]).mean() > 0.95


def test_a_user_with_a_million_events_counts_as_a_thousand():
    crawl = np.random.default_rng(0).integers(1200, size=1_000_000)
    lengths = np.append(np.full(len(SEQUENCES), SEQUENCES.shape[1]), len(crawl))
    collaborative = CollaborativeEmbeddings.from_interactions(
        VECTORS, Interactions(np.append(SEQUENCES, crawl), lengths)
    )
    assert collaborative.interaction_counts.sum() <= SEQUENCES.size + MAX_PER_USER
    assert compute_pairwise_purity(build(VECTORS, OPTIONS, collaborative_embeddings=collaborative).sids, TASTES) > 0.5


def test_first_steps_on_a_fifth_of_a_long_log_find_the_same_tastes(monkeypatch):
    long_log = make_user_histories(1200, user_count=10_000)[0]
    whole = compute_pairwise_purity(
        build(VECTORS, OPTIONS, collaborative_embeddings=compute_embeddings(long_log)).sids, TASTES
    )
    monkeypatch.setattr(cooccurrence, "_MIN_SAMPLE_SIZE", 0)
    assert (
        compute_pairwise_purity(
            build(VECTORS, OPTIONS, collaborative_embeddings=compute_embeddings(long_log)).sids, TASTES
        )
        > whole - 0.05
    )


def test_the_number_of_threads_changes_nothing(layout, monkeypatch):
    monkeypatch.setattr(threads, "THREAD_COUNT", 5)
    assert (build(VECTORS, OPTIONS, collaborative_embeddings=compute_embeddings(SEQUENCES)).sids == layout.sids).all()


def test_a_rebuild_moves_rare_items_before_popular_ones(layout):
    later = compute_embeddings([*SEQUENCES[500:], *make_user_histories(1200, user_count=300, seed=1)[0]])
    previous = replace(to_previous_version(layout), uses_interactions=True)
    sids = rebuild(VECTORS, previous, OPTIONS, collaborative_embeddings=later).sids
    assert (
        compute_churn(layout.sids, sids, later.interaction_counts)[-1]
        < 0.7 * compute_churn(layout.sids, sids)[-1]
        < 0.1
    )


@pytest.mark.parametrize("sequences", [None, SEQUENCES[:20]])
def test_a_rebuild_that_lacks_the_interactions_keeps_what_they_did(layout, sequences):
    collaborative = None if sequences is None else compute_embeddings(sequences)
    kept = rebuild(
        VECTORS,
        replace(to_previous_version(layout), uses_interactions=True),
        OPTIONS,
        collaborative_embeddings=collaborative,
    )
    assert kept.uses_interactions
    assert compute_churn(layout.sids, kept.sids)[-1] < 0.05
    assert compute_churn(layout.sids, rebuild(VECTORS, to_previous_version(layout), OPTIONS).sids)[-1] > 0.3
    assert not rebuild(
        VECTORS, replace(to_previous_version(layout), uses_interactions=True), OPTIONS, fresh=True
    ).uses_interactions


@pytest.mark.parametrize("method", ["ward", "paper-kmeans"])
@pytest.mark.parametrize("vectors", [VECTORS[:1], VECTORS[:3], np.ones((40, 5)), VECTORS[:40, :1]])
def test_degenerate_catalogs(vectors, method):
    collaborative = compute_embeddings([[0, len(vectors) - 1]], vectors)
    assert np.isfinite(collaborative.vectors).all()
    layout = build(vectors, BuildOptions(method=method), collaborative_embeddings=collaborative)
    assert_valid(layout, vectors, layout.codebook_sizes)


def test_rows_outside_the_catalog_are_rejected():
    with pytest.raises(InvalidInput, match="rows from 0 to 1199"):
        compute_embeddings([[0, 1200]])
