"""How often new items are recommended: the ranker against its baselines, on a frozen model's beams."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality.beams import get_beams_path, save_beams
from benchmarks.quality.files import Record, Trial, append_score, read_scores, read_vectors
from benchmarks.quality.methods import make_sids
from benchmarks.quality.neighbors import compute_published_neighbors
from benchmarks.quality.protocols import KNOWN, SPLITS, get_arrival_days, load_cases, sample_deleted_items
from benchmarks.quality.ranking_baselines import (
    TOP_K,
    Requests,
    rank_by_content,
    rank_by_content_and_beams,
    rank_tiger,
    rank_tuned_tiger,
)
from benchmarks.quality.tables import Rows, format_table
from sidstream import Ranker
from sidstream.client.ranking.knn_edges import KnnEdges
from sidstream.core.arrays import Floats, Ints, Mask, normalize_rows
from sidstream.core.index.item_table import ItemTable

# Small enough for 24 models on one processor core.
MODEL: dict[str, Any] = {"max_epochs": 20, "epochs_per_check": 5, "batch_rows": 32, "bfloat16": True}
METRIC_NAMES = ("New", "Known", "All", "Share of places", "Later day: new", "known", "all")
_BATCH_SIZE = 1000
# The fraction of results that are cold-start items is measured on one request in this many.
_SAMPLING_STRIDE = 10


class Replay:
    """A trial's catalog, streamed into rankers day by day."""

    def __init__(self, sids: Ints, arrivals: Ints, streamed: KnnEdges) -> None:
        self._ids = list(map(str, range(len(sids))))
        self._sids = dict(zip(self._ids, map(tuple, sids.tolist()), strict=True))
        self._arrivals = arrivals
        self._order = streamed.rows
        self._nearest = streamed.to_neighbor_lists(ItemTable.from_ids(self._ids))

    def rank_requests(
        self,
        requests: Requests,
        boost: float = 1,
        reorder: bool = True,
        use_edges: bool = True,
        beams: int | None = None,
        deleted: Mask | None = None,
    ) -> Ints:
        """A request that can change no metric is skipped, and its row is all -1."""
        ranker = self._create_ranker(boost, reorder)
        results = np.full((len(requests), TOP_K), -1)
        for item in np.flatnonzero(() if deleted is None else deleted):
            ranker.remove(self._ids[item])
        indices = np.flatnonzero(requests.is_reachable() | (np.arange(len(requests)) % _SAMPLING_STRIDE == 0))
        days = requests.cases.days[indices]
        today = KNOWN
        boundaries = np.union1d(np.flatnonzero(np.diff(days)) + 1, [*range(0, len(days), _BATCH_SIZE), len(days)])
        for start, stop in pairwise(boundaries):
            self._stream_items(ranker, today, today := days[start], use_edges)
            histories, beam_lists = self._make_ranker_inputs(requests[indices[start:stop]], beams)
            for index, result in zip(
                indices[start:stop], ranker.rank_many(histories, beam_lists, TOP_K, histories), strict=True
            ):
                results[index, : len(result)] = [int(item_id) for item_id, _ in result]
        return results

    def fit_parameters(self, validation: Requests) -> tuple[float, bool]:
        validation = validation[np.flatnonzero(validation.is_reachable())]
        ranker = self._create_ranker()
        days = validation.cases.days
        self._stream_items(ranker, KNOWN, days[-1], use_edges=True)
        histories, beams = self._make_ranker_inputs(validation)
        future_items = {day: self._list_arrivals(day, days[-1]) for day in set(days.tolist())}
        exclude = [history + future_items[day] for history, day in zip(histories, days.tolist(), strict=True)]
        return ranker.fit(histories, beams, validation.cases.targets, TOP_K, exclude)[:2]

    def _create_ranker(self, boost: float = 1, reorder: bool = True) -> Ranker:
        known = {self._ids[item]: self._sids[self._ids[item]] for item in np.flatnonzero(self._arrivals == KNOWN)}
        ranker = Ranker(known, trained_on=known)
        ranker.boost = boost
        ranker.reorder = reorder
        return ranker

    def _list_arrivals(self, after: int, until: int) -> list[str]:
        days = self._arrivals[self._order]
        return [self._ids[item] for item in self._order[(after < days) & (days <= until)].tolist()]

    def _stream_items(self, ranker: Ranker, after: int, until: int, use_edges: bool) -> None:
        for item_id in self._list_arrivals(after, until):
            ranker.add(item_id, self._sids[item_id], self._nearest[item_id] if use_edges else ())

    def _make_ranker_inputs(
        self, requests: Requests, beams: int | None = None
    ) -> tuple[list[list[str]], list[list[tuple[str | None, float]]]]:
        # Padding, -1, becomes None.
        names = np.array([*self._ids, None], object)
        histories = requests.cases.histories
        rows = zip(names[requests.beams[:, :beams]].tolist(), requests.scores[:, :beams].tolist(), strict=True)
        return (
            [history.tolist() for history in np.split(names[histories.items], histories.ends[:-1])],
            [list(zip(*row, strict=True)) for row in rows],
        )


def compute_metrics(requests: Requests, results: Ints) -> list[float | None]:
    """In the order of METRIC_NAMES."""
    is_new = requests.arrivals != KNOWN
    hits = requests.compute_hits(results)
    new = is_new[requests.cases.targets]
    later = requests.cases.is_later_day
    groups = (new, ~new, new | ~new, later & new, later & ~new, later)
    recalls = [float(hits[group].mean()) if group.any() else None for group in groups]
    sampled = results[::_SAMPLING_STRIDE]
    return [*recalls[:3], float(is_new[sampled[sampled >= 0]].mean()), *recalls[3:]]


def compare_rankers(
    trial: Trial, data_directory: Path, output_directory: Path, beams: Mapping[str, Ints | Floats]
) -> dict[str, list[float | None]]:
    """Return the metrics of each ranking method on the test split.

    `beams` has SPLIT_items and SPLIT_scores, a row for each case. A case whose row is all -1 is left out.
    """
    sids, new = trial.load(output_directory)
    arrivals = get_arrival_days(trial, data_directory, len(sids))
    vectors = normalize_rows(read_vectors(data_directory, trial.catalogue))
    requests_by_split = {}
    for split in (split for split in SPLITS if f"{split}_items" in beams):
        items = np.asarray(beams[f"{split}_items"], int)
        scores = np.asarray(beams[f"{split}_scores"], np.float32)
        requests_by_split[split] = Requests(load_cases(trial, data_directory, split, new), items, scores, arrivals)[
            np.flatnonzero(items[:, 0] >= 0)
        ]
    validation, test = requests_by_split["validation"], requests_by_split["test"]
    edges = compute_published_neighbors(vectors, arrivals, trial.seed)
    replay = Replay(sids, arrivals, edges)

    def iter_results() -> Iterator[tuple[str, Requests, Ints]]:
        yield "beams alone", test, test.beams[:, :TOP_K]
        yield "TIGER's rule", test, rank_tiger(test, sids, sids.shape[1] - 1, 0)
        yield "TIGER's rule, tuned", test, rank_tuned_tiger(validation, test, sids)
        yield "ranker", test, replay.rank_requests(test)
        yield "ranker, fitted", test, replay.rank_requests(test, *replay.fit_parameters(validation))
        if trial.protocol == "random":
            yield "ranker, no links", test, replay.rank_requests(test, use_edges=False)
        if trial.method != "default":
            return
        yield "content alone", test, rank_by_content(validation, test, vectors)
        yield "content beside beams", test, rank_by_content_and_beams(validation, test, vectors)
        yield "ranker, no reordering", test, replay.rank_requests(test, reorder=False)
        if trial.protocol == "random":
            yield "ranker, 10 beams", test, replay.rank_requests(test, beams=10)
        if turnover := requests_by_split.get("turnover"):
            yield "turnover: beams alone", turnover, turnover.beams[:, :TOP_K]
            yield (
                "turnover: ranker",
                turnover,
                replay.rank_requests(turnover, deleted=sample_deleted_items(trial, "turnover", new)),
            )

    return {method_name: compute_metrics(requests, results) for method_name, requests, results in iter_results()}


def format_tables(records: Sequence[Record]) -> str:
    protocols: dict[str, Rows] = defaultdict(lambda: defaultdict(list))
    for record in records:
        key = record["of"]
        for method_name, values in record["ways"].items():
            protocols[key["protocol"]][key["catalogue"], f"{key['method']}: {method_name}"].append(tuple(values))
    return "".join(format_table(f"Recall@10, {name}", list(METRIC_NAMES), rows, 4) for name, rows in protocols.items())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.ranking", description=__doc__)
    parser.add_argument("data", type=Path, help="holds a folder for each catalogue")
    parser.add_argument("--folder", type=Path, default=Path("build/ranking"), help="keeps finished work")
    parser.add_argument("--catalogues", nargs="+", default=["beauty", "sports"])
    parser.add_argument("--methods", nargs="+", default=["default", "residual-kmeans"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args(arguments)
    data_directory = options.data
    output_directory = options.folder
    path = output_directory / "ranking.jsonl"
    records = []
    for seed, method, name, protocol in product(
        options.seeds, options.methods, options.catalogues, ("random", "dated")
    ):
        trial = Trial(name, method, seed, protocol)
        if not trial.get_path(output_directory).exists():
            make_sids(trial, data_directory, output_directory)
        if not get_beams_path(trial, output_directory).exists():
            save_beams(trial, MODEL, data_directory, output_directory)
        record = next((record for record in read_scores(path) if record["of"] == asdict(trial)), None)
        if record is None:
            with np.load(get_beams_path(trial, output_directory)) as beams:
                record = {"of": asdict(trial), "ways": compare_rankers(trial, data_directory, output_directory, beams)}
            append_score(path, record)
            print(f"scored {trial}", file=sys.stderr)
        records.append(record)
    print(format_tables(records))


if __name__ == "__main__":
    main()
