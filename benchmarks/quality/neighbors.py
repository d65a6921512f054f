"""The k-NN edges that the daemon would publish for a trial's cold-start items."""

import numpy as np

from benchmarks.quality.protocols import KNOWN, get_stream_order
from sidstream.client.ranking.knn_edges import KnnEdges
from sidstream.core.arrays import Ints, Matrix
from sidstream.core.in_memory import iter_float16_chunks
from sidstream.core.index.coarse_quantizer import HnswOptions
from sidstream.core.index.ivf_index import IvfIndex
from sidstream.core.index.knn_edges import EDGES_PER_ITEM
from sidstream.core.index.vector_store import VectorStore


def compute_published_neighbors(vectors: Matrix, arrivals: Ints, seed: int) -> KnnEdges:
    stored = VectorStore(vectors.shape[1])
    for rows, chunk in iter_float16_chunks(vectors):
        stored.put(rows, chunk)
    known = np.flatnonzero(arrivals == KNOWN)
    cold_start_items = get_stream_order(arrivals, seed)[len(known) :]
    ivf_index = IvfIndex(stored, known, HnswOptions())
    neighbors, similarities = ivf_index.add(cold_start_items, EDGES_PER_ITEM, 1)
    return KnnEdges(cold_start_items, neighbors, similarities.clip(-1, 1))
