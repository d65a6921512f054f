"""Build the transaction that one commit writes. No I/O."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from sidstream.core.arrays import Ints
from sidstream.core.index.catalog import BatchResult, Catalog
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import KnnEdges
from sidstream.serde import events
from sidstream.serde.attributes import AttributeSchema
from sidstream.serde.event_encoder import (
    EncodedEvent,
    encode_attributes_event,
    encode_batch_events,
    encode_neighbor_lists,
)
from sidstream.serde.records import Message
from sidstream.storage import lifecycle as rules
from sidstream.storage import redis_commands, tables
from sidstream.storage.keys import RedisKeys
from sidstream.storage.model import CommitState, FileEdit, Lifecycle, VersionUsage
from sidstream.storage.redis_store import Command
from sidstream.writer.attributes import AttributeChange, AttributeTable, StoredAttributes


@dataclass
class Transaction:
    """A log entry that has no entry id yet, and the Redis commands that update the lookups to match it."""

    commit_state: CommitState
    commands: list[Command] = field(default_factory=list)
    tables: dict[str, pa.Table] = field(default_factory=dict)
    events: list[EncodedEvent] = field(default_factory=list)
    dead_letters: list[Message] = field(default_factory=list)
    edits: list[FileEdit] = field(default_factory=list)
    lifecycle: Lifecycle | None = None
    timestamps: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


def build_batch_transaction(
    keys: RedisKeys,
    commit_state: CommitState,
    catalog: Catalog,
    result: BatchResult,
    now: float,
    edges: KnnEdges,
    attribute_texts: Mapping[str, str],
) -> Transaction:
    """Build the transaction for `result`, a batch that was applied to `catalog` after `commit_state`.

    Args:
        edges: The k-NN edges to write. They begin with one entry for each assigned item.
        attribute_texts: The encoded attributes of each assigned item that has any.
    """
    items = catalog.items
    batch = result.batch
    is_upsert = ~result.batch.is_delete
    new_tables = {
        tables.ITEMS: tables.from_items(items, result.stamped_rows),
        tables.VECTORS: tables.from_vectors(result.rows[is_upsert], batch.vectors[is_upsert]),
    }
    if len(result.tombstones):
        new_tables[tables.TOMBSTONES] = tables.from_tombstones(result.tombstones, now)
    new_tables[tables.NEIGHBORS] = tables.from_knn_edges(edges)
    neighbor_lists = encode_neighbor_lists(edges, items)
    commands = list(redis_commands.write_item_texts(keys.neighbors, items.get_item_ids(edges.rows), neighbor_lists))
    usage = {}
    for version_id, changes in result.versions.items():
        item_ids = items.get_item_ids(changes.assignments.rows)
        old_usage = commit_state.usage[version_id]
        new_tables[tables.get_version_table_name(version_id)] = tables.from_assignments(
            changes.assignments, tables.build_id_column(items, changes.assignments.rows)
        )
        commands += redis_commands.write_version_changes(
            keys.get_version_keys(version_id), item_ids, changes, result.has_reinserts
        )
        usage[version_id] = VersionUsage(
            issued=catalog.versions[version_id].issued_count,
            added=old_usage.added + len(result.assigned_indices),
            splits=old_usage.splits + changes.new_cluster_count,
            displaced=old_usage.displaced + changes.displaced_count,
            replaced=old_usage.replaced + result.replaced_count,
        )
    next_state = replace(
        commit_state,
        change_count=commit_state.change_count + result.change_count,
        live_items=commit_state.live_items + len(result.assigned_indices) - len(result.deleted_indices),
        usage=usage,
    )
    encoded_events = encode_batch_events(
        result, items, commit_state.seq, neighbor_lists[: len(result.assigned_indices)], attribute_texts
    )
    return Transaction(
        replace(next_state, seq=commit_state.seq + len(encoded_events)),
        commands,
        new_tables,
        encoded_events,
        timestamps=batch.timestamps[result.assigned_indices],
    )


def build_attribute_events(commit_state: CommitState, changes: Sequence[AttributeChange]) -> Transaction:
    """Build a transaction that has only the `attributes` events of `changes`."""
    encoded_events = [encode_attributes_event(seq, *change) for seq, change in enumerate(changes, commit_state.seq + 1)]
    return Transaction(replace(commit_state, seq=commit_state.seq + len(changes)), events=encoded_events)


def store_attributes(
    keys: RedisKeys,
    transaction: Transaction,
    items: ItemTable,
    table: AttributeTable,
    records: Mapping[str, StoredAttributes],
) -> None:
    """Put `records`, by item id, into `table`, and add their rows and Redis commands to `transaction`."""
    rows = items.find_rows(list(records))
    changed_texts = {}
    for row, (item_id, record) in zip(rows.tolist(), records.items(), strict=True):
        if record.text != table[row].text:
            changed_texts[item_id] = record.text
        table[row] = record
    transaction.tables[tables.ATTRIBUTES] = tables.from_attributes(rows, *zip(*records.values(), strict=True))
    transaction.commands += redis_commands.write_item_texts(
        keys.attributes, list(changed_texts), list(changed_texts.values())
    )


def merge_transactions(transactions: Sequence[Transaction]) -> Transaction:
    """Merge the transactions of one batch's steps, in order, so that they commit atomically with its offsets."""
    if len(transactions) == 1:
        return transactions[0]
    chunks_by_table = defaultdict(list)
    for transaction in transactions:
        for name, table in transaction.tables.items():
            chunks_by_table[name].append(table)
    return Transaction(
        transactions[-1].commit_state,
        [command for transaction in transactions for command in transaction.commands],
        {name: pa.concat_tables(chunks).combine_chunks() for name, chunks in chunks_by_table.items()},
        [event for transaction in transactions for event in transaction.events],
        timestamps=np.concatenate([transaction.timestamps for transaction in transactions]),
    )


def complete_request_transaction(
    keys: RedisKeys, transaction: Transaction, old_lifecycle: Lifecycle, old_schema: AttributeSchema
) -> Transaction:
    """Add the commands and events that follow from the transaction's changes to `old_lifecycle` and `old_schema`."""
    commit_state = transaction.commit_state
    lifecycle = transaction.lifecycle or old_lifecycle
    retired_ids = [version_id for version_id in old_lifecycle.live if version_id not in lifecycle.live]
    transaction.lifecycle = lifecycle
    transaction.commit_state = replace(
        commit_state, usage={version_id: commit_state.usage[version_id] for version_id in lifecycle.live}
    )
    transaction.commands += redis_commands.write_lifecycle(keys, lifecycle, retired_ids)
    new_events: list[events.Event] = []
    if commit_state.attribute_schema != old_schema:
        new_events.append(events.SchemaChanged(commit_state.seq + 1, commit_state.attribute_schema))
    for transition in rules.list_transitions(old_lifecycle, lifecycle):
        new_events.append(events.VersionChanged(commit_state.seq + len(new_events) + 1, *transition))
    transaction.events = [(None, events.encode_event(event)) for event in new_events]
    return transaction
