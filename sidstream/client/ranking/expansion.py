"""The expansion of beams that are prefixes into the items under them."""

import math
from collections.abc import Mapping
from heapq import nlargest

from sidstream.client.ranking.cold_start_index import ColdStartIndex
from sidstream.client.ranking.scoring import ItemFilter
from sidstream.serde.sid import Sid


def expand_beams(
    index: ColdStartIndex, beams: Mapping[Sid, float], popularity: Mapping[str, float], k: int, item_filter: ItemFilter
) -> tuple[list[Sid], list[str]]:
    """Replace each prefix with its live items, which divide its probability in proportion to their weights.

    Args:
        beams: The log-probability of each SID or prefix, best first.
        popularity: Interaction counts by item id. An item's weight is its count plus 1. If this is empty, the
            weight is the reciprocal of the item's rank in SID order under the prefix.
        k: The number of results. A prefix contributes at most this many items that pass `item_filter`.

    Returns:
        The best `len(beams)` SIDs regardless of the filter, and the live items that pass it. Both are best first.
    """
    level_count = len(next(iter(index.sids.values()), ()))
    if all(len(sid) == level_count for sid in beams):
        return list(beams), item_filter([index.owners[sid] for sid in beams if sid in index.owners])
    scores = {sid: score for sid, score in beams.items() if len(sid) == level_count}
    groups = [[index.owners[sid]] for sid in scores if sid in index.owners]
    for prefix, score in beams.items():
        item_ids = index.list_items_under(prefix)
        weights = [
            popularity.get(item_id, 0) + 1 if popularity else 1 / rank for rank, item_id in enumerate(item_ids, 1)
        ]
        total_weight = sum(weights)
        for item_id, weight in zip(item_ids, weights, strict=True):
            sid = index.sids[item_id]
            scores[sid] = max(score + math.log(weight / total_weight), scores.get(sid, -math.inf))
        groups.append(item_ids)
    allowed_ids = set(item_filter([item_id for group in groups for item_id in group]))

    def get_score(item_id: str) -> float:
        return scores[index.sids[item_id]]

    selected_ids = dict.fromkeys(
        item_id for group in groups for item_id in nlargest(k, filter(allowed_ids.__contains__, group), key=get_score)
    )
    return nlargest(len(beams), scores, key=scores.__getitem__), sorted(selected_ids, key=get_score, reverse=True)
