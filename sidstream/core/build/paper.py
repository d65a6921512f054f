"""The paper's Algorithm 1 as written: k-means, a size cap, merged upper levels and enumerated codes."""

from itertools import pairwise

import numpy as np
lazy from sklearn.cluster import MiniBatchKMeans

from sidstream.core.arrays import Codes, Floats, Ints
from sidstream.core.build.codebooks import fit_codebooks
from sidstream.core.build.dataset import Dataset, make_points
from sidstream.core.build.progress import ProgressTracker
from sidstream.core.cluster.blocked_ward import BlockedWard
from sidstream.core.cluster.blocks import split_large_clusters
from sidstream.core.cluster.labels import count_labels, encode_labels, group_rows
from sidstream.core.cluster.points import Points, split_into_chunks
from sidstream.core.layout import BuildOptions, Layout
from sidstream.errors import InvalidInput
from sidstream.limits import MAX_CODEBOOK_SIZE, MAX_LEVELS

AMAZON_SCHEDULE = (256, 32)
# A small catalog is read again until k-means has seen this many mini-batches.
_MIN_BATCH_COUNT = 100


def build_as_paper(
    dataset: Dataset,
    options: BuildOptions,
    collaborative: Floats | None,
    is_rebuild: bool,
    progress: ProgressTracker,
) -> Layout:
    """Build in the calling process. The schedule decides the codebook sizes, except in a rebuild.

    Raises:
        InvalidInput: if the schedule is invalid, or in a rebuild does not fit `options.codebook_sizes`.
    """
    schedule = options.schedule or AMAZON_SCHEDULE
    is_decreasing = all(finer > coarser for finer, coarser in pairwise([MAX_CODEBOOK_SIZE + 1, *schedule, 0]))
    if not is_decreasing or len(schedule) >= MAX_LEVELS:
        raise InvalidInput(
            f"a schedule is at most {MAX_LEVELS - 1} strictly decreasing counts "
            f"from {MAX_CODEBOOK_SIZE:,} down to 1, not {schedule}"
        )
    sizes = (*reversed(schedule), options.codebook_sizes[-1])
    if is_rebuild and len(sizes) != len(options.codebook_sizes):
        raise InvalidInput(f"the schedule makes {len(sizes)} codes, but the index has {len(options.codebook_sizes)}")
    vectors = dataset.load_vectors()
    sids = np.zeros((0, len(sizes)), np.int32)
    if len(vectors):
        sids = _compute_sids(make_points(vectors, collaborative), schedule, options, progress)
    required = sids.max(axis=0, initial=0) + 1
    sizes = options.codebook_sizes if is_rebuild else tuple(np.maximum(sizes, required).tolist())
    if (required > sizes).any():
        raise InvalidInput(f"the schedule needs codebooks of {tuple(required.tolist())}, but the index has {sizes}")
    progress.report_stage("fitting codebooks", 0.9)
    return Layout(sids, fit_codebooks(vectors, sids, sizes, options.seed))


def _compute_sids(items: Points, schedule: tuple[int, ...], options: BuildOptions, progress: ProgressTracker) -> Codes:
    """The codes are each level's dense labels. The size cap may add clusters to the finest level."""
    rng = np.random.default_rng(options.seed)
    max_size = options.codebook_sizes[-1]
    progress.report_stage(f"clustering level {len(schedule)}", 0)
    levels = [split_large_clusters(items, _run_mini_batch_kmeans(items, schedule[0], rng), max_size)]
    if count_labels(levels[0]) > MAX_CODEBOOK_SIZE:
        raise InvalidInput(
            f"a cap of {max_size} makes {count_labels(levels[0]):,} clusters, over the limit of "
            f"{MAX_CODEBOOK_SIZE:,} codes a level; raise the last codebook size"
        )
    points = items.compute_centroids(levels[0])
    for count in schedule[1:]:
        progress.report_stage(f"clustering level {len(schedule) - len(levels)}", 0.9 * len(levels) / len(schedule))
        if options.method == "paper-agglomerative":
            labels, points = BlockedWard(rng, refine=False).cluster_points(points, count)
        else:
            labels = _run_mini_batch_kmeans(points, count, rng)
            points = points.compute_centroids(labels)
        levels.insert(0, labels[levels[0]])
    last_codes = np.empty(len(items), np.int32)
    for rows in group_rows(levels[-1]):
        last_codes[rows] = np.arange(len(rows))
    return np.column_stack([*levels, last_codes]).astype(np.int32)


def _run_mini_batch_kmeans(points: Points, count: int, rng: np.random.Generator) -> Ints:
    model = MiniBatchKMeans(min(count, len(points)), random_state=int(rng.integers(2**31)), compute_labels=False)
    # The first batch initializes the centroids, from as many rows as scikit-learn's own `fit` would take.
    batches: list[Ints] = [rng.permutation(len(points))[: 3 * max(count, model.batch_size)]]
    while len(batches) < _MIN_BATCH_COUNT:
        batches += split_into_chunks(rng.permutation(len(points)), model.batch_size)
    for rows in batches:
        model.partial_fit(points.take(rows), sample_weight=points.weights[rows])
    chunks = split_into_chunks(np.arange(len(points)))
    return encode_labels(np.concatenate([model.predict(points.take(rows)) for rows in chunks]))
