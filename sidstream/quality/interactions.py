"""Leave-one-out splits of interactions, and held-out items."""

from dataclasses import dataclass

import numpy as np

from sidstream.core.arrays import Mask
from sidstream.core.collaborative.interactions import Interactions
from sidstream.errors import InvalidInput

HELD_OUT_FRACTION = 0.1


@dataclass(frozen=True)
class DataSplit:
    """Leave-one-out. In all but `training`, a user's last item is the target and the rest is the history."""

    training: Interactions
    # The validation split without the held-out items, which early stopping must not see.
    early_stopping: Interactions
    validation: Interactions
    test: Interactions


def split_interactions(interactions: Interactions, held_out: Mask) -> DataSplit:
    """Use each user's last item for test and the one before for validation, even if `held_out` [items] has them."""
    validation = interactions.drop_last_items()
    return DataSplit(
        training=validation.drop_last_items().drop_items(held_out).select_with_history(),
        early_stopping=validation.select_by_last_item(~held_out).drop_items(held_out).select_with_history(),
        validation=validation.select_with_history(),
        test=interactions.select_with_history(),
    )


def sample_held_out(item_count: int, seed: int, share: float = HELD_OUT_FRACTION) -> Mask:
    """Return a mask [items] of cold-start items, which arrive after the build and after training."""
    return np.random.default_rng(seed).permutation(item_count) < round(share * item_count)


def validate_held_out(item_count: int, held_out: Mask | None) -> Mask:
    if held_out is None:
        return np.zeros(item_count, dtype=bool)
    if held_out.dtype != bool or held_out.shape != (item_count,):
        raise InvalidInput(f"held_out must be {item_count} booleans, not {held_out.dtype} of shape {held_out.shape}")
    return held_out
