"""Score SID files with the recommender. Needs only NumPy, PyTorch and the sequences."""

import hashlib
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path

from benchmarks.quality.files import Record, Trial, read_interactions
from sidstream.quality.recommender.options import RecommenderOptions

_read_cached_interactions = cache(read_interactions)


def get_score_key(trial: Trial, options: Record, output_directory: Path) -> Record:
    """Return the cache key of a score. It changes with the file's contents and with the default options."""
    sids, held_out = trial.load(output_directory)
    digest = hashlib.sha256(sids.astype("<i8").tobytes() + held_out.tobytes()).hexdigest()[:16]
    return {**asdict(trial), "digest": digest, "options": asdict(RecommenderOptions(**options))}


def score_trial(job: tuple[Trial, Record], data_directory: Path, output_directory: Path, test: bool) -> Record:
    from sidstream.quality.recommender.model import train_and_score

    trial, options = job
    sids, held_out = trial.load(output_directory)
    interactions = _read_cached_interactions(data_directory, trial.catalogue)
    start = time.perf_counter()
    result = train_and_score(
        sids, interactions, held_out, test=test, seed=trial.seed, options=RecommenderOptions(**options)
    )
    return {
        "of": get_score_key(trial, options, output_directory),
        **asdict(result),
        "seconds": time.perf_counter() - start,
    }
