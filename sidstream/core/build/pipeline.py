"""Builds and rebuilds. Each step is a round of tasks on the dataset's executor; a small catalog is one shard.

1. partition        splits the items into shards, and keeps nearest neighbors together (neighbor_graph)
2. hierarchy        clusters each shard bottom-up to its roots, at one merge_threshold
3. roots            builds the levels above the roots, and enforces each node's capacity
4. code_assignment  assigns codes top-down, and fits the codebooks

In a rebuild, a warm_start biases every step toward the previous version. The caller holds only a few integers per item.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from sidstream.core.arrays import Codes, Floats, Matrix
from sidstream.core.blas import limit_blas_threads
from sidstream.core.build.code_assignment import assign_codes, assign_last_codes
from sidstream.core.build.codebooks import fit_codebooks
from sidstream.core.build.collaborative import CollaborativeEmbeddings
from sidstream.core.build.dataset import Dataset
from sidstream.core.build.hierarchy import cluster_shards
from sidstream.core.build.neighbor_graph import extend_groups
from sidstream.core.build.paper import build_as_paper
from sidstream.core.build.partition import partition_for_build
from sidstream.core.build.plan import Plan
from sidstream.core.build.progress import Progress, ProgressTracker
from sidstream.core.build.roots import join_shards
from sidstream.core.build.warm_start import PreviousVersion, WarmStart
from sidstream.core.layout import BuildOptions, Layout
from sidstream.errors import InvalidInput
from sidstream.limits import MAX_CODEBOOK_SIZE, MAX_LEVELS


def build(
    vectors: Matrix | Dataset,
    options: BuildOptions,
    progress: Progress | None = None,
    collaborative_embeddings: CollaborativeEmbeddings | None = None,
) -> Layout:
    """Give each row of `vectors` a unique SID. The same seed gives the same SIDs.

    Args:
        vectors: [items, dimension], of any real dtype, possibly memory-mapped.
        progress: called with the name of the stage and the fraction that is complete.
        collaborative_embeddings: clustered together with the content. The codebooks are for content alone.

    Raises:
        InvalidInput: if the shape or the options are invalid, or the codebooks cannot hold the items.
    """
    _validate_input(vectors, options)
    return _run_build(Dataset.from_array(vectors), options, progress, collaborative_embeddings)


def rebuild(
    vectors: Matrix | Dataset,
    previous: PreviousVersion,
    options: BuildOptions,
    fresh: bool = False,
    progress: Progress | None = None,
    collaborative_embeddings: CollaborativeEmbeddings | None = None,
) -> Layout:
    """Like `build`, but with a warm start from `previous` and its codebook sizes. An SID changes only for a real gain.

    Args:
        fresh: ignore the previous tree, and only reuse its codes where nodes overlap.

    Raises:
        InvalidInput: as in `build`, or if the shapes of `previous` do not match `vectors`.
    """
    options = replace(options, codebook_sizes=tuple(map(len, previous.codebooks)))
    _validate_input(vectors, options)
    item_count, dimension = vectors.shape
    level_count = len(previous.codebooks)
    shapes = (
        previous.sids.shape,
        previous.clusters.shape,
        previous.is_streamed.shape,
        previous.codebooks[0].shape[1],
    )
    if shapes != ((item_count, level_count), (item_count, level_count - 1), (item_count,), dimension):
        raise InvalidInput(
            f"{item_count:,} vectors of dimension {dimension} do not match the shapes of the previous version's "
            f"sids, clusters and is_streamed, and its dimension: {shapes}"
        )
    return _run_build(Dataset.from_array(vectors), options, progress, collaborative_embeddings, previous, fresh)


def _validate_input(vectors: Matrix | Dataset, options: BuildOptions) -> None:
    sizes = options.codebook_sizes
    if len(vectors.shape) != 2 or vectors.shape[1] == 0:
        raise InvalidInput(f"vectors must be [items, dimension], not of shape {vectors.shape}")
    if not 2 <= len(sizes) <= MAX_LEVELS or not all(1 <= size <= MAX_CODEBOOK_SIZE for size in sizes):
        raise InvalidInput(f"expected 2 to {MAX_LEVELS} codebooks of 1 to {MAX_CODEBOOK_SIZE:,} codes, not {sizes}")
    if options.split_threshold < 1:
        raise InvalidInput(f"the split threshold must be at least 1, not {options.split_threshold}")


@limit_blas_threads()
def _run_build(
    dataset: Dataset,
    options: BuildOptions,
    callback: Progress | None,
    collaborative_embeddings: CollaborativeEmbeddings | None,
    previous: PreviousVersion | None = None,
    fresh: bool = False,
) -> Layout:
    progress = ProgressTracker(callback)
    sizes = options.codebook_sizes
    uses_interactions = collaborative_embeddings is not None
    if options.method != "ward":
        collaborative = collaborative_embeddings.vectors if collaborative_embeddings else None
        layout = build_as_paper(dataset, options, collaborative, previous is not None, progress)
        sids, codebooks = layout.sids, layout.codebooks
    elif not len(dataset):
        sids = np.zeros((0, len(sizes)), np.int32)
        codebooks = previous.codebooks if previous else fit_codebooks(dataset, sids, sizes, options.seed)
    else:
        sids, codebooks = _run_pipeline(dataset, options, progress, collaborative_embeddings, previous, fresh)
        if collaborative_embeddings:
            # Streamed items have only content vectors.
            codebooks = fit_codebooks(dataset, sids, sizes[:-1], options.seed)
        # Equal vectors make the last code a counter, since the lowest free code wins a tie.
        codebooks.append(np.zeros((sizes[-1], dataset.shape[1]), np.float32))
        uses_interactions |= bool(previous and previous.uses_interactions and not fresh)
    progress.report_stage("done", 1.0)
    return Layout(sids, codebooks, uses_interactions)


def _run_pipeline(
    dataset: Dataset,
    options: BuildOptions,
    progress: ProgressTracker,
    collaborative_embeddings: CollaborativeEmbeddings | None,
    previous: PreviousVersion | None,
    fresh: bool,
) -> tuple[Codes, list[Floats]]:
    """Return the SIDs, and the codebooks of all levels but the last."""
    executor = dataset.executor
    level_count = len(options.codebook_sizes)
    collaborative = collaborative_embeddings.vectors if collaborative_embeddings else None
    dimension = dataset.shape[1] + (0 if collaborative is None else collaborative.shape[1])
    warm_start = WarmStart(len(dataset), level_count, previous, fresh, collaborative_embeddings)
    plan = Plan.from_options(options, len(dataset), dimension, dataset.shard_items, warm_start.discount)

    progress.report_stage("partitioning", 0.0)
    previous_codebooks = previous.codebooks if previous else None
    if previous and collaborative_embeddings:
        previous_codebooks = fit_codebooks(dataset, previous.sids, plan.codebook_sizes[:-1], plan.seed, collaborative)
    shard_groups = warm_start.get_shard_groups(plan.root_level)
    dataset.partition, components = partition_for_build(dataset, plan, collaborative, shard_groups)
    block_groups = extend_groups(warm_start.get_block_groups((np.bincount(components) > 1)[components]), components)
    del shard_groups, components

    progress.report_stage("linking items", 0.3)
    plan, trees, root_counts, node_counts = cluster_shards(
        executor, plan, dataset.partition, warm_start, block_groups, progress
    )
    del warm_start, block_groups

    progress.report_stage("joining shards", 0.75)
    subtrees, codebooks = join_shards(executor, plan, trees, root_counts, node_counts, previous_codebooks)
    del trees

    for level in range(plan.root_level + 1, level_count - 1):
        progress.report_stage(f"assigning codes at level {level + 1}", 0.8 + 0.15 * level / level_count)
        subtrees, codebooks = assign_codes(executor, plan, subtrees, codebooks, previous_codebooks)
    progress.report_stage(f"assigning codes at level {level_count}", 0.97)
    sids = np.empty((len(dataset), level_count), np.int32)
    for rows, codes in zip(
        dataset.partition.rows, executor.map(partial(assign_last_codes, plan), subtrees), strict=True
    ):
        sids[rows] = codes
    return sids, codebooks
