"""Adopt a rebuild as a live version, in steps that are short enough to interleave with stream batches."""

from collections.abc import Callable, Generator
from copy import copy

import pyarrow as pa
from msgspec.structs import replace

from sidstream.core.arrays import Floats
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.catch_up import VersionCatchUp
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.sid_assigner import SidAssigner
from sidstream.errors import InvalidInput, Unavailable
from sidstream.storage import redis_commands, segments, tables
from sidstream.storage.keys import RedisKeys
from sidstream.storage.model import BuildInfo, FileEdit, VersionUsage
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.redis_store import Command
from sidstream.storage.requests import Adopt
from sidstream.writer.commit import CommitPipeline
from sidstream.writer.file_jobs import FileJobs
from sidstream.writer.index_state import IndexState
from sidstream.writer.stream.input_reader import InputReader
from sidstream.writer.transaction import Transaction

# Each step yields its writes to the staged keys, or None while it waits for storage.
# The returned transaction is committed before the next stream batch.
RequestSteps = Generator[list[Command] | None, None, Transaction]


def snapshot_items(items: ItemTable) -> ItemTable:
    """Return a copy for the files thread, in which `item_ids`, `is_live` and `changed_at` are frozen."""
    snapshot = copy(items)
    # The id table is append-only, so a shallow copy fixes its length.
    snapshot.item_ids = copy(items.item_ids)
    snapshot.is_live = items.is_live.copy()
    snapshot.changed_at = items.changed_at.copy()
    return snapshot


def store_candidate(
    storage: ObjectStore, items: ItemTable, request: Adopt, clock: Callable[[], float]
) -> tuple[list[FileEdit], Assignments, list[Floats]]:
    """Store the candidate's table without the items that changed after the compactor's snapshot. Runs on `files`.

    Returns:
        The manifest edits, and the candidate's assignments and codebooks.

    Raises:
        InvalidInput: if the candidate's rows refer to other items than they do in `items`.
    """
    table_name = tables.get_version_table_name(request.version)
    codebooks_table_name = tables.get_codebooks_table_name(request.version)
    codebooks = tables.to_codebooks([segments.read_file(storage, file) for file in request.files[codebooks_table_name]])
    stored_files = []
    chunks = []
    for file in request.files[table_name]:
        chunk = segments.read_file(storage, file)
        rows = chunk["row"].to_numpy()
        # A restore after the compactor's snapshot may have renumbered the rows.
        if rows.max(initial=-1) >= len(items) or not chunk["item_id"].equals(
            pa.chunked_array([tables.build_id_column(items, rows)])
        ):
            raise InvalidInput("the index has been restored since the rebuild began")
        chunk = chunk.filter(items.changed_at[rows] <= request.build.changes)
        stored_files += segments.write_table(storage, table_name, [chunk], clock())
        chunks.append(chunk.drop_columns("item_id"))
    edits = [FileEdit(table_name, stored_files), FileEdit(codebooks_table_name, request.files[codebooks_table_name])]
    return edits, tables.to_assignments(chunks, len(codebooks)), codebooks


def stage_and_catch_up(
    keys: RedisKeys,
    pipeline: CommitPipeline,
    index: IndexState,
    reader: InputReader,
    file_jobs: FileJobs,
    version_id: int,
    assignments: Assignments,
    codebooks: list[Floats],
    build: BuildInfo,
) -> RequestSteps:
    """Write a stored candidate to the staged keys, and apply the changes made since the compactor's snapshot."""
    catalog = index.catalog
    # The loop below writes any change after this snapshot.
    snapshot = snapshot_items(catalog.items)
    # These two jobs are linear in the catalog size, so they must not block the stream.
    staging_writes = yield from file_jobs.await_job(
        lambda: redis_commands.stage_version(keys, snapshot, assignments, snapshot.is_live)
    )
    policy = index.get_split_policy(build)
    assigner = yield from file_jobs.await_job(
        lambda: SidAssigner(codebooks, assignments, snapshot.is_live, catalog.vectors, policy)
    )
    version_catch_up = VersionCatchUp(catalog, assigner, build.changes, index.edges.get_edges)
    yield from staging_writes

    catch_up_chunks = []
    while True:
        if index.catalog is not catalog:
            raise Unavailable("the index was reloaded while a new version was catching up; restarting the adoption")
        # At twice the stream's rate, catch-up converges under any load. Each step delays the stream.
        is_complete = version_catch_up.apply_changes(150 + 2 * reader.last_batch_size)
        changes = assigner.take_changes()
        item_ids = catalog.items.get_item_ids(changes.assignments.rows)
        catch_up_chunks.append(tables.from_assignments(changes.assignments, item_ids))
        commands = redis_commands.write_version_changes(keys.staged, item_ids, changes, may_undelete=True)
        if is_complete:
            break
        yield commands
    catalog.add_version(version_id, assigner, build.behavioural)
    usage = VersionUsage(assigner.issued_count, added=assigner.issued_count - len(assignments))
    return Transaction(
        replace(pipeline.commit_state, usage={**pipeline.commit_state.usage, version_id: usage}),
        [*commands, *redis_commands.publish_staged(keys, version_id)],
        {tables.get_version_table_name(version_id): pa.concat_tables(catch_up_chunks)},
    )
