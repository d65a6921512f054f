"""Create, extend and rebuild a catalog without servers, through the same code as the writer."""

from collections.abc import Iterator

import numpy as np

from sidstream.core.arrays import Codes, Ints, Mask, Matrix
from sidstream.core.build import CollaborativeEmbeddings, Dataset, PreviousVersion, fit_codebooks, rebuild
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.groups import NONE
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.catalog import Catalog, StoredVersion
from sidstream.core.index.item_table import EventBatch, ItemTable
from sidstream.core.index.sid_assigner import SplitPolicy
from sidstream.core.index.vector_store import Float16Vectors
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.core.layout import BuildOptions, Layout

_CHUNK_VALUES = 1 << 21


def iter_float16_chunks(vectors: Matrix) -> Iterator[tuple[Ints, Float16Vectors]]:
    """Yield chunks of row indices and their normalized float16 vectors."""
    chunk_size = min(4000, _CHUNK_VALUES // vectors.shape[1])
    for start in range(0, len(vectors), chunk_size):
        chunk = normalize_to_float16(vectors[start : start + chunk_size])
        yield np.arange(start, start + len(chunk)), chunk


def create_catalog(
    layout: Layout, item_ids: list[str], vectors: Matrix, split_threshold: int, neighbor_count: int = 1
) -> Catalog:
    """Return a catalog whose only version, with id 1, is `layout`."""
    policy = SplitPolicy.for_build(split_threshold, len(item_ids))
    version = StoredVersion(layout.codebooks, Assignments.from_sids(np.arange(len(item_ids)), layout.sids), policy)
    items = ItemTable.from_ids(item_ids)
    return Catalog(items, iter_float16_chunks(vectors), {1: version}, neighbor_count, layout.uses_interactions)


def iter_upsert_batches(item_ids: list[str], vectors: Matrix) -> Iterator[EventBatch]:
    for rows, chunk in iter_float16_chunks(vectors):
        zeros = np.zeros(len(rows), np.int64)
        yield EventBatch(item_ids[rows[0] : rows[-1] + 1], chunk, zeros.astype(np.bool_), zeros, rows, zeros)


def stream_into_layout(layout: Layout, vectors: Matrix, new_vectors: Matrix, split_threshold: int) -> Assignments:
    """Insert `new_vectors` into the `layout` of `vectors`, and return the assignments of both, in that order."""
    item_ids = list(map(str, range(len(vectors) + len(new_vectors))))
    catalog = create_catalog(layout, item_ids[: len(vectors)], vectors, split_threshold)
    for batch in iter_upsert_batches(item_ids[len(vectors) :], new_vectors):
        catalog.apply_batch(batch)
    return catalog.versions[1].get_assignments(np.arange(len(item_ids)))


def create_warm_start(
    vectors: Matrix | Dataset, had_sid: Mask, old_sids: Codes, options: BuildOptions
) -> PreviousVersion:
    """Return the warm start for rows of which those in `had_sid` had `old_sids`. The others count as streamed."""
    sids = np.full((len(vectors), old_sids.shape[1]), NONE, np.int32)
    sids[had_sid] = old_sids
    codebooks = fit_codebooks(vectors, sids, options.codebook_sizes, options.seed)
    return PreviousVersion(sids, sids[:, :-1], ~had_sid, codebooks)


def rebuild_catalog(
    catalog: Catalog, seed: int, fresh: bool, neighbor_count: int, interactions: Interactions | None
) -> Catalog:
    """Rebuild a catalog of one version. The result takes ownership of its item table. Deleted items lose their SIDs.

    The item indices in `interactions` count only the live items.
    """
    items = catalog.items
    version = catalog.versions[1]
    tree = version.tree
    old = version.get_assignments(items.get_live_rows())
    vectors = catalog.vectors.to_matrix(len(items))[old.rows]
    codebooks = np.split(tree.codebooks.vectors, tree.codebooks.level_offsets[1:-1])
    previous = PreviousVersion(
        old.sids, old.clusters, items.changed_at[old.rows] > 0, codebooks, catalog.uses_interactions
    )
    options = BuildOptions(tuple(tree.codebook_sizes), version.policy.threshold, seed)
    collaborative = CollaborativeEmbeddings.from_interactions(vectors, interactions) if interactions else None
    layout = rebuild(vectors, previous, options, fresh, collaborative_embeddings=collaborative)
    items.changed_at[:] = 0
    chunks = ((old.rows[indices], chunk) for indices, chunk in iter_float16_chunks(vectors))
    policy = SplitPolicy.for_build(version.policy.threshold, len(old))
    versions = {1: StoredVersion(layout.codebooks, Assignments.from_sids(old.rows, layout.sids), policy)}
    return Catalog(items, chunks, versions, neighbor_count, layout.uses_interactions)
