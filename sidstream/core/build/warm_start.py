"""The warm start of a rebuild: each item's previous nodes, and the penalty for moving it out of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, Mask
from sidstream.core.build.collaborative import CollaborativeEmbeddings
from sidstream.core.build.executor import StoreArray, StoredArray, load_labels
from sidstream.core.cluster.labels import count_distinct, encode_pairs
from sidstream.core.groups import NONE

# The fraction of its cost that a move must save if the previous version was built from all items.
_MIN_SAVING = 0.32
# The move penalty of an item with the mean interaction count is 1 plus this.
_PENALTY_PER_MEAN_INTERACTIONS = 0.5
# At this penalty an item moves only if the tree cannot be built otherwise.
_MAX_PENALTY = 16.0
# Streamed items stay in the shard of their previous root only if this fraction of the root is anchored.
_MIN_ANCHORED_FRACTION = 0.25


@dataclass(frozen=True)
class PreviousVersion:
    """The version that a rebuild starts from. Rows are its live items, in the order of the vectors.

    Attributes:
        sids: [items, levels]. A streamed item may have NONE for all codes, here and in `clusters`.
        clusters: [items, levels - 1], the prefix of each item's cluster, which after a split is not that of its SID.
        is_streamed: [items], whether an item was added, or moved to another cluster, after that version was built.
        uses_interactions: whether interactions shaped the version, in its own build or through earlier warm starts.
    """

    sids: Codes
    clusters: Codes
    is_streamed: Mask
    codebooks: list[Floats]
    uses_interactions: bool = False


class ItemPriors(NamedTuple):
    """The warm start's columns for the items of one shard."""

    # [items, levels]: the codes to reuse, or NONE.
    sids: StoredArray
    # [items, levels - 1]: the previous node at each level, or NONE unless the item is anchored.
    nodes: StoredArray
    move_penalties: StoredArray
    # An item's weight when nodes compete for a previous code.
    priorities: StoredArray

    def write(self, store: StoreArray) -> ItemPriors:
        return ItemPriors._make(map(store, self))

    def load_nodes(self, level: int) -> Ints:
        return load_labels(self.nodes[:][:, level])


class WarmStart:
    """What a build knows about its items beforehand. For a first build, every column is a constant.

    An item is anchored if the previous version was built from it. A streamed item only followed its nearest neighbor,
    so it can move at no cost.

    Args:
        fresh: reuse the codes of `previous`, but anchor no item.
    """

    def __init__(
        self,
        item_count: int,
        level_count: int,
        previous: PreviousVersion | None,
        fresh: bool,
        collaborative_embeddings: CollaborativeEmbeddings | None,
    ) -> None:
        missing = np.broadcast_to(np.int32(NONE), (item_count, level_count))
        self._sids = previous.sids if previous else missing
        self._nodes = missing[:, 1:]
        self._collaborative = collaborative_embeddings
        self.is_anchored = np.zeros(item_count, np.bool_)
        # For each level, the number of previous nodes that have an anchored item.
        self.node_counts = [0] * (level_count - 1)
        if previous and not fresh:
            self.is_anchored = ~previous.is_streamed
            self._nodes = _encode_prefixes(previous.clusters)
            self.node_counts = [count_distinct(nodes[self.is_anchored]) for nodes in self._nodes.T]
        # A tree that was built from half of the items is a weaker prior.
        self.anchored_fraction = float(self.is_anchored.mean())
        self.discount = 1 - _MIN_SAVING * self.anchored_fraction
        self.preserves_collaborative = bool(previous and previous.uses_interactions and self.anchored_fraction)
        self._move_penalties = self._compute_move_penalties()

    def select_priors(self, rows: Ints) -> ItemPriors:
        nodes = np.where(self.is_anchored[rows, None], self._nodes[rows], np.int32(NONE))
        priorities = (
            self._collaborative.interaction_counts[rows] + 1 if self._collaborative else np.ones(len(rows), np.float32)
        )
        return ItemPriors(self._sids[rows], nodes, self._move_penalties[rows], priorities)

    def get_shard_groups(self, root_level: int) -> Ints:
        """Return [items]: the previous root, whose items should share a shard, or NONE."""
        roots = self._nodes[:, root_level]
        sizes = np.bincount(roots - NONE)
        anchored_sizes = np.bincount(roots[self.is_anchored] - NONE, minlength=len(sizes))
        is_reliable = anchored_sizes >= _MIN_ANCHORED_FRACTION * sizes
        return np.where(self.is_anchored | is_reliable[roots - NONE], roots, np.int32(NONE))

    def get_block_groups(self, has_neighbor: Mask) -> Ints:
        """Return [items]: the previous cluster, whose items should share a block, or NONE to follow the neighbor."""
        return np.where(has_neighbor & ~self.is_anchored, np.int32(NONE), self._nodes[:, -1])

    def constrain_node_counts(self, counts: list[int]) -> list[int]:
        """If interactions shaped the previous nodes, keep all of them and add nodes only for growth."""
        if not self.preserves_collaborative:
            return counts
        minimums = np.array(self.node_counts)
        return [round(count) for count in np.clip(counts, minimums, minimums / self.anchored_fraction).tolist()]

    def _compute_move_penalties(self) -> Floats:
        """An item that interactions placed looks misplaced without them, so it gets the maximum penalty."""
        penalties: Floats | float = _MAX_PENALTY if self.preserves_collaborative else 1.0
        if collaborative := self._collaborative:
            counts = collaborative.interaction_counts
            by_count = 1 + _PENALTY_PER_MEAN_INTERACTIONS * counts / counts.mean()
            penalties = np.clip(by_count, penalties ** (1 - collaborative.confidence), _MAX_PENALTY)
        return np.where(self.is_anchored, np.float32(penalties**self.anchored_fraction), np.float32(1))


def _encode_prefixes(prefixes: Codes) -> Codes:
    """Return [items, levels]: a node id for each item's prefix of each length, or NONE where its codes are NONE."""
    result = np.empty(prefixes.shape, np.int32)
    nodes: Ints = np.zeros(len(prefixes), np.int64)
    for level, codes in enumerate(prefixes.T):
        result[:, level] = nodes = encode_pairs(nodes, codes - NONE)
    result[prefixes[:, 0] == NONE] = NONE
    return result
