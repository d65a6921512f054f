"""`sidstream sync`: make an index equal to a full dump, by sending only what differs.

Each record carries the dump's time, and the writer applies it only if no producer's event is as recent.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import batched, compress

import numpy as np

from sidstream.admin.send import resolve_attribute_schema
from sidstream.admin.unapplied_input import create_decoder, read_unapplied_records
from sidstream.client.producer import Producer
from sidstream.core.arrays import Ints, Mask, Matrix, normalize_rows
from sidstream.core.index.conflict_resolver import ConflictResolver
from sidstream.core.index.stamps import NO_SOURCE, resolve_record
from sidstream.core.index.vector_store import Float16Vectors
from sidstream.errors import InvalidInput
from sidstream.files.read.embeddings import Embeddings
from sidstream.files.read_ahead import ReadAhead
from sidstream.runtime.backends import Backends
from sidstream.runtime.spec import check_spec
from sidstream.serde.attributes import AttributeSchema, AttributeValues, decode_attributes
from sidstream.serde.row_errors import format_examples
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.attributes import AttributeResolver, AttributeTable

# Rounding a unit vector to float16 moves it by a Euclidean distance of up to 0.0005.
_MAX_EQUAL_DISTANCE = 0.001
_VALUES_PER_CHUNK = 1 << 17
_RECORDS_PER_BATCH = 4000


@dataclass(frozen=True)
class SyncResult:
    """Item counts, as in `sync --json`."""

    added: int
    changed: int
    deleted: int
    unchanged: int
    # Items that differ from the dump but have a more recent event.
    newer: int
    # Items for which only attributes are sent. None if the dump has no attributes.
    attributes_changed: int | None = None


@dataclass(frozen=True)
class SyncPlan:
    """The records that make an index equal to a dump."""

    upserted_ids: list[str]
    # For each upserted id, its row in `vectors`.
    vector_indexes: list[int]
    vectors: Matrix
    deleted_ids: list[str]
    result: SyncResult
    # By item id: the attributes to send with an upsert, and those to send alone.
    upserted_attributes: dict[str, AttributeValues] = field(default_factory=dict)
    updated_attributes: dict[str, AttributeValues] = field(default_factory=dict)


def sync_index(
    backends: Backends,
    read_dump: Callable[[str | None, AttributeSchema], Embeddings],
    as_of_ms: int,
    max_deletes: int | None = None,
    dry_run: bool = False,
) -> SyncResult:
    """Send the records of `plan_sync`, and return once Kafka has them all. With `dry_run`, send nothing."""
    snapshot = backends.read_index()[0]
    check_spec(snapshot.spec, backends.settings.index)
    schema = resolve_attribute_schema(backends.settings, backends.store.find_header())
    with ThreadPoolExecutor(1) as executor:
        # The first lookup builds the id hash table. Overlap that with reading the dump.
        hash_table_future = executor.submit(lambda: snapshot.items.find_rows([]))
        dump = read_dump(snapshot.spec.model or backends.settings.index.model, schema)
        hash_table_future.result()
    with ReadAhead(snapshot.iter_vector_chunks(), 2) as vector_chunks:
        plan = plan_sync(backends, snapshot, vector_chunks, dump, as_of_ms, max_deletes)
    if (plan.upserted_ids or plan.deleted_ids or plan.updated_attributes) and not dry_run:
        with Producer.from_settings(backends.with_index_settings(model=snapshot.spec.model).settings) as producer:
            step = 64 * _VALUES_PER_CHUNK // snapshot.spec.dimension
            for start in range(0, len(plan.upserted_ids), step):
                chunk = slice(start, start + step)
                vectors = plan.vectors[plan.vector_indexes[chunk]]
                item_ids = plan.upserted_ids[chunk]
                attributes = list(map(plan.upserted_attributes.__getitem__, item_ids)) if dump.attributes else None
                producer.send(item_ids, vectors, attributes=attributes, as_of_ms=as_of_ms)
            producer.update(plan.updated_attributes, attributes=plan.updated_attributes.values(), as_of_ms=as_of_ms)
            producer.delete(plan.deleted_ids, as_of_ms=as_of_ms)
    return plan.result


def plan_sync(
    backends: Backends,
    snapshot: Snapshot,
    vector_chunks: Iterable[tuple[Ints, Float16Vectors]],
    dump: Embeddings,
    as_of_ms: int,
    max_deletes: int | None,
) -> SyncPlan:
    """Compare `dump` with the index as it will be once the writer has read the whole input topic.

    Args:
        vector_chunks: The result of `snapshot.iter_vector_chunks()`.
        as_of_ms: When the dump began, in milliseconds since 1970.
        max_deletes: The maximum number of deletes. None means 10% of the live items.

    Raises:
        InvalidInput: if `dump` does not fit the index, or needs more deletes than `max_deletes`.
    """
    _check_dump(dump, snapshot)
    items = snapshot.items
    # Read all tombstones, including those that the leader has evicted, because a dump may be of any age.
    items.tombstones = snapshot.read_tombstones(since=0)
    rows = items.find_rows(dump.item_ids)
    dump_index_of_row = np.full(len(items), -1)
    dump_index_of_row[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
    is_live = items.is_live[: len(items)]
    is_same = _compare_with_stored(vector_chunks, dump.vectors, np.where(is_live, dump_index_of_row, -1))
    # The live items that are not in the dump, in a deterministic order.
    extra_ids = dict.fromkeys(items.get_item_ids(np.flatnonzero(is_live & (dump_index_of_row < 0))))
    live_count = int(is_live.sum())

    if (records := read_unapplied_records(backends.broker, backends.settings, snapshot)) is None:
        raise InvalidInput(f"there is no topic {backends.settings.get_topic('embeddings')}")
    decoder = create_decoder(backends.settings, snapshot)
    resolver = ConflictResolver(items)
    attribute_table = AttributeTable(snapshot) if dump.attributes else None
    attribute_resolver = None if attribute_table is None else AttributeResolver(items, attribute_table)
    new_dump_indexes = {dump.item_ids[index]: index for index in np.flatnonzero(rows < 0).tolist()}
    for chunk in batched(records, _RECORDS_PER_BATCH, strict=False):
        batch = decoder.decode(chunk)[0]
        if attribute_resolver:
            deque(attribute_resolver.resolve_batch(batch), 0)
        dump_indexes = np.array([new_dump_indexes.get(item_id, -1) for item_id in batch.item_ids], np.int64)
        batch_rows = items.find_rows(batch.item_ids)
        dump_indexes[batch_rows >= 0] = dump_index_of_row[batch_rows[batch_rows >= 0]]
        matches_dump = (dump_indexes >= 0) & ~batch.is_delete & ~batch.is_attribute_only
        if matches_dump.any():
            matches_dump[matches_dump] = _is_same(dump.vectors[dump_indexes[matches_dump]], batch.vectors[matches_dump])
        for index, applies, is_transition, _ in resolver.resolve_batch(batch):
            if not applies:
                continue
            live_count += is_transition * (-1 if batch.is_delete[index] else 1)
            if dump_indexes[index] >= 0:
                is_same[dump_indexes[index]] = matches_dump[index]
            elif batch.is_delete[index]:
                extra_ids.pop(batch.item_ids[index], None)
            else:
                extra_ids[batch.item_ids[index]] = None

    differing = {dump.item_ids[index]: index for index in np.flatnonzero(~is_same).tolist()}
    upserted_ids = _select_applicable(resolver, list(differing), as_of_ms, is_delete=False)
    deleted_ids = _select_applicable(resolver, list(extra_ids), as_of_ms, is_delete=True)
    if len(deleted_ids) > (live_count // 10 if max_deletes is None else max_deletes):
        raise InvalidInput(
            f"the dump lacks {len(deleted_ids):,} of the index's {live_count:,} items "
            f"({format_examples(deleted_ids, 3)}), so it may be truncated; "
            f"if they should be deleted, pass --max-deletes {len(deleted_ids)}"
        )
    changed_count = sum(resolver.states[item_id][0] for item_id in upserted_ids)
    upserted_attributes: dict[str, AttributeValues] = {}
    updated_attributes: dict[str, AttributeValues] = {}
    # The items that have the dump's vector, but other attributes.
    attribute_only_ids: set[str] = set()
    if dump.attributes and attribute_resolver and attribute_table is not None:
        # In a full dump, a key that a JSON record omits is unset.
        unset_values: AttributeValues = dict.fromkeys(dump.attributes.names)
        upserted_id_set = set(upserted_ids)
        for item_id, row, text in zip(dump.item_ids, rows.tolist(), dump.attributes.texts, strict=True):
            values = unset_values | decode_attributes(text)
            if item_id in upserted_id_set:
                upserted_attributes[item_id] = values
                continue
            current = decode_attributes((attribute_resolver.states.get(item_id) or attribute_table[row]).text)
            patch = {name: value for name, value in values.items() if current.get(name) != value}
            if patch and item_id not in differing:
                attribute_only_ids.add(item_id)
            if patch and (item_id not in differing or resolver.states[item_id][0]):
                updated_attributes[item_id] = patch
        updated_attributes = _select_applicable_patches(attribute_resolver, updated_attributes, as_of_ms)
    result = SyncResult(
        added=len(upserted_ids) - changed_count,
        changed=changed_count,
        deleted=len(deleted_ids),
        unchanged=len(dump.item_ids) - len(differing) - len(attribute_only_ids),
        newer=len(differing)
        + len(extra_ids)
        - len(upserted_ids)
        - len(deleted_ids)
        + len(attribute_only_ids - updated_attributes.keys()),
        attributes_changed=len(updated_attributes) if dump.attributes else None,
    )
    vector_indexes = [differing[item_id] for item_id in upserted_ids]
    return SyncPlan(
        upserted_ids, vector_indexes, dump.vectors, deleted_ids, result, upserted_attributes, updated_attributes
    )


def _select_applicable_patches(
    resolver: AttributeResolver, patches: dict[str, AttributeValues], as_of_ms: int
) -> dict[str, AttributeValues]:
    """Return those of `patches` that would change a value. The others lose to more recent events."""
    resolver.load_states(list(patches))
    applicable_patches = {}
    for item_id, patch in patches.items():
        state = resolver.states[item_id]
        previous_text = state.text
        state.apply_patch(patch, (NO_SOURCE, NO_SOURCE, as_of_ms))
        if state.text != previous_text:
            applicable_patches[item_id] = patch
    return applicable_patches


def _select_applicable(resolver: ConflictResolver, item_ids: list[str], as_of_ms: int, is_delete: bool) -> list[str]:
    """Return those of `item_ids` for which the writer would apply a sync record, as far as is known now."""
    resolver.load_states(item_ids)
    applies = (
        resolve_record(stamp, is_live, NO_SOURCE, NO_SOURCE, is_delete, is_update=False, as_of=as_of_ms)[0]
        for is_live, stamp in map(resolver.states.__getitem__, item_ids)
    )
    return list(compress(item_ids, applies))


def _check_dump(dump: Embeddings, snapshot: Snapshot) -> None:
    if not dump.has_ids:
        raise InvalidInput("the dump has no item ids, and row numbers are not stable between dumps; add --ids")
    if dump.item_ids and dump.vectors.shape[1] != snapshot.spec.dimension:
        raise InvalidInput(
            f"the dump's vectors have {dump.vectors.shape[1]} values, but the index takes {snapshot.spec.dimension}"
        )


def _compare_with_stored(
    vector_chunks: Iterable[tuple[Ints, Float16Vectors]], vectors: Matrix, dump_index_of_row: Ints
) -> Mask:
    """Return, for each of the dump's `vectors`, whether the index has that item with that vector."""
    is_same = np.zeros(len(vectors), np.bool_)
    # Oldest first, so an item's latest vector decides.
    for rows, stored in vector_chunks:
        step = max(1, _VALUES_PER_CHUNK // stored.shape[1])
        dump_indexes = dump_index_of_row[rows]
        matched = np.flatnonzero(dump_indexes >= 0)
        for chunk in (matched[start : start + step] for start in range(0, len(matched), step)):
            is_same[dump_indexes[chunk]] = _is_same(vectors[dump_indexes[chunk]], stored[chunk])
    return is_same


def _is_same(vectors: Matrix, stored: Float16Vectors) -> Mask:
    differences = normalize_rows(vectors)
    differences -= stored.astype(np.float32)
    return np.vecdot(differences, differences) <= _MAX_EQUAL_DISTANCE**2
