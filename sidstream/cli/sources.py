"""The input of `export`, `evaluate` and `report`: a file of SIDs, or a live version."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import existing_path, open_command_backends
from sidstream.cli.file_options import print_stderr, read_sid_file, single_option
from sidstream.errors import InvalidInput, NoSuchVersion, RetiredVersion
lazy from sidstream.core.arrays import Matrix
lazy from sidstream.files.read.embeddings import read_embeddings
lazy from sidstream.files.sid_import import assign_positional_ids
lazy from sidstream.files.sid_table import SidTable, build_version_table
lazy from sidstream.storage.model import Lifecycle
lazy from sidstream.storage.snapshot import Snapshot

embeddings_option = single_option("--embeddings", type=existing_path, help="The vectors of the items in FILE.")
sample_option = click.option(
    "--sample", type=click.IntRange(min=2), default=2000, show_default=True, help="Number of items to score."
)


class SidSource:
    """An SID table with its optional vectors and index snapshot.

    Not a dataclass, since that would resolve the lazy imports in its annotations for `--help`.

    Args:
        vectors: [len(table), dimension], in the table's order.
        catalog_order: The item ids in load order, for label files that have no ids.
        snapshot: The index, where the source is a live version.
    """

    def __init__(
        self,
        table: SidTable,
        vectors: Matrix | None,
        catalog_order: list[str],
        snapshot: Snapshot | None = None,
    ) -> None:
        self.table = table
        self.vectors = vectors
        self.catalog_order = catalog_order
        self.snapshot = snapshot


def open_source(file: Path | None, version_id: int | None, embeddings: Path | None, **columns: Any) -> SidSource:
    if file is not None and version_id is not None:
        raise click.UsageError("give FILE or --version, not both")
    if file is None:
        if embeddings is not None:
            raise click.UsageError("--embeddings goes with FILE; a live version has its own vectors")
        with open_command_backends() as backends:
            snapshot = backends.read_index()[0]
        table = read_version_sids(snapshot, resolve_live_version(snapshot.lifecycle, version_id))
        assert table.rows is not None
        return SidSource(table, snapshot.read_vectors(table.rows), list(snapshot.items.item_ids), snapshot)

    table = read_sid_file(file)
    if embeddings is None:
        return SidSource(table, None, table.item_ids)
    provided = read_embeddings(embeddings, log_callback=print_stderr, **columns)
    table = assign_positional_ids(table, provided.item_ids)
    if provided.item_ids == table.item_ids:
        return SidSource(table, provided.vectors, provided.item_ids)
    row_by_id = {item_id: row for row, item_id in enumerate(provided.item_ids)}
    if missing := [item_id for item_id in table.item_ids if item_id not in row_by_id]:
        hint = "" if provided.has_ids else "; its ids are row numbers from 0, unless --ids names others"
        raise InvalidInput(f"{embeddings} lacks {len(missing):,} of the items in {file}, such as {missing[0]!r}{hint}")
    return SidSource(table, provided.vectors[[row_by_id[item_id] for item_id in table.item_ids]], provided.item_ids)


def resolve_live_version(lifecycle: Lifecycle, version_id: int | None) -> int:
    """Return `version_id`, or the active version if it is None.

    Raises:
        NoSuchVersion: if the version does not exist.
        RetiredVersion: if it is retired.
    """
    version_id = version_id or lifecycle.active
    if version_id is None:
        raise NoSuchVersion("the index has no version yet")
    if lifecycle.get_version(version_id).state == "retired":
        raise RetiredVersion(f"version {version_id} is retired; live versions: {lifecycle.live}")
    return version_id


def read_version_sids(snapshot: Snapshot, version_id: int) -> SidTable:
    """Return the SID table of a version, with its attributes. Its vectors are `snapshot.read_vectors(table.rows)`."""
    spec = snapshot.spec
    assignments = snapshot.read_assignments(version_id)
    metadata = {"model": spec.model, "version": version_id, "seq": snapshot.commit_state.seq}
    uses_interactions = snapshot.lifecycle.versions[version_id].build.behavioural
    table = build_version_table(
        snapshot.items, assignments, spec.codebook_sizes, behavioural=uses_interactions, **metadata
    )
    if not snapshot.attribute_schema:
        return table
    assert table.rows is not None
    return replace(
        table, attribute_schema=dict(snapshot.attribute_schema), attributes=snapshot.read_attributes(table.rows)
    )
