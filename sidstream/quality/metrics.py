"""Cluster quality metrics of SIDs at each depth. They need no recommender."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sidstream.core.arrays import Codes, Floats, Ints, Mask, Matrix, normalize_rows
from sidstream.core.blas import limit_blas_threads
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.knn import search_knn
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.cluster.silhouette import compute_intra_cluster_similarity, compute_silhouette_scores
from sidstream.errors import InvalidInput
from sidstream.quality.interactions import validate_held_out

DEFAULT_SAMPLE_SIZE = 2000
NEIGHBOR_COUNT = 10
# Rows or clusters per chunk. It bounds memory, whatever the size of the catalog.
_CHUNK_SIZE = 4096


@dataclass(frozen=True)
class DepthQuality:
    """Metrics of the clusters of items that share their first `depth` codes. None means not measurable."""

    depth: int
    clusters: int
    items_per_id: float
    largest_cluster: int
    # Of the code at this depth alone, whatever comes before it.
    codes_used: int
    codebook_use: float | None
    entropy_bits: float
    # Distinct categories in a cluster, averaged over clusters.
    categories_per_cluster: float | None
    silhouette: float | None
    # From an item to the other members of its cluster, averaged over the items that have any.
    cosine_similarity: float | None
    # The fraction of an item's 10 nearest neighbors that are in its cluster.
    neighbours_kept: float | None


def encode_prefixes(sids: Ints, depth: int) -> Ints:
    """Return dense labels [items] for the first `depth` codes of `sids` [items, levels], in sorted order."""
    sids = _validate_sids(sids)
    if not 0 <= depth <= sids.shape[1]:
        raise InvalidInput(f"depth must be from 0 to {sids.shape[1]}, not {depth}")
    return encode_labels(sids[:, :depth])


def append_unique_code(codes: Ints, held_out: Mask | None = None) -> Codes:
    """Append a column that enumerates the rows with equal `codes`. The `held_out` rows come last."""
    labels = encode_prefixes(codes, codes.shape[1])
    order = np.lexsort((validate_held_out(len(codes), held_out), labels))
    counts = np.empty(len(codes), dtype=np.int32)
    counts[order] = np.arange(len(codes)) - np.searchsorted(labels[order], labels[order])
    return np.column_stack([codes, counts]).astype(np.int32)


def compute_silhouette(vectors: Matrix, labels: Ints, sample: int = DEFAULT_SAMPLE_SIZE, seed: int = 0) -> float:
    """Return the mean cosine silhouette of `sample` items, each scored exactly against every cluster.

    A singleton scores 0, as does a labeling with fewer than two clusters. The sample depends only on `seed` and the
    item count, so two labelings are compared on the same items.
    """
    _check_rows("labels", labels, len(vectors))
    return _compute_cohesion(vectors, encode_labels(np.asarray(labels)), sample_rows(len(vectors), sample, seed))[0]


def compute_churn(old_sids: Ints, new_sids: Ints, weights: Floats | None = None) -> list[float]:
    """Return, for each depth, the fraction of rows whose prefix changed, weighted by any `weights` [items]."""
    if np.shape(old_sids) != np.shape(new_sids):
        raise InvalidInput(f"cannot compare SIDs of shapes {np.shape(old_sids)} and {np.shape(new_sids)}")
    changed = np.logical_or.accumulate(_validate_sids(old_sids) != _validate_sids(new_sids), axis=1)
    if weights is not None:
        return [float(weights[column].sum(dtype=float) / (weights.sum(dtype=float) or 1)) for column in changed.T]
    return [int(count) / max(len(changed), 1) for count in changed.sum(axis=0)]


def evaluate(
    vectors: Matrix | None,
    sids: Ints,
    codebook_sizes: Sequence[int] | None = None,
    categories: Sequence[str] | Matrix | None = None,
    sample: int = DEFAULT_SAMPLE_SIZE,
    seed: int = 0,
) -> list[DepthQuality]:
    """Return the metrics for each depth of `sids`.

    Args:
        vectors: [items, dimension]. Without them, the similarity metrics are None.
        sids: [items, levels], not necessarily unique.
        categories: [items], the category of each item.
        sample: the number of items from which the similarity metrics are estimated.

    Raises:
        InvalidInput: if `sids` is empty, a code is out of range, or the lengths of the arguments differ.
    """
    sids = _validate_sids(sids)
    if not sids.size:
        raise InvalidInput("there are no SIDs to evaluate")
    if codebook_sizes is not None:
        _check_range(sids, codebook_sizes)
    rows = sample_rows(len(sids), sample, seed)
    category_labels = neighbors = None
    if categories is not None:
        _check_rows("categories", categories, len(sids))
        # NumPy would pad every name to the longest one.
        category_ids: dict[object, int] = {}
        category_labels = np.array([category_ids.setdefault(name, len(category_ids)) for name in categories])
    if vectors is not None:
        _check_rows("vectors", vectors, len(sids))
        neighbors = _find_nearest_neighbors(vectors, rows)

    results = []
    for level in range(sids.shape[1]):
        labels = encode_prefixes(sids, level + 1)
        sizes = np.bincount(labels)
        code_fractions = np.unique(sids[:, level], return_counts=True)[1] / len(sids)
        score = similarity = neighbor_recall = categories_per_cluster = None
        if vectors is not None:
            score, similarity = _compute_cohesion(vectors, labels, rows)
        if neighbors is not None and neighbors.size:
            neighbor_recall = float(np.mean(labels[neighbors] == labels[rows, None]))
        if category_labels is not None:
            pairs = encode_labels(np.column_stack([labels, category_labels]))
            categories_per_cluster = (int(pairs.max()) + 1) / len(sizes)
        results.append(
            DepthQuality(
                depth=level + 1,
                clusters=len(sizes),
                items_per_id=len(sids) / len(sizes),
                largest_cluster=int(sizes.max()),
                codes_used=len(code_fractions),
                codebook_use=None if codebook_sizes is None else len(code_fractions) / codebook_sizes[level],
                entropy_bits=float(code_fractions @ np.log2(1 / code_fractions)),
                categories_per_cluster=categories_per_cluster,
                silhouette=score,
                cosine_similarity=similarity,
                neighbours_kept=neighbor_recall,
            )
        )
    return results


def _compute_cohesion(vectors: Matrix, labels: Ints, rows: Ints) -> tuple[float, float | None]:
    """Return the silhouette of `rows`, and their mean cosine similarity to the rest of their clusters."""
    sizes = np.bincount(labels)
    scored = rows[sizes[labels[rows]] > 1]
    if not len(scored):
        return 0.0, None
    queries = normalize_rows(vectors[scored])
    own_labels = labels[scored]
    to_own_mean = np.zeros(len(scored))
    to_nearest_other = np.full(len(scored), -np.inf)
    for start, means in _iter_cluster_means(vectors, labels, sizes):
        for chunk in _iter_chunks(0, len(scored)):
            similarity = queries[chunk] @ means.T
            columns = own_labels[chunk] - start
            in_chunk = np.flatnonzero((columns >= 0) & (columns < len(means)))
            to_own_mean[chunk][in_chunk] = similarity[in_chunk, columns[in_chunk]]
            similarity[in_chunk, columns[in_chunk]] = -np.inf
            np.maximum(to_nearest_other[chunk], similarity.max(axis=1), out=to_nearest_other[chunk])
    to_own_cluster = compute_intra_cluster_similarity(to_own_mean, sizes[own_labels])
    if len(sizes) < 2:
        return 0.0, float(to_own_cluster.mean())
    return float(compute_silhouette_scores(to_own_cluster, to_nearest_other).sum() / len(rows)), float(
        to_own_cluster.mean()
    )


def _iter_cluster_means(vectors: Matrix, labels: Ints, sizes: Ints) -> Iterator[tuple[int, Floats]]:
    """Yield, for each chunk of clusters, its first label and the means of their unit vectors."""
    order = np.argsort(labels, kind="stable")
    starts = np.concatenate([[0], np.cumsum(sizes)])
    for clusters in _iter_chunks(0, len(sizes)):
        sums: NDArray[np.float64] = np.zeros((clusters.stop - clusters.start, vectors.shape[1]))
        for chunk in _iter_chunks(starts[clusters.start], starts[clusters.stop]):
            members = order[chunk]
            offsets = labels[members] - clusters.start
            entries = (np.ones(len(members)), (offsets - offsets[0], np.arange(len(members))))
            sums[offsets[0] : offsets[-1] + 1] += sparse.csr_array(entries) @ normalize_rows(vectors[members])
        yield clusters.start, (sums / sizes[clusters, None]).astype(np.float32)


def _find_nearest_neighbors(vectors: Matrix, rows: Ints) -> Ints:
    """Return the exact nearest neighbors of each of `rows`: [rows, at most NEIGHBOR_COUNT]."""
    queries = DistanceComputer.from_array(normalize_rows(vectors[rows]), exact=True)
    blocks = np.split(np.arange(len(vectors)), range(_CHUNK_SIZE, len(vectors), _CHUNK_SIZE))
    k = min(NEIGHBOR_COUNT, len(vectors) - 1)
    with limit_blas_threads():
        return search_knn(queries, lambda ids: normalize_rows(vectors[ids]), blocks, k, excluded_ids=rows).ids


def sample_rows(item_count: int, sample: int, seed: int) -> Ints:
    if sample < 1:
        raise InvalidInput(f"sample must be at least 1, not {sample}")
    if item_count <= sample:
        return np.arange(item_count)
    return np.sort(np.random.default_rng(seed).choice(item_count, sample, replace=False))


def _iter_chunks(start: int, stop: int) -> Iterator[slice]:
    return (slice(start, min(start + _CHUNK_SIZE, stop)) for start in range(start, stop, _CHUNK_SIZE))


def _validate_sids(sids: Ints) -> Ints:
    sids = np.asarray(sids)
    if sids.ndim != 2 or sids.dtype.kind not in "iu":
        raise InvalidInput(f"SIDs must be integers, [items, levels], not {sids.dtype} of shape {sids.shape}")
    if sids.size and sids.min() < 0:
        raise InvalidInput(f"codes cannot be negative: {sids.min()}")
    return sids


def _check_rows(name: str, values: Sequence[object] | Matrix, expected: int) -> None:
    if len(values) != expected:
        raise InvalidInput(f"there are {len(values)} {name} for {expected} items")


def _check_range(sids: Ints, codebook_sizes: Sequence[int]) -> None:
    if len(codebook_sizes) != sids.shape[1]:
        raise InvalidInput(f"there are {len(codebook_sizes)} codebook sizes for {sids.shape[1]} levels")
    for level, (code, size) in enumerate(zip(sids.max(axis=0), codebook_sizes, strict=True), start=1):
        if code >= size:
            raise InvalidInput(f"code {code} at level {level} does not fit a codebook of {size}")
