"""`sidstream load`: bulk-load items as version 1 of an empty index."""

import numpy as np
from crc32c import crc32c

from sidstream.admin.remap import publish_due_remaps
from sidstream.admin.submit import submit_request
from sidstream.core.arrays import Codes, Ints, Matrix
from sidstream.core.build import CollaborativeEmbeddings, Dataset, Progress, build, fit_codebooks
from sidstream.core.cluster.labels import count_labels, encode_labels
from sidstream.core.cluster.points import split_into_chunks
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.id_table import StringArray
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.sid_assigner import SidAssigner, SplitPolicy
from sidstream.core.index.vector_store import VectorStore
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.core.layout import Layout
from sidstream.errors import InvalidInput
from sidstream.executors.datasets import write_vectors
from sidstream.executors.factory import get_build_options, open_dataset
from sidstream.files.checksum import compute_checksum
from sidstream.files.read.attributes import AttributeRows
from sidstream.files.read.interactions.reader import MatchedInteractions
from sidstream.files.sid_table import SidTable
from sidstream.runtime.backends import Backends
from sidstream.runtime.build_stage import build_stage
from sidstream.runtime.spec import check_spec
from sidstream.serde.attributes import decode_attributes, encode_attributes, merge_attribute_schemas
from sidstream.storage import requests, segments, tables
from sidstream.storage.model import BuildInfo, StoredFile
from sidstream.writer.stream.input_topic import check_start_from
from sidstream.writer.takeover import RecoveryOptions, find_index


def load_index(
    backends: Backends,
    item_ids: list[str] | StringArray,
    vectors: Matrix,
    sids: Codes | None = None,
    progress: Progress | None = None,
    deleted: SidTable | None = None,
    matched_interactions: MatchedInteractions | None = None,
    uses_interactions: bool = False,
    attributes: AttributeRows | None = None,
) -> None:
    """Build SIDs, or import `sids` and pin version 1. One commit makes the result visible atomically.

    A rerun with the same input completes an interrupted load.

    Args:
        vectors: [len(item_ids), dimension].
        sids: [len(item_ids), levels], existing SIDs to import.
        deleted: SIDs that stay reserved for their items. Those items start as deleted unless they are in `item_ids`.
        matched_interactions: the interactions for the build.
        uses_interactions: whether the imported `sids` were built with interactions.
        attributes: validated values of the attributes that the index or `index.attributes` declares.

    Raises:
        InvalidInput: if the index already has items, or the input conflicts with its settings.
    """
    backends = resolve_index_settings(backends, vectors.shape[1])
    store = backends.store
    settings = backends.settings
    started_at = backends.now()
    store.check_durability()
    items, deleted_rows = _build_item_table(item_ids, deleted)
    header = store.find_header()
    schema = merge_attribute_schemas(header.attribute_schema if header else {}, settings.index.attributes)
    digest = _compute_digest(items, vectors, sids, deleted, attributes)
    if header and not header.commit_state.is_pristine:
        first_version = header.lifecycle.versions[1]
        if not (first_version.remap_due and first_version.build.id == digest):
            raise InvalidInput(f"index {header.spec.name!r} already has items; use `sidstream send` to add more")
        publish_due_remaps(backends)
        return
    # Report invalid settings before the expensive build.
    if find_index(backends, header) is None:
        check_start_from(backends)

    with build_stage():
        with open_dataset(settings, vectors) as dataset:
            if sids is None:
                collaborative = (
                    CollaborativeEmbeddings.from_interactions(dataset, matched_interactions.interactions)
                    if matched_interactions
                    else None
                )
                layout = build(dataset, get_build_options(settings), progress, collaborative)
                # Free the shards' scratch files before the segments are written.
                dataset.partition = None
            else:
                sizes = settings.index.codebook_sizes
                layout = Layout(sids, fit_codebooks(dataset, sids, sizes, settings.build.seed), uses_interactions)
            backends = backends.with_index_settings(codebook_sizes=layout.codebook_sizes)
            if header:
                check_spec(header.spec, backends.settings.index)
            assignments, cluster_count = _split_oversized_clusters(layout, vectors, settings.index.split_threshold)
            assignments = _prepend_deleted(assignments, deleted_rows, deleted)
            if len(assignments) > len(items) and not (header.spec if header else settings.index).reissue_on_split:
                raise InvalidInput("some items own several of these SIDs, so the index needs index.reissue_on_split")
            files = _write_files(backends, items, dataset, layout, assignments)
        if attributes:
            files[tables.ATTRIBUTES] = _write_attributes(backends, attributes.texts)
        build_info = BuildInfo(
            items=len(vectors),
            clusters=cluster_count,
            seconds=backends.now() - started_at,
            id=digest,
            behavioural=layout.uses_interactions,
            interactions=matched_interactions.get_counts() if matched_interactions else None,
        )
        # Free memory: the following steps read this data back from storage.
        del items, dataset, layout, assignments
    request = requests.Load(build_info, files, pin=None if sids is None else "load", attribute_schema=schema)
    submit_request(backends, request, RecoveryOptions(create=True))
    publish_due_remaps(backends)


def resolve_index_settings(backends: Backends, dimension: int) -> Backends:
    """Return `backends` with index settings completed from `dimension` and from the existing index, if any."""
    index = backends.settings.index
    if index.dimension not in (None, dimension):
        raise InvalidInput(f"the file's vectors have {dimension} values, but index.dimension is {index.dimension}")
    backends = backends.with_index_settings(dimension=dimension)
    if header := backends.store.find_header():
        check_spec(header.spec, backends.settings.index)
        backends = backends.with_index_settings(
            codebook_sizes=header.spec.codebook_sizes, split_threshold=header.commit_state.split_threshold
        )
    return backends


def _write_files(
    backends: Backends, items: ItemTable, dataset: Dataset, layout: Layout, assignments: Assignments
) -> dict[str, list[StoredFile]]:
    storage = backends.storage
    id_column = tables.build_id_column(items, assignments.rows)
    files = segments.write_version(storage, 1, layout.codebooks, assignments, id_column, backends.now())
    chunks = (tables.from_items(items, np.arange(span.start, span.stop)) for span in segments.iter_slices(len(items)))
    files[tables.ITEMS] = segments.write_table(storage, tables.ITEMS, chunks, backends.now())
    files[tables.VECTORS] = write_vectors(storage, dataset, backends.now())
    return files


def _write_attributes(backends: Backends, texts: list[str]) -> list[StoredFile]:
    """Store `texts`, one for each live row, without their nulls."""

    def remove_nulls(text: str) -> str:
        if "null" not in text:
            return text
        return encode_attributes({name: value for name, value in decode_attributes(text).items() if value is not None})

    chunks = (
        tables.from_attributes(np.arange(span.start, span.stop), list(map(remove_nulls, texts[span])))
        for span in segments.iter_slices(len(texts))
    )
    return segments.write_table(backends.storage, tables.ATTRIBUTES, chunks, backends.now())


def _compute_digest(
    items: ItemTable, vectors: Matrix, sids: Codes | None, deleted: SidTable | None, attributes: AttributeRows | None
) -> str:
    """Hash the input, to distinguish a rerun of an interrupted load from a load of other data."""
    vectors_crc = 0 if sids is None else crc32c(np.ascontiguousarray(sids).data)
    for start in range(0, len(vectors), 8192):
        vectors_crc = crc32c(np.ascontiguousarray(vectors[start : start + 8192]).data, vectors_crc)
    ids_crc = crc32c(compute_checksum(deleted.item_ids, deleted.sids).encode()) if deleted else 0
    for array in items.item_ids.take(np.arange(len(items))):
        ids_crc = crc32c(array.data, ids_crc)
    for text in attributes.texts if attributes else ():
        ids_crc = crc32c(f"{text}\n".encode(), ids_crc)
    return f"{ids_crc:08x}{vectors_crc:08x}"


def _build_item_table(item_ids: list[str] | StringArray, deleted: SidTable | None) -> tuple[ItemTable, Ints]:
    """Return the table of live and deleted items, and the row of each entry of `deleted`."""
    if deleted is None:
        return ItemTable.from_ids(item_ids), np.zeros(0, np.int64)
    live_ids = item_ids.tolist() if isinstance(item_ids, StringArray) else item_ids
    items = ItemTable.from_ids(list(dict.fromkeys(live_ids + deleted.item_ids)))
    items.is_live[len(live_ids) :] = False
    return items, items.find_rows(deleted.item_ids)


def _prepend_deleted(live: Assignments, rows: Ints, deleted: SidTable | None) -> Assignments:
    """Return all initial assignments. `live` comes last, because a row's last assignment is its current one."""
    if deleted is None:
        return live
    return Assignments(
        np.concatenate([rows, live.rows]),
        np.concatenate([deleted.sids, live.sids]),
        np.concatenate([deleted.sids[:, :-1], live.clusters]),
    )


def _split_oversized_clusters(layout: Layout, vectors: Matrix, threshold: int) -> tuple[Assignments, int]:
    """Split the clusters above `threshold`, which imported SIDs may have, without changing any SID.

    Returns:
        The assignments and the cluster count.
    """
    assignments = Assignments.from_sids(np.arange(len(vectors)), layout.sids)
    labels = encode_labels(assignments.clusters)
    sizes = np.bincount(labels)
    if sizes.max(initial=0) <= threshold:
        return assignments, len(sizes)
    oversized_rows = np.flatnonzero((sizes > threshold)[labels])
    vector_store = VectorStore(vectors.shape[1])
    vector_store.allocate_slots(oversized_rows)
    for rows in split_into_chunks(oversized_rows, 4000):
        vector_store.put(rows, normalize_to_float16(vectors[rows]))
    assigner = SidAssigner(
        layout.codebooks, assignments, np.ones(len(vectors), np.bool_), vector_store, SplitPolicy(threshold)
    )
    while assigner.split_oversized():
        pass
    assignments = assigner.get_assignments(assignments.rows)
    return assignments, count_labels(encode_labels(assignments.clusters))
