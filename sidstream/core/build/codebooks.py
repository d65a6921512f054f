"""Code vectors. Each is the mean residual of its points, after subtracting the code vectors of their ancestors."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Codes, Floats, Ints, Matrix
from sidstream.core.build.dataset import Dataset, make_points
from sidstream.core.build.executor import StoreArray, StoredArray
from sidstream.core.cluster.points import Points
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit

# The norms of the noise that keeps code vectors distinct. Items have norm 1.
_USED_CODE_NOISE = 1e-4
_UNUSED_CODE_NOISE = 0.05


class CodeStatistics(NamedTuple):
    """The mean residual and total weight of each code that some points use, and a sample of their residuals."""

    codes: Ints
    means: Floats
    weights: Floats
    sample: Floats

    @classmethod
    def from_residuals(
        cls, residuals: Points, codes: Ints, sample_fraction: float, rng: np.random.Generator
    ) -> CodeStatistics:
        used_codes, labels = np.unique(codes, return_inverse=True)
        sample = rng.permutation(len(residuals))[: int(np.ceil(sample_fraction * len(residuals)))]
        return cls(used_codes, *residuals.compute_means(labels, len(used_codes)), residuals.take(sample))


def merge_statistics(
    statistics: Iterable[CodeStatistics], size: int, dimension: int, rng: np.random.Generator
) -> Floats:
    """Return a codebook [size, dimension] of distinct vectors. An unused code lies near a sampled residual."""
    sums = np.zeros((size, dimension))
    totals = np.zeros(size)
    samples = [np.zeros((0, dimension), np.float32)]
    for chunk in statistics:
        sums[chunk.codes] += chunk.means * chunk.weights[:, None]
        totals[chunk.codes] += chunk.weights
        samples.append(chunk.sample)
    codebook = (sums / np.maximum(totals, 1)[:, None]).astype(np.float32)
    is_unused = totals == 0
    if len(sample := np.concatenate(samples)):
        codebook[is_unused] = sample[rng.integers(len(sample), size=np.count_nonzero(is_unused))]
    noise = rng.standard_normal(codebook.shape, np.float32)
    noise *= np.where(is_unused, _UNUSED_CODE_NOISE, _USED_CODE_NOISE)[:, None] / np.sqrt(dimension)
    return codebook + noise


def fit_codebooks(
    vectors: Matrix | Dataset,
    sids: Codes,
    codebook_sizes: Sequence[int],
    seed: int = 0,
    collaborative: Floats | None = None,
) -> list[Floats]:
    """Fit a codebook [size, dimension] for each of `codebook_sizes` to existing SIDs, in one pass per level.

    Args:
        sids: [items, levels]. Rows whose codes are NONE are ignored.
        collaborative: [items, columns], embeddings that follow the content in the code vectors.
    """
    dataset = Dataset.from_array(vectors)
    dimension = dataset.shape[1] + (0 if collaborative is None else collaborative.shape[1])
    codebooks: list[Floats] = []
    for level, size in enumerate(codebook_sizes):
        task = partial(_compute_part_statistics, [*codebooks], size / max(len(dataset), 1), seed)
        statistics = dataset.map_chunks(task, collaborative, sids[:, : level + 1])
        codebooks.append(merge_statistics(statistics, size, dimension, np.random.default_rng([seed, level])))
    return codebooks


def compute_residuals(points: Points, prefixes: Codes, codebooks: Sequence[Floats]) -> Points:
    """Return `points` minus the code vectors of their `prefixes` [points, at least len(codebooks)], lazily."""

    def take_residuals(rows: Ints) -> Floats:
        residuals = points.take(rows)
        for level, codebook in enumerate(codebooks):
            _subtract_rows(residuals, codebook, prefixes[rows, level].astype(np.int64))
        return residuals

    return Points(take_residuals, points.weights, points.dimension)


def _compute_part_statistics(
    codebooks: list[Floats],
    sample_fraction: float,
    seed: int,
    _: StoreArray,
    vectors: StoredArray,
    collaborative: Floats | None,
    prefixes: Codes,
) -> CodeStatistics:
    rows = np.flatnonzero(prefixes[:, 0] != NONE)
    residuals = compute_residuals(make_points(vectors[:], collaborative), prefixes, codebooks).select_rows(rows)
    return CodeStatistics.from_residuals(residuals, prefixes[rows, -1], sample_fraction, np.random.default_rng(seed))


@njit(cache=True, nogil=True)
def _subtract_rows(vectors: Floats, codebook: Floats, codes: Ints) -> None:
    for row, code in enumerate(codes):
        for axis in range(vectors.shape[1]):
            vectors[row, axis] -= codebook[code, axis]
