"""SIDs built with interactions beside those without, and a frozen model transferred to their rebuild."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality.beams import get_beams_path, get_weights_path, save_beams
from benchmarks.quality.files import Trial, append_score, read_scores, read_vectors
from benchmarks.quality.methods import make_sids
from benchmarks.quality.protocols import get_arrival_days, get_stream_order, load_cases, load_training_interactions
from benchmarks.quality.ranking import MODEL
from benchmarks.quality.ranking_baselines import TOP_K
from benchmarks.quality.tables import Rows, format_table
from sidstream.core.arrays import Codes, Floats
from sidstream.core.build import CollaborativeEmbeddings, rebuild
from sidstream.core.collaborative.interactions import Interactions
from sidstream.core.in_memory import create_warm_start
from sidstream.core.layout import BuildOptions
from sidstream.quality.metrics import compute_churn
from sidstream.quality.recommender.options import RecommenderOptions

METHODS = ("behaviour", "default", "residual-kmeans-behaviour", "residual-kmeans")
FINE_TUNING: dict[str, Any] = {"max_epochs": 2, "epochs_per_check": 2, "learning_rate": 0.001}


def compute_known_item_metrics(
    trial: Trial, data_directory: Path, output_directory: Path, split: str
) -> tuple[float, ...]:
    """Recall@10 and NDCG@10 where the target was there at training time, and that recall on a later day."""
    is_new = trial.load(output_directory)[1]
    cases = load_cases(trial, data_directory, split, is_new)
    with np.load(get_beams_path(trial, output_directory)) as beams:
        known = ~is_new[cases.targets]
        hits = (beams[f"{split}_items"][:, :TOP_K] == cases.targets[:, None])[known]
    is_hit = hits.any(axis=1)
    return is_hit.mean(), (hits @ (1 / np.log2(np.arange(TOP_K) + 2))).mean(), is_hit[cases.is_later_day[known]].mean()


def build_versions(trial: Trial, data_directory: Path, output_directory: Path) -> tuple[dict[str, Codes], Floats]:
    """The SIDs once the held-out items and their training interactions have arrived; and interaction counts."""
    sids, is_new = trial.load(output_directory)
    order = get_stream_order(get_arrival_days(trial, data_directory, len(sids)), trial.seed)
    rows = np.argsort(order)
    vectors = read_vectors(data_directory, trial.catalogue)[order]
    interactions = load_training_interactions(trial, data_directory, np.zeros_like(is_new))
    options = BuildOptions(seed=trial.seed)
    collaborative = CollaborativeEmbeddings.from_interactions(
        vectors, Interactions(rows[interactions.items], interactions.lengths)
    )
    previous = replace(
        create_warm_start(vectors, ~is_new[order], sids[order][~is_new[order]], options), uses_interactions=True
    )
    layouts = {
        "rebuild": rebuild(vectors, previous, options, collaborative_embeddings=collaborative),
        "fresh rebuild": rebuild(vectors, previous, options, fresh=True, collaborative_embeddings=collaborative),
    }
    versions = {"old version": sids} | {name: layout.sids[rows] for name, layout in layouts.items()}
    return versions, collaborative.interaction_counts[rows]


def evaluate_transfer(trial: Trial, data_directory: Path, output_directory: Path, split: str) -> dict[str, list[float]]:
    """For each version: churn, churn by traffic, and Recall@10 for known and all items, frozen and fine-tuned."""
    import torch

    from sidstream.quality.recommender.model import Recommender
    from sidstream.quality.recommender.training import use_seeded_device

    sids, is_new = trial.load(output_directory)
    versions, interaction_counts = build_versions(trial, data_directory, output_directory)
    cases = load_cases(trial, data_directory, split, is_new)
    interactions = load_training_interactions(trial, data_directory, np.zeros_like(is_new))

    def compute_recalls(model: Recommender) -> tuple[float, float]:
        recommended = model.recommend_items(cases.histories, model.build_trie(np.ones_like(is_new)))
        hits = (recommended == cases.targets[:, None]).any(axis=1)
        return hits[~is_new[cases.targets]].mean(), hits.mean()

    metrics = {}
    for name, version in versions.items():
        with use_seeded_device(None, trial.seed) as device:
            model = Recommender(sids, RecommenderOptions(**MODEL | FINE_TUNING), device)
            model.network.load_state_dict(torch.load(get_weights_path(trial, output_directory), device))
            model.set_sids(version)
            changed = [
                compute_churn(sids[~is_new], version[~is_new], weights)[-1]
                for weights in (None, interaction_counts[~is_new])
            ]
            frozen = compute_recalls(model)
            model.fit_all_epochs(interactions)
            metrics[name] = [*changed, *frozen, *compute_recalls(model)]
    return metrics


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.behaviour", description=__doc__)
    parser.add_argument("data", type=Path, help="holds a folder for each catalogue")
    parser.add_argument("--folder", type=Path, default=Path("build/ranking"), help="keeps finished work")
    parser.add_argument("--catalogues", nargs="+", default=["beauty", "sports"])
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--protocols", nargs="+", choices=("random", "dated"), default=["random", "dated"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--carry", action="store_true", help="also move our models to a rebuild")
    options = parser.parse_args(arguments)
    data_directory = options.data
    output_directory = options.folder
    path = output_directory / "carried.jsonl"
    recalls: Rows = defaultdict(list)
    transfer_rows: Rows = defaultdict(list)
    for seed, protocol, method, name in product(options.seeds, options.protocols, options.methods, options.catalogues):
        trial = Trial(name, method, seed, protocol)
        if not trial.get_path(output_directory).exists():
            make_sids(trial, data_directory, output_directory)
        if not get_beams_path(trial, output_directory).exists():
            save_beams(trial, MODEL, data_directory, output_directory)
        recalls[name, f"{protocol}: {method}"].append(
            compute_known_item_metrics(trial, data_directory, output_directory, options.split)
        )
        if options.carry and (method, protocol) == ("behaviour", "random"):
            key = asdict(trial) | {"split": options.split}
            if not (record := next((record for record in read_scores(path) if record["of"] == key), None)):
                append_score(
                    path,
                    record := {
                        "of": key,
                        "versions": evaluate_transfer(trial, data_directory, output_directory, options.split),
                    },
                )
            for version, metrics in record["versions"].items():
                transfer_rows[name, version].append(tuple(metrics))
    print(format_table("Known items", ["Recall@10", "NDCG@10", "Later day"], recalls, 4))
    if transfer_rows:
        print(
            format_table(
                "A model carried over",
                ["Churn", "By traffic", "Frozen: known", "all", "Fine-tuned: known", "all"],
                transfer_rows,
                4,
            )
        )


if __name__ == "__main__":
    main()
