"""Joins the shards' trees: one task builds the levels above their roots and assigns the codes down to the roots."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints
from sidstream.core.build.capacity import enforce_fan_outs, restore_previous_splits
from sidstream.core.build.code_assignment import Subtree, assign_codes
from sidstream.core.build.executor import Executor, InlineExecutor, StoreArray, StoredPoints, load_labels
from sidstream.core.build.hierarchy import ShardTree
from sidstream.core.build.merge_threshold import allocate_clusters, apportion_total, compute_cost_histogram
from sidstream.core.build.plan import Plan
from sidstream.core.cluster.blocked_ward import BlockedWard
from sidstream.core.cluster.blocks import count_partitions
from sidstream.core.cluster.labels import (
    count_distinct,
    count_labels,
    encode_labels,
    find_majority,
    get_group_values,
    group_rows,
)
from sidstream.core.cluster.points import Points
from sidstream.core.groups import NONE

# A previous level with this fraction of the target node count gets no more nodes: they would move many items.
_SUFFICIENT_FRACTION = 0.95


class _Roots(NamedTuple):
    """The summary of a shard for the levels above. An overlap is the set of items of one root and previous prefix."""

    centroids: StoredPoints
    # [root level + 1, roots]: the previous node of most of each root's items.
    previous_nodes: Ints
    overlap_roots: Ints
    overlap_prefixes: Codes
    overlap_priorities: Floats


def join_shards(
    executor: Executor,
    plan: Plan,
    trees: list[ShardTree],
    root_counts: list[int],
    node_counts: list[int],
    previous_codebooks: list[Floats] | None,
) -> tuple[list[Subtree], list[Floats]]:
    """Return each shard's subtree, within the fan-outs and with the codes down to its roots, and those codebooks."""
    sizes = [len(tree.shard) for tree in trees]
    min_counts = np.array([-(-size // plan.root_capacity) for size in sizes])
    # No shard can use more roots than it has items, and that bound keeps the integers small.
    spare_count = min(plan.max_root_count, 2 * sum(sizes)) - min_counts.sum()
    quotas = min_counts + apportion_total(np.maximum(root_counts - min_counts, 1), spare_count)
    limited, roots = zip(*executor.map(partial(_limit_roots, plan), trees, quotas.tolist()), strict=True)
    ((labels, prefixes, codebooks),) = executor.map(partial(_build_top, plan, node_counts, previous_codebooks), [roots])
    return list(executor.map(partial(_complete_subtree, plan), limited, labels, prefixes)), codebooks


def _limit_roots(plan: Plan, store: StoreArray, tree: ShardTree, quota: int) -> tuple[ShardTree, _Roots]:
    """Leave the shard at most `quota` roots, none with more than `plan.root_capacity` items."""
    assert tree.latest is not None
    level = plan.root_level
    ward = BlockedWard(plan.create_rng(tree.shard_id), plan.discount)
    roots = original_roots = load_labels(tree.levels[0])
    previous = tree.priors.load_nodes(level)
    if level < plan.cluster_level:
        # Split the roots that have too many children. Merging those would join unlike items, differently each time.
        children = load_labels(tree.levels[1])
        parents = get_group_values(children, roots)
        limit = plan.get_split_limit(level + 1)
        if count_labels(parents) < count_partitions(parents, limit).sum() <= quota:
            points = tree.load_items().compute_centroids(children)
            (parents,) = enforce_fan_outs(points, [parents], [quota, limit], [find_majority(children, previous)], ward)
            roots = parents[children]
    if count_labels(roots) > quota or int(np.bincount(roots).max()) > plan.root_capacity:
        (roots,) = enforce_fan_outs(tree.load_items(), [roots], [quota, *plan.fan_outs[level + 1 :]], [previous], ward)
    centroids = tree.latest[0]
    if roots is not original_roots:
        centroids = StoredPoints.write(store, tree.load_items().compute_centroids(roots))
    prefixes = tree.priors.sids[:][:, : level + 1]
    overlaps = encode_labels(np.column_stack([roots, prefixes - NONE]))
    summary = _Roots(
        centroids,
        np.array([find_majority(roots, tree.priors.load_nodes(upper)) for upper in range(level + 1)]),
        get_group_values(overlaps, roots),
        get_group_values(overlaps, prefixes),
        np.bincount(overlaps, tree.priors.priorities[:]).astype(np.float32),
    )
    return replace(tree, levels=(store(roots), *tree.levels[1:]), latest=None), summary


def _build_top(
    plan: Plan,
    node_counts: list[int],
    previous_codebooks: list[Floats] | None,
    _: StoreArray,
    shards: list[_Roots],
) -> tuple[list[Ints], list[Codes], list[Floats]]:
    """Return for each shard its roots' labels after any merges and their prefixes; and the codebooks."""
    roots = StoredPoints.from_shards([shard.centroids for shard in shards]).load()
    previous = list(np.hstack([shard.previous_nodes for shard in shards]))
    sizes = [shard.previous_nodes.shape[1] for shard in shards]
    offsets = np.cumsum([0, *sizes[:-1]])
    levels: list[Ints] = []
    points = roots
    merged: Ints = np.arange(len(roots))
    nodes = merged
    for level in reversed(range(plan.root_level)):
        count = node_counts[level]
        if (previous_count := count_distinct(previous[level])) >= _SUFFICIENT_FRACTION * count:
            count = min(count, previous_count)
        labels, points = plan.create_ward(level).cluster_points(
            points, count, find_majority(nodes, previous[level], roots.weights)
        )
        nodes = labels[nodes]
        levels.insert(0, nodes)
    if levels:
        ward = replace(plan.create_ward(plan.root_level - 1), pass_count=1)
        # Ward rejoins the parts of a node that was split for capacity.
        levels[-1] = restore_previous_splits(roots, levels[-1], previous[-2], plan.fan_outs[plan.root_level])
        merged = _merge_excess_roots(
            plan, roots, levels[-1], np.repeat(np.arange(len(sizes)), sizes), previous[-1], ward
        )
        levels = [get_group_values(merged, nodes) for nodes in levels]
        previous = [find_majority(merged, nodes, roots.weights) for nodes in previous]
        roots = roots.compute_centroids(merged)
        levels = enforce_fan_outs(roots, levels, plan.fan_outs[: plan.root_level + 1], previous, ward)
    # The rows of the top subtree are the overlaps.
    row_roots = merged[
        np.concatenate([shard.overlap_roots + offset for shard, offset in zip(shards, offsets, strict=True)])
    ]
    previous_prefixes = np.concatenate([shard.overlap_prefixes for shard in shards])
    top = Subtree(
        len(shards),
        [*(nodes[row_roots] for nodes in levels), row_roots],
        [*map(count_labels, levels), len(roots)],
        StoredPoints.write(lambda array: array, roots),
        np.zeros_like(previous_prefixes),
        previous_prefixes,
        np.concatenate([shard.overlap_priorities for shard in shards]),
    )
    codebooks: list[Floats] = []
    for _level in range(plan.root_level + 1):
        (top,), codebooks = assign_codes(InlineExecutor(), plan, [top], codebooks, previous_codebooks)
    prefixes = get_group_values(row_roots, top.sids[:])
    by_shard = np.split(merged, offsets[1:])
    return [encode_labels(labels) for labels in by_shard], [prefixes[labels] for labels in by_shard], codebooks


def _merge_excess_roots(
    plan: Plan, roots: Points, parents: Ints, shard_ids: Ints, previous: Ints, ward: BlockedWard
) -> Ints:
    """Return dense labels that merge roots of one shard where their parent is slightly over its fan-out.

    Any remaining excess splits the parent, which changes far more SIDs in a rebuild.
    """
    labels = np.arange(len(roots))
    fan_out = plan.fan_outs[plan.root_level]
    for siblings in group_rows(parents):
        if not fan_out < len(siblings) <= plan.get_split_limit(plan.root_level):
            continue
        by_shard = [siblings[rows] for rows in group_rows(encode_labels(shard_ids[siblings]))]
        linkages = [ward.compute_linkage(roots.select_rows(rows), previous[rows]) for rows in by_shard]
        counts = allocate_clusters([compute_cost_histogram(linkage.dendrogram) for linkage in linkages], fan_out)
        for rows, linkage, count in zip(by_shard, linkages, counts, strict=True):
            clusters, centroids = ward.cluster_points(roots.select_rows(rows), count, previous[rows], linkage)
            fits = centroids.weights[clusters] <= plan.root_capacity
            labels[rows[fits]] = get_group_values(clusters, rows)[clusters[fits]]
    return encode_labels(labels)


def _complete_subtree(plan: Plan, store: StoreArray, tree: ShardTree, root_labels: Ints, prefixes: Codes) -> Subtree:
    """Enforce the fan-outs below the roots."""
    items = tree.load_items()
    roots, *lower_levels = map(load_labels, tree.levels)
    sids = np.zeros((len(items), len(plan.codebook_sizes)), np.int32)
    sids[:, : plan.root_level + 1] = prefixes[roots]
    levels = enforce_fan_outs(
        items,
        [root_labels[roots], *lower_levels],
        [len(items), *plan.fan_outs[plan.root_level + 1 :]],
        [tree.priors.load_nodes(level) for level in range(plan.root_level, plan.cluster_level + 1)],
        BlockedWard(plan.create_rng(tree.shard_id, 0), plan.discount),
    )
    stored_levels = [store(nodes.astype(np.int32)) for nodes in levels]
    # The levels above the roots have their codes, so these placeholders are never read.
    return Subtree(
        tree.shard_id,
        stored_levels[:1] * plan.root_level + stored_levels,
        [0] * plan.root_level + list(map(count_labels, levels)),
        StoredPoints.write(store, items.compute_centroids(levels[-1])),
        store(sids),
        tree.priors.sids,
        tree.priors.priorities,
    )
