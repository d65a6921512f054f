"""The choice of an item's last code, against NumPy."""

import numpy as np
import pytest

from sidstream.core.arrays import normalize_rows
from sidstream.core.index.assignment_loop import find_nearest_free_code
from sidstream.core.index.sid_tree import SidTree


@pytest.mark.parametrize("dimension", [1, 5, 32, 70, 384])
@pytest.mark.parametrize("size", [2, 7, 256])
def test_an_inserted_item_gets_the_nearest_free_code(dimension, size):
    rng = np.random.default_rng(size)
    upper_codebook, last_codebook = (
        0.5 * normalize_rows(rng.standard_normal((count, dimension))) for count in (3, size)
    )
    tree = SidTree([upper_codebook, last_codebook])
    used_codes = rng.permutation(size)[: size // 2]
    _, (prefix,) = tree.bulk_load(np.column_stack([np.full(len(used_codes), 2), used_codes]), np.array([[2]]))
    for vector in normalize_rows(rng.standard_normal((20, dimension))):
        distances = np.linalg.norm(vector - upper_codebook[2] - last_codebook, axis=1)
        distances[used_codes] = np.inf
        code = find_nearest_free_code(tree.children, tree.code_of_node, tree.codebooks, prefix, vector)
        assert distances[code] <= distances.min() + 0.005


def test_a_last_codebook_of_zeros_gives_the_lowest_free_code():
    tree = SidTree([np.eye(3, dtype=np.float32), np.zeros((6, 3), np.float32)])
    _, (prefix,) = tree.bulk_load(np.array([[2, 0], [2, 1], [2, 3]]), np.array([[2]]))
    assert find_nearest_free_code(tree.children, tree.code_of_node, tree.codebooks, prefix, np.ones(3, np.float32)) == 2
