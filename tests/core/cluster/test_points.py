import numpy as np
import pytest

from sidstream.core.arrays import normalize_rows
from sidstream.core.cluster.points import Points


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "float32", ">f4", "float64"])
@pytest.mark.parametrize("order", "CF")
def test_items_of_any_type_are_taken_as_unit_rows(dtype, order):
    vectors = np.random.default_rng(0).integers(1, 100, (50, 19)).astype(dtype, order)
    if vectors.dtype.kind != "u":
        vectors[::2, ::3] *= -1
    if dtype == "float16":
        vectors[9] *= 1e-7
    if vectors.itemsize >= 4:
        vectors[3] *= 1e30
        vectors[4] *= 1e-30
    for rows in (np.array([3, 9]), np.array([4]), np.arange(49, 5, -2), np.arange(0)):
        assert Points.from_embeddings(vectors).take(rows) == pytest.approx(normalize_rows(vectors[rows]), abs=1e-6)
