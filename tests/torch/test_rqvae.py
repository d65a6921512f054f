import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.quality.rqvae import CodebookCollapse, RqVaeOptions, check_not_collapsed, fit_rqvae
from sidstream.quality.interactions import sample_held_out
from tests.catalogs import make_blobs

SMALL_OPTIONS = RqVaeOptions(size=8, hidden=(32,), latent=8, batch=64, learning_rate=0.005, warm_up_steps=80, steps=120)

torch.set_num_threads(1)


def test_first_codes_find_the_groups_for_fitted_and_held_out_items():
    vectors, groups = make_blobs(400, group_count=8)
    held_out = sample_held_out(400, seed=0, share=0.25)
    sids = fit_rqvae(vectors, held_out, options=SMALL_OPTIONS)
    assert sids.shape == (400, 4)
    assert len(np.unique(sids, axis=0)) == 400
    assert sids[:, :3].max() < 8
    for rows in (held_out, ~held_out):
        assert adjusted_mutual_info_score(groups[rows], sids[rows, 0]) > 0.9


def test_held_out_items_change_no_other_sid():
    vectors, _ = make_blobs(400, group_count=8)
    held_out = sample_held_out(400, seed=0)
    all_sids = fit_rqvae(vectors, held_out, options=SMALL_OPTIONS)
    assert np.array_equal(all_sids[~held_out], fit_rqvae(vectors[~held_out], options=SMALL_OPTIONS))


def test_a_level_that_uses_every_code_but_mostly_one_has_collapsed():
    even = np.arange(10_000) % 256
    check_not_collapsed(even[:, None], 256)
    with pytest.raises(CodebookCollapse, match="level 2"):
        check_not_collapsed(np.column_stack([even, np.where(np.arange(10_000) < 2000, even, 0)]), 256)


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_a_collapsed_model_gives_no_sids():
    with pytest.raises(CodebookCollapse, match="level 1"):
        fit_rqvae(np.ones((50, 16)), options=SMALL_OPTIONS)
