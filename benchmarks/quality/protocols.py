"""Which items are new, what the model trains on, and which interactions it is asked to predict."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.quality.files import Trial, read_interactions, read_times
from sidstream.core.arrays import Ints, Mask
from sidstream.core.collaborative.interactions import Interactions
from sidstream.quality.interactions import sample_held_out, split_interactions

# The arrival day of an item that is there from the start.
KNOWN = -1
# By date: the fractions of all interactions that come before validation, and before test.
_DATE_QUANTILES = (0.6, 0.8)
_DATED_CASES = 20_000
# Turnover is the test split after half of the known items have been deleted.
SPLITS = ("validation", "test", "turnover")


@dataclass(frozen=True)
class Cases:
    """Requests in the order of their days, each with the item that the user chose next."""

    histories: Interactions
    targets: Ints
    days: Ints
    # Whether the target is from a later day than the history's last item.
    is_later_day: Mask

    def __getitem__(self, indices: Ints) -> Cases:
        histories = self.histories.take_prefixes(self.histories.ends[indices] - 1)
        return Cases(histories, self.targets[indices], self.days[indices], self.is_later_day[indices])


def get_arrival_days(trial: Trial, data_directory: Path, count: int) -> Ints:
    """The day from which each item can be recommended, or KNOWN."""
    if trial.protocol == "dated":
        days = read_times(data_directory, trial.catalogue)
        first = np.full(count, days.max())
        np.minimum.at(first, read_interactions(data_directory, trial.catalogue).items, days)
        return np.where(first < np.quantile(days, _DATE_QUANTILES[0]), KNOWN, first)
    is_new = sample_held_out(count, trial.seed) if trial.protocol == "random" else np.zeros(count, bool)
    return np.where(is_new, 0, KNOWN)


def get_stream_order(arrivals: Ints, seed: int) -> Ints:
    """The items by day of arrival, and shuffled within a day.

    Items are numbered by first appearance in the sequences, so a code that counts rows would leak popularity.
    """
    order = np.random.default_rng([seed, 1]).permutation(len(arrivals))
    return order[np.argsort(arrivals[order], kind="stable")]


def load_training_interactions(trial: Trial, data_directory: Path, is_new: Mask) -> Interactions:
    interactions = read_interactions(data_directory, trial.catalogue)
    if trial.protocol != "dated":
        return split_interactions(interactions, is_new).training
    days = read_times(data_directory, trial.catalogue)
    return interactions.select_interactions(days < np.quantile(days, _DATE_QUANTILES[0])).select_with_history()


def sample_deleted_items(trial: Trial, split: str, is_new: Mask) -> Mask:
    half = np.random.default_rng([trial.seed, 3]).random(len(is_new)) < 0.5
    return half & ~is_new & (split == "turnover")


def load_cases(trial: Trial, data_directory: Path, split: str, is_new: Mask) -> Cases:
    test = split != "validation"
    interactions = read_interactions(data_directory, trial.catalogue)
    days = read_times(data_directory, trial.catalogue)
    if trial.protocol == "dated":
        is_selected = np.digitize(days, np.quantile(days, _DATE_QUANTILES)) == 1 + test
        is_selected[interactions.ends - interactions.lengths] = False
        targets = np.random.default_rng([trial.seed, 2]).permutation(np.flatnonzero(is_selected))[:_DATED_CASES]
    else:
        from_end = 1 if test else 2
        targets = (interactions.ends - from_end)[interactions.lengths > from_end]
    targets = targets[~sample_deleted_items(trial, split, is_new)[interactions.items[targets]]]
    targets = targets[np.argsort(days[targets], kind="stable")]
    is_later_day = days[targets] > days[targets - 1]
    return Cases(interactions.take_prefixes(targets - 1), interactions.items[targets], days[targets], is_later_day)
