"""The ranking benchmark, on a small catalog and with synthetic beams."""

import numpy as np
import pytest

from benchmarks.quality.files import Trial
from benchmarks.quality.methods import make_sids
from benchmarks.quality.neighbors import compute_published_neighbors
from benchmarks.quality.protocols import (
    KNOWN,
    SPLITS,
    get_arrival_days,
    load_cases,
    load_training_interactions,
    sample_deleted_items,
)
from benchmarks.quality.ranking import Replay, compare_rankers
from benchmarks.quality.ranking_baselines import Requests, rank_by_content, rank_by_content_and_beams, rank_tuned_tiger
from sidstream.core.arrays import normalize_rows
from tests.catalogs import make_blobs

VECTORS, GROUPS = make_blobs(400, group_count=40)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each user stays within one group, on five days in a row. Item r is available from day r / 2 - 100."""
    directory = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    users = []
    for day in rng.integers(100, size=300):
        available_rows = np.flatnonzero((rng.integers(40) == GROUPS) & (np.arange(400) < 200 + 2 * day))
        items = rng.permutation(available_rows)[:5]
        users += [(items + 1, (day + np.arange(len(items))) * 86_400)] * bool(len(items))
    (directory / "shop").mkdir()
    np.save(directory / "shop/embeddings.npy", VECTORS)
    for name, lines in zip(("sequences", "timestamps"), zip(*users, strict=True), strict=True):
        (directory / f"shop/{name}.txt").write_text("\n".join(" ".join(map(str, line)) for line in lines))
    return directory


def make_beams(trial, data, split, is_new):
    """The beams are random known items, so every cold-start hit is due to the history."""
    cases = load_cases(trial, data, split, is_new)
    live = np.flatnonzero(~is_new & ~sample_deleted_items(trial, split, is_new))
    items = np.random.default_rng(0).permuted(np.tile(live, (len(cases.days), 1)), axis=1)[:, :12]
    return cases, items, np.zeros(items.shape) - np.arange(12)


def test_by_date_nothing_is_trained_on_or_recommended_before_it_arrives(data):
    trial = make_sids(Trial("shop", "default", 0, "dated"), data, data)
    sids, is_new = trial.load(data)
    arrival_days = get_arrival_days(trial, data, 400)
    vectors = normalize_rows(VECTORS)
    validation, test = (Requests(*make_beams(trial, data, split, is_new), arrival_days) for split in SPLITS[:2])
    assert not is_new[load_training_interactions(trial, data, is_new).items].any()
    assert validation.cases.days.max() < test.cases.days.min()
    for results in (
        Replay(sids, arrival_days, compute_published_neighbors(vectors, arrival_days, 0)).rank_requests(test),
        rank_tuned_tiger(validation, test, sids),
        rank_by_content(validation, test, vectors),
        rank_by_content_and_beams(validation, test, vectors),
    ):
        result_days = np.where(results < 0, KNOWN, arrival_days[results])
        assert (result_days != KNOWN).any()
        assert (result_days <= test.cases.days[:, None]).all()


def test_every_method_but_the_beams_alone_finds_cold_start_targets(data):
    trial = make_sids(Trial("shop", "default", 0, "random"), data, data)
    beams = {}
    for split in SPLITS:
        _, beams[f"{split}_items"], beams[f"{split}_scores"] = make_beams(trial, data, split, trial.load(data)[1])
    recalls = {method: metrics[0] for method, metrics in compare_rankers(trial, data, data, beams).items()}
    assert recalls["beams alone"] == recalls["turnover: beams alone"] == 0
    assert min(recalls["ranker"], recalls["turnover: ranker"], recalls["content alone"]) > 0.9 > recalls["TIGER's rule"]
