"""Every way of making SIDs that is compared, and the settings that were searched for each."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality.files import Trial, read_vectors
from benchmarks.quality.protocols import KNOWN, get_arrival_days, get_stream_order, load_training_interactions
from sidstream.core.arrays import Codes, Mask, Matrix
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.layout import BuildOptions

# Vectors, the held-out mask and a seed give one SID for each vector.
Method = Callable[[Matrix, Mask, int], Codes]

# Imports are inside the methods because each environment has the libraries of only some of them.


def make_random_sids(vectors: Matrix, held_out: Mask, seed: int) -> Codes:
    from benchmarks.quality.baselines import make_random_ids

    return make_random_ids(len(vectors), held_out, seed)


def make_kmeans_sids(vectors: Matrix, held_out: Mask, seed: int, **options: Any) -> Codes:
    from benchmarks.quality.baselines import fit_residual_kmeans

    return fit_residual_kmeans(vectors, held_out, seed, **options)


def make_rqvae_sids(vectors: Matrix, held_out: Mask, seed: int, **options: Any) -> Codes:
    from benchmarks.quality.rqvae import RqVaeOptions, fit_rqvae

    return fit_rqvae(vectors, held_out, seed, options=RqVaeOptions(**options))


def make_collaborative_kmeans_sids(
    vectors: Matrix, held_out: Mask, seed: int, interactions: Interactions, weight: float
) -> Codes:
    """On the vectors that our builder groups by, with its order of last codes. Cold-start items are imputed."""
    from sidstream.core.build import CollaborativeEmbeddings
    from sidstream.core.build.dataset import make_points

    collaborative = CollaborativeEmbeddings.from_interactions(vectors, interactions, weight)
    order = np.argsort(-collaborative.interaction_counts, kind="stable")
    return make_kmeans_sids(
        make_points(vectors, collaborative.vectors).take(order), held_out[order], seed, normalise=True
    )[np.argsort(order)]


def make_builder_sids(
    vectors: Matrix, held_out: Mask, seed: int, interactions: Interactions | None = None, **options: Any
) -> Codes:
    """Our builder, or Algorithm 1, then the held-out items by that method's own rule for new items."""
    from benchmarks.quality.baselines import inherit_from_nearest
    from sidstream.core.build import CollaborativeEmbeddings, build

    build_options = BuildOptions(seed=seed, **options)
    known = vectors[~held_out]
    arrivals = vectors[held_out]
    layout = build(
        known,
        build_options,
        collaborative_embeddings=CollaborativeEmbeddings.from_interactions(known, interactions)
        if interactions
        else None,
    )
    sids = np.empty((len(vectors), layout.sids.shape[1]), dtype=np.int32)
    sids[~held_out] = layout.sids
    if len(arrivals) and build_options.method == "ward":
        from sidstream.core.in_memory import stream_into_layout

        sids[held_out] = stream_into_layout(layout, known, arrivals, build_options.split_threshold).sids[len(known) :]
    elif len(arrivals):
        sids[held_out] = inherit_from_nearest(layout.sids, known, arrivals)
    return sids


TABLE: dict[str, Method] = {
    "random": make_random_sids,
    "rqvae": partial(make_rqvae_sids, hidden=(512,), latent=128),
    "residual-kmeans": partial(make_kmeans_sids, normalise=True),
    "paper": partial(make_builder_sids, method="paper-kmeans", schedule=(256, 32)),
    "paper-tuned": partial(make_builder_sids, method="paper-kmeans", schedule=(4096, 256)),
    "default": make_builder_sids,
    "default-wide": partial(make_builder_sids, codebook_sizes=(256, 4096, 256)),
}

SEARCH: dict[str, Method] = {
    "residual-kmeans-unnormalised": make_kmeans_sids,
    "rqvae-deep-latent16": partial(make_rqvae_sids, latent=16),
    "rqvae-deep-latent32": make_rqvae_sids,
    "rqvae-deep-latent128": partial(make_rqvae_sids, latent=128),
    "rqvae-latent32": partial(make_rqvae_sids, hidden=(512,)),
}
SEARCH |= {
    "-".join([method, *map(str, schedule)]): partial(make_builder_sids, method=method, schedule=schedule)
    for method in ("paper-kmeans", "paper-agglomerative")
    for schedule in [(1024, 64), (2000, 256), (4096, 256), (2000, 256, 32)]
}

METHODS = TABLE | SEARCH

# These also get the interactions that the model trains on. The held-out rows come last.
WITH_INTERACTIONS: dict[str, Callable[[Matrix, Mask, int, Interactions], Codes]] = {
    "behaviour": make_builder_sids,
    "residual-kmeans-behaviour": partial(make_collaborative_kmeans_sids, weight=1.2),
}


def make_sids(trial: Trial, data_directory: Path, output_directory: Path) -> Trial:
    vectors = read_vectors(data_directory, trial.catalogue)
    arrivals = get_arrival_days(trial, data_directory, len(vectors))
    held_out = arrivals != KNOWN
    order = get_stream_order(arrivals, trial.seed)
    arguments = vectors[order], held_out[order], trial.seed
    if trial.method in WITH_INTERACTIONS:
        interactions = load_training_interactions(trial, data_directory, held_out)
        sids = WITH_INTERACTIONS[trial.method](
            *arguments, Interactions(np.argsort(order)[interactions.items], interactions.lengths)
        )
    else:
        sids = METHODS[trial.method](*arguments)
    trial.save(output_directory, sids[np.argsort(order)], held_out)
    return trial
