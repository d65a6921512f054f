"""Distances and k-NN search, against SciPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sidstream.core.arrays import normalize_rows
from sidstream.core.cluster import distances as distances_module
from sidstream.core.cluster.distances import DistanceComputer, compute_pairwise_distances
from sidstream.core.cluster.knn import merge_neighbors, search_flat, search_knn
from sidstream.core.groups import NONE


def make_vectors(count, dimension=70):
    return normalize_rows(np.random.default_rng(count).standard_normal((count, dimension)))


@pytest.mark.parametrize("use_int8", [False, True])
def test_pairwise_distances_are_symmetric_and_zero_between_duplicates(monkeypatch, use_int8):
    monkeypatch.setattr(distances_module, "has_vnni", lambda: use_int8)
    vectors = make_vectors(301)
    vectors[300] = vectors[7]
    distances = compute_pairwise_distances(vectors, vectors)
    assert np.array_equal(distances, distances.T)
    assert abs(distances[7, 300]) < 1e-6
    assert distances == pytest.approx(cdist(vectors, vectors, "sqeuclidean"), abs=0.02)
    assert compute_pairwise_distances(vectors, vectors[:40]) == pytest.approx(distances[:, :40], abs=0.02)


@pytest.mark.parametrize("k", [1, 9])
@pytest.mark.parametrize("nprobe", [None, 1, 3])
def test_search_returns_the_nearest_vectors_of_the_probed_blocks(monkeypatch, k, nprobe):
    monkeypatch.setattr(distances_module, "has_vnni", lambda: True)
    rng = np.random.default_rng(k)
    vectors = make_vectors(1300)
    blocks = np.split(rng.permutation(1300), [0, 1, 5, 600])
    rows = rng.permutation(1300)[:1100]
    probes = nprobe and np.array([rng.permutation(len(blocks))[:nprobe] for _ in rows])
    expected = cdist(vectors[rows], vectors, "sqeuclidean")
    expected[np.arange(len(rows)), rows] = np.inf
    for index, block in enumerate(blocks if nprobe else []):
        expected[np.ix_((probes != index).all(axis=1), block)] = np.inf

    queries = DistanceComputer.from_array(vectors, exact=True)
    ids, distances = search_knn(
        queries, vectors.__getitem__, blocks, k, query_rows=rows, probes=probes, excluded_ids=rows
    )

    np.testing.assert_allclose(distances, np.sort(expected)[:, :k], atol=1e-5)
    actual = np.where(ids == NONE, np.inf, np.take_along_axis(expected, ids, axis=1))
    np.testing.assert_allclose(actual, distances, atol=1e-5)


def test_duplicates_are_each_returned_once_and_the_rest_is_padding():
    vectors = np.repeat(make_vectors(1), 4, axis=0)
    ids, _ = search_flat(DistanceComputer.from_array(vectors), vectors, 5, excluded_ids=np.arange(4))
    assert ids[2].tolist() == [0, 1, 3, NONE, NONE]


def test_a_search_without_queries_is_empty():
    queries = DistanceComputer.from_array(make_vectors(0))
    assert search_flat(queries, make_vectors(3), 2).ids.shape == (0, 2)


def test_merging_skips_padding_and_keeps_its_input():
    distances = np.float32([[3, np.inf, 1, 2], [np.inf, np.inf, 5, np.inf]])
    ids = np.array([[30, NONE, 10, 20], [NONE, NONE, 50, NONE]])
    assert merge_neighbors(ids, distances, 2).ids.tolist() == [[10, 20], [50, NONE]]
    assert distances[0, 2] == 1
