import numpy as np
import pytest
from scipy.sparse import csgraph, csr_array

from sidstream.core.build.neighbor_graph import _label_components


@pytest.mark.parametrize("seed", range(5))
def test_components_match_scipys(seed):
    rows = np.arange(300)
    successors = np.clip(rows + np.random.default_rng(seed).integers(-3, 4, 300), 0, 299).astype(np.int32)
    expected = csgraph.connected_components(csr_array((np.ones(300), (rows, successors)), (300, 300)))[1]
    labels = _label_components(successors)
    assert np.array_equal(labels[:, None] == labels, expected[:, None] == expected)
