"""Clusters each shard bottom-up, from its items to its roots. Each level clusters the centroids of the one below.

A task ends after linking a level and the next begins by cutting it, since the shards agree on the cut in between.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.build.dataset import Partition, Shard
from sidstream.core.build.duplicates import count_effective_items
from sidstream.core.build.executor import Executor, StoreArray, StoredArray, StoredPoints, load_labels
from sidstream.core.build.merge_threshold import (
    allocate_clusters,
    compute_cost_histogram,
    find_natural_threshold,
)
from sidstream.core.build.plan import Plan, compute_node_counts
from sidstream.core.build.progress import ProgressTracker
from sidstream.core.build.warm_start import ItemPriors, WarmStart
from sidstream.core.cluster.blocked_ward import BlockLinkage, get_stage_count
from sidstream.core.cluster.blocks import colocate_groups, count_partitions, partition_into_blocks
from sidstream.core.cluster.labels import find_majority
from sidstream.core.cluster.points import Points
from sidstream.core.cluster.ward import Dendrogram

# The search for natural clusters samples this many blocks.
_SAMPLED_BLOCKS_PER_SHARD = 8
_MAX_SAMPLED_BLOCKS = 32
_MIN_NATURAL_GAIN = 0.02
# A rebuild keeps all previous roots while they use at most this fraction of the possible roots.
_MAX_ROOT_FRACTION = 0.75


@dataclass(frozen=True)
class ShardTree:
    """A shard's part of the tree, as one task passes it to the next."""

    shard_id: int
    shard: Shard
    priors: ItemPriors
    # Each item's node at each completed level, top level first.
    levels: tuple[StoredArray, ...] = ()
    # The centroids of the latest clustering, and each item's label in it.
    latest: tuple[StoredPoints, StoredArray] | None = None

    def load_items(self) -> Points:
        penalties = self.priors.move_penalties[:]
        return replace(self.shard.load_points(), move_penalties=None if (penalties == 1).all() else penalties)


class _Linked(NamedTuple):
    """A shard between two rounds."""

    tree: ShardTree
    point_count: int
    # The effective item count at first; later, the cluster count once oversized clusters are split.
    effective_count: int
    # The arrays of the next clustering's BlockLinkage.
    linkage: tuple[StoredArray, ...]
    histogram: Ints


class _Round(NamedTuple):
    """One clustering of all shards. A level with far fewer nodes than points takes several."""

    round_id: int
    level: int
    completes_level: bool
    merge_threshold: float | None


def cluster_shards(
    executor: Executor,
    plan: Plan,
    partition: Partition,
    warm_start: WarmStart,
    groups: Ints,
    progress: ProgressTracker,
) -> tuple[Plan, list[ShardTree], list[int], list[int]]:
    """Cluster all shards up to `plan.root_level`. The items of one of `groups` [items] share a block if they fit.

    Returns:
        The plan with its pass count, the shards' trees, their root counts, and the target node count of each level.
    """
    shard_count = len(partition.shards)
    item_count = len(groups)
    block_count = min(_SAMPLED_BLOCKS_PER_SHARD * shard_count, _MAX_SAMPLED_BLOCKS)
    trees = map(
        ShardTree,
        range(shard_count),
        partition.shards,
        map(warm_start.select_priors, partition.rows),
        strict=True,
    )
    results = executor.map(partial(_link_items, plan, block_count / item_count), trees, partition.split_rows(groups))
    shards, samples = zip(*progress.collect_results("linking items", 0.45, shard_count, results), strict=True)
    blocks = [block for sample in samples for block in sample]
    del samples
    effective_count = sum(shard.effective_count for shard in shards)
    counts = warm_start.constrain_node_counts(compute_node_counts(effective_count, plan.fan_outs))
    # Only a small catalog hides the cost of further passes.
    plan = replace(plan, pass_count=max(min(100_000 // effective_count, 400_000 // item_count, 4), 1))
    level = plan.cluster_level
    round_id = 1
    while level >= plan.root_level:
        if level == plan.root_level < plan.cluster_level:
            # Roots that were split for capacity stay split.
            kept_count = min(warm_start.node_counts[level], int(_MAX_ROOT_FRACTION * plan.max_root_count))
            counts[level] = max(counts[level], kept_count)
        count = get_stage_count(sum(shard.point_count for shard in shards), counts[level])
        completes_level = count == counts[level]
        seeks_natural = round_id == 1 and completes_level and not warm_start.preserves_collaborative
        threshold = None
        if seeks_natural:
            # Previous natural clusters stay for any gain, or a near tie would change every SID.
            were_natural = warm_start.anchored_fraction * count > 1.25 * warm_start.node_counts[-1]
            min_gain = 0 if were_natural else _MIN_NATURAL_GAIN
            search = partial(find_natural_threshold, plan.fan_outs[-1], min_gain, count / item_count)
            (threshold,) = executor.map(search, [blocks[:: -(-len(blocks) // block_count)]])
        blocks.clear()
        task = partial(_cut_and_link, plan, _Round(round_id, level, completes_level, threshold))
        linked = executor.map(task, shards, allocate_clusters([shard.histogram for shard in shards], count))
        end = (progress.fraction + 2 * 0.75) / 3
        shards = tuple(progress.collect_results(f"clustering level {level + 1}", end, shard_count, linked))
        if seeks_natural:
            # Fewer clusters need fewer ancestors.
            fraction = min(sum(shard.effective_count for shard in shards) / count, 1)
            counts[:-1] = compute_node_counts(effective_count * fraction, plan.fan_outs)[:-1]
        level -= completes_level
        round_id += 1
    return plan, [shard.tree for shard in shards], [shard.point_count for shard in shards], counts


def _link_items(
    plan: Plan, blocks_per_item: float, store: StoreArray, tree: ShardTree, groups: Ints
) -> tuple[_Linked, list[StoredArray]]:
    """Also return the vectors of a sample of the blocks, taken before the warm start distorts them."""
    items = tree.load_items()
    ward = plan.create_ward(plan.cluster_level, tree.shard_id, 0)
    blocks = partition_into_blocks(items, ward.rng)
    linkage = ward.compute_linkage(
        items, tree.priors.load_nodes(plan.cluster_level), colocate_groups(items, blocks, groups)
    )
    stride = int(np.ceil(len(blocks) / (blocks_per_item * len(items))))
    tree = replace(tree, priors=tree.priors.write(store))
    linked = _Linked(tree, len(items), count_effective_items(items), *_store_linkage(store, linkage))
    return linked, [store(items.take(rows)) for rows in blocks[::stride]]


def _cut_and_link(plan: Plan, step: _Round, store: StoreArray, shard: _Linked, cluster_count: int) -> _Linked:
    tree = shard.tree
    blocks, parents, costs = shard.linkage
    linkage = BlockLinkage(load_labels(blocks), Dendrogram(load_labels(parents), costs[:]))
    previous = tree.priors.load_nodes(step.level)
    if tree.latest is None:
        points = tree.load_items()
        nodes: Ints = np.arange(len(points))
    else:
        points = tree.latest[0].load()
        nodes = load_labels(tree.latest[1])
        previous = find_majority(nodes, previous)
    ward = plan.create_ward(step.level, tree.shard_id, step.round_id)
    labels, centroids = ward.cluster_points(points, cluster_count, previous, linkage, step.merge_threshold)
    nodes = labels[nodes]
    stored_nodes = store(nodes.astype(np.int32))
    levels = (stored_nodes, *tree.levels) if step.completes_level else tree.levels
    tree = replace(tree, levels=levels, latest=(StoredPoints.write(store, centroids), stored_nodes))
    result = _Linked(
        tree, len(centroids), int(count_partitions(nodes, plan.fan_outs[-1]).sum()), (), np.zeros(0, np.int32)
    )
    if (level := step.level - step.completes_level) < plan.root_level:
        return result
    ward = replace(plan.create_ward(level), rng=ward.rng)
    linkage = ward.compute_linkage(centroids, find_majority(nodes, tree.priors.load_nodes(level)))
    return _Linked(*result[:3], *_store_linkage(store, linkage))


def _store_linkage(store: StoreArray, linkage: BlockLinkage) -> tuple[tuple[StoredArray, ...], Ints]:
    arrays = linkage.blocks, *linkage.dendrogram
    return tuple(map(store, arrays)), compute_cost_histogram(linkage.dendrogram)
