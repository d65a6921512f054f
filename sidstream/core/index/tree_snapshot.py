"""A copy of one version's tree, which another thread can measure while the writer changes the original."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.groups import NONE
from sidstream.core.index.sid_assigner import SidAssigner
from sidstream.core.index.sid_tree import ROOT


@dataclass(frozen=True)
class TreeSnapshot:
    """The arrays are indexed by tree node."""

    codebook_sizes: tuple[int, ...]
    parents: Ints
    child_counts: Ints
    cluster_sizes: Ints

    @classmethod
    def from_version(cls, version: SidAssigner) -> Self:
        tree = version.tree
        return cls(
            tuple(tree.codebook_sizes),
            # A node's parent never changes, so a view is enough.
            tree.children.group[: tree.node_count],
            tree.children.size[: tree.node_count].copy(),
            version.clusters.size[: tree.node_count].copy(),
        )

    def compute_used_code_fractions(self) -> list[Floats]:
        """Return, for each level, the fraction of its codes that are in use under each node of the level above."""
        is_at_depth = np.arange(len(self.parents)) == ROOT
        fractions = []
        for codebook_size in self.codebook_sizes:
            fractions.append((self.child_counts[is_at_depth] / codebook_size).astype(np.float32))
            is_at_depth = is_at_depth[self.parents] & (self.parents != NONE)
        return fractions
