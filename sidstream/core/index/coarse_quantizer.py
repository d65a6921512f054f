"""The coarse quantizer of the IVF index: an HNSW graph that finds the lists whose centroids are nearest to a query."""

from dataclasses import dataclass

import hnswlib
import numpy as np

from sidstream.core.arrays import Floats, Ints, ensure_capacity, normalize_rows
from sidstream.core.cluster.pca import fit_principal_axes
from sidstream.core.groups import NONE
lazy from sidstream.core.blas import limit_blas_threads

# The graph only shortlists inverted lists, which the principal components do nearly as well as all dimensions.
_GRAPH_DIMENSION = 128
# The axes and the graph are rebuilt once the centroids have grown by this factor, so that they follow a drift.
_REBUILD_GROWTH = 1.2


@dataclass(frozen=True)
class HnswOptions:
    """The parameters of the hnswlib graph."""

    m: int = 32
    ef_construction: int = 100
    # The beam width of a search. All its results are probed, so this is also the IVF index's `nprobe`.
    ef: int = 36


class CoarseQuantizer:
    """Unit `centroids` [lists, dimension], with consecutive list ids from 0. There is at least one."""

    def __init__(self, centroids: Floats, options: HnswOptions) -> None:
        self.centroids = centroids
        self._count = len(centroids)
        self._options = options
        self._build_graph()

    def set_centroids(self, list_ids: Ints, centroids: Floats) -> None:
        """Add or replace the `centroids` [lists, dimension] of `list_ids` [lists]."""
        self._count = max(self._count, int(list_ids.max()) + 1)
        self.centroids = ensure_capacity(self.centroids, self._count)
        self.centroids[list_ids] = centroids
        if self._count > self._graph.get_max_elements():
            self._build_graph()
        else:
            self._add_to_graph(list_ids)

    def search(self, queries: Floats) -> tuple[Ints, Floats]:
        """Return the nearest lists of unit `queries` [queries, dimension], and their centroids' cosine distances.

        Both are [queries, min(ef, lists)], nearest first. Unreachable lists leave a padding of NONE and infinity.
        """
        shape = len(queries), min(self._options.ef, self._count)
        list_ids = np.full(shape, NONE, np.int32)
        distances = np.full(shape, np.inf, np.float32)
        self._search_graph(self._project_vectors(queries), list_ids, distances)
        return list_ids, distances

    def _search_graph(self, queries: Floats, list_ids: Ints, distances: Floats) -> None:
        nprobe = list_ids.shape[1]
        try:
            list_ids[:], distances[:] = self._graph.knn_query(queries, nprobe, num_threads=1)
        except RuntimeError:
            # hnswlib fails the whole batch if one query reaches fewer than `nprobe` centroids. Each reaches one.
            if nprobe == 1:
                raise
            nprobe = nprobe * 3 // 4
            self._search_graph(queries, list_ids[:, :nprobe], distances[:, :nprobe])

    def _build_graph(self) -> None:
        centroids = self.centroids[: self._count]
        self._axes = None
        if centroids.shape[1] > _GRAPH_DIMENSION and len(centroids) > 2 * _GRAPH_DIMENSION:
            with limit_blas_threads():
                self._axes = fit_principal_axes(centroids, _GRAPH_DIMENSION)
        self._graph = hnswlib.Index("ip", centroids.shape[1] if self._axes is None else _GRAPH_DIMENSION)
        self._graph.init_index(int(_REBUILD_GROWTH * self._count), self._options.m, self._options.ef_construction)
        self._graph.set_ef(self._options.ef)
        # Consecutive lists are similar, and a graph that is built region by region has few long edges.
        self._add_to_graph(np.random.default_rng(0).permutation(self._count))

    def _add_to_graph(self, list_ids: Ints) -> None:
        # With more than one thread, the graph would depend on their timing.
        self._graph.add_items(normalize_rows(self._project_vectors(self.centroids[list_ids])), list_ids, num_threads=1)

    def _project_vectors(self, vectors: Floats) -> Floats:
        return vectors if self._axes is None else vectors @ self._axes
