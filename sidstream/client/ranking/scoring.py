"""The scoring of one request's beams and cold-start items. docs/ranking.md states the formulas."""

import math
from collections.abc import Callable, Iterable, Sequence
from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from sidstream.client.ranking.cold_start_index import ColdStartIndex, list_prefixes
from sidstream.serde.sid import Sid

ScoredItems = list[tuple[str, float]]
# Returns the item ids that pass a request's filters, in order.
ItemFilter = Callable[[list[str]], list[str]]

# All constants were tuned on the validation splits of the quality benchmark.
MAX_HISTORY_LENGTH = 20
# A beam scores _BEAM_SCALE / (rank + _BEAM_RANK_OFFSET), with ranks from 0. Using the rank and not the
# probability makes the scores independent of the entropy of the model's output.
_BEAM_SCALE = 1.6
_BEAM_RANK_OFFSET = 5
# A beam's weight as evidence, as a fraction of its score. The latest history item has weight 1.
_BEAM_WEIGHT = 0.3
# A shared prefix contributes this weight, divided by the square root of its item count.
_PREFIX_WEIGHT = 0.25
# Multiplies the prefix weight of a deleted item, which has no k-NN edges.
_DELETED_FACTOR = 3
# An edge contributes exp(-distance / (_EDGE_DECAY_LENGTH * mean distance)).
_EDGE_DECAY_LENGTH = 0.6
# One item can be the neighbor of thousands of streamed items. Only this many nearest edges are followed.
_MAX_EDGES_PER_ITEM = 64


class Candidates(NamedTuple):
    """One request's scores before `boost` and `reorder` are applied, so that fitting can try many values."""

    # The beams that pass the filters, scored by rank alone.
    beam_scores: dict[str, float]
    # The same, plus the evidence from the history.
    reordered_beam_scores: dict[str, float]
    # The cold-start items with the most evidence.
    cold_start_items: ScoredItems

    def select_top_k(self, k: int, boost: float, reorder: bool) -> ScoredItems:
        scores = dict(self.reordered_beam_scores if reorder else self.beam_scores)
        for item_id, evidence in self.cold_start_items:
            if boost * evidence > scores.get(item_id, 0):
                scores[item_id] = boost * evidence
        return sorted(scores.items(), key=itemgetter(1), reverse=True)[:k]


def collect_candidates(
    index: ColdStartIndex,
    history: Sequence[str],
    beams: Sequence[Sid],
    beam_ids: Sequence[str],
    k: int,
    item_filter: ItemFilter,
    max_boost: float,
) -> Candidates:
    """Score one request. The result is valid for any boost up to `max_boost`.

    Args:
        history: Item ids, oldest first.
        beams: Distinct SIDs, best first. They are evidence, whether or not they pass `item_filter`.
        beam_ids: The live items of the beams that pass `item_filter`, best first.
    """
    evidence = _Evidence(index)
    for age, item_id in enumerate(reversed(history[-MAX_HISTORY_LENGTH:])):
        if item_id in index.sids:
            evidence.add(index.sids[item_id], 1 / (1 + age))
    beam_scores = {item_id: compute_beam_score(rank) for rank, item_id in enumerate(beam_ids)}
    reordered_scores = {item_id: score + evidence.score_item(item_id) for item_id, score in beam_scores.items()}
    for rank, sid in enumerate(beams):
        evidence.add(sid, _BEAM_WEIGHT * compute_beam_score(rank))
    # A lower score cannot displace a beam. With a selective filter, this bound avoids scanning whole subtrees.
    min_score = compute_beam_score(k) / max_boost if max_boost and len(beam_scores) >= k else 0
    return Candidates(beam_scores, reordered_scores, evidence.find_cold_start_items(k, item_filter, min_score))


def compute_beam_score(rank: int) -> float:
    return _BEAM_SCALE / (rank + _BEAM_RANK_OFFSET)


class _Evidence:
    """The scores that a request's history and beams contribute to their prefixes and their k-NN neighbors."""

    def __init__(self, index: ColdStartIndex) -> None:
        self._index = index
        self._decay_rate = -1 / (_EDGE_DECAY_LENGTH * index.mean_distance)
        self._prefix_scores: dict[Sid, float] = {}
        self._edge_scores: dict[str, float] = {}

    def add(self, sid: Sid, weight: float) -> None:
        index = self._index
        prefix_scores = self._prefix_scores
        edge_scores = self._edge_scores
        prefix_weight = _PREFIX_WEIGHT * weight * (1 if sid in index.owners else _DELETED_FACTOR)
        for prefix in list_prefixes(sid):
            if item_count := index.prefix_counts.get(prefix):
                prefix_scores[prefix] = prefix_scores.get(prefix, 0) + prefix_weight / math.sqrt(item_count)
        if sid in index.owners:
            for distance, item_id in index.edges.get(index.owners[sid], [])[:_MAX_EDGES_PER_ITEM]:
                edge_scores[item_id] = edge_scores.get(item_id, 0) + weight * math.exp(self._decay_rate * distance)

    def score_item(self, item_id: str) -> float:
        return self._edge_scores.get(item_id, 0) + self._sum_prefix_scores(self._index.sids[item_id])

    def find_cold_start_items(self, k: int, item_filter: ItemFilter, min_score: float) -> ScoredItems:
        """Return the top `k` cold-start items. Those that score at most `min_score` may be omitted."""
        neighbor_ids = item_filter([item_id for item_id in self._edge_scores if item_id in self._index.cold_start_ids])
        top_items = nlargest(k, zip(neighbor_ids, map(self.score_item, neighbor_ids), strict=True), key=itemgetter(1))
        min_score = max(min_score, top_items[-1][1] if len(top_items) == k else 0)
        return nlargest(k, [*top_items, *self._search_prefixes(k, item_filter, min_score)], key=itemgetter(1))

    def _search_prefixes(self, k: int, item_filter: ItemFilter, min_score: float) -> Iterable[tuple[str, float]]:
        """Return at least the top `k` items that have no edge score, without scanning all of a short prefix."""
        scores: dict[str, float] = {}
        scored_prefixes = [(self._sum_prefix_scores(prefix), prefix) for prefix in self._prefix_scores]
        # A prefix scores higher than its ancestors, so each item is first visited with its full score.
        for score, prefix in sorted(scored_prefixes, reverse=True):
            if score <= min_score:
                break
            for page in self._index.iter_cold_start_pages(prefix):
                for item_id in item_filter(page):
                    if item_id not in self._edge_scores:
                        scores.setdefault(item_id, score)
                if len(scores) >= k:
                    return scores.items()
        return scores.items()

    def _sum_prefix_scores(self, codes: Sid) -> float:
        total = 0.0
        for depth in range(1, len(codes) + 1):
            if (score := self._prefix_scores.get(codes[:depth])) is None:
                break
            total += score
        return total
