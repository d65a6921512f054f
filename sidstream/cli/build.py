"""`sidstream build`: offline SID assignment for an embeddings file."""

import time
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    existing_path,
    json_option,
    load_command_settings,
    override_settings,
    print_json,
    show_progress,
)
from sidstream.cli.file_options import (
    build_interactions_options,
    embedding_options,
    print_stderr,
    read_sid_file,
    sid_options,
    single_option,
)
from sidstream.errors import InvalidInput
from sidstream.quality.formatting import format_percent
lazy from sidstream.core.build import CollaborativeEmbeddings
lazy from sidstream.core.build import build as build_layout
lazy from sidstream.executors.factory import (
    get_build_options,
    open_dataset,
    read_configured_interactions,
    rebuild_layout,
)
lazy from sidstream.files.atomic import check_writable
lazy from sidstream.files.read.embeddings import read_embeddings
lazy from sidstream.files.remap import build_remap_table, lookup_previous_sids, write_remap
lazy from sidstream.files.sid_import import check_code_range, check_no_collisions
lazy from sidstream.files.sid_table import SidTable, write_parquet
lazy from sidstream.quality.metrics import compute_churn
lazy from sidstream.settings import Settings


def _load_previous_sids(settings: Settings, previous: Path) -> tuple[Settings, SidTable]:
    """Read and validate the SIDs in `previous`, and default `index.codebook_sizes` and `index.model` from them."""
    table = read_sid_file(previous)
    index_settings = settings.index
    if table.model and index_settings.model and table.model != index_settings.model:
        raise InvalidInput(f"{previous} is of the model {table.model!r}, but index.model is {index_settings.model!r}")
    sizes = None if "codebook_sizes" in index_settings.model_fields_set else table.codebook_sizes
    settings = override_settings(settings, "index", codebook_sizes=sizes, model=table.model)
    check_code_range(table, settings.index.codebook_sizes)
    check_no_collisions(table)
    return settings, table


def _check_outputs(outputs: list[Path], inputs: list[Path | None]) -> None:
    if (suffix := outputs[0].suffix).lower() in (".csv", ".tsv", ".json", ".jsonl", ".npy", ".pt"):
        raise InvalidInput(f"build writes Parquet, not {suffix}; `sidstream export` converts its result")
    for target in outputs:
        for source in filter(None, inputs):
            if target.resolve().is_relative_to(source.resolve()):
                raise InvalidInput(f"the output {target} would be written over or into the input {source}")
        check_writable(target)


def _print_summary(summary: dict[str, Any]) -> None:
    level_count = len(summary["codebook_sizes"])
    click.echo("Wrote {items:,} SIDs of {} codes to {output} in {seconds} s.".format(level_count, **summary))
    if "remap" in summary:
        click.echo(
            "{kept:,} of {previous_items:,} earlier items keep their SID. The remap is {remap}.".format(**summary)
        )
    if "traffic_churn" in summary:
        traffic_churn = format_percent(summary["traffic_churn"][-1])
        click.echo(f"Items whose SID changed account for {traffic_churn} of the earlier items' traffic.")
    if summary["ids_are_row_numbers"]:
        click.echo("The item ids are row numbers from 0; use --ids to supply ids.")


@click.command()
@click.argument("file", type=existing_path)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The Parquet file to write, with columns item_id and sid.",
)
@single_option(
    "--previous",
    type=existing_path,
    help="Warm-start from this build result or export, as a compaction does, and write a remap next to the output.",
)
@sid_options
@build_interactions_options
@click.option(
    "--hold-out",
    is_flag=True,
    help="Exclude each user's last two interactions, the validation and test targets of `evaluate --interactions`.",
)
@embedding_options
@click.option("--codebook-sizes", metavar="N,N,...", help="Codes per level.  [default: 256,256,256,256]")
@click.option("--seed", type=int, help="Random seed. The same file and seed give the same SIDs.  [default: 0]")
@click.option(
    "--method",
    type=click.Choice(["ward", "paper-kmeans", "paper-agglomerative"], case_sensitive=False),
    help="The clustering method.  [default: ward]",
)
@click.option("--schedule", metavar="N,N,...", help="For the paper's methods: clusters per level, finest first.")
@json_option
@config_option
def build(
    file: Path,
    output: Path,
    previous: Path | None,
    interactions: Path | None,
    hold_out: bool,
    codebook_sizes: str | None,
    seed: int | None,
    method: str | None,
    schedule: str | None,
    as_json: bool,
    **columns: Any,
) -> None:
    """Assign an SID to every item in FILE, offline.

    FILE is .npy, .npz, Parquet (a file or a directory), JSON Lines, CSV or TSV, gzipped or not.
    Flags override the settings.
    """
    start_time = time.monotonic()
    settings = override_settings(load_command_settings(), "index", codebook_sizes=codebook_sizes)
    settings = override_settings(
        settings, "build", seed=seed, method=method, schedule=schedule, interactions=interactions
    )
    if hold_out and settings.build.interactions is None:
        raise click.UsageError("--hold-out needs --interactions")
    if schedule is not None and settings.build.method == "ward":
        raise InvalidInput("--schedule needs --method paper-kmeans or paper-agglomerative")
    remap_path = output.with_suffix(".remap.parquet")
    input_paths = [file, columns["ids"], previous, settings.build.interactions]
    _check_outputs([output, remap_path] if previous else [output], input_paths)
    settings, previous_table = _load_previous_sids(settings, previous) if previous else (settings, None)

    embeddings = read_embeddings(file, log_callback=print_stderr, **columns)
    item_count, dimension = embeddings.vectors.shape
    if settings.index.dimension not in (None, dimension):
        raise InvalidInput(f"{file} has {dimension} dimensions, but index.dimension is {settings.index.dimension}")

    if previous_table is not None and previous_table.is_positional and embeddings.has_ids:
        raise InvalidInput(f"{previous} names no items, so its SIDs cannot be matched with the ids in {file}")

    matched_interactions = read_configured_interactions(settings, embeddings.item_ids, print_stderr)
    collaborative = None
    remap_summary: dict[str, Any] = {}
    with show_progress() as progress, open_dataset(settings, embeddings.vectors) as dataset:
        if matched_interactions:
            progress("computing collaborative embeddings", 0)
            training_interactions = matched_interactions.interactions
            if hold_out:
                training_interactions = training_interactions.drop_last_items().drop_last_items()
            collaborative = CollaborativeEmbeddings.from_interactions(dataset, training_interactions)
        if previous_table is None:
            layout = build_layout(dataset, get_build_options(settings), progress, collaborative)
        else:
            if collaborative and not previous_table.behavioural:
                print_stderr("The previous SIDs had no interactions. Most are kept; omit --previous for the full gain.")
            has_previous_sid, previous_sids = lookup_previous_sids(previous_table, embeddings.item_ids)
            layout = rebuild_layout(
                dataset, has_previous_sid, previous_sids, settings, progress, collaborative, previous_table.behavioural
            )
            write_remap(
                build_remap_table(embeddings.item_ids, has_previous_sid, previous_sids, layout.sids), remap_path
            )
            unchanged_count = int((layout.sids[has_previous_sid] == previous_sids).all(axis=1).sum())
            remap_summary = {"remap": str(remap_path), "previous_items": len(previous_sids), "kept": unchanged_count}
            if collaborative:
                remap_summary["traffic_churn"] = compute_churn(
                    previous_sids, layout.sids[has_previous_sid], collaborative.interaction_counts[has_previous_sid]
                )
    sizes = layout.codebook_sizes
    model = settings.index.model
    table = SidTable(embeddings.item_ids, layout.sids, sizes, model=model, behavioural=layout.uses_interactions)
    write_parquet(table, output)

    summary = {
        "output": str(output),
        "items": item_count,
        "dimension": dimension,
        "ids_are_row_numbers": not embeddings.has_ids,
        "codebook_sizes": sizes,
        "model": model,
        "method": settings.build.method,
        "seed": settings.build.seed,
        "seconds": round(time.monotonic() - start_time, 1),
        "interactions": matched_interactions and matched_interactions.get_counts(),
    }
    (print_json if as_json else _print_summary)(summary | remap_summary)
