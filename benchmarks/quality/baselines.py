"""Other ways to make SIDs, to compare ours with. The RQ-VAE is in `rqvae`, as it needs PyTorch.

`held_out` is a mask of items that play no part in fitting. They are encoded afterwards by the frozen method,
as cold-start items would be, and change no other item's SID. The SIDs are unique: [items, levels + 1].
"""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from sidstream.core.arrays import Codes, Ints, Mask, Matrix, normalize_rows
from sidstream.errors import InvalidInput
from sidstream.extras import require_extra
from sidstream.quality.interactions import validate_held_out
from sidstream.quality.metrics import append_unique_code, encode_prefixes

LEVELS = 3
CODEBOOK_SIZE = 256


def make_random_ids(
    count: int, held_out: Mask | None = None, seed: int = 0, levels: int = LEVELS, size: int = CODEBOOK_SIZE
) -> Codes:
    """Codes that say nothing about the items."""
    return append_unique_code(np.random.default_rng(seed).integers(size, size=(count, levels)), held_out)


def fit_residual_kmeans(
    vectors: Matrix,
    held_out: Mask | None = None,
    seed: int = 0,
    levels: int = LEVELS,
    size: int = CODEBOOK_SIZE,
    normalise: bool = False,
) -> Codes:
    """At each level, k-means of the residuals; `normalise` scales that to length 1."""
    with require_extra("baselines"):
        import faiss

    training_rows = get_training_rows(len(vectors), held_out, size)
    residuals = normalize_rows(vectors)
    codes = np.empty((len(residuals), levels), dtype=np.int32)
    for level in range(levels):
        kmeans = faiss.Kmeans(residuals.shape[1], size, niter=25, seed=seed, min_points_per_centroid=1)
        kmeans.train(residuals[training_rows])
        codes[:, level] = kmeans.assign(residuals)[1]
        residuals -= np.asarray(kmeans.centroids)[codes[:, level]]
        if normalise:
            residuals = normalize_rows(residuals)
    return append_unique_code(codes, held_out)


def inherit_from_nearest(sids: Ints, vectors: Matrix, arrivals: Matrix) -> Codes:
    """The paper's rule for new items: the nearest item's prefix, and the next unused last code under it."""
    nearest = pairwise_distances_argmin(normalize_rows(arrivals), normalize_rows(vectors))
    clusters = encode_prefixes(sids, sids.shape[1] - 1)
    next_codes = np.zeros(len(sids), dtype=np.int32)
    np.maximum.at(next_codes, clusters, sids[:, -1] + 1)
    new = append_unique_code(sids[nearest, :-1])
    new[:, -1] += next_codes[clusters[nearest]]
    return new


def get_training_rows(count: int, held_out: Mask | None, size: int) -> Ints:
    """The rows that a codebook of `size` codes is fitted on."""
    rows = np.flatnonzero(~validate_held_out(count, held_out))
    if len(rows) < size:
        raise InvalidInput(f"a codebook of {size} needs at least as many items, not {len(rows)}")
    return rows
