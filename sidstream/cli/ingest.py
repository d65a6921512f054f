"""`load`, `send`, `sync` and `delete`."""

from dataclasses import asdict
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    escape_unprintable,
    existing_path,
    json_option,
    load_command_settings,
    open_command_backends,
    print_json,
    show_progress,
)
from sidstream.cli.file_options import (
    build_interactions_options,
    embedding_options,
    print_stderr,
    read_sid_file,
    sid_options,
)
from sidstream.errors import InvalidInput
lazy from sidstream.admin.load import load_index, resolve_index_settings
lazy from sidstream.admin.send import read_destination, resolve_attribute_schema
lazy from sidstream.admin.sync import sync_index
lazy from sidstream.client.producer import Producer
lazy from sidstream.core.index.id_table import StringArray
lazy from sidstream.executors.factory import read_configured_interactions
lazy from sidstream.files.read.embeddings import Embeddings, read_embeddings
lazy from sidstream.files.read.ids import read_ids
lazy from sidstream.files.sid_import import import_attributes, import_sids
lazy from sidstream.serde.attributes import AttributeSchema, decode_attributes, merge_attribute_schemas
lazy from sidstream.serde.sid import format_sid
lazy from sidstream.settings import Settings

_file_argument = click.argument("file", type=existing_path)


def _read_file(
    file: Path, settings: Settings, columns: dict[str, Any], model: str | None, schema: AttributeSchema
) -> Embeddings:
    """Read `file`, and check its `model` column against `model` as the writer checks a record's field."""
    is_ignored = any(fnmatchcase("model", pattern) for pattern in settings.input.ignore_fields)
    return read_embeddings(
        file, log_callback=print_stderr, model=None if is_ignored else model, attribute_schema=schema, **columns
    )


@click.command()
@_file_argument
@embedding_options
@click.option(
    "--sids",
    "sids_path",
    type=existing_path,
    help="Import these SIDs (an export directory, index.json, .npy or a table) instead of building, and pin them.",
)
@sid_options
@build_interactions_options
@click.option("--resolve-collisions", is_flag=True, help="Assign a free last code to items with a duplicate SID.")
@json_option
@config_option
def load(
    file: Path,
    sids_path: Path | None,
    interactions: Path | None,
    resolve_collisions: bool,
    as_json: bool,
    **columns: Any,
) -> None:
    """Bulk-load FILE into an empty index, as version 1. If interrupted, run it again."""
    if resolve_collisions and sids_path is None:
        raise click.UsageError("--resolve-collisions needs --sids")
    if interactions and sids_path:
        raise click.UsageError("--interactions applies to a build, which --sids skips")
    with open_command_backends(interactions=interactions) as backends:
        header = backends.store.read_with_header()[0]
        model = backends.settings.index.model or (header.spec.model if header else None)
        table = None if sids_path is None else read_sid_file(sids_path)
        schema = merge_attribute_schemas(
            header.attribute_schema if header else {}, table.attribute_schema if table else {}
        )
        schema = merge_attribute_schemas(schema, backends.settings.index.attributes)
        backends = backends.with_index_settings(attributes=schema)
        embeddings = _read_file(file, backends.settings, columns, model, schema)
        attributes = embeddings.attributes
        backends = resolve_index_settings(backends, embeddings.vectors.shape[1])
        imported = None
        matched = None
        uses_interactions = False
        if table is None:
            matched = read_configured_interactions(backends.settings, embeddings.item_ids, print_stderr)
        else:
            if table.codebook_sizes and "codebook_sizes" not in backends.settings.index.model_fields_set:
                backends = backends.with_index_settings(codebook_sizes=table.codebook_sizes)
            sizes = backends.settings.index.codebook_sizes
            imported = import_sids(table, embeddings.item_ids, sizes, resolve_collisions=resolve_collisions)
            uses_interactions = table.behavioural
            attributes = import_attributes(table, embeddings.item_ids, attributes)
        # As `str` objects, the item ids would take a third of the load's memory.
        item_ids = StringArray.from_strings(embeddings.item_ids)
        vectors = embeddings.vectors
        del embeddings
        with show_progress() as progress:
            progress("loading", 0)
            sids, deleted = (imported.sids, imported.deleted) if imported else (None, None)
            load_index(backends, item_ids, vectors, sids, progress, deleted, matched, uses_interactions, attributes)
            progress("done", 1)
        spec = backends.store.get_header().spec
    reassignments = imported.reassignments if imported else []
    if as_json:
        changed = [
            {"item_id": change.item_id, "old": change.old_sid, "new": change.new_sid} for change in reassignments
        ]
        summary = {"index": spec.name, "version": 1, "items": len(vectors), "dimension": spec.dimension}
        counts = matched and matched.get_counts()
        print_json(summary | {"codebook_sizes": spec.codebook_sizes, "changed": changed, "interactions": counts})
        return
    for change in reassignments:
        item_id = escape_unprintable(change.item_id)
        click.echo(f"{item_id}: {format_sid(change.old_sid)} was taken; now {format_sid(change.new_sid)}")
    click.echo(f"Loaded {len(vectors):,} items into index {spec.name!r} as version 1.")


@click.command()
@_file_argument
@embedding_options
@click.option("--no-check", is_flag=True, help="Skip validation against the index in Redis.")
@click.option("--update-only", is_flag=True, help="Only change the vectors or attributes of live items; never add one.")
@json_option
@config_option
def send(file: Path, no_check: bool, update_only: bool, as_json: bool, **columns: Any) -> None:
    """Send the items of FILE to the input topic. FILE must have ids, or come with --ids."""
    settings = load_command_settings()
    header = None if no_check else read_destination(settings)
    if isinstance(header, str):
        click.echo(f"Sending without a check of the dimension and the model: {header}", err=True)
        header = None
    spec = header.spec if header else None
    model = settings.index.model or (spec.model if spec else None)
    schema = resolve_attribute_schema(settings, header)
    embeddings = _read_file(file, settings, columns | {"are_vectors_optional": update_only}, model, schema)
    if not embeddings.has_ids:
        raise InvalidInput(f"{file} has no item ids, and row numbers could overwrite loaded items; add --ids")
    dimension = embeddings.vectors.shape[1]
    if spec and dimension not in (0, spec.dimension):
        raise InvalidInput(f"the vectors have {dimension} values, but index {spec.name!r} takes {spec.dimension}")
    attributes = map(decode_attributes, embeddings.attributes.texts) if embeddings.attributes else None
    with Producer.from_settings(settings) as producer:
        if update_only:
            producer.update(embeddings.item_ids, embeddings.vectors if dimension else None, attributes=attributes)
        else:
            producer.send(embeddings.item_ids, embeddings.vectors, attributes=attributes)
    if as_json:
        print_json({"topic": producer.topic, "items": len(embeddings.item_ids)})
    else:
        click.echo(f"Sent {len(embeddings.item_ids):,} items to {producer.topic}.")


def _parse_dump_time(as_of: str) -> datetime:
    try:
        timestamp = datetime.fromisoformat(as_of)
    except ValueError:
        timestamp = None
    if timestamp is None or timestamp.tzinfo is None:
        raise InvalidInput(f"--as-of needs a time with its zone, such as 2030-05-17T02:00Z, not {as_of!r}")
    if timestamp > datetime.now(UTC):
        raise InvalidInput(f"--as-of {as_of} is in the future")
    if timestamp.timestamp() < 0:
        raise InvalidInput(f"--as-of {as_of} is before 1970")
    return timestamp


@click.command()
@_file_argument
@embedding_options
@click.option(
    "--as-of",
    metavar="TIME",
    required=True,
    help="Start time of the dump, such as 2030-05-17T02:00Z. Newer events take precedence.",
)
@click.option("--dry-run", is_flag=True, help="Print the counts without sending anything.")
@click.option(
    "--max-deletes",
    type=click.IntRange(min=0),
    metavar="N",
    help="Fail if more items would be deleted.  [default: 10% of the items]",
)
@json_option
@config_option
def sync(file: Path, as_of: str, dry_run: bool, max_deletes: int | None, as_json: bool, **columns: Any) -> None:
    """Make the index equal to FILE, a full dump, by sending only what differs.

    Items that are not in FILE are deleted. Items with an event newer than --as-of are skipped.
    """
    timestamp = _parse_dump_time(as_of)
    with open_command_backends() as backends:
        read_dump = partial(_read_file, file, backends.settings, columns)
        result = sync_index(backends, read_dump, int(timestamp.timestamp() * 1000), max_deletes, dry_run)
    if as_json:
        counts = {name: count for name, count in asdict(result).items() if count is not None}
        print_json(counts | {"as_of": timestamp.isoformat(), "dry_run": dry_run})
        return
    click.echo(
        f"{'Would send' if dry_run else 'Sent'} {result.added:,} new items, {result.changed:,} new vectors and "
        f"{result.deleted:,} deletes. {result.unchanged:,} items are the same."
    )
    if result.attributes_changed is not None:
        click.echo(f"{'Would send' if dry_run else 'Sent'} only attributes for {result.attributes_changed:,} items.")
    click.echo(
        f"The dump is as of {timestamp.isoformat(timespec='seconds')}. {result.newer:,} items have had an event "
        "since, and stay as they are."
    )


@click.command()
@click.argument("items", nargs=-1)
@click.option("--file", type=existing_path, help="A list or table of ids.")
@click.option("--id-column", metavar="NAME", help="The file's column of ids, if it cannot be inferred.")
@json_option
@config_option
def delete(items: tuple[str, ...], file: Path | None, id_column: str | None, as_json: bool) -> None:
    """Delete ITEMS, or the items that a file lists. Their SIDs stay reserved."""
    if bool(items) == bool(file):
        raise click.UsageError("give either ITEMS or --file")
    settings = load_command_settings()
    item_ids = list(dict.fromkeys(items)) if file is None else read_ids(file, id_column, print_stderr)
    if isinstance(cause := read_destination(settings), str):
        click.echo(f"Deleting without a check of the index: {cause}", err=True)
    with Producer.from_settings(settings) as producer:
        producer.delete(item_ids)
    if as_json:
        print_json({"topic": producer.topic, "items": len(item_ids)})
    else:
        click.echo(f"Sent {len(item_ids):,} deletes to {producer.topic}.")
