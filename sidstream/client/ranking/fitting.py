"""Tuning of a ranker's `boost` and `reorder` on held-out requests."""

import math
from collections.abc import Container, Sequence
from itertools import product
from typing import NamedTuple

from sidstream.client.ranking.scoring import Candidates
from sidstream.errors import InvalidInput

# From 1/16 to 16, nearest to 1 first, so that the default wins a tie.
_BOOST_GRID = [2 ** (step / 4) for step in sorted(range(-16, 17), key=abs)]
_MIN_BOOST = 1e-4
_MAX_BOOST = 1e4
_BISECTION_STEPS = 14


class Fit(NamedTuple):
    """The selected parameters, and their metrics on the requests that they were fitted on."""

    boost: float
    reorder: bool
    # The fraction of the results that are cold-start items.
    share: float
    # The fraction of requests whose target was returned. None without targets.
    recall: float | None


class ParameterSearch:
    """Evaluates parameter values on held-out requests that were scored once."""

    def __init__(self, requests: Sequence[Candidates], cold_start_ids: Container[str], k: int) -> None:
        self._requests = requests
        self._cold_start_ids = cold_start_ids
        self._k = k

    def maximize_recall(self, targets: Sequence[str]) -> Fit:
        """Grid-search for the best Recall@k. `targets` has one item id per request."""
        if not any(target in self._cold_start_ids for target in targets):
            raise InvalidInput("no target is a cold-start item, so `boost` cannot be fitted on these requests")
        # A request whose target is not a candidate is a miss for any parameters.
        cases = [
            (request, target)
            for request, target in zip(self._requests, targets, strict=True)
            if target in request.beam_scores or target in dict(request.cold_start_items)
        ]
        hit_counts = {
            parameters: sum(target in dict(request.select_top_k(self._k, *parameters)) for request, target in cases)
            for parameters in product(_BOOST_GRID, (True, False))
        }
        best = max(hit_counts, key=hit_counts.__getitem__)
        return Fit(*best, self._compute_share(*best), hit_counts[best] / len(targets))

    def match_share(self, share: float, reorder: bool) -> Fit:
        """Bisect for the lowest boost at which cold-start items are the fraction `share` of the results."""
        min_share = self._compute_share(0, reorder)
        max_share = self._compute_share(_MAX_BOOST, reorder)
        if not min_share <= share <= max_share:
            raise InvalidInput(f"these requests allow a share from {min_share:.3f} to {max_share:.3f}, not {share!r}")
        low, high = _MIN_BOOST, _MAX_BOOST
        for _ in range(_BISECTION_STEPS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._compute_share(middle, reorder) < share else (low, middle)
        boost = high if share > min_share else 0.0
        return Fit(boost, reorder, self._compute_share(boost, reorder), None)

    def _compute_share(self, boost: float, reorder: bool) -> float:
        results = [result for request in self._requests for result in request.select_top_k(self._k, boost, reorder)]
        return sum(item_id in self._cold_start_ids for item_id, _ in results) / max(len(results), 1)
