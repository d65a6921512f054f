"""Ward clustering in linear time: exact linkage within k-means blocks, one merge threshold, then refinement."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.cluster.blocks import MAX_BLOCK_SIZE, colocate_groups, partition_into_blocks
from sidstream.core.cluster.hartigan import refine_clusters
from sidstream.core.cluster.labels import count_distinct, find_majority, label_groups
from sidstream.core.cluster.points import Points
from sidstream.core.cluster.ward import Dendrogram, compute_dendrogram
from sidstream.core.groups import NONE
from sidstream.core.threads import map_parallel

# Blocks distort a cut that leaves each only a few clusters, so a larger reduction is made in stages.
_MAX_REDUCTION = 32
# Each pass leaves this factor more clusters than the next, whose blocks have other borders.
_PASS_REDUCTION = 1.15
# A merge threshold is a noisy estimate, so it reduces the previous cluster count only by at least this factor.
_HYSTERESIS = 1.5


class BlockLinkage(NamedTuple):
    """Each point's block [points], and a dendrogram with one tree per block."""

    blocks: Ints
    dendrogram: Dendrogram


def get_stage_count(point_count: int, cluster_count: int) -> int:
    """Return the number of clusters of the first stage on the way to `cluster_count`."""
    needs_stages = point_count > max(MAX_BLOCK_SIZE, _MAX_REDUCTION * (cluster_count + 1))
    return point_count // _MAX_REDUCTION if needs_stages else cluster_count


@dataclass(frozen=True)
class BlockedWard:
    """The clustering algorithm of every level of a build.

    Attributes:
        discount: the factor on distances within a previous cluster; 1 disables the warm start.
        pass_count: further passes, with other blocks, recover most of the quality that block borders cost.
        refine: whether each pass ends with Hartigan's refinement.
    """

    rng: np.random.Generator
    discount: float = 1.0
    pass_count: int = 1
    refine: bool = True

    def compute_linkage(
        self, points: Points, previous_clusters: Ints, blocks: list[Ints] | None = None
    ) -> BlockLinkage:
        """Compute all merges within `blocks`. The default blocks split none of `previous_clusters` [points]."""
        blocks = blocks or colocate_groups(points, partition_into_blocks(points, self.rng), previous_clusters)
        dendrogram = Dendrogram(np.empty(len(points), np.int64), np.empty(len(points), np.float32))

        def link_block(rows: Ints) -> None:
            parents, costs = compute_dendrogram(points.select_rows(rows), previous_clusters[rows], self.discount)
            dendrogram.parents[rows] = rows[parents]
            dendrogram.costs[rows] = costs

        map_parallel(link_block, blocks)
        return BlockLinkage(label_groups(blocks), dendrogram)

    def cluster_points(
        self,
        points: Points,
        cluster_count: int,
        previous_clusters: Ints | None = None,
        linkage: BlockLinkage | None = None,
        merge_threshold: float | None = None,
    ) -> tuple[Ints, Points]:
        """Return dense labels [points] of at most `cluster_count` clusters, and their centroids.

        Args:
            previous_clusters: [points], for a warm start; NONE for a point without one.
            linkage: the result of `compute_linkage`, if the caller has computed it.
            merge_threshold: merges up to this cost are made even if they leave fewer clusters.
        """
        previous = np.full(len(points), NONE) if previous_clusters is None else previous_clusters
        if not linkage and (stage_count := get_stage_count(len(points), cluster_count)) != cluster_count:
            labels, centroids = self.cluster_points(points, stage_count, previous)
            parents, centroids = self.cluster_points(
                centroids, cluster_count, find_majority(labels, previous, points.weights)
            )
            return parents[labels], centroids
        labels = np.arange(len(points))
        centroids = points
        queries = points.prepare_distances() if self.refine else None
        # Only a second pass can join the natural clusters that a block border has split.
        pass_count = self.pass_count if merge_threshold is None else max(self.pass_count, 2)
        for remaining in reversed(range(pass_count)):
            blocks, dendrogram = linkage or self.compute_linkage(
                centroids, find_majority(labels, previous, points.weights)
            )
            linkage = None
            target_count = round(cluster_count * _PASS_REDUCTION**remaining)
            if merge_threshold is not None:
                threshold_count = dendrogram.count_clusters(merge_threshold)
                if threshold_count < (previous_count := count_distinct(previous)) < _HYSTERESIS * threshold_count:
                    threshold_count = previous_count
                target_count = min(threshold_count, target_count)
            blocks = blocks[labels]
            labels = dendrogram.cut(target_count)[labels]
            if queries is None:
                centroids = points.compute_centroids(labels)
            else:
                centroids = refine_clusters(points, queries, labels, blocks, previous, self.discount)
        return labels, centroids
