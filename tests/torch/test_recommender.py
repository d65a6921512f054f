import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from benchmarks.quality.baselines import make_random_ids
from sidstream.cli.evaluate import evaluate
from sidstream.core.collaborative.interactions import Interactions
from sidstream.errors import InvalidInput
from sidstream.quality.interactions import sample_held_out
from sidstream.quality.metrics import append_unique_code
from sidstream.quality.recommender import model as recommender
from sidstream.quality.recommender.model import Recommender, train_and_score
from sidstream.quality.recommender.options import RecommenderOptions
from tests.catalogs import write_sequences

SMALL_OPTIONS = RecommenderOptions(width=16, history=4, batch_rows=4, max_epochs=8, epochs_per_check=2, beams=12)
CPU = torch.device("cpu")
GROUPS = np.arange(200) % 25
SEMANTIC_SIDS = append_unique_code(GROUPS[:, None])

torch.set_num_threads(1)


def make_random_walks(users=400, length=7):
    """Each step goes to a random item of the next group, so a perfect model has a recall of 1."""
    rng = np.random.default_rng(0)
    groups = (rng.integers(25, size=(users, 1)) + np.arange(length)) % 25
    return groups + 25 * rng.integers(8, size=groups.shape)


def train_on_sequences(sids, sequences, held_out=None, options=SMALL_OPTIONS, **kwargs):
    return train_and_score(sids, Interactions.from_sequences(sequences), held_out, options=options, **kwargs)


def create_untrained_model(sids, **options):
    torch.manual_seed(0)
    return Recommender(sids, replace(SMALL_OPTIONS, **options), CPU)


def rank_exhaustively(model, sids, history, allowed):
    """Rank items by the training loss of each as the next item, which shares no code with the search."""
    codes = torch.as_tensor(np.stack([np.unique(column, return_inverse=True)[1] for column in sids.T]))
    losses = {}
    for item in set(np.flatnonzero(allowed)) - set(history):
        row = [*history[-SMALL_OPTIONS.history :], item]
        with torch.no_grad():
            losses[item] = model.network.compute_loss(codes[:, None, row], torch.zeros(1, len(row))).item()
    return sorted(losses, key=losses.get)[:10]


@pytest.mark.parametrize("sizes", [(), (3,), (2, 40, 3), (2, 2, 2, 2, 2)])
def test_a_wide_search_finds_exactly_the_likeliest_unseen_items(sizes, monkeypatch):
    rng = np.random.default_rng(1)
    sids = append_unique_code(rng.integers(sizes, size=(50, len(sizes))) * 7)
    model = create_untrained_model(sids, beams=50)
    # Small enough for the users to be searched in several chunks.
    monkeypatch.setitem(recommender._SEARCH_CELLS, "cpu", 2 * 50 * 64)
    histories = [list(rng.integers(50, size=length)) for length in (1, 9, 2, 4, 30)]
    for allowed in (np.ones(50, bool), np.arange(50) % 7 == 0):
        results = model.recommend_items(Interactions.from_sequences(histories), model.build_trie(allowed))
        for history, items in zip(histories, results.tolist(), strict=True):
            expected = rank_exhaustively(model, sids, history, allowed)
            assert items == expected + [-1] * (10 - len(expected))


def test_recall_and_ndcg_follow_the_targets_rank():
    model = create_untrained_model(SEMANTIC_SIDS)
    trie = model.build_trie(np.ones(200, bool))
    [best] = model.recommend_items(Interactions.from_sequences([[5]]), trie)
    missed = min(set(range(200)) - set(best))
    score = model.score_cases(Interactions.from_sequences([[5, best[0]], [5, best[2]], [5, missed], [5, 5]]), trie)
    assert (score.recall, score.ndcg, score.cases) == (0.5, (1 + 0.5) / 4, 4)


def test_meaningful_sids_reach_new_items_and_random_ones_do_not():
    held_out = sample_held_out(200, seed=0, share=0.3)
    longer = replace(SMALL_OPTIONS, max_epochs=30, epochs_per_check=10)
    semantic_scores = train_on_sequences(SEMANTIC_SIDS, make_random_walks(), held_out, longer, test=True).test
    random_scores = train_on_sequences(
        make_random_ids(200, held_out, size=32), make_random_walks(), held_out, longer, test=True
    ).test
    assert semantic_scores.cold.cases == random_scores.cold.cases == held_out[make_random_walks()[:, -1]].sum()
    assert semantic_scores.overall.recall > 0.8
    assert semantic_scores.among_cold.recall > 0.9 > 0.4 > random_scores.among_cold.recall
    assert semantic_scores.cold.recall > 0.5 > 0.1 > random_scores.cold.recall


def test_test_items_reach_neither_training_nor_validation():
    other = make_random_walks()
    other[:, -1] = other[:, 0]
    first = train_on_sequences(SEMANTIC_SIDS, make_random_walks(), test=True)
    second = train_on_sequences(SEMANTIC_SIDS, other, test=True)
    assert (first.curve, first.validation) == (second.curve, second.validation)
    assert first.test.overall.recall > 0.8
    assert second.test.overall.recall == 0


def test_held_out_items_reach_neither_training_nor_early_stopping():
    held_out = sample_held_out(200, seed=0)
    swapped = np.where(held_out[make_random_walks()], np.flatnonzero(held_out)[0], make_random_walks())
    assert (
        train_on_sequences(SEMANTIC_SIDS, make_random_walks(), held_out).curve
        == train_on_sequences(SEMANTIC_SIDS, swapped, held_out).curve
    )


def test_training_stops_early_and_keeps_its_best_weights():
    noise = np.random.default_rng(0).integers(200, size=(200, 6))
    outcome = train_on_sequences(
        SEMANTIC_SIDS, noise, options=replace(SMALL_OPTIONS, max_epochs=100, epochs_per_check=1)
    )
    assert len(outcome.curve) == outcome.epochs + SMALL_OPTIONS.patience_checks
    assert outcome.validation.overall.ndcg == max(outcome.curve) > outcome.curve[-1]
    assert outcome.test is outcome.validation.cold is None


def test_the_loss_reads_no_value_back_so_a_cuda_graph_can_record_it():
    # Tensors on this device have no values, and do not mix with the CPU's.
    network = Recommender(SEMANTIC_SIDS, SMALL_OPTIONS, torch.device("meta")).network.train()
    codes = torch.zeros((2, 3, 9), dtype=torch.int64, device="meta")
    network.compute_loss(codes, codes[0]).backward()
    assert all(weights.grad is not None for weights in network.parameters())


def test_seeds_differ_and_preserve_the_global_rng_state():
    before = torch.get_rng_state()
    assert (
        train_on_sequences(SEMANTIC_SIDS, make_random_walks(50), seed=1).curve
        != train_on_sequences(SEMANTIC_SIDS, make_random_walks(50), seed=2).curve
    )
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("sids", "sequences", "message"),
    [
        (GROUPS[:, None], make_random_walks(), "200 items share 25 SIDs"),
        (SEMANTIC_SIDS[:100], make_random_walks(), "item 199 has no SID"),
        (SEMANTIC_SIDS - 1, make_random_walks(), "not -1 to 23"),
        (GROUPS, make_random_walks(), r"shape \(200,\)"),
        (SEMANTIC_SIDS, make_random_walks(length=3), "nothing to train on"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(sids, sequences, message):
    with pytest.raises(InvalidInput, match=message):
        train_on_sequences(sids, sequences)


def test_a_model_moved_to_other_sids_keeps_each_code_s_meaning():
    sids = SEMANTIC_SIDS * 2
    model = create_untrained_model(sids)
    histories = Interactions.from_sequences(make_random_walks(20))
    before = model.recommend_items(histories, model.build_trie(np.ones(200, bool)))
    # Reverse the item order, and add an item whose code sorts between existing codes.
    model.set_sids(np.vstack([sids[::-1], [[1, 0]]]))
    mirrored = replace(histories, items=199 - histories.items)
    assert (199 - model.recommend_items(mirrored, model.build_trie(np.arange(201) < 200)) == before).all()


def test_evaluate_scores_sids_that_collide(tmp_path):
    np.save(tmp_path / "sids.npy", np.column_stack([GROUPS, GROUPS]))
    log = write_sequences(tmp_path / "log.txt", make_random_walks(), prefix="")
    result = CliRunner().invoke(
        evaluate,
        [str(tmp_path / "sids.npy"), "--interactions", str(log), "--interactions-format", "sequences", "--json"],
    )
    scores = json.loads(result.stdout)["recommender"]
    assert (scores["users"], scores["recall_at_10"] > 0.9) == (400, True)
    assert "175 items" in result.stderr
