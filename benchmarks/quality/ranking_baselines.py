"""Baselines for ranking cold-start items. Each is tuned on validation, and returns [requests, TOP_K] items."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from benchmarks.quality.protocols import KNOWN, Cases
from sidstream.client.ranking.scoring import MAX_HISTORY_LENGTH, compute_beam_score
from sidstream.core.arrays import Floats, Ints, Mask, Matrix
from sidstream.core.cluster.labels import encode_labels

TOP_K = 10
_CHUNK_SIZE = 2000
# Of the validation requests, the searches of the whole catalog are tuned on about this many.
_TUNING_REQUESTS = 4000


@dataclass(frozen=True)
class Requests:
    """Cases with a model's beams, [requests, beams] best first and padded with -1."""

    cases: Cases
    beams: Ints
    scores: Floats
    # By item: the day of its arrival.
    arrivals: Ints

    def __getitem__(self, indices: Ints) -> Requests:
        return Requests(self.cases[indices], self.beams[indices], self.scores[indices], self.arrivals)

    def __len__(self) -> int:
        return len(self.beams)

    @property
    def cold_start_items(self) -> Ints:
        return np.flatnonzero(self.arrivals != KNOWN)

    def iter_chunks(self) -> Iterator[Requests]:
        return (
            self[np.arange(start, min(start + _CHUNK_SIZE, len(self)))] for start in range(0, len(self), _CHUNK_SIZE)
        )

    def compute_hits(self, results: Ints) -> Mask:
        return (results == self.cases.targets[:, None]).any(axis=1)

    def is_reachable(self) -> Mask:
        """Where the target is a beam or a cold-start item. A merge of those two misses all the others."""
        return self.compute_hits(self.beams) | (self.arrivals[self.cases.targets] != KNOWN)

    def get_recent_items(self) -> Ints:
        """[requests, HISTORY]: the latest items first, padded with -1."""
        histories = self.cases.histories
        ages = np.arange(MAX_HISTORY_LENGTH)
        items = histories.items[(histories.ends[:, None] - 1 - ages).clip(0)]
        return np.where(ages < histories.lengths[:, None], items, -1)

    def get_excluded_mask(self, items: Ints) -> Mask:
        """[requests, items]: which are in the history, or have not arrived."""
        is_excluded = self.arrivals[items] > self.cases.days[:, None]
        columns = np.full(len(self.arrivals), -1)
        columns[items] = np.arange(len(items))
        seen = columns[self.cases.histories.items]
        is_excluded[self.cases.histories.users[seen >= 0], seen[seen >= 0]] = True
        return is_excluded

    def get_history_weights(self, decay: float) -> sparse.csr_matrix:
        """[requests, items]: each recent item at (1 + age) to the power of -decay."""
        recent = self.get_recent_items()
        indices, ages = np.nonzero(recent >= 0)
        weights = ((1.0 + ages) ** -decay).astype(np.float32)
        return sparse.csr_matrix((weights, (indices, recent[indices, ages])), (len(self), len(self.arrivals)))


def rank_tiger(requests: Requests, sids: Ints, min_depth: int, code_weight: float) -> Ints:
    """The last rank goes to a cold-start item that shares at least `min_depth` codes with a beam.

    Among those, an earlier beam wins, and each shared code is worth `code_weight` ranks among the beams.
    """
    cold_items = requests.cold_start_items
    count = requests.beams.shape[1]
    results = []
    depths = {depth: encode_labels(sids[:, :depth]) for depth in range(min_depth, sids.shape[1])}
    # Only prefixes that a cold-start item has matter. The others, and padding, share one last column.
    columns = {}
    for depth, labels in depths.items():
        cold_labels = np.unique(labels[cold_items])
        column = np.full(labels.max() + 1, -1)
        column[cold_labels] = np.arange(len(cold_labels))
        columns[depth] = np.append(column[labels], -1)
    for chunk in requests.iter_chunks():
        indices = np.arange(len(chunk))
        scores = np.zeros((len(chunk), len(cold_items)), np.float32)
        for depth, column in columns.items():
            prefix_scores = np.zeros((len(chunk), column.max() + 2), np.float32)
            for rank in reversed(range(count)):
                prefix_scores[indices, column[chunk.beams[:, rank]]] = count - rank + code_weight * depth
            np.maximum(scores, prefix_scores[:, column[cold_items]], out=scores)
        top = chunk.beams[:, :TOP_K].copy()
        scores[chunk.get_excluded_mask(cold_items)] = 0
        selected = cold_items[scores.argmax(axis=1)]
        is_inserted = (scores.max(axis=1) > 0) & (top != selected[:, None]).all(axis=1)
        top[is_inserted, -1] = selected[is_inserted]
        results.append(top)
    return np.concatenate(results)


def rank_tuned_tiger(validation: Requests, test: Requests, sids: Ints) -> Ints:
    """With the settings that find the most new targets."""
    new = validation[np.flatnonzero(validation.arrivals[validation.cases.targets] != KNOWN)]
    choices = product(range(1, sids.shape[1]), (0.1, 3, 10, 100))
    return rank_tiger(
        test, sids, *max(choices, key=lambda choice: new.compute_hits(rank_tiger(new, sids, *choice)).sum())
    )


def rank_by_content(validation: Requests, test: Requests, vectors: Floats) -> Ints:
    """The exact nearest items to a weighted mean of the history's unit vectors. It uses no model."""

    def search_nearest(requests: Requests, decay: float) -> Ints:
        results = []
        for chunk in requests.iter_chunks():
            distances = -(chunk.get_history_weights(decay) @ vectors) @ vectors.T
            distances[chunk.get_excluded_mask(np.arange(len(vectors)))] = np.inf
            results.append(np.argpartition(distances, TOP_K)[:, :TOP_K].copy())
        return np.concatenate(results)

    sample = validation[np.arange(0, len(validation), max(len(validation) // _TUNING_REQUESTS, 1))]
    return search_nearest(
        test, max((0.5, 1, 2, 4), key=lambda decay: sample.compute_hits(search_nearest(sample, decay)).sum())
    )


def rank_by_content_and_beams(validation: Requests, test: Requests, vectors: Floats) -> Ints:
    """The ranker's merge, with exact cosines to the history as the evidence for every candidate."""
    cold_items = test.cold_start_items
    cold_cosines = vectors @ vectors[cold_items].T

    def iter_evidence(requests: Requests, bandwidths: list[float]) -> Iterator[tuple[Ints, Floats, Floats]]:
        """Yield, for each bandwidth: the beams and the best cold-start items, and the evidence for each group."""
        chunks = list(requests.iter_chunks())
        cosines = np.concatenate([vectors[chunk.beams] @ vectors[chunk.get_recent_items()].mT for chunk in chunks])
        weights: Matrix = (requests.get_recent_items() >= 0) / (1 + np.arange(MAX_HISTORY_LENGTH, dtype=np.float32))
        for bandwidth in bandwidths:
            kernel = np.exp((cold_cosines - 1) / bandwidth)
            best = []
            best_scores = []
            for chunk in chunks:
                scores = np.where(chunk.get_excluded_mask(cold_items), 0, chunk.get_history_weights(1) @ kernel)
                columns = np.argpartition(-scores, TOP_K)[:, :TOP_K]
                best.append(cold_items[columns])
                best_scores.append(np.take_along_axis(scores, columns, 1))
            selected, selected_scores = np.concatenate(best), np.concatenate(best_scores)
            selected_scores[(selected[:, :, None] == requests.beams[:, None]).any(axis=2)] = 0
            beam_evidence = (np.exp((cosines - 1) / bandwidth) * weights[:, None]).sum(axis=2)
            yield np.hstack([requests.beams, selected]), beam_evidence, selected_scores

    def merge_candidates(
        items: Ints, beam_evidence: Floats, cold_evidence: Floats, beam_weight: float, boost: float
    ) -> Ints:
        rank_scores = np.array([compute_beam_score(rank) for rank in range(beam_evidence.shape[1])])
        scores = np.hstack([rank_scores + beam_weight * beam_evidence, boost * cold_evidence]) * (items >= 0)
        return np.take_along_axis(items, np.argpartition(-scores, TOP_K)[:, :TOP_K], 1)

    bandwidths = [0.05, 0.1, 0.15, 0.25]
    hits = {}
    for bandwidth, candidates in zip(bandwidths, iter_evidence(validation, bandwidths), strict=True):
        reachable = np.flatnonzero(validation.compute_hits(candidates[0]))
        reachable_requests, items = validation[reachable], candidates[0][reachable]
        beam_evidence, cold_evidence = candidates[1][reachable], candidates[2][reachable]
        for beam_weight, boost in product((0, 0.25, 0.5, 1, 2, 4), 2 ** np.arange(-3, 4.1, 0.5)):
            hits[bandwidth, beam_weight, boost] = reachable_requests.compute_hits(
                merge_candidates(items, beam_evidence, cold_evidence, beam_weight, boost)
            ).sum()
    bandwidth, beam_weight, boost = max(hits, key=hits.__getitem__)
    return merge_candidates(*next(iter_evidence(test, [bandwidth])), beam_weight, boost)
