"""`evaluate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    existing_path,
    format_table,
    json_option,
    load_command_settings,
    print_json,
    version_option,
)
from sidstream.cli.file_options import (
    embedding_options,
    interactions_options,
    print_stderr,
    sid_options,
    single_option,
)
from sidstream.cli.sources import embeddings_option, open_source, sample_option
lazy from sidstream.files.read.interactions.reader import read_interactions
lazy from sidstream.files.read.labels import read_labels
lazy from sidstream.files.sid_table import SidTable
lazy from sidstream.quality import metrics
lazy from sidstream.quality.metrics import append_unique_code
lazy from sidstream.quality.recommender.model import train_and_score

# (heading, metric field, format spec)
_COLUMNS = (
    ("depth", "depth", "d"),
    ("clusters", "clusters", ","),
    ("items per ID", "items_per_id", ",.3f"),
    ("largest", "largest_cluster", ","),
    ("silhouette", "silhouette", ".3f"),
    ("cosine", "cosine_similarity", ".3f"),
    ("neighbors kept", "neighbours_kept", ".1%"),
    ("categories", "categories_per_cluster", ".2f"),
    ("codes used", "codes_used", ","),
    ("codebook use", "codebook_use", ".1%"),
    ("entropy, bits", "entropy_bits", ".2f"),
)


@click.command()
@click.argument("file", required=False, type=existing_path)
@sid_options
@embeddings_option
@embedding_options
@single_option("--categories", type=existing_path, help="A file of item categories.")
@single_option("--category-column", metavar="NAME", help="The category column of that file.")
@interactions_options("Train a small recommender on the SIDs, and score it. Needs the torch extra.")
@version_option
@sample_option
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    help="Random seed for the sample and the recommender.",
)
@json_option
@config_option
def evaluate(
    file: Path | None,
    embeddings: Path | None,
    categories: Path | None,
    category_column: str | None,
    interactions: Path | None,
    version_id: int | None,
    sample: int,
    seed: int,
    as_json: bool,
    **columns: Any,
) -> None:
    """Measure the quality of a live version, or of the SIDs in FILE, at each depth."""
    source = open_source(file, version_id, embeddings, **columns)
    table = source.table
    labels = None
    if categories is not None:
        category_by_item = read_labels(
            categories, category_column, item_ids=source.catalog_order, categories=True, log_callback=print_stderr
        )
        labels = [category_by_item.get(item_id, "") for item_id in table.item_ids]
    scores = interactions and _score_recommender(table, interactions, seed)
    depths = [
        asdict(depth)
        for depth in metrics.evaluate(source.vectors, table.sids, table.codebook_sizes, labels, sample, seed)
    ]
    if as_json:
        summary = {"items": len(table.item_ids), "version": table.version, "sample": sample, "seed": seed}
        print_json(summary | {"depths": depths, "recommender": scores})
        return
    table_columns = [column for column in _COLUMNS if any(depth[column[1]] is not None for depth in depths)]
    rows = [
        ["-" if depth[name] is None else format(depth[name], spec) for _, name, spec in table_columns]
        for depth in depths
    ]
    click.echo(format_table([heading for heading, *_ in table_columns], rows))
    if source.vectors is None:
        click.echo("\nAdd --embeddings for silhouette, cosine similarity and neighbors kept.")
    if scores:
        click.echo(
            "\nRecall@10 {recall_at_10:.4f} and NDCG@10 {ndcg_at_10:.4f} on the last items of {users:,} users, "
            "after {epochs} epochs.".format(**scores)
        )


def _score_recommender(table: SidTable, path: Path, seed: int) -> dict[str, Any]:
    matched = read_interactions(path, table.item_ids, load_command_settings().build, print_stderr)
    if table.behavioural:
        print_stderr(
            "These SIDs were built with interactions. Unless that was with --hold-out, the test targets leak into them."
        )
    sids = append_unique_code(table.sids)
    if collision_count := int(sids[:, -1].astype(bool).sum()):
        print_stderr(f"{collision_count:,} items have a duplicate SID, so all get one more code.")
    result = train_and_score(sids if collision_count else table.sids, matched.interactions, test=True, seed=seed)
    assert result.test is not None
    score = result.test.overall
    summary = {"users": score.cases, "epochs": result.epochs, "interactions": matched.get_counts()}
    return {"recall_at_10": score.recall, "ndcg_at_10": score.ndcg, **summary}
