"""The silhouette scores for the quality gate of a compaction, computed by tasks that each read one shard."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.blas import limit_blas_threads
from sidstream.core.build.dataset import Dataset, Shard
from sidstream.core.build.executor import StoreArray, StoredArray, load_concatenated
from sidstream.core.build.partition import partition_dataset
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.knn import search_knn
from sidstream.core.cluster.points import Points, split_into_chunks
from sidstream.core.cluster.silhouette import compute_intra_cluster_similarity, compute_silhouette_scores
from sidstream.core.groups import NONE
from sidstream.quality.metrics import sample_rows

SAMPLE_SIZE = 4000
_BLOCK_SIZE = 2048
# A mean is padded to norm 1 in this many more dimensions, so that none of them is larger than the others.
_PADDING = 4


class _PartialClusters(NamedTuple):
    """One shard's parts of the clusters that span shards, by ascending label."""

    labels: Ints
    sizes: Floats
    means: StoredArray


@limit_blas_threads()
def compute_gate_silhouettes(
    dataset: Dataset, labelings: Sequence[Ints], collaborative: Floats | None = None
) -> list[float]:
    """Return `compute_silhouette` of the content and any `collaborative` embeddings, for each of `labelings`.

    Each labeling is dense, [items]. The nearest other cluster may be found in int8, and is then measured exactly.
    """
    executor = dataset.executor
    partition = dataset.partition or partition_dataset(dataset, collaborative)
    is_sampled = np.zeros(len(dataset), np.bool_)
    is_sampled[sample_rows(len(dataset), SAMPLE_SIZE, 0)] = True
    queries = list(executor.map(_take_queries, partition.shards, map(np.flatnonzero, partition.split_rows(is_sampled))))
    query_rows = np.concatenate([rows[is_sampled[rows]] for rows in partition.rows])
    query_labels = [labels[query_rows] for labels in labelings]
    sizes = [np.bincount(labels).astype(np.int32) for labels in labelings]
    shard_labelings = (
        [(labels[rows], counts[labels[rows]]) for labels, counts in zip(labelings, sizes, strict=True)]
        for rows in partition.rows
    )
    results = executor.map(partial(_score_shard, queries, query_labels), partition.shards, shard_labelings)
    scores = []
    for labels, counts, by_shard in zip(query_labels, sizes, zip(*results, strict=True), strict=True):
        batches = _batch_by_label([clusters for _, clusters in by_shard], dataset.shard_items // 4)
        spanning = executor.map(partial(_score_spanning_clusters, queries, labels), batches)
        to_own_mean, to_other = np.max([*(similarities for similarities, _ in by_shard), *spanning], axis=0)
        is_scored = (counts[labels] > 1) & np.isfinite(to_other)
        to_own_cluster = compute_intra_cluster_similarity(to_own_mean[is_scored], counts[labels[is_scored]])
        scores.append(float(compute_silhouette_scores(to_own_cluster, to_other[is_scored]).sum() / len(labels)))
    return scores


def _take_queries(store: StoreArray, shard: Shard, indices: Ints) -> StoredArray:
    return store(shard.take_vectors(indices))


def _score_shard(
    queries: list[StoredArray],
    query_labels: list[Ints],
    store: StoreArray,
    shard: Shard,
    labelings: list[tuple[Ints, Ints]],
) -> list[tuple[Floats, _PartialClusters]]:
    """Each of `labelings` has the items' labels, and the sizes of their clusters in all shards together."""
    items = shard.load_points()
    results = []
    for own_labels, (labels, sizes) in zip(query_labels, labelings, strict=True):
        cluster_labels, first_rows, clusters = np.unique(labels, return_index=True, return_inverse=True)
        means = items.compute_centroids(clusters)
        complete = np.flatnonzero(means.weights == sizes[first_rows])
        spanning = np.flatnonzero(means.weights < sizes[first_rows])
        similarities = _compute_similarities(queries, own_labels, cluster_labels[complete], means.select_rows(complete))
        partial_clusters = _PartialClusters(
            cluster_labels[spanning], means.weights[spanning], store(means.take(spanning))
        )
        results.append((similarities, partial_clusters))
    return results


def _batch_by_label(shards: list[_PartialClusters], batch_size: int) -> list[list[tuple[_PartialClusters, slice]]]:
    """Return batches of about `batch_size` parts, each with all parts of its clusters, and their range of `means`."""
    labels = np.sort(np.concatenate([shard.labels for shard in shards]))
    first_labels = np.unique(labels[:: max(batch_size, 1)])
    batches: list[list[tuple[_PartialClusters, slice]]] = [[] for _ in first_labels]
    for shard in shards:
        starts = [*np.searchsorted(shard.labels, first_labels).tolist(), len(shard.labels)]
        for batch, rows in zip(batches, map(slice, starts, starts[1:], strict=False), strict=True):
            batch.append((_PartialClusters(shard.labels[rows], shard.sizes[rows], shard.means), rows))
    return batches


def _score_spanning_clusters(
    queries: list[StoredArray], query_labels: Ints, _: StoreArray, batch: list[tuple[_PartialClusters, slice]]
) -> Floats:
    labels, clusters = np.unique(np.concatenate([part.labels for part, _ in batch]), return_inverse=True)
    means = np.concatenate([part.means[rows] for part, rows in batch])
    parts = Points.from_array(means, np.concatenate([part.sizes for part, _ in batch]))
    return _compute_similarities(queries, query_labels, labels, parts.compute_centroids(clusters))


def _compute_similarities(stored_queries: list[StoredArray], query_labels: Ints, labels: Ints, means: Points) -> Floats:
    """Return [2, queries]: the similarity to the query's own mean, and to the nearest other; -inf if there is none.

    `labels` are those of `means`, ascending.
    """

    def get_padded_means(rows: Ints) -> Floats:
        # Among vectors of one norm, the nearest has the largest inner product.
        vectors = means.take(rows)
        padding = np.sqrt(np.maximum(1 - np.vecdot(vectors, vectors), 0) / _PADDING)
        return np.column_stack([vectors, *[padding] * _PADDING])

    queries = load_concatenated(stored_queries)
    own = np.where(np.isin(query_labels, labels), np.searchsorted(labels, query_labels), NONE)
    computer = DistanceComputer.from_array(np.pad(queries, [(0, 0), (0, _PADDING)]))
    blocks = split_into_chunks(np.arange(len(labels)), _BLOCK_SIZE)
    other = search_knn(computer, get_padded_means, blocks, 1, excluded_ids=own).ids[:, 0]
    result = np.full((2, len(queries)), -np.inf, np.float32)
    for similarities, rows in zip(result, (own, other), strict=True):
        similarities[rows != NONE] = np.vecdot(queries[rows != NONE], means.take(rows[rows != NONE]))
    return result
