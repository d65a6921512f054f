"""Ranking of cold-start items together with a frozen model's beams."""

import math
import threading
from collections.abc import Iterable, Mapping
from copy import copy
from itertools import islice
from numbers import Integral, Real
from typing import Any

from sidstream.client.arguments import ItemId, normalize_item_ids, to_list
from sidstream.client.filters.expression import Where, parse_batch_where
from sidstream.client.filters.request_filter import RequestFilter
from sidstream.client.filters.subset import Exclude, Subset, Within, normalize_batch_filters
from sidstream.client.ranking.cold_start_index import ColdStartIndex, NeighborList
from sidstream.client.ranking.expansion import expand_beams
from sidstream.client.ranking.fitting import Fit, ParameterSearch
from sidstream.client.ranking.scoring import Candidates, ScoredItems, collect_candidates
from sidstream.client.ranking.validation import Beam, TrainedOn, combine_filters, load_training_ids, normalize_beams
from sidstream.errors import InvalidInput, SidstreamError
from sidstream.serde.sid import Sid
lazy from sidstream.client.trie.trie import Trie

# The number of items that `set_attribute_source` compares.
_SAMPLE_SIZE = 256


class Ranker:
    """Merges a model's beams with the cold-start items: the live items that the model was not trained on.

    `Replica.ranker` and `SemanticIds.ranker` create one and keep it current. Thread-safe.

    Attributes:
        boost: Multiplies the scores of cold-start items. With 0, none is added.
        reorder: Whether a beam's similarity to the history is added to its score.
    """

    def __init__(
        self,
        sids: Mapping[str, Sid],
        trained_on: TrainedOn,
        neighbours: Mapping[str, NeighborList] | None = None,
        deleted: Mapping[Sid, str] | None = None,
    ) -> None:
        """The three mappings correspond to the Redis hashes `items`, `neighbours` and `deleted`."""
        self._index = ColdStartIndex(sids, deleted or {}, load_training_ids(trained_on, sids))
        for item_id, neighbor_list in (neighbours or {}).items():
            self._index.add_edges(item_id, neighbor_list)
        self._lock = threading.Lock()
        self._fatal_error: SidstreamError | None = None
        self._attribute_source: Trie | None = None
        self._popularity: dict[str, float] = {}
        self._boost = 1.0
        self.reorder = True

    @property
    def boost(self) -> float:
        return self._boost

    @boost.setter
    def boost(self, value: float) -> None:
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InvalidInput(f"boost must be a finite non-negative number, not {value!r:.80}")
        self._boost = float(value)

    def set_attribute_source(self, trie: Trie) -> None:
        """Evaluate `where` on the current attributes of `trie`. A replica passes its own trie to its rankers.

        Raises:
            InvalidInput: if `trie` has the SIDs of another version.
        """
        with self._lock:
            sample = list(islice(self._index.owners.items(), _SAMPLE_SIZE))
        snapshot = trie.snapshot()
        for index in snapshot.find_rows([item_id for _, item_id in sample])[0].tolist():
            sid, item_id = sample[index]
            if snapshot.item(sid) != item_id:
                raise InvalidInput(f"the trie is of another version: {item_id!r} does not have the SID {sid} in it")
        self._attribute_source = trie

    def set_popularity(self, counts_by_item_id: Mapping[ItemId, float]) -> None:
        """Replace the interaction counts by which a prefix beam is expanded. An item that is omitted counts 0.

        Raises:
            InvalidInput: if a count is not a finite non-negative number.
        """
        if not hasattr(counts_by_item_id, "items"):
            raise InvalidInput(f"set_popularity takes a mapping of item id to count, not {counts_by_item_id!r:.80}")
        counts = dict(counts_by_item_id.items())
        for item_id, count in counts.items():
            if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
                raise InvalidInput(f"the count of {item_id!r} must be a finite non-negative number, not {count!r:.80}")
        self._popularity = dict(zip(normalize_item_ids(counts), map(float, counts.values()), strict=True))

    def rank(
        self,
        history: Iterable[ItemId],
        beams: Iterable[Beam],
        k: int = 10,
        exclude: Iterable[ItemId] | None = None,
        within: Subset | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> ScoredItems:
        """Return up to `k` (item id, score) pairs of live items, best first.

        Args:
            history: Item ids, oldest first.
            beams: (item id, SID or prefix, log-probability) pairs. A prefix stands for the items under it. The
                filters of the search that produced the beams apply too.
            exclude: Item ids that must not be returned.
            within: The subset to which the results are restricted.
            where: An expression that the attributes of the results must match.
        """
        excluded_ids = None if exclude is None else [normalize_item_ids(exclude)]
        return self.rank_many([history], [beams], k, excluded_ids, [within], [where])[0]

    def rank_many(
        self,
        histories: Iterable[Iterable[ItemId]],
        beams: Iterable[Iterable[Beam]],
        k: int = 10,
        exclude: Exclude = None,
        within: Within = None,
        where: Where = None,
    ) -> list[ScoredItems]:
        """Run `rank` on a batch. Each argument has one entry per request; `within` and `where` may be shared."""
        boost = self.boost
        requests = self._score_requests(histories, beams, k, exclude, within, where, boost)
        return [request.select_top_k(k, boost, self.reorder) for request in requests]

    def fit(
        self,
        histories: Iterable[Iterable[ItemId]],
        beams: Iterable[Iterable[Beam]],
        targets: Iterable[ItemId] | None = None,
        k: int = 10,
        exclude: Exclude = None,
        within: Within = None,
        where: Where = None,
        *,
        share: float | None = None,
    ) -> Fit:
        """Tune the ranker on held-out requests. Pass exactly one of `targets` and `share`.

        Args:
            targets: The item that each user chose next. Sets `boost` and `reorder` to maximize Recall@k.
            share: The fraction of the results that should be cold-start items. Sets `boost`.
        """
        if (targets is None) == (share is None):
            raise InvalidInput("give either `targets` or `share`")
        requests = self._score_requests(histories, beams, k, exclude, within, where, math.inf)
        search = ParameterSearch(requests, self._index.cold_start_ids, k)
        if share is not None:
            fit = search.match_share(share, self.reorder)
        elif len(target_ids := normalize_item_ids(() if targets is None else targets)) == len(requests):
            fit = search.maximize_recall(target_ids)
        else:
            raise InvalidInput(f"`targets` has {len(target_ids)} entries for {len(requests)} requests")
        self.boost = fit.boost
        self.reorder = fit.reorder
        return fit

    def is_new(self, item_id: ItemId) -> bool:
        """Return whether the item is or was in the version, and the model was not trained on it."""
        return normalize_item_ids([item_id])[0] in self._index.cold_start_ids

    def add(self, item_id: str, sid: Sid, neighbors: NeighborList = ()) -> None:
        """Apply an `assigned` or `moved` event. A replica calls this on its rankers."""
        with self._lock:
            self._index.add(item_id, sid)
            self._index.add_edges(item_id, neighbors)

    def remove(self, item_id: str) -> None:
        """Apply a `deleted` event."""
        with self._lock:
            self._index.remove(item_id)

    def set_fatal_error(self, error: SidstreamError) -> None:
        """Make every later request raise `error`. A replica calls this when it can no longer update the ranker."""
        self._fatal_error = error

    def _score_requests(
        self,
        histories: Iterable[Iterable[ItemId]],
        beams: Iterable[Iterable[Beam]],
        k: int,
        exclude: Exclude,
        within: Within,
        where: Where,
        max_boost: float,
    ) -> list[Candidates]:
        if self._fatal_error is not None:
            raise copy(self._fatal_error)
        if not isinstance(k, Integral) or k < 1:
            raise InvalidInput(f"k must be a positive integer, not {k!r:.80}")
        id_lists = list(map(normalize_item_ids, to_list(histories, "histories")))
        beam_lists = to_list(beams, "lists of beams")
        if len(id_lists) != len(beam_lists):
            raise InvalidInput(f"there are {len(id_lists)} histories but {len(beam_lists)} lists of beams")
        excluded_lists, subsets = normalize_batch_filters(len(id_lists), exclude, within)
        expressions = parse_batch_where(len(id_lists), where)
        filters = map(RequestFilter, map(frozenset, excluded_lists), subsets, expressions, strict=True)
        index = self._index
        results = []
        for history, raw_beams, request_filter in zip(id_lists, beam_lists, filters, strict=True):
            # `to_list` would convert a list subclass, and so drop the filter of a search with no results.
            beam_list = raw_beams if isinstance(raw_beams, list) else to_list(raw_beams, "beams")
            item_filter = combine_filters(request_filter, beam_list, self._attribute_source, index.sids)
            # Acquired per request, so that a large batch does not block updates from the stream.
            with self._lock:
                beam_scores = normalize_beams(beam_list, index.sids)
                beam_sids, beam_ids = expand_beams(index, beam_scores, self._popularity, k, item_filter)
                results.append(collect_candidates(index, history, beam_sids, beam_ids, k, item_filter, max_boost))
        return results
