"""Train a model on a SID file and keep its beams, so that ranking can be tuned and scored without PyTorch."""

from pathlib import Path

import numpy as np

from benchmarks.quality.files import Record, Trial, save_arrays
from benchmarks.quality.protocols import (
    SPLITS,
    get_arrival_days,
    load_cases,
    load_training_interactions,
    sample_deleted_items,
)
from sidstream.quality.recommender.options import RecommenderOptions


def get_beams_path(trial: Trial, output_directory: Path) -> Path:
    return trial.get_path(output_directory / "beams")


def get_weights_path(trial: Trial, output_directory: Path) -> Path:
    return get_beams_path(trial, output_directory).with_suffix(".pt")


def save_beams(trial: Trial, options: Record, data_directory: Path, output_directory: Path) -> Trial:
    import torch

    from sidstream.quality.recommender.model import Recommender
    from sidstream.quality.recommender.training import use_seeded_device

    sids, is_new = trial.load(output_directory)
    arrivals = get_arrival_days(trial, data_directory, len(sids))
    model_options = RecommenderOptions(**options)
    arrays: Record = {}
    with use_seeded_device(None, trial.seed) as device:
        model = Recommender(sids, model_options, device)
        model.fit_all_epochs(load_training_interactions(trial, data_directory, is_new))
        for split in SPLITS:
            cases = load_cases(trial, data_directory, split, is_new)
            trie = model.build_trie(~sample_deleted_items(trial, split, is_new))
            items, log_probabilities = model.generate_beams(
                cases.histories, trie, model_options.beams, (arrivals, cases.days)
            )
            arrays |= {f"{split}_items": items.astype(np.int32), f"{split}_scores": log_probabilities}
    save_arrays(get_beams_path(trial, output_directory), arrays)
    torch.save(model.network.state_dict(), get_weights_path(trial, output_directory))
    return trial
