import numpy as np

from sidstream.core.collaborative.interactions import Interactions
from sidstream.quality.interactions import sample_held_out, split_interactions

SEQUENCES = [[0, 1, 2, 3, 4], [], [5], [1, 9, 2, 9, 3], [9, 4, 5, 6, 9], [1, 2, 3]]


def to_lists(interactions):
    return [sequence.tolist() for sequence in np.split(interactions.items, interactions.ends[:-1])]


def test_the_last_item_is_for_test_and_the_one_before_for_validation():
    splits = split_interactions(Interactions.from_sequences(SEQUENCES), np.zeros(10, bool))
    assert to_lists(splits.training) == [[0, 1, 2], [1, 9, 2], [9, 4, 5]]
    assert splits.validation.last_items.tolist() == splits.early_stopping.last_items.tolist() == [3, 9, 6, 2]
    assert splits.test.last_items.tolist() == [4, 3, 9, 3]


def test_a_held_out_item_is_unknown_until_scoring():
    splits = split_interactions(Interactions.from_sequences(SEQUENCES), np.arange(10) == 9)
    assert to_lists(splits.training) == [[0, 1, 2], [1, 2], [4, 5]]
    assert to_lists(splits.early_stopping) == [[0, 1, 2, 3], [4, 5, 6], [1, 2]]
    assert to_lists(splits.test.select_by_last_item(np.arange(10) == 9)) == [[9, 4, 5, 6, 9]]


def test_each_seed_holds_out_its_own_tenth():
    assert sample_held_out(1000, seed=0).sum() == 100
    assert np.array_equal(sample_held_out(1000, seed=0), sample_held_out(1000, seed=0))
    assert (sample_held_out(1000, seed=0) & sample_held_out(1000, seed=1)).sum() < 30
