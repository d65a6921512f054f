"""The options and the result of a build."""

from dataclasses import dataclass
from typing import Literal

from sidstream.core.arrays import Codes, Floats


@dataclass(frozen=True)
class BuildOptions:
    """The shape of the tree that a build must produce, and the method that it uses."""

    codebook_sizes: tuple[int, ...] = (256, 256, 256, 256)
    split_threshold: int = 32
    seed: int = 0
    # "ward" is our builder. The others are the paper's Algorithm 1, named for how it merges upper levels.
    method: Literal["ward", "paper-kmeans", "paper-agglomerative"] = "ward"
    # For the paper's methods: clusters per level, finest first.
    schedule: tuple[int, ...] = ()


@dataclass(frozen=True)
class Layout:
    """An SID for each item. Items that share all codes but the last form a cluster.

    Attributes:
        sids: [items, levels].
        codebooks: [codebook size, dimension] for each level. A streamed item takes the free code nearest to its
            residual. The lowest code wins a tie, so a last codebook of zeros makes the last code a counter.
        uses_interactions: whether interactions shaped the layout, in this build or through a warm start.
    """

    sids: Codes
    codebooks: list[Floats]
    uses_interactions: bool = False

    @property
    def codebook_sizes(self) -> tuple[int, ...]:
        return tuple(len(codebook) for codebook in self.codebooks)
