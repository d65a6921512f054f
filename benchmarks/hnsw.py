"""A baseline for the daemon: a bare hnswlib graph of all items, in memory, on all cores."""

import time

import hnswlib
import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix, normalize_rows

_BATCH_SIZE = 1000


class HnswBaseline:
    def __init__(self, vectors: Matrix, spare_capacity: int = 0) -> None:
        self._index = hnswlib.Index("ip", vectors.shape[1])
        self._index.init_index(len(vectors) + spare_capacity, M=16, ef_construction=100)
        self._index.set_ef(64)
        self.build_seconds = 0.0
        for start in range(0, len(vectors), 100_000):
            chunk = normalize_rows(vectors[start : start + 100_000])
            start_time = time.perf_counter()
            self._index.add_items(chunk)
            self.build_seconds += time.perf_counter() - start_time

    def stream_vectors(self, vectors: Floats) -> tuple[float, Ints]:
        """Query, then insert, each batch. Return items per second and each vector's nearest neighbor."""
        neighbor_rows = []
        start_time = time.perf_counter()
        for start in range(0, len(vectors), _BATCH_SIZE):
            batch = vectors[start : start + _BATCH_SIZE]
            neighbor_rows.append(self._index.knn_query(batch, k=1)[0][:, 0])
            self._index.add_items(batch)
        return len(vectors) / (time.perf_counter() - start_time), np.concatenate(neighbor_rows).astype(np.int64)
