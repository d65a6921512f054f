"""Collaborative embeddings: a second vector for each item, from interactions, that a build clusters by."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix
from sidstream.core.blas import limit_blas_threads
from sidstream.core.build.dataset import Dataset, Shard, make_points
from sidstream.core.build.executor import StoreArray, StoredArray, load_concatenated
from sidstream.core.build.partition import partition_dataset
from sidstream.core.cluster.blocks import partition_into_blocks
from sidstream.core.cluster.distances import DistanceComputer
from sidstream.core.cluster.knn import Neighbors, merge_neighbors, search_flat, search_knn
from sidstream.core.cluster.pca import fit_principal_axes
from sidstream.core.cluster.points import CHUNK_ROWS, split_into_chunks
from sidstream.core.collaborative.cooccurrence import Cooccurrence
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.threads import map_parallel
from sidstream.errors import InvalidInput

# The norm of a collaborative embedding, beside content of norm 1.
DEFAULT_WEIGHT = 0.8
_DIMENSION = 64
_PCA_SAMPLE_SIZE = 32_768
# The co-occurrence degree, of about two interactions, from which an item needs no imputation.
_FULL_CONFIDENCE_DEGREE = 4
_IMPUTATION_NEIGHBORS = 8
# For up to this many cold items, an exhaustive search is faster than partitioning the catalog.
_MAX_EXHAUSTIVE_QUERIES = 128


@dataclass(frozen=True)
class CollaborativeEmbeddings:
    """The per-item features that a build derives from interactions.

    Attributes:
        vectors: [items, columns], scaled by the weight.
        interaction_counts: [items].
        confidence: [items], from 0 to 1: the fraction of the embedding that is not imputed.
    """

    vectors: Floats
    interaction_counts: Floats
    confidence: Floats

    @classmethod
    @limit_blas_threads()
    def from_interactions(
        cls, vectors: Matrix | Dataset, interactions: Interactions, weight: float = DEFAULT_WEIGHT
    ) -> CollaborativeEmbeddings:
        """Diffuse the principal components of `vectors` [items, dimension] over the co-occurrence graph.

        Raises:
            InvalidInput: if there is no interaction, or one names no row of `vectors`.
        """
        rows = interactions.items
        if not len(rows) or not 0 <= rows.min() <= rows.max() < len(vectors):
            raise InvalidInput(f"expected at least one interaction, and only rows from 0 to {len(vectors) - 1}")
        dataset = Dataset.from_array(vectors)
        embeddings = _project_content(dataset)
        matrix = Cooccurrence(interactions, len(dataset))
        matrix.diffuse_vectors(embeddings)
        confidence = np.minimum(matrix.degrees / _FULL_CONFIDENCE_DEGREE, 1)
        embeddings *= (weight * confidence / np.maximum(np.sqrt(np.vecdot(embeddings, embeddings)), 1e-20))[:, None]
        _impute_cold_items(dataset, embeddings, confidence)
        return cls(embeddings, matrix.interaction_counts, confidence)


def _project_content(dataset: Dataset) -> Floats:
    """Return the principal components [items, columns], which start the diffusion better than random numbers."""
    sample = dataset.sample_vectors(np.arange(0, len(dataset), -(-len(dataset) // _PCA_SAMPLE_SIZE)))
    ((mean, axes),) = dataset.executor.map(_fit_pca, [sample])
    components = np.empty((len(dataset), axes.shape[1]), np.float32)
    for chunk, projected in zip(dataset.chunks, dataset.map_chunks(partial(_project_chunk, mean, axes)), strict=True):
        components[chunk.rows] = projected
    return components


def _fit_pca(_: StoreArray, sample: list[StoredArray]) -> tuple[Floats, Floats]:
    vectors = load_concatenated(sample)
    mean: Floats = vectors.mean(axis=0, dtype=np.float32)
    vectors -= mean
    return mean, fit_principal_axes(vectors, _DIMENSION)


def _project_chunk(mean: Floats, axes: Floats, _: StoreArray, vectors: StoredArray) -> Floats:
    return make_points(vectors[:]).map_chunks(lambda chunk: np.subtract(chunk, mean, out=chunk) @ axes)


def _impute_cold_items(dataset: Dataset, embeddings: Floats, confidence: Floats) -> None:
    """Impute `embeddings` in place, where `confidence < 1`, from the nearest content neighbors.

    With zero embeddings, cold items would be nearer to each other than to any item that has interactions.
    """
    cold_rows = np.concatenate([chunk.rows[confidence[chunk.rows] < 1] for chunk in dataset.chunks])
    if len(cold_rows) > _MAX_EXHAUSTIVE_QUERIES:
        partition = partition_dataset(dataset)
        columns = partition.split_rows(embeddings), partition.split_rows(confidence)
        for rows, imputed in zip(
            partition.rows, dataset.executor.map(_impute_shard, partition.shards, *columns), strict=True
        ):
            embeddings[rows] = imputed
    elif len(cold_rows):
        (queries,) = dataset.executor.map(_load_queries, [dataset.sample_vectors(cold_rows)])
        results = dataset.map_chunks(partial(_search_chunk, queries, cold_rows), np.arange(len(dataset)))
        ids, distances = map(np.hstack, zip(*results, strict=True))
        neighbors = merge_neighbors(ids, distances, _IMPUTATION_NEIGHBORS)
        embeddings[cold_rows] += _average_neighbors(embeddings, neighbors, confidence[cold_rows])


def _load_queries(_: StoreArray, sample: list[StoredArray]) -> Floats:
    return load_concatenated(sample)


def _search_chunk(queries: Floats, query_rows: Ints, _: StoreArray, vectors: StoredArray, rows: Ints) -> Neighbors:
    """Search one chunk exhaustively. The ids of the result, `query_rows` and `rows` are rows of the dataset."""
    points = make_points(vectors[:])
    indices = np.zeros(rows.max() + 1, np.int32)
    indices[rows] = np.arange(len(rows))
    blocks = split_into_chunks(rows, 8 * CHUNK_ROWS)
    computer = DistanceComputer.from_array(queries)
    return search_knn(
        computer,
        lambda ids: points.take(indices[ids]),
        blocks,
        _IMPUTATION_NEIGHBORS,
        excluded_ids=query_rows,
    )


def _impute_shard(_: StoreArray, shard: Shard, embeddings: Floats, confidence: Floats) -> Floats:
    """Return `embeddings`, imputed from the neighbors within each block."""
    points = shard.load_points()

    def impute_block(rows: Ints) -> None:
        cold = np.flatnonzero(confidence[rows] < 1)
        if len(cold) and len(rows) > 1 and confidence[rows].any():
            vectors = points.take(rows)
            queries = DistanceComputer.from_array(vectors[cold], exact=True)
            neighbors = search_flat(queries, vectors, _IMPUTATION_NEIGHBORS, excluded_ids=cold)
            embeddings[rows[cold]] += _average_neighbors(embeddings[rows], neighbors, confidence[rows[cold]])

    map_parallel(impute_block, partition_into_blocks(points, np.random.default_rng(0)))
    return embeddings


def _average_neighbors(embeddings: Floats, neighbors: Neighbors, confidence: Floats) -> Floats:
    """Return the weighted mean of the neighbors' `embeddings`, times `1 - confidence`. Padding has weight zero."""
    # Inverse distances, since embedding models differ in the cosine that means "near".
    weights = np.maximum(neighbors.distances, 2e-6) ** -2
    weights *= (1 - confidence[:, None]) / np.maximum(weights.sum(axis=1, keepdims=True), 1e-20)
    return np.einsum("ij,ijk->ik", weights, embeddings[neighbors.ids])
