"""Assigns codes top-down, so that a code above the last stands for one direction under every parent."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, normalize_rows
from sidstream.core.build.codebooks import CodeStatistics, compute_residuals, merge_statistics
from sidstream.core.build.executor import Executor, StoreArray, StoredArray, StoredPoints, load_labels
from sidstream.core.build.linear_assignment import assign_nearest_codes
from sidstream.core.build.plan import Plan
from sidstream.core.cluster.blocked_ward import BlockedWard
from sidstream.core.cluster.labels import argsort_labels, count_labels, get_group_values, rank_pairs
from sidstream.core.cluster.points import Points, take_normalized_rows
from sidstream.core.groups import NONE

_ITERATIONS = 3
_SEEDS_PER_CODE = 24
_SAMPLES_PER_CODE = 64
# Only very large codebooks reach this bound.
_MAX_SAMPLE_VALUES = 1 << 27


@dataclass(frozen=True)
class Subtree:
    """A tree whose `sids` are being filled in. A row is an item, or several items that have the same codes."""

    subtree_id: int
    # Each row's node at each level, the number of nodes of each level, and the centroids of the last level.
    levels: list[StoredArray]
    node_counts: list[int]
    centroids: StoredPoints
    sids: StoredArray
    previous_sids: StoredArray
    priorities: StoredArray

    def load_residuals(self, codebooks: list[Floats]) -> Points:
        """Return the residuals of the nodes of the level below `codebooks`."""
        nodes = load_labels(self.levels[len(codebooks)])
        points = self.centroids.load()
        if len(codebooks) < len(self.levels) - 1:
            points = points.compute_centroids(get_group_values(load_labels(self.levels[-1]), nodes))
        return compute_residuals(points, get_group_values(nodes, self.sids[:]), codebooks)

    def match_previous_codes(self, level: int, nodes: Ints, parents: Ints) -> Ints:
        """Return the previous code that each node keeps, or NONE. Among siblings, the largest overlap wins.

        Args:
            nodes: [rows], each row's node at `level`.
            parents: [nodes].
        """
        previous_sids = self.previous_sids[:]
        has_same_prefix = (self.sids[:][:, :level] == previous_sids[:, :level]).all(axis=1)
        nodes, codes = rank_pairs(nodes, np.where(has_same_prefix, previous_sids[:, level], NONE), self.priorities[:])
        fixed_codes = np.full(len(parents), NONE)
        while len(nodes):
            slots = parents[nodes] * count_labels(codes) + codes
            first_by_node, first_by_slot = (np.unique(keys, return_index=True)[1] for keys in (nodes, slots))
            winners = np.intersect1d(first_by_node, first_by_slot, assume_unique=True)
            fixed_codes[nodes[winners]] = codes[winners]
            is_open = (fixed_codes[nodes] == NONE) & ~np.isin(slots, slots[winners])
            nodes = nodes[is_open]
            codes = codes[is_open]
        return fixed_codes


class _Level(NamedTuple):
    """A subtree's nodes at one level. Both arrays are [nodes]."""

    parents: StoredArray
    fixed_codes: StoredArray


class _Sample(NamedTuple):
    """Whole sibling groups of a level, with unit residuals."""

    directions: StoredPoints
    parents: Ints
    fixed_codes: Ints


def assign_codes(
    executor: Executor,
    plan: Plan,
    subtrees: list[Subtree],
    codebooks: list[Floats],
    previous_codebooks: list[Floats] | None,
) -> tuple[list[Subtree], list[Floats]]:
    """Assign the codes of the level below `codebooks`. Return the subtrees, and `codebooks` with that level's."""
    level = len(codebooks)
    size = plan.codebook_sizes[level]
    node_count = sum(subtree.node_counts[level] for subtree in subtrees)
    results = executor.map(partial(_prepare_level, plan, codebooks, node_count), subtrees)
    levels, samples, code_lists = zip(*results, strict=True)
    kept_codes = np.unique(np.concatenate(code_lists))
    if node_count <= size:
        # Every node can have a code of its own, and the samples have all nodes.
        ends = np.cumsum([np.count_nonzero(sample.fixed_codes == NONE) for sample in samples])
        choices: list[StoredArray] = [*np.split(np.setdiff1d(np.arange(size), kept_codes), ends)[:-1]]
    else:
        previous = previous_codebooks[level][kept_codes] if previous_codebooks else None
        choices = [*executor.map(partial(_fit_directions, plan, level, kept_codes, previous), [samples])] * len(
            subtrees
        )
    assigned: list[Subtree] = []

    def collect_subtree(result: tuple[Subtree, CodeStatistics]) -> CodeStatistics:
        assigned.append(result[0])
        return result[1]

    assignments = executor.map(partial(_assign_level, plan, codebooks, node_count), subtrees, levels, choices)
    codebook = merge_statistics(map(collect_subtree, assignments), size, plan.dimension, plan.create_rng(level))
    return assigned, [*codebooks, codebook]


def assign_last_codes(plan: Plan, _: StoreArray, subtree: Subtree) -> Codes:
    """Return the SIDs of a subtree of items. Those without a kept last code take the lowest free ones, by priority."""
    clusters = load_labels(subtree.levels[-1])
    codes = subtree.match_previous_codes(plan.cluster_level + 1, np.arange(len(clusters)), clusters)
    priorities = subtree.priorities[:]
    is_uniform = (codes == NONE).all() and (priorities == priorities[0]).all()
    order = argsort_labels(clusters) if is_uniform else np.lexsort((-priorities, codes, clusters))
    bases = clusters[order] * plan.codebook_sizes[-1]
    is_free = codes[order] == NONE
    # With each kept code lowered by the number of kept codes below it, free code k is k plus the number up to k.
    lowered = bases[~is_free] + codes[order[~is_free]] - _rank_among_equals(bases[~is_free])
    bases = bases[is_free]
    ranks = _rank_among_equals(bases)
    codes[order[is_free]] = ranks + np.searchsorted(lowered, bases + ranks, "right") - np.searchsorted(lowered, bases)
    return np.column_stack([subtree.sids[:][:, :-1], codes.astype(np.int32)])


def _prepare_level(
    plan: Plan, codebooks: list[Floats], node_count: int, store: StoreArray, subtree: Subtree
) -> tuple[_Level, _Sample, Ints]:
    """Also return a sample of the level's nodes, and the distinct codes that its nodes keep."""
    level = len(codebooks)
    nodes = load_labels(subtree.levels[level])
    parents = get_group_values(nodes, load_labels(subtree.levels[level - 1]) if level else np.zeros_like(nodes))
    fixed_codes = subtree.match_previous_codes(level, nodes, parents)
    size = plan.codebook_sizes[level]
    sample_size = max(size, min(size * _SAMPLES_PER_CODE, _MAX_SAMPLE_VALUES // plan.dimension))
    shuffled_parents = plan.create_rng(level, subtree.subtree_id, 0, 0).permutation(count_labels(parents))[parents]
    rows = argsort_labels(shuffled_parents)[: -(-sample_size * len(parents) // node_count)]
    directions = StoredPoints.write(store, _normalize_points(subtree.load_residuals(codebooks)).select_rows(rows))
    sample = _Sample(directions, parents[rows], fixed_codes[rows])
    return _Level(store(parents), store(fixed_codes)), sample, np.unique(fixed_codes[fixed_codes != NONE])


def _fit_directions(
    plan: Plan,
    level: int,
    kept_codes: Ints,
    kept_vectors: Floats | None,
    store: StoreArray,
    samples: list[_Sample],
) -> StoredArray:
    """Return a unit vector for each code, by k-means under the constraint that siblings have distinct codes."""
    directions = StoredPoints.from_shards([sample.directions for sample in samples]).load()
    parents = np.concatenate([sample.parents * len(samples) + index for index, sample in enumerate(samples)])
    fixed_codes = np.concatenate([sample.fixed_codes for sample in samples])
    size = plan.codebook_sizes[level]
    rng = plan.create_rng(level, 0, 0, 0, 0)

    def compute_codebook(points: Points, codes: Ints) -> Floats:
        statistics = CodeStatistics.from_residuals(points, codes, size / len(points), rng)
        return normalize_rows(merge_statistics([statistics], size, points.dimension, rng))

    # With few nodes per code, k-means would stay wherever a random initialization put it.
    seeds = directions.select_rows(rng.permutation(len(directions))[: size * _SEEDS_PER_CODE])
    codebook = compute_codebook(seeds, BlockedWard(rng).cluster_points(seeds, size)[0])
    if kept_vectors is not None:
        codebook[kept_codes] = normalize_rows(kept_vectors)
    for _ in range(_ITERATIONS):
        codebook = compute_codebook(directions, assign_nearest_codes(directions, parents, fixed_codes, codebook))
    return store(codebook)


def _assign_level(
    plan: Plan,
    codebooks: list[Floats],
    node_count: int,
    store: StoreArray,
    subtree: Subtree,
    nodes: _Level,
    choice: StoredArray,
) -> tuple[Subtree, CodeStatistics]:
    """`choice` has the codes' directions or, if every node has a code of its own, this subtree's free codes."""
    level = len(codebooks)
    size = plan.codebook_sizes[level]
    residuals = subtree.load_residuals(codebooks)
    codes = load_labels(nodes.fixed_codes)
    if node_count <= size:
        codes[codes == NONE] = choice[:]
    else:
        codes = assign_nearest_codes(_normalize_points(residuals), load_labels(nodes.parents), codes, choice[:])
    sids = subtree.sids[:].copy()
    sids[:, level] = codes[subtree.levels[level][:]]
    rng = plan.create_rng(level, subtree.subtree_id, 0, 1)
    return replace(subtree, sids=store(sids)), CodeStatistics.from_residuals(residuals, codes, size / node_count, rng)


def _normalize_points(residuals: Points) -> Points:
    """Codes go by direction alone, or all short residuals would compete for the few codes near zero."""
    return replace(residuals, take=lambda rows: take_normalized_rows(residuals.take(rows), np.arange(len(rows))))


def _rank_among_equals(sorted_values: Ints) -> Ints:
    return np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)
