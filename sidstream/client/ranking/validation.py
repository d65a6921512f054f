"""Validation and normalization of the ranker's arguments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from operator import eq, itemgetter
from os import PathLike
from pathlib import Path

from sidstream.client.arguments import ItemId, normalize_item_id, normalize_item_ids, normalize_sid, to_list
from sidstream.client.filters.request_filter import RequestFilter, get_attached_filters
from sidstream.client.ranking.scoring import ItemFilter
from sidstream.errors import InvalidInput
from sidstream.serde.sid import Sid
lazy from sidstream.client.trie.trie import Trie
lazy from sidstream.files.sid_table import read_sids

# An item id, an SID or a prefix, and its log-probability. The first value is None if the beam reached no item.
Beam = tuple[ItemId | Sequence[int] | None, float]
TrainedOn = str | PathLike[str] | Iterable[ItemId]

# A rebuild keeps most SIDs, and an unrelated build keeps almost none.
_MIN_UNCHANGED_FRACTION = 0.1


def load_training_ids(trained_on: TrainedOn, sids: Mapping[str, Sid]) -> set[str]:
    """Return the ids that the model was trained on.

    Args:
        trained_on: Item ids, or an export of this version or of one that it was rebuilt from.
        sids: The SID of each live item of the served version.

    Raises:
        InvalidInput: if `trained_on` has no item of `sids`, or is an export of unrelated SIDs.
    """
    if not isinstance(trained_on, str | PathLike):
        training_ids = set(normalize_item_ids(trained_on))
    else:
        table = read_sids(Path(trained_on))
        training_ids = set(table.item_ids)
        common_count = sum(map(sids.__contains__, table.item_ids))
        exported_sids = zip(*table.sids.T.tolist(), strict=True)
        unchanged_count = sum(map(eq, map(sids.get, table.item_ids), exported_sids, strict=True))
        if unchanged_count < _MIN_UNCHANGED_FRACTION * common_count:
            raise InvalidInput(
                f"only {unchanged_count:,} of {common_count:,} items have the same SID in {trained_on} and in this "
                "version: use the version that was exported or a rebuild of it, or give item ids as `trained_on`"
            )
    if sids and training_ids.isdisjoint(sids):
        raise InvalidInput(f"`trained_on` names none of this version's items, such as {next(iter(sids))!r}")
    return training_ids


def normalize_beams(beams: Iterable[Beam], sids: Mapping[str, Sid]) -> dict[Sid, float]:
    """Return the score of each SID or prefix of `beams`, best first, without padding beams and unknown ids."""
    level_count = len(next(iter(sids.values()), ()))
    scored_sids = []
    for beam in to_list(beams, "beams"):
        try:
            target, score = beam
            score = float(score)
        except TypeError, ValueError:
            score = math.nan
        if math.isnan(score) or isinstance(beam, str):
            raise InvalidInput(f"a beam is a pair (item id or SID, log-probability), not {beam!r:.80}")
        if target is not None and score > -math.inf and (sid := _resolve_target(target, sids, level_count)):
            scored_sids.append((sid, score))
    scored_sids.sort(key=itemgetter(1), reverse=True)
    scores: dict[Sid, float] = {}
    for sid, score in scored_sids:
        scores.setdefault(sid, score)
    return scores


def _resolve_target(target: object, sids: Mapping[str, Sid], level_count: int) -> Sid | None:
    value = target.tolist() if hasattr(target, "tolist") else target
    if isinstance(value, tuple | list):
        if level_count and not 0 < len(value) <= level_count:
            raise InvalidInput(f"the beam {value!r:.80} must have 1 to {level_count} codes, as an SID or its prefix")
        return normalize_sid(value)
    item_id = normalize_item_id(value)
    sid = sids.get(item_id)
    if sid is None and len(codes := item_id.split("-")) == level_count and all(map(str.isdecimal, codes)):
        raise InvalidInput(f"the beam {item_id!r:.80} is not an item id; give an SID as a sequence of integers")
    return sid


def combine_filters(
    explicit_filter: RequestFilter, beams: list[Beam], trie: Trie | None, sids: Mapping[str, Sid]
) -> ItemFilter:
    """Return a filter that applies `explicit_filter` and the filter of the search that produced `beams`.

    If `beams` merges the results of several filtered searches, an item must pass at least one of their filters.

    Args:
        trie: The source of the attributes, for `where`.
        sids: The SID of each item that the filter will be given.

    Raises:
        InvalidInput: if a filter cannot be applied.
    """
    search_filters = get_attached_filters(beams)
    for search_filter in search_filters:
        if search_filter.dropped_subset_name is not None and explicit_filter.subset is None:
            raise InvalidInput(
                f"the beams are from a search within the subset {search_filter.dropped_subset_name!r}, which "
                "pickling does not preserve; pass that subset to the ranker as `within`"
            )
    expressions = {entry.expression for entry in (explicit_filter, *search_filters) if entry.expression}
    snapshots = {}
    if expressions:
        if trie is None:
            raise InvalidInput(
                "the request or its beams have `where`, but the ranker has no attributes; declare index.attributes, "
                "or call ranker.set_attribute_source(trie) with a trie that has them"
            )
        snapshots = dict(zip(expressions, trie.select_items([(None, entry) for entry in expressions]), strict=True))

    def apply_filter(request_filter: RequestFilter, item_ids: list[str]) -> list[str]:
        if request_filter.expression and item_ids:
            is_match = snapshots[request_filter.expression].contains_sids(list(map(sids.__getitem__, item_ids)))
            item_ids = list(compress(item_ids, is_match.tolist()))
        return request_filter.select_allowed(item_ids)

    def select_allowed(item_ids: list[str]) -> list[str]:
        if search_filters:
            allowed_ids = set().union(*(apply_filter(search_filter, item_ids) for search_filter in search_filters))
            item_ids = [item_id for item_id in item_ids if item_id in allowed_ids]
        return apply_filter(explicit_filter, item_ids)

    return select_allowed
