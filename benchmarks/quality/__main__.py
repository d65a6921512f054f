"""Make SIDs, score them and print the tables. Finished work is kept in --folder and not done again."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.quality.files import Record, Trial, append_score, read_scores
from benchmarks.quality.methods import METHODS, SEARCH, TABLE, make_sids
from benchmarks.quality.scoring import get_score_key, score_trial
from benchmarks.quality.tables import format_cluster_table, format_recommender_tables
from sidstream.errors import SidstreamError
from sidstream.quality.recommender.options import RecommenderOptions

STAGES = ("make", "score", "clusters")


def parse_recommender_options(text: str) -> Record:
    """argparse reports what this raises for bad JSON or an unknown name."""
    return asdict(RecommenderOptions(**json.loads(text)))


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds a folder for each catalogue")
    add("--folder", type=Path, default=Path("build/quality"), help="where the SID files are")
    add("--scores", type=Path, help="the file of scores (default: scores.jsonl in the folder)")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--catalogues", nargs="+", default=["beauty", "sports"])
    add("--methods", nargs="+", help="default: the table's; on validation, every file in the folder")
    add("--search", action="store_true", help="also make the baselines' other settings; never scores on test")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--protocols", nargs="+", choices=("full", "random"), default=["full", "random"])
    add("--validation-only", action="store_true", help="for tuning: leave the test split alone")
    add(
        "--options",
        nargs="+",
        type=parse_recommender_options,
        default=[{}],
        help="of the recommender: '{\"width\": 64}'",
    )
    add("--workers", type=int, default=1, help="processes")
    return parser.parse_args(arguments)


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.directories = {"data_directory": arguments.data, "output_directory": arguments.folder}
        self.is_tuning = arguments.validation_only or arguments.search
        self.failure_count = 0

    def make_sid_files(self) -> None:
        arguments = self.arguments
        methods = arguments.methods or [*TABLE, *(SEARCH if arguments.search else [])]
        if unknown := set(methods) - set(METHODS):
            raise SidstreamError(f"no method {min(unknown)!r}: choose from {', '.join(METHODS)}")
        trials = self._list_requested_trials(methods)
        missing = [trial for trial in trials if not trial.get_path(arguments.folder).exists()]
        for trial in self._run_jobs(partial(make_sids, **self.directories), missing):
            print(f"made {trial.get_path(arguments.folder).name}", file=sys.stderr)

    def score_sid_files(self) -> None:
        arguments = self.arguments
        split = "validation" if self.is_tuning else "test"
        path = arguments.scores or arguments.folder / "scores.jsonl"
        earlier = [record for record in read_scores(path) if record[split]]
        records: list[Record] = []
        missing = []
        for options, trial in product(arguments.options, self._list_existing_trials()):
            key = get_score_key(trial, options, arguments.folder)
            if matches := [record for record in earlier if record["of"] == key]:
                records.append(matches[-1])
            else:
                missing.append((trial, options))
        for record in self._run_jobs(partial(score_trial, **self.directories, test=split == "test"), missing):
            append_score(path, record)
            records.append(record)
            print(f"scored {len(records)}, the last in {record['seconds']:.1f} s", file=sys.stderr)
        print(format_recommender_tables(records, split))

    def print_cluster_table(self) -> None:
        print(format_cluster_table(self._list_existing_trials(), **self.directories))

    def _list_requested_trials(self, methods: Sequence[str]) -> list[Trial]:
        arguments = self.arguments
        combinations = product(arguments.seeds, arguments.protocols, arguments.catalogues, methods)
        return [Trial(name, method, seed, kind) for seed, kind, name, method in combinations]

    def _list_existing_trials(self) -> list[Trial]:
        existing = {Trial.from_path(path) for path in self.arguments.folder.glob("*.npz")}
        # Candidates left in the folder must not reach the test split unasked.
        methods = self.arguments.methods or sorted({trial.method for trial in existing} if self.is_tuning else TABLE)
        if trials := [trial for trial in self._list_requested_trials(methods) if trial in existing]:
            return trials
        raise SidstreamError(f"{str(self.arguments.folder)!r} holds none of the SID files asked for")

    def _run_jobs(self, work: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
        """Yield results in completion order. A job that fails, for example on a missing extra, stops no other."""
        # CUDA does not survive a fork.
        executor = ProcessPoolExecutor(self.arguments.workers, multiprocessing.get_context("spawn"))
        try:
            futures = {executor.submit(work, job): job for job in jobs}
            for future in as_completed(futures):
                try:
                    yield future.result()
                except SidstreamError as error:
                    print(f"failed: {futures[future]}: {error}", file=sys.stderr)
                    self.failure_count += 1
        finally:
            executor.shutdown(cancel_futures=True)


def main(arguments: Sequence[str] | None = None) -> int:
    run = Run(parse_arguments(arguments))
    try:
        for stage, work in zip(STAGES, (run.make_sid_files, run.score_sid_files, run.print_cluster_table), strict=True):
            if stage in run.arguments.stages:
                work()
    except (SidstreamError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        return 1
    return 1 if run.failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
