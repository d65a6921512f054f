"""The IVF index, against an exhaustive search."""

import numpy as np
import pytest

from sidstream.core.arrays import normalize_rows
from sidstream.core.index.coarse_quantizer import HnswOptions
from sidstream.core.index.ivf_index import IvfIndex
from sidstream.core.index.vector_store import VectorStore
from sidstream.core.kernels.float16 import normalize_to_float16
from tests.catalogs import make_blobs


def create_index(vectors, indexed_count):
    store = VectorStore(vectors.shape[1])
    store.put(np.arange(len(vectors)), normalize_to_float16(vectors))
    return IvfIndex(store, np.arange(indexed_count), HnswOptions())


def compute_recall(vectors, rows, neighbor_rows, first_live_row=0):
    """Return the fraction of `rows` whose first neighbor is the nearest earlier live row, up to rounding."""
    unit = normalize_rows(vectors)
    candidates = np.arange(len(unit))
    products = np.where((candidates < rows[:, None]) & (candidates >= first_live_row), unit[rows] @ unit.T, -2)
    return np.mean(products[np.arange(len(rows)), neighbor_rows[:, 0]] > products.max(axis=1) - 0.002)


def test_results_are_accurate_and_repeatable_after_splits_and_deletes():
    vectors = make_blobs(12_000, dimension=160, group_count=300)[0]
    rows = np.arange(11_500, 12_000)
    results = []
    for _ in range(2):
        index = create_index(vectors, 2000)
        index.add(np.arange(2000, 11_500), 8, 1)
        index.remove(np.arange(3000))
        results.append(index.add(rows, 8, 1)[0])
    assert np.array_equal(*results)
    assert results[0].min() >= 3000
    assert all(len(set(neighbors)) == 8 for neighbors in results[0].tolist())
    assert compute_recall(vectors, rows, results[0], first_live_row=3000) > 0.97


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_many_duplicates_do_not_hide_the_other_items(noise):
    vectors = make_blobs(12_000, dimension=32, group_count=300)[0]
    vectors[:11_000:2] = vectors[0] + noise * np.random.default_rng(0).standard_normal((5500, 32))
    vectors[-1] = vectors[0]
    index = create_index(vectors, 6000)
    index.add(np.arange(6000, 11_500), 8, 1)
    rows = np.arange(11_500, 12_000)
    neighbor_rows, similarities = index.add(rows, 8, 1)
    assert compute_recall(vectors, rows, neighbor_rows) > 0.97
    assert similarities[-1].min() > 0.999


def test_wide_vectors_are_found_after_a_drift_to_other_dimensions():
    vectors = np.zeros((3000, 1500), np.float32)
    vectors[:2000, :750] = make_blobs(2000, dimension=750, group_count=100)[0]
    vectors[2000:, 750:] = make_blobs(1000, dimension=750, group_count=50)[0]
    rows = np.arange(2000, 3000)
    neighbor_rows, _ = create_index(vectors, 2000).add(rows, 8, 1)
    assert compute_recall(vectors, rows[200:], neighbor_rows[200:]) > 0.97
