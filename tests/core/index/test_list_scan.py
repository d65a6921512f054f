"""The scan of inverted lists, against NumPy."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sidstream.core.groups import Groups
from sidstream.core.index.list_scan import group_probes, rerank_shortlists, scan_lists
from sidstream.core.index.vector_store import VectorStore
from sidstream.core.kernels.block_distances import quantize_queries
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.limits import MAX_DIMENSION


@pytest.mark.parametrize("dimension", [5, 32, 70, 384, 512, MAX_DIMENSION])
def test_a_scan_finds_the_nearest_earlier_members_of_the_probed_lists(dimension):
    rng = np.random.default_rng(dimension)
    store = VectorStore(dimension)
    vectors = rng.standard_normal((200, dimension))
    # Values of equal magnitude and sign give the largest int16 sums.
    vectors[::10] = 1
    vectors[5::10] = -1
    store.put(np.arange(200), normalize_to_float16(vectors))
    list_of_row = rng.integers(0, 20, 200)
    lists = Groups.create_empty().with_capacity(400, 20)
    lists.move_members(2 * np.arange(200), list_of_row)
    rows = np.arange(150, 200)
    batch_order = np.maximum(np.arange(200) - 149, 0).astype(np.int32)
    probes = np.array([rng.permutation(20)[:6] for _ in rows], np.int32)
    limits = np.full(50, np.inf, np.float32)
    grouped = group_probes(np.arange(50), probes, lists.size)
    queries = quantize_queries(store.sketches.reconstruct(rows))

    shortlists, distances = scan_lists(
        store.sketches, lists, batch_order, rows, queries, limits, 100, grouped, 0, len(grouped.group_ids)
    )
    _, reranked = rerank_shortlists(store.values, store.scales, store.biases, rows, shortlists, 3)

    sketches = store.sketches.reconstruct(np.arange(200))
    biases = store.sketches.biases
    for index, row in enumerate(rows):
        candidates = np.flatnonzero(np.isin(list_of_row[:row], probes[index]))
        actual = shortlists[index, : len(candidates)]
        assert sorted(actual) == candidates.tolist()
        query = queries.values[index, : sketches.shape[1]] * queries.scales[index]
        expected = -(sketches[actual] @ query + biases[actual] + biases[row])
        np.testing.assert_allclose(distances[index, : len(actual)], expected, atol=1e-4)
        expected = np.sort(-store[candidates] @ store[np.array([row])][0])[:3]
        np.testing.assert_allclose(reranked[index], expected, atol=1e-4)


def test_both_operand_layouts_are_correct_on_a_generic_processor(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    script = """
from sidstream.core.kernels.int8_dot import has_vnni
from tests.core.index import test_list_scan
from tests.core.kernels import test_tile_distances
assert not has_vnni()
test_list_scan.test_a_scan_finds_the_nearest_earlier_members_of_the_probed_lists(70)
test_tile_distances.test_dot_products_are_exact(72)
"""
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
