import numpy as np
import pytest

from sidstream.core.cluster.pca import find_first_axis, fit_principal_axes


def make_vectors(dimension):
    """Return vectors whose variance lies mostly in the first 8 columns, and most of all in the first."""
    vectors = np.random.default_rng(0).standard_normal((400, dimension), np.float32)
    vectors[:, :8] *= 10
    vectors[:, 0] *= 3
    return vectors


@pytest.mark.parametrize("dimension", [20, 700])
def test_the_axes_span_the_leading_singular_vectors(dimension):
    vectors = make_vectors(dimension)
    axes = fit_principal_axes(vectors, 8)
    expected = np.linalg.svd(vectors, full_matrices=False).Vh[:8]
    assert axes @ axes.T == pytest.approx(expected.T @ expected, abs=1e-3)


def test_power_iteration_finds_the_first_axis_and_tolerates_zero_rows():
    vectors = make_vectors(20)
    expected = np.linalg.svd(vectors, full_matrices=False).Vh[0]
    assert abs(find_first_axis(vectors, 6)[0] @ expected) == pytest.approx(1, abs=1e-3)
    assert not find_first_axis(0 * vectors, 6)[0].any()
