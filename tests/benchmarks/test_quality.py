import json

import numpy as np
import pytest
from sklearn.metrics import adjusted_mutual_info_score
from threadpoolctl import threadpool_limits

from benchmarks.quality.__main__ import main
from benchmarks.quality.files import Trial
from benchmarks.quality.methods import METHODS, make_sids
from benchmarks.quality.scoring import get_score_key
from sidstream.core.cluster.labels import encode_labels
from sidstream.errors import InvalidInput
from sidstream.quality.interactions import sample_held_out
from tests.catalogs import make_blobs


# On a busy machine, OpenMP's threads wait on each other for far longer than this work takes.
@threadpool_limits.wrap(1)
@pytest.mark.parametrize("method", ["paper", "default"])
def test_held_out_items_get_unique_sids_near_their_own_group(method):
    vectors, groups = make_blobs(600, group_count=10)
    held_out = sample_held_out(600, seed=0)
    sids = METHODS[method](vectors, held_out, 0)
    assert len(np.unique(sids, axis=0)) == 600
    assert np.array_equal(sids[~held_out], METHODS[method](vectors[~held_out], np.zeros(540, bool), 0))
    assert adjusted_mutual_info_score(groups[held_out], sids[held_out, 0]) > 0.1
    for row in np.flatnonzero(held_out):
        assert groups[row] in groups[~held_out & (sids[:, 0] == sids[row, 0])]


def test_a_sequential_last_code_is_uncorrelated_with_the_row_order(tmp_path):
    vectors, groups = make_blobs(300, group_count=15)
    (tmp_path / "shop").mkdir()
    np.save(tmp_path / "shop" / "embeddings.npy", vectors)
    sids = make_sids(Trial("shop", "default", 0), tmp_path, tmp_path).load(tmp_path)[0]
    assert adjusted_mutual_info_score(groups, encode_labels(sids[:, :-1])) > 0.9
    assert abs(np.corrcoef(np.arange(300), sids[:, -1])[0, 1]) < 0.2


def test_a_trial_is_parsed_from_its_file_name(tmp_path):
    trial = Trial("shop", "ratio0.5", 2, "random")
    assert Trial.from_path(trial.get_path(tmp_path)) == trial
    with pytest.raises(InvalidInput, match=r"mine\.npz"):
        Trial.from_path(tmp_path / "mine.npz")


def test_cached_scores_are_averaged_over_seeds_and_keyed_by_file_contents(tmp_path, capsys):
    with (tmp_path / "scores.jsonl").open("w") as scores:
        for seed, recall in enumerate([0.1, 0.2, 0.3]):
            trial = Trial("beauty", "mine", seed)
            trial.save(tmp_path, np.array([[seed]]))
            validation = {"overall": {"recall": recall, "ndcg": 0.05}}
            record = {"of": get_score_key(trial, {}, tmp_path), "validation": validation, "test": None}
            print(json.dumps(record), file=scores)

    assert main([str(tmp_path), "--folder", str(tmp_path), "--stages", "score", "--validation-only"]) == 0
    assert "| beauty | mine | 3 | 0.2000 ± 0.1000 | 0.0500 ± 0.0000 |" in capsys.readouterr().out
    assert get_score_key(trial, {"width": 8}, tmp_path) != record["of"]
    trial.save(tmp_path, np.array([[9]]))
    assert get_score_key(trial, {}, tmp_path) != record["of"]


def test_candidates_are_not_scored_on_test_unless_named(tmp_path, capsys):
    Trial("beauty", "mine", 0).save(tmp_path, np.array([[0]]))
    assert main([str(tmp_path), "--folder", str(tmp_path), "--stages", "score"]) == 1
    assert "none of the SID files asked for" in capsys.readouterr().err
