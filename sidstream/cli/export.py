"""`export`."""

import json
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from sidstream.cli.common import (
    config_option,
    create_shutdown_event,
    existing_path,
    json_option,
    load_command_settings,
    open_command_backends,
    open_command_store,
    print_json,
    version_option,
)
from sidstream.cli.file_options import read_sid_file, sid_options
from sidstream.cli.sources import read_version_sids, resolve_live_version
from sidstream.cli.versions import validate_pin_name
from sidstream.errors import SidstreamError
from sidstream.files.export.formats import DEFAULT_FORMATS, FALLBACK_SIDS_FILE, FORMATS
lazy from sidstream.admin.export import ExportFollower, filter_table
lazy from sidstream.admin.submit import submit_request, take_published_snapshot
lazy from sidstream.client.client import Client
lazy from sidstream.files.export.directory import prepare_directory, write_export
lazy from sidstream.files.export.options import ExportOptions
lazy from sidstream.files.export.series import ExportSeries
lazy from sidstream.files.export.tokens import load_vocabulary
lazy from sidstream.files.sid_table import SidTable
lazy from sidstream.observability.logging import configure_logs
lazy from sidstream.storage.fallback_sids import compute_fallback_sids
lazy from sidstream.storage.requests import Pin, Unpin
lazy from sidstream.storage.snapshot import Snapshot

_FOLLOW_PARAMETERS = ("interval_seconds", "keep_count")


def _parse_filters(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[dict[str, Any]]:
    try:
        filters = list(map(json.loads, texts))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"invalid JSON: {error}") from None
    if not all(isinstance(where, dict) for where in filters):
        raise click.BadParameter('expected a JSON object, such as {"in_stock": true}')
    return filters


@click.command()
@click.argument("file", required=False, type=existing_path)
@click.option(
    "-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="Output directory."
)
@click.option(
    "--format",
    "formats",
    multiple=True,
    type=click.Choice(FORMATS, case_sensitive=False),
    help="Repeat for several.  [default: all but grid and the engines' catalogs]",
)
@version_option
@click.option("--pin", metavar="NAME", help="The pin to put on the version.  [default: a new, unique name]")
@click.option("--no-pin", is_flag=True, help="Do not pin the version: no model will be served from this export.")
@click.option(
    "--include-deleted", is_flag=True, help="Keep deleted items in jsonl, csv, index-json and grid, for histories."
)
@click.option(
    "--levels",
    type=click.IntRange(min=1),
    metavar="N",
    help="Write the first N codes, except in parquet.  [default: 3 with flashrec or vllm-gr, or else all]",
)
@click.option(
    "--where",
    "filters",
    multiple=True,
    metavar="JSON",
    callback=_parse_filters,
    help="Export the items whose attributes match. Repeat for several tries in vllm-gr.",
)
@click.option(
    "--tokenizer",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The Hugging Face directory of the model, for its token ids.",
)
@click.option(
    "--token-format",
    metavar="TEMPLATE",
    help="Such as '<s_{level}_{code}>'.  [default: the tokenizer's, that with flashrec, or '<{level}_{code}>']",
)
@click.option("--follow", is_flag=True, help="Keep running, and publish a new export whenever the items change.")
@click.option(
    "--interval",
    "interval_seconds",
    type=click.FloatRange(0.1, 86_400),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="With --follow: the time between checks for changes.",
)
@click.option(
    "--keep",
    "keep_count",
    type=click.IntRange(min=2),
    default=10,
    show_default=True,
    metavar="N",
    help="With --follow: the number of exports to retain.",
)
@sid_options
@json_option
@config_option
def export(
    file: Path | None,
    output: Path,
    formats: tuple[str, ...],
    version_id: int | None,
    pin: str | None,
    no_pin: bool,
    include_deleted: bool,
    levels: int | None,
    filters: list[dict[str, Any]],
    tokenizer: Path | None,
    token_format: str | None,
    follow: bool,
    interval_seconds: float,
    keep_count: int,
    as_json: bool,
) -> None:
    """Write one version, or the SIDs in FILE, for trainers, decoders and inference engines.

    A live version is exported from a consistent snapshot, and pinned so that it keeps receiving new items.
    FILE is a `build` result, or a table or index.json whose SIDs fit the setting index.codebook_sizes.
    """
    if file and version_id:
        raise click.UsageError("give FILE or --version, not both")
    if no_pin and pin is not None:
        raise click.UsageError("give --pin or --no-pin, not both")
    formats = formats or DEFAULT_FORMATS
    if filters and include_deleted:
        raise click.UsageError("give --where or --include-deleted, not both: deleted items have no attributes")
    if len(filters) > 1 and set(formats) - {"parquet"} != {"vllm-gr"}:
        raise click.UsageError("only --format vllm-gr takes several --where; combine conditions in one JSON object")
    _check_follow_options(click.get_current_context())
    options = ExportOptions(levels, token_format, load_vocabulary(tokenizer) if tokenizer else None)
    if follow:
        assert version_id is not None
        with ExportSeries(output, keep_count) as series:
            _follow_version(version_id, series, formats, options, filters, interval_seconds)
        return

    def write_table(table: SidTable, metadata: dict[str, Any], fallback_sids: SidTable | None) -> dict[str, Any]:
        masks = filter_table(table, filters)
        metadata = metadata | {"where": filters}
        return write_export(table, output, formats, metadata, include_deleted, fallback_sids, options, masks)

    prepare_directory(output, formats)
    if file:
        table = read_sid_file(file)
        sizes = table.codebook_sizes or load_command_settings().index.codebook_sizes
        manifest = write_table(replace(table, codebook_sizes=sizes), {}, None)
    else:
        manifest = _export_live_version(version_id, pin, no_pin, include_deleted, write_table)
    if as_json:
        print_json(manifest)
        return
    click.echo(f"Exported {manifest['count']:,} items to {output}: {', '.join(manifest['files'])}")
    if file and not table.codebook_sizes:
        click.echo(f"{file} states no codebook sizes, so index.codebook_sizes was used: {list(sizes)}")
    if "nvidia-sid-gr" in formats and manifest["levels"] < len(manifest["codebook_sizes"]):
        click.echo("Items share prefixes, so start NVIDIA's server with --catalog-allow-duplicate-token-paths.")
    if fallback_count := manifest["stand_in_count"]:
        click.echo(f"{fallback_count:,} deleted items have a fallback SID; {FALLBACK_SIDS_FILE} lists them.")
    if pin := manifest.get("pin"):
        version_id = manifest["version"]
        click.echo(
            f"Version {version_id} is pinned; `sidstream unpin {version_id} --name {pin}` when no model needs it."
        )


def _check_follow_options(context: click.Context) -> None:
    arguments = context.params
    if not arguments["follow"]:
        if any(context.get_parameter_source(name) != ParameterSource.DEFAULT for name in _FOLLOW_PARAMETERS):
            raise click.UsageError("--interval and --keep need --follow")
        return
    if arguments["version_id"] is None:
        raise click.UsageError("--follow needs --version: the one that the served model was trained on")
    unsupported = {
        "--pin": arguments["pin"] is not None,
        "--include-deleted": arguments["include_deleted"],
        "--format grid": "grid" in arguments["formats"],
        "--json": arguments["as_json"],
    }
    for option in filter(unsupported.get, unsupported):
        raise click.UsageError(f"give --follow or {option}, not both")


def _follow_version(
    version_id: int,
    series: ExportSeries,
    formats: Sequence[str],
    options: ExportOptions,
    filters: list[dict[str, Any]],
    interval_seconds: float,
) -> None:
    settings = load_command_settings()
    configure_logs(settings.log, settings.index.name)
    with open_command_store() as store:
        spec = store.get_header().spec
    with Client.from_settings(settings) as client, client.subscribe(version_id) as replica:
        follower = ExportFollower(replica, spec, series, formats, options, filters)
        follower.run(interval_seconds, create_shutdown_event())


def _export_live_version(
    version_id: int | None,
    pin: str | None,
    no_pin: bool,
    include_deleted: bool,
    write_table: Callable[[SidTable, dict[str, Any], SidTable | None], dict[str, Any]],
) -> dict[str, Any]:
    """Pin and export `version_id`, or the active one, and return `write_table(table, metadata, fallback_sids)`.

    Without `pin` or `no_pin` the pin gets a unique name, and is removed again if the export fails.
    """
    is_generated_pin = pin is None and not no_pin
    if is_generated_pin:
        pin = f"export-{time.strftime('%Y%m%d', time.gmtime())}-{secrets.token_hex(4)}"
    with open_command_backends() as backends:
        version_id = resolve_live_version(backends.store.get_header().lifecycle, version_id)
        try:
            snapshot = take_published_snapshot(
                backends, None if pin is None else Pin(version_id, validate_pin_name(pin))
            )
            # An unpinned version may have been retired since the first check.
            table = read_version_sids(snapshot, resolve_live_version(snapshot.lifecycle, version_id))
            cursor = snapshot.manifest.published
            metadata = {
                "index": snapshot.spec.name,
                "uuid": snapshot.spec.uuid,
                "offset": cursor.offset,
                "epoch": cursor.epoch,
                "pin": pin,
            }
            fallback_sids = _read_fallback_sids(snapshot, version_id) if include_deleted else None
            table = replace(table, seq=cursor.seq)
            return write_table(table, metadata, fallback_sids)
        except BaseException:
            with suppress(SidstreamError):
                if is_generated_pin and pin in backends.store.get_header().lifecycle.get_version(version_id).pins:
                    submit_request(backends, Unpin(version_id, pin))
            raise


def _read_fallback_sids(snapshot: Snapshot, version_id: int) -> SidTable | None:
    rows, sids = compute_fallback_sids(snapshot, version_id)
    return SidTable(snapshot.items.get_item_ids(rows), sids, rows=rows) if len(rows) else None
