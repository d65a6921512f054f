"""The shape of the tree to build, and the parameters that all shards share."""

import math
from dataclasses import dataclass

import numpy as np

from sidstream.core.cluster.blocked_ward import BlockedWard
from sidstream.core.layout import BuildOptions
from sidstream.errors import InvalidInput

# The root level is the highest that gives the average shard this many nodes.
_MIN_ROOTS_PER_SHARD = 8
# Above the clusters, the warm start's discount is raised to a power, since new borders offer many small gains.
# Several passes depend less on borders. A higher power lets the upper levels degrade more over many rebuilds.
_SINGLE_PASS_EXPONENT = 4
_MULTI_PASS_EXPONENT = 2


@dataclass(frozen=True)
class Plan:
    """Levels count from 0 at the first code. The nodes of `cluster_level` are the parents of the items.

    Attributes:
        dimension: that of the clustered vectors, with any collaborative embeddings.
        fan_outs: for each level, the maximum number of siblings. Their product is at least the item count.
        root_level: each shard builds the tree up to this level, whose nodes are its roots. One task builds the rest.
        discount, pass_count: see `BlockedWard`.
    """

    seed: int
    dimension: int
    codebook_sizes: tuple[int, ...]
    fan_outs: list[int]
    root_level: int
    discount: float
    pass_count: int = 1

    @classmethod
    def from_options(
        cls, options: BuildOptions, item_count: int, dimension: int, shard_items: int, discount: float
    ) -> Plan:
        """Raises InvalidInput if the codebooks cannot hold `item_count` items."""
        fan_outs = _compute_fan_outs(item_count, options.codebook_sizes, options.split_threshold)
        counts = compute_node_counts(item_count, fan_outs)
        min_root_count = _MIN_ROOTS_PER_SHARD * item_count / shard_items
        levels = [level for level, count in enumerate(counts) if count >= min_root_count] or [len(counts) - 1]
        # The nodes of level 0 should be free to span shards, provided that one task can hold all of level 1.
        root_level = 1 if levels[:2] == [0, 1] and counts[1] <= shard_items // 2 else levels[0]
        return cls(options.seed, dimension, options.codebook_sizes, fan_outs, root_level, discount)

    @property
    def cluster_level(self) -> int:
        return len(self.fan_outs) - 2

    @property
    def root_capacity(self) -> int:
        """The maximum number of items under one root."""
        return math.prod(self.fan_outs[self.root_level + 1 :])

    @property
    def max_root_count(self) -> int:
        return math.prod(self.fan_outs[: self.root_level + 1])

    def get_split_limit(self, level: int) -> int:
        """Return the number of siblings at `level` above which their parent is split.

        A split changes many SIDs, so a warm start tolerates more than the fan-out and merges the excess.
        """
        return int(self.fan_outs[level] / self.discount)

    def create_rng(self, *task_key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(task_key), *task_key])

    def create_ward(self, level: int, *task_key: int) -> BlockedWard:
        """Return the algorithm that forms the nodes of `level`."""
        exponent = _SINGLE_PASS_EXPONENT if self.pass_count == 1 else _MULTI_PASS_EXPONENT
        discount = self.discount if level == self.cluster_level else self.discount**exponent
        return BlockedWard(self.create_rng(level, *task_key), discount, self.pass_count)


def compute_node_counts(item_count: float, fan_outs: list[int]) -> list[int]:
    """Return the target number of nodes of each level above the items: 224, N/24 and N/3 by default."""
    depth = len(fan_outs) - 1
    counts = [min(fan_outs[0], item_count / (3 if depth == 1 else 16))]
    cluster_count = item_count / 3
    # In a deep tree the ratio between levels shrinks, so that every level has something to distinguish.
    ratio = min(8, (cluster_count / counts[0]) ** (1 / max(depth - 1, 1)))
    for level in range(1, depth):
        # Nodes differ in size, so the average node uses at most half of its fan-out.
        capacity = counts[-1] * max(fan_outs[level] / 2, min(fan_outs[level], 2))
        counts.append(min(cluster_count / ratio ** (depth - 1 - level), capacity))
    return [max(1, round(count)) for count in counts]


def _compute_fan_outs(item_count: int, sizes: tuple[int, ...], split_threshold: int) -> list[int]:
    if item_count > math.prod(sizes):
        raise InvalidInput(f"{item_count:,} items do not fit codebooks of {sizes}, which hold {math.prod(sizes):,}")
    # An eighth of each node's codes is reserved for the stream.
    fan_outs = [size - (size + 4) // 8 for size in sizes]
    fan_outs[-1] = min(fan_outs[-1], split_threshold)
    # If the items need the reserve, it is used from the top down. The split threshold is exceeded last.
    for level, maximum in [*enumerate(sizes[:-1]), (-1, min(sizes[-1], split_threshold)), (-1, sizes[-1])]:
        required = -(-item_count // (math.prod(fan_outs) // fan_outs[level]))
        fan_outs[level] = max(fan_outs[level], min(required, maximum))
    return fan_outs
