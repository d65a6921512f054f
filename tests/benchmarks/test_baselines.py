import importlib
import sys

import numpy as np
import pytest
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.quality.baselines import fit_residual_kmeans, inherit_from_nearest, make_random_ids
from sidstream.errors import InvalidInput, SidstreamError
from sidstream.quality.interactions import sample_held_out
from sidstream.quality.metrics import append_unique_code
from tests.catalogs import make_blobs


def test_held_out_rows_are_counted_after_the_others():
    codes = np.array([[1, 2], [1, 2], [0, 2], [1, 2]])
    assert append_unique_code(codes)[:, -1].tolist() == [0, 1, 0, 2]
    assert append_unique_code(codes, np.array([True, False, False, False]))[:, -1].tolist() == [2, 0, 0, 1]


def test_random_ids_are_unique_and_seeded():
    sids = make_random_ids(500, size=4)
    assert len(np.unique(sids, axis=0)) == 500
    assert np.array_equal(sids, make_random_ids(500, size=4))
    assert not np.array_equal(sids, make_random_ids(500, seed=1, size=4))


@pytest.mark.parametrize("normalise", [False, True])
def test_the_second_level_quantizes_the_residual(normalise):
    rng = np.random.default_rng(0)
    coarse, fine = rng.integers(2, size=(2, 400))
    vectors = np.eye(8)[coarse] + 0.1 * np.eye(8)[2 + fine] + 0.002 * rng.standard_normal((400, 8))
    sids = fit_residual_kmeans(vectors, sample_held_out(400, seed=0), levels=2, size=2, normalise=normalise)
    assert adjusted_mutual_info_score(coarse, sids[:, 0]) == pytest.approx(1)
    assert adjusted_mutual_info_score(fine, sids[:, 1]) == pytest.approx(1)
    assert len(np.unique(sids, axis=0)) == 400


def test_held_out_items_change_no_other_sid():
    vectors, _ = make_blobs(300)
    held_out = sample_held_out(300, seed=0)
    sids = fit_residual_kmeans(vectors, held_out, size=4)
    assert np.array_equal(sids[~held_out], fit_residual_kmeans(vectors[~held_out], size=4))


def test_new_items_inherit_the_nearest_prefix_and_take_unused_codes():
    sids = np.array([[7, 0], [7, 4], [2, 0]])
    new_vectors = np.array([[9, 1, 0], [0, 1, 9], [1, 9, 0]])
    assert inherit_from_nearest(sids, np.eye(3), new_vectors).tolist() == [[7, 5], [2, 1], [7, 6]]


def test_invalid_input_is_rejected_with_its_cause():
    with pytest.raises(InvalidInput, match="codebook of 256 needs at least as many items, not 30"):
        fit_residual_kmeans(make_blobs(30)[0])
    with pytest.raises(InvalidInput, match="30 booleans"):
        make_random_ids(30, np.arange(30))


def test_without_faiss_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(SidstreamError, match=r"sidstream\[baselines\]"):
        fit_residual_kmeans(make_blobs(300)[0])


@pytest.mark.parametrize("module", ["sidstream.quality.recommender.model", "benchmarks.quality.rqvae"])
def test_without_pytorch_the_error_names_the_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(SidstreamError, match=r"sidstream\[torch\]"):
        importlib.import_module(module)
