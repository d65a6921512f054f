"""`report`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import config_option, existing_path, json_option, print_json, version_option
from sidstream.cli.file_options import embedding_options, print_stderr, read_sid_file, sid_options, single_option
from sidstream.cli.sources import embeddings_option, open_source, sample_option
from sidstream.errors import InvalidInput
lazy from sidstream.files.atomic import check_writable, replace_atomically
lazy from sidstream.files.read.labels import read_labels
lazy from sidstream.files.sid_table import SidTable
lazy from sidstream.quality.metrics import evaluate
lazy from sidstream.quality.report import ReportData, VersionRow, compute_random_baseline, count_churn, render_report
lazy from sidstream.storage.snapshot import Snapshot

# With more, the churn chart's legend leaves too little width for the bars.
_MAX_COMPARED_VERSIONS = 3


@click.command()
@click.argument("file", required=False, type=existing_path)
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="An HTML file.")
@single_option("--titles", type=existing_path, help="A file of item titles.  [default: show the ids]")
@single_option("--title-column", metavar="NAME", help="The title column of that file.")
@single_option("--against", type=existing_path, help="A file of other SIDs for the same items, to show churn.")
@sid_options
@embeddings_option
@embedding_options
@version_option
@sample_option
@click.option(
    "--max-items",
    type=click.IntRange(min=1),
    default=1_000_000,
    show_default=True,
    help="Maximum number of items embedded in the page, and searchable in it.",
)
@json_option
@config_option
def report(
    file: Path | None,
    output: Path,
    titles: Path | None,
    title_column: str | None,
    against: Path | None,
    embeddings: Path | None,
    version_id: int | None,
    sample: int,
    max_items: int,
    as_json: bool,
    **columns: Any,
) -> None:
    """Render a live version, or the SIDs in FILE, as a self-contained HTML page."""
    if title_column and not titles:
        raise click.UsageError("--title-column needs --titles")
    inputs = filter(None, (file, titles, against, embeddings, columns["ids"]))
    if output.exists() and any(map(output.samefile, inputs)):
        raise InvalidInput(f"{output} is one of the input files; name another output")
    check_writable(output)

    source = open_source(file, version_id, embeddings, **columns)
    table = source.table
    labels = (
        read_labels(titles, title_column, item_ids=source.catalog_order, log_callback=print_stderr) if titles else {}
    )
    churn = {}
    if against:
        other = read_sid_file(against)
        churn[against.name] = count_churn(table.item_ids, table.sids, other.item_ids, other.sids)
    quality = evaluate(source.vectors, table.sids, table.codebook_sizes, sample=sample)
    name = file.resolve().name if file else ""
    data = ReportData(name, table.item_ids, table.sids, quality, table.codebook_sizes, labels, churn=churn)
    if source.vectors is not None:
        data = replace(data, random_baseline=compute_random_baseline(source.vectors, table.sids, sample))
    if source.snapshot:
        data = _add_index_data(data, table, source.snapshot)
    with replace_atomically(output) as path:
        # A file's name need not be valid UTF-8.
        path.write_bytes(render_report(data, max_items).encode(errors="replace"))
    if as_json:
        print_json({"output": str(output), "items": len(table.item_ids), "version": table.version})
    else:
        click.echo(f"Wrote {output}: {len(table.item_ids):,} items.")


def _add_index_data(data: ReportData, table: SidTable, snapshot: Snapshot) -> ReportData:
    """Add the index's version history, churn against the nearest live versions, and the SIDs of deleted items."""
    assert table.version is not None
    assert table.rows is not None
    churn = dict(data.churn)
    rows = table.rows.tolist()
    reported_version_id = table.version
    other_version_ids = sorted(
        set(snapshot.lifecycle.live) - {reported_version_id},
        key=lambda version_id: abs(version_id - reported_version_id),
    )
    for version_id in sorted(other_version_ids[:_MAX_COMPARED_VERSIONS]):
        other = snapshot.read_live_assignments(version_id)
        churn[f"version {version_id}"] = count_churn(rows, table.sids, other.rows.tolist(), other.sids)
    versions = [
        VersionRow(
            version_id,
            record.state,
            record.created_at,
            pins=list(record.pins),
            item_count=record.build.items,
            base_version_id=record.build.base,
            churn=record.build.churn,
            silhouette=record.build.silhouette_after,
        )
        for version_id, record in snapshot.lifecycle.versions.items()
    ]
    return replace(
        data,
        name=f"{snapshot.spec.name}, version {table.version}",
        issued_sids=snapshot.read_assignments(table.version).sids,
        churn=churn,
        versions=versions,
    )
