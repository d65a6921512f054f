"""`get`, `resolve`, `translate` and `explain`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
lazy import msgspec

from sidstream.cli.common import (
    config_option,
    escape_unprintable,
    format_table,
    json_option,
    load_command_settings,
    open_command_store,
    print_json,
    version_option,
)
from sidstream.cli.file_options import print_stderr
lazy from sidstream.admin.explain import explain_item
lazy from sidstream.client.client import Client
lazy from sidstream.client.version import Version
lazy from sidstream.files.translate.fields import FieldTranslator
lazy from sidstream.files.translate.rewrite import rewrite_histories
lazy from sidstream.files.translate.translator import SidTranslator
lazy from sidstream.serde.sid import StandIn, format_sid, parse_sid


@contextmanager
def _open_version(version_id: int | None) -> Iterator[Version]:
    with Client.from_settings(load_command_settings()) as client:
        yield client.active() if version_id is None else client.version(version_id)


@click.command()
@click.argument("items", nargs=-1, required=True)
@version_option
@click.option("--include-deleted", is_flag=True, help="Also print deleted items' SIDs, or their fallback SIDs.")
@json_option
@config_option
def get(items: tuple[str, ...], version_id: int | None, include_deleted: bool, as_json: bool) -> None:
    """Print the SIDs of ITEMS. Exits 1 if any has none."""
    with _open_version(version_id) as version:
        live_sids = version.get_many(items)
        sids = version.get_many(items, include_deleted=True) if include_deleted else live_sids
    results = [
        (item, sid, ["deleted"] * bool(sid and not live_sid) + ["stand_in"] * isinstance(sid, StandIn))
        for item, sid, live_sid in zip(items, sids, live_sids, strict=True)
    ]
    if as_json:
        entries = [{"item_id": item, "sid": sid} | dict.fromkeys(flags, True) for item, sid, flags in results]
        print_json({"version": version.number, "items": entries})
    else:
        # On standard error, so that the output stays one line per item.
        click.echo(f"Version {version.number}{' (the active one)' * (version_id is None)}:", err=True)
        for item, sid, flags in results:
            click.echo("\t".join([escape_unprintable(item), format_sid(sid) if sid else "not found", *flags]))
    sys.exit(int(None in sids))


@click.command()
@click.argument("sids", nargs=-1, required=True)
@version_option
@json_option
@config_option
def resolve(sids: tuple[str, ...], version_id: int | None, as_json: bool) -> None:
    """Print the items of SIDS, such as 12-7-200-3. Exits 1 if any is not live."""
    parsed = [parse_sid(sid) for sid in sids]
    with _open_version(version_id) as version:
        resolutions = list(zip(parsed, version.resolve_many(parsed), strict=True))
    if as_json:
        print_json(
            {
                "version": version.number,
                "sids": [{"sid": sid, **resolution._asdict()} for sid, resolution in resolutions],
            }
        )
    else:
        for sid, (status, item_id) in resolutions:
            description = "never issued" if item_id is None else f"{status}\t{escape_unprintable(item_id)}"
            click.echo(f"{format_sid(sid)}\t{description}")
    sys.exit(int(any(resolution.status != "live" for _, resolution in resolutions)))


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--from", "source", required=True, type=int, metavar="N", help="The version of FILE's SIDs.")
@click.option("--to", "target", required=True, type=int, metavar="M", help="The version to translate to.")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A new file.")
@click.option(
    "--field",
    "named_fields",
    multiple=True,
    metavar="PATH",
    help="A field or column of SIDs, such as history or events.sid; repeatable. Tokens are detected without it.",
)
@click.option("--ignore", "ignored_fields", multiple=True, metavar="PATH", help="A field to skip; repeatable.")
@click.option(
    "--padding",
    type=click.IntRange(-1, 1 << 30),
    metavar="CODE",
    help="The code that pads histories, if not negative.",
)
@click.option("--stand-ins", is_flag=True, help="For an item with no new SID, use a fallback from its old cluster.")
@click.option("--missing", metavar="TEXT", help="Where there is no new SID, write this; in a list of integers, null.")
@json_option
@config_option
def translate(
    file: Path,
    source: int,
    target: int,
    output: Path,
    stand_ins: bool,
    missing: str | None,
    named_fields: tuple[str, ...],
    ignored_fields: tuple[str, ...],
    padding: int | None,
    as_json: bool,
) -> None:
    """Rewrite the SIDs in FILE, a JSON, CSV, Parquet or text file of histories, for another version."""
    with Client.from_settings(load_command_settings()) as client:
        lookup_sids = partial(
            client.translate_many, source=source, target=target, include_deleted=True, stand_ins=stand_ins
        )
        translator = SidTranslator(lookup_sids, client.codebook_sizes, missing, padding)
        fields = FieldTranslator(translator, named_fields, ignored_fields)
        report_path = rewrite_histories(file, output, fields, print_stderr)
    fallback_count = len(translator.fallback_sids)
    missing_count = len(translator.missing_sids)
    if as_json:
        counts = {"distinct": translator.distinct_count, "stand_ins": fallback_count, "missing": missing_count}
        print_json({"output": str(output), "from": source, "to": target, **counts})
        return
    click.echo(f"Wrote {output}: {translator.distinct_count:,} distinct SIDs, from version {source} to {target}.")
    if report_path:
        click.echo(
            f"{fallback_count:,} got a fallback SID and {missing_count:,} are missing; {report_path} lists them."
        )


@click.command()
@click.argument("item")
@version_option
@json_option
@config_option
def explain(item: str, version_id: int | None, as_json: bool) -> None:
    """Print ITEM's SID in each live version, its nearest neighbors, and the items that share its prefix."""
    with _open_version(version_id) as version, open_command_store() as store:
        explanation = explain_item(store, version, item)
    if as_json:
        print_json(msgspec.to_builtins(explanation))
        return
    click.echo(f"{escape_unprintable(item)} is {'present' if explanation.present else 'deleted'}.\n")
    sids = [(sid_version_id, format_sid(sid) if sid else "none") for sid_version_id, sid in explanation.sids.items()]
    click.echo(format_table(("version", "SID"), sids))
    click.echo(f"\nIts nearest neighbors at insertion, with their SIDs in version {explanation.version}:")
    neighbor_rows = [
        (other.item_id, format_sid(other.sid), f"{other.similarity:.3f}") for other in explanation.neighbours
    ]
    click.echo(
        format_table(("item", "SID", "similarity"), neighbor_rows)
        if neighbor_rows
        else "None. They are kept only for a streamed item, while a live version's model may not know it."
    )
    click.echo(f"\nOther items with its prefix in version {explanation.version}:")
    cluster_rows = [(other.item_id, format_sid(other.sid)) for other in explanation.mates]
    click.echo(format_table(("item", "SID"), cluster_rows) if cluster_rows else "None.")
