"""Partitions a dataset into shards: k-means on a sample makes regions, and adjacent regions share a shard."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix
from sidstream.core.build.dataset import Dataset, Partition, Shard, make_points
from sidstream.core.build.executor import StoreArray, StoredArray, load_concatenated
from sidstream.core.build.neighbor_graph import extend_groups, find_components
from sidstream.core.build.plan import Plan
from sidstream.core.cluster.kmeans import find_nearest_centroids, fit_kmeans
from sidstream.core.cluster.labels import argsort_labels, count_labels, encode_labels, find_majority, group_rows
from sidstream.core.cluster.points import Points, split_into_chunks
from sidstream.core.groups import NONE
from sidstream.core.kernels.float16 import normalize_to_float16

_MIN_REGIONS = 256
_MAX_REGIONS = 2048
_REGIONS_PER_SHARD = 8
_SAMPLES_PER_REGION = 256
_MIN_SAMPLES_PER_REGION = 16
_KMEANS_ITERATIONS = 12
# An item searches one other shard for its nearest neighbor, if that has one of its nearest so many regions.
_NEAREST_REGIONS = 4
# Items still move between shards after the regions are packed.
_FILL_FRACTION = 0.92
# The neighbor pass is skipped if at most this fraction of the items has no group.
_MAX_UNGROUPED_FRACTION = 0.02


def partition_dataset(dataset: Dataset, collaborative: Floats | None = None) -> Partition:
    """Return shards of at most `dataset.shard_items` similar items."""
    labels = _route_items(dataset, 0, collaborative, np.full(len(dataset), NONE, np.int32))[0]
    return _shuffle_into_shards(dataset, labels, count_labels(labels), collaborative)


def partition_for_build(
    dataset: Dataset, plan: Plan, collaborative: Floats | None, groups: Ints
) -> tuple[Partition, Ints]:
    """Partition so that the shards together need at most `plan.max_root_count` roots.

    Args:
        groups: [items]. The items of a group share a shard if they fit. One with NONE joins its nearest neighbor.

    Returns:
        The partition, and each item's component in the neighbor graph.
    """
    labels, external_labels = _route_items(dataset, plan.seed, collaborative, groups)
    components: Ints = np.arange(len(dataset), dtype=np.int32)
    if (is_query := groups == NONE).mean() > _MAX_UNGROUPED_FRACTION:
        database = _shuffle_into_shards(dataset, labels, count_labels(labels), collaborative)
        external = _shuffle_into_shards(dataset, external_labels, count_labels(labels), collaborative)
        components = find_components(dataset.executor, plan.seed, database, external, is_query)
        del database, external
        groups = extend_groups(groups, components)
        _colocate_groups(labels, groups, plan.create_rng())
        labels = _split_oversized(labels, groups, dataset.shard_items)
    sizes = np.bincount(labels)
    if (-(-sizes // min(plan.root_capacity, len(dataset)))).sum() > plan.max_root_count:
        # In a nearly full index, only the last shard may have a root that is not full.
        ends = np.cumsum(sizes)[:-1] // plan.root_capacity * plan.root_capacity
        for shard, rows in enumerate(np.split(argsort_labels(labels), np.unique(ends[ends > 0]))):
            labels[rows] = shard
    return _shuffle_into_shards(dataset, labels, count_labels(labels), collaborative), components


def _route_items(dataset: Dataset, seed: int, collaborative: Floats | None, groups: Ints) -> tuple[Ints, Ints]:
    """Return each item's shard, and for an item without a group the nearest other shard or NONE."""
    max_size = dataset.shard_items
    external_labels = np.full(len(dataset), NONE, np.int32)
    if len(dataset) <= max_size:
        return np.zeros(len(dataset), np.int32), external_labels
    rng = np.random.default_rng(seed)
    nearest_regions, adjacency = _find_regions(dataset, rng, collaborative)
    regions = nearest_regions[0].copy()
    _colocate_groups(regions, groups, rng)
    bins = _pack_regions(np.bincount(regions, minlength=len(adjacency)), adjacency, int(_FILL_FRACTION * max_size))
    labels = _split_oversized(bins[regions], groups, max_size)
    # An oversized bin has become several shards, any of which can represent it.
    bin_labels = np.full(count_labels(bins), NONE, np.int32)
    bin_labels[bins[regions]] = labels
    for candidates in nearest_regions[::-1]:
        other_labels = bin_labels[bins][candidates]
        np.copyto(external_labels, other_labels, where=(other_labels != labels) & (groups == NONE))
    # A shard that borders on all others must still fit in memory with its external queries.
    for shard in np.flatnonzero(np.bincount(external_labels - NONE)[1:] > 2 * max_size):
        external_labels[np.flatnonzero(external_labels == shard)[2 * max_size :]] = NONE
    return labels, external_labels


def _find_regions(dataset: Dataset, rng: np.random.Generator, collaborative: Floats | None) -> tuple[Ints, Ints]:
    """Return the nearest regions [rank, items], and [regions, regions]: the sampled items between each pair."""
    count = int(np.clip(_REGIONS_PER_SHARD * len(dataset) // dataset.shard_items, _MIN_REGIONS, _MAX_REGIONS))
    sample_size = max(dataset.shard_items // 4, count * _MIN_SAMPLES_PER_REGION)
    sample_size = min(sample_size, count * _SAMPLES_PER_REGION, len(dataset))
    seeds = rng.choice(sample_size, min(count, -(-sample_size // _MIN_SAMPLES_PER_REGION)), replace=False)
    sample = dataset.sample_vectors(rng.choice(len(dataset), sample_size, replace=False), collaborative)
    ((centroids, adjacency),) = dataset.executor.map(_fit_regions, [sample], [seeds])
    regions = np.empty((_NEAREST_REGIONS, len(dataset)), np.int16)
    for chunk, nearest in zip(
        dataset.chunks, dataset.map_chunks(partial(_route_part, centroids), collaborative), strict=True
    ):
        regions[:, chunk.rows] = nearest.T
    return regions, adjacency


def _fit_regions(store: StoreArray, sample: list[StoredArray], seeds: Ints) -> tuple[StoredArray, Ints]:
    vectors = load_concatenated(sample)
    centroids = fit_kmeans(vectors, vectors[seeds], _KMEANS_ITERATIONS)
    adjacency = np.zeros((len(centroids), len(centroids)), np.int32)
    np.add.at(adjacency, tuple(find_nearest_centroids(Points.from_array(vectors), centroids, 2).T), 1)
    return store(centroids), adjacency + adjacency.T


def _route_part(centroids: StoredArray, _: StoreArray, vectors: StoredArray, collaborative: Floats | None) -> Ints:
    points = make_points(vectors[:], collaborative)
    return find_nearest_centroids(points, centroids[:], _NEAREST_REGIONS).astype(np.int16)


def _colocate_groups(labels: Ints, groups: Ints, rng: np.random.Generator) -> None:
    """Give the items of each group their most frequent label, in place."""
    # The extra last entry is for the group NONE.
    any_label = np.zeros(count_labels(groups) + 1, labels.dtype)
    any_label[groups] = labels
    is_split = np.zeros(len(any_label), np.bool_)
    is_split[groups[any_label[groups] != labels]] = True
    is_split[NONE] = False
    rows = np.flatnonzero(is_split[groups])
    # Ties are broken at random, or the first shards would win them all and overflow.
    weights = 1 + 1e-3 * rng.random(len(rows), np.float32)
    labels[rows] = find_majority(groups[rows], labels[rows], weights)[groups[rows]]


def _pack_regions(sizes: Ints, adjacency: Ints, max_size: int) -> Ints:
    """Return each region's bin, by average linkage on `adjacency` under the constraint `max_size`."""
    bins = np.arange(len(sizes))
    totals = np.maximum(sizes, 1).astype(float)
    links = adjacency + 1e-3
    scores = np.where(totals[:, None] + totals <= max_size, links / np.outer(totals, totals), 0)
    np.fill_diagonal(scores, 0)
    while scores[pair := divmod(int(scores.argmax()), len(totals))]:
        target, source = pair
        bins[bins == source] = target
        totals[target] += totals[source]
        totals[source] = np.inf
        links[target] = links[:, target] = links[target] + links[source]
        fits = totals[target] + totals <= max_size
        scores[target] = scores[:, target] = np.where(fits, links[target] / (totals[target] * totals), 0)
        scores[source] = scores[:, source] = scores[target, target] = 0
    return encode_labels(bins).astype(np.int32)


def _split_oversized(labels: Ints, groups: Ints, max_size: int) -> Ints:
    """Return dense labels. Only duplicates or large groups overfill a shard, so the split ignores the vectors."""
    sizes = np.bincount(labels)
    next_label = len(sizes)
    for shard in np.flatnonzero(sizes > max_size):
        rows = np.flatnonzero(labels == shard)
        for chunk in split_into_chunks(rows[argsort_labels(groups[rows])], max_size)[1:]:
            labels[chunk] = next_label
            next_label += 1
    return encode_labels(labels).astype(np.int32)


def _shuffle_into_shards(dataset: Dataset, labels: Ints, shard_count: int, collaborative: Floats | None) -> Partition:
    """Store each chunk sorted by `labels`, so that a shard is one range of each. Items with NONE are omitted."""
    ranges: list[list[tuple[StoredArray, slice]]] = [[] for _ in range(shard_count)]
    row_lists: list[list[Ints]] = [[np.zeros(0, np.int32)] for _ in range(shard_count)]
    is_sorted = len(dataset.chunks) == 1 and not labels.any()
    arrays = [dataset.chunks[0].vectors] if is_sorted else dataset.map_chunks(_sort_part, labels)
    for chunk, stored in zip(dataset.chunks, arrays, strict=True):
        offset = 0
        for shard, indices in enumerate(group_rows(labels[chunk.rows] - NONE)[1:]):
            if len(indices):
                ranges[shard].append((stored, slice(offset, offset := offset + len(indices))))
                row_lists[shard].append(chunk.rows[indices])
    rows = list(map(np.concatenate, row_lists))
    shared = [None if collaborative is None else dataset.executor.share_array(collaborative[own]) for own in rows]
    return Partition(list(map(Shard, ranges, shared, strict=True)), rows)


def _sort_part(store: StoreArray, vectors: StoredArray, labels: Ints) -> StoredArray:
    return store(_PermutedVectors(vectors, argsort_labels(labels)[np.count_nonzero(labels == NONE) :]))


@dataclass(frozen=True)
class _PermutedVectors:
    """A lazy `vectors[order]` of at most two bytes a value. An executor that stores by reference never copies it."""

    vectors: StoredArray
    order: Ints

    def __getitem__(self, rows: slice) -> Matrix:
        vectors = self.vectors[:].take(self.order[rows], axis=0)
        return vectors if vectors.itemsize <= 2 else normalize_to_float16(vectors)
