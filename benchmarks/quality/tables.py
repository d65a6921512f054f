"""Markdown tables of means and standard deviations over seeds."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean, stdev

from benchmarks.quality.files import Record, Trial, read_categories, read_vectors
from sidstream.quality.recommender.options import RecommenderOptions

# A row's labels, and each seed's metrics for it.
Rows = dict[tuple[str, ...], list[tuple[float | None, ...]]]


def format_recommender_tables(records: Iterable[Record], split: str) -> str:
    full: Rows = defaultdict(list)
    cold: Rows = defaultdict(list)
    for record in records:
        key, scores = record["of"], record[split]
        changed = dict(sorted(key["options"].items() - asdict(RecommenderOptions()).items()))
        row = (key["catalogue"], key["method"] + (f" {json.dumps(changed)}" if changed else ""))
        if key["protocol"] == "random":
            cold[row].append(tuple(scores[name]["recall"] for name in ("cold", "among_cold", "overall")))
        else:
            full[row].append((scores["overall"]["recall"], scores["overall"]["ndcg"]))
    return format_table(f"Next item, {split} split", ["Recall@10", "NDCG@10"], full, 4) + format_table(
        f"Cold start, {split} split, Recall@10", ["New items", "Among new items", "All users"], cold, 4
    )


def format_cluster_table(trials: Iterable[Trial], data_directory: Path, output_directory: Path) -> str:
    from sidstream.quality.metrics import evaluate

    rows: Rows = defaultdict(list)
    for trial in (trial for trial in trials if trial.protocol == "full"):
        vectors, categories = (
            read_vectors(data_directory, trial.catalogue),
            read_categories(data_directory, trial.catalogue),
        )
        finest = evaluate(vectors, trial.load(output_directory)[0][:, :-1], categories=categories)[-1]
        rows[trial.catalogue, trial.method].append(
            (finest.items_per_id, finest.silhouette, finest.cosine_similarity, finest.categories_per_cluster)
        )
    return format_table("Finest clusters", ["Items per cluster", "Silhouette", "Cosine", "Categories"], rows, 3)


def format_table(title: str, columns: list[str], rows: Rows, digits: int) -> str:
    def format_cell(metrics: Sequence[float | None]) -> str:
        values = [metric for metric in metrics if metric is not None]
        if not values:
            return "-"
        return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")

    if not rows:
        return ""
    header = ["Catalogue", "Method", "Seeds", *columns]
    lines = [header, ["---"] * len(header)]
    for labels, seeds in sorted(rows.items()):
        lines.append([*labels, str(len(seeds)), *map(format_cell, zip(*seeds, strict=True))])
    return f"\n{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
