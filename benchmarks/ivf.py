"""The strongest known baseline for the daemon's search: a tuned faiss index, in memory, on all cores."""

import os
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix, normalize_rows

# faiss's OpenBLAS selects slow kernels on new processors, unless OPENBLAS_CORETYPE is set when it loads.
_KERNELS = {"OPENBLAS_CORETYPE": "SkylakeX"} if "avx512vl" in Path("/proc/cpuinfo").read_text() else {}
with patch.dict(os.environ, _KERNELS):
    import faiss

_BATCH_SIZE = 4000
_TRAINING_ROWS = 80_000
# A query finds itself, and may find later ones of its batch.
_K = 4


class IvfConfig(NamedTuple):
    factory: str
    # The values of nprobe to measure.
    probes: tuple[int, ...]
    # How many candidates are re-ranked in 8 bits.
    candidates: int


# The fastest index found for catalog200k's first 4,000 streamed items. With 60 probes it assigns 97% correctly.
TUNED = IvfConfig("PCAR192,IVF2048,PQ96x4fs,Refine(SQ8)", (60, 90, 130), 20)
# With all dimensions, and an HNSW coarse quantizer.
UNREDUCED = IvfConfig("IVF4096_HNSW32,PQ192x4fs,Refine(SQ8)", (128,), 16)


class IvfBaseline:
    """Inverted lists of 4-bit codes. The best candidates are re-ranked in 8 bits."""

    def __init__(self, vectors: Matrix, config: IvfConfig) -> None:
        self.config = config
        index = faiss.index_factory(vectors.shape[1], config.factory)
        rng = np.random.default_rng(0)
        sample = rng.choice(len(vectors), min(_TRAINING_ROWS, len(vectors)), replace=False)
        index.train(normalize_rows(vectors[sample]))
        for start in range(0, len(vectors), 100_000):
            index.add(normalize_rows(vectors[start : start + 100_000]))
        self._serialized = faiss.serialize_index(index)

    def stream_vectors(self, vectors: Floats, probes: int) -> tuple[float, Ints]:
        """Return items per second and each vector's nearest neighbor. Each call starts from the trained index.

        A batch is added first and then searched for, so that a query can find an earlier one of its batch.
        """
        index: Any = faiss.deserialize_index(self._serialized)
        lists = faiss.extract_index_ivf(index)
        lists.nprobe = probes
        coarse_quantizer = faiss.downcast_index(lists.quantizer)
        if isinstance(coarse_quantizer, faiss.IndexHNSW):
            coarse_quantizer.hnsw.efSearch = probes
        index.k_factor = self.config.candidates / _K
        # Preallocate. Reallocation is amortized in a long stream, but would distort a short one.
        refine_index: Any = faiss.downcast_index(index.refine_index)
        for size in (index.ntotal + len(vectors), index.ntotal):
            refine_index.codes.resize(size * index.d)
        neighbor_rows = []
        start_time = time.perf_counter()
        for start in range(0, len(vectors), _BATCH_SIZE):
            batch = vectors[start : start + _BATCH_SIZE]
            rows = index.ntotal + np.arange(len(batch))
            index.add(batch)
            results = index.search(batch, _K)[1]
            earlier = np.where((results >= 0) & (results < rows[:, None]), results, -1)
            # Without an earlier neighbor, row 0 counts as a miss.
            neighbor_rows.append(earlier[np.arange(len(batch)), (earlier >= 0).argmax(axis=1)].clip(0))
        return len(vectors) / (time.perf_counter() - start_time), np.concatenate(neighbor_rows)
