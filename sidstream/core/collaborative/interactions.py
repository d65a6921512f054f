"""Users' interactions in time order, without user ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sidstream.core.arrays import Ints, Mask
from sidstream.errors import InvalidInput


@dataclass(frozen=True)
class Interactions:
    """All users' sequences, concatenated.

    Attributes:
        items: [interactions], the item rows.
        lengths: [users], each at least 1. The methods drop users who have no interaction left.
    """

    items: Ints
    lengths: Ints

    @classmethod
    def from_sequences(cls, sequences: Sequence[Sequence[int]]) -> Self:
        items = np.array([item for sequence in sequences for item in sequence], dtype=np.int64)
        if len(items) and items.min() < 0:
            raise InvalidInput(f"items must be non-negative row indices, not {items.min()}")
        return cls(items, np.array([len(sequence) for sequence in sequences if len(sequence)], dtype=np.int64))

    @property
    def users(self) -> Ints:
        """The user of each interaction."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def ends(self) -> Ints:
        return np.cumsum(self.lengths)

    @property
    def last_items(self) -> Ints:
        return self.items[self.ends - 1]

    def drop_last_items(self) -> Self:
        is_selected = np.ones(len(self.items), dtype=bool)
        is_selected[self.ends - 1] = False
        return self.select_interactions(is_selected)

    def drop_items(self, items: Mask) -> Self:
        return self.select_interactions(~items[self.items])

    def select_by_last_item(self, items: Mask) -> Self:
        """Return the users whose last item is set in the mask `items`."""
        return self.select_interactions(items[self.last_items][self.users])

    def select_with_history(self) -> Self:
        """Return the users with at least two interactions."""
        return self.select_interactions((self.lengths > 1)[self.users])

    def take_prefixes(self, indices: Ints) -> Self:
        """Return one sequence for each of the interactions at `indices`: its user's, up to and including it."""
        lengths = indices + 1 - (self.ends - self.lengths)[self.users[indices]]
        shifts = np.repeat(indices + 1 - np.cumsum(lengths), lengths)
        return type(self)(self.items[np.arange(lengths.sum()) + shifts], lengths)

    def select_interactions(self, is_selected: Mask) -> Self:
        lengths = np.bincount(self.users[is_selected])
        return type(self)(self.items[is_selected], lengths[lengths > 0])
