"""The service's operations on one version, independent of HTTP."""

from collections.abc import Mapping
from itertools import starmap
from typing import Any, cast

import numpy as np

from sidstream.client.arguments import normalize_sid
from sidstream.client.ranking.validation import TrainedOn
from sidstream.client.replica import Replica
from sidstream.client.trie.filtered import FilteredTrie
from sidstream.errors import InvalidInput
from sidstream.serde.sid import Sid, StandIn, format_sid
from sidstream.server import messages
from sidstream.server.code_lists import encode_code_lists


class ServedVersion:
    """A replica with its trie and ranker. Not thread-safe.

    Each operation runs within `Replica.pause_updates`, so its response is exact for the `seq` that it states.
    An operation's docstring is its summary in the OpenAPI document.
    """

    def __init__(self, replica: Replica, trained_on: TrainedOn | None, popularity: Mapping[Any, int]) -> None:
        """Without `trained_on`, `rank_items` raises InvalidInput. `popularity` is as in `Ranker.set_popularity`."""
        self.replica = replica
        self._trie = replica.trie()
        self._level_count = len(self._trie.codebook_sizes)
        self._ranker = None if trained_on is None else replica.ranker(trained_on)
        if self._ranker is not None:
            self._ranker.set_popularity(popularity)
        self._warm_up()

    def describe_version(self, _: None = None) -> messages.VersionResponse:
        """Return the version's codebook sizes, attributes, item count and staleness."""
        with self.replica.pause_updates() as seq:
            return messages.VersionResponse(
                version=self.replica.version,
                seq=seq,
                codebook_sizes=self._trie.codebook_sizes,
                attributes=dict(self.replica.attribute_schema),
                item_count=len(self._trie),
                staleness_seconds=self.replica.staleness_seconds,
            )

    def lookup_sids(self, request: messages.LookupRequest) -> messages.LookupResponse:
        """Return the SID of each item."""
        item_ids = list(map(str, request.item_ids))
        with self.replica.pause_updates() as seq:
            sids = [self.replica.get(item_id, request.include_deleted) for item_id in item_ids]
            response = messages.LookupResponse(version=self.replica.version, seq=seq, sids=sids)
            if request.include_attributes:
                response.attributes = list(map(self.replica.get_attributes, item_ids))
        if request.include_deleted:
            response.stand_ins = [item_id for item_id, sid in zip(item_ids, sids, strict=True) if type(sid) is StandIn]
            response.sids = [sid and tuple(sid) for sid in sids]
        return response

    def resolve_sids(self, request: messages.ResolveRequest) -> messages.ResolveResponse:
        """Return the live item of each SID."""
        sids = list(map(normalize_sid, request.sids))
        for sid in sids:
            self._check_whole_sid("sids", sid)
        with self.replica.pause_updates() as seq:
            item_ids = list(map(self._trie.snapshot().item, sids))
        return messages.ResolveResponse(version=self.replica.version, seq=seq, item_ids=item_ids)

    def list_items(self, request: messages.ItemsRequest) -> messages.ItemsResponse:
        """Return one page of the items under a prefix that pass the filters, in SID order."""
        if len(request.prefix) > self._level_count:
            raise InvalidInput(f"`prefix` has {len(request.prefix)} codes, but an SID has {self._level_count}")
        if request.after is not None:
            self._check_whole_sid("after", request.after)
        after = request.after or ()
        with self.replica.pause_updates() as seq:
            filtered = self._apply_filters(request)
            sids = [request.prefix]
            # Every allowed prefix has an item. One extra prefix may end at `after`, and one detects a further page.
            for depth in range(len(request.prefix), self._level_count):
                rows, codes = filtered.allowed(np.array(sids, np.int64), np.zeros(len(sids), np.intp)).nonzero()
                stop = request.limit + 2 + self._trie.codebook_sizes[depth]
                pairs = zip(rows[:stop].tolist(), codes[:stop].tolist(), strict=True)
                children = ((*sids[row], code) for row, code in pairs)
                sids = [child for child in children if child >= after[: depth + 1]][: request.limit + 2]
                if not sids:
                    break
            entries = [(filtered.item(sid, 0), sid) for sid in sids if sid > after]
        items = [messages.Item(item_id, sid) for item_id, sid in entries if item_id is not None]
        cursor = items[request.limit - 1].sid if len(items) > request.limit else None
        return messages.ItemsResponse(version=self.replica.version, seq=seq, items=items[: request.limit], next=cursor)

    def find_allowed_codes(self, request: messages.AllowedRequest) -> messages.AllowedResponse:
        """Return, for each prefix, the next codes that lead to an item that passes the filters."""
        lengths = set(map(len, request.prefixes))
        if len(lengths) > 1 or max(lengths) >= self._level_count:
            raise InvalidInput(f"`prefixes` must have one length, below {self._level_count}; got {sorted(lengths)}")
        prefixes = np.array(request.prefixes, np.int64)
        with self.replica.pause_updates() as seq:
            mask = self._apply_filters(request).allowed(prefixes, np.zeros(len(prefixes), np.intp))
        codes = cast(list[list[int]], encode_code_lists(mask))
        return messages.AllowedResponse(version=self.replica.version, seq=seq, codes=codes)

    def rank_items(self, request: messages.RankRequest) -> messages.RankResponse:
        """Merge a model's beams with cold-start items, and return the best `k` items that pass the filters."""
        if self._ranker is None:
            raise InvalidInput("`rank` needs the items that the model was trained on; start serve with --trained-on")
        self._ranker.boost = request.boost
        self._ranker.reorder = request.reorder
        beams = [(beam.sid, beam.score) for beam in request.beams]
        with self.replica.pause_updates() as seq:
            ranked = self._ranker.rank(request.history, beams, request.k, request.exclude, where=request.where)
        items = list(starmap(messages.ScoredItem, ranked))
        return messages.RankResponse(version=self.replica.version, seq=seq, items=items)

    def _apply_filters(self, request: messages.FilteredRequest) -> FilteredTrie:
        return self._trie.filtered(1, exclude=[request.exclude], where=request.where)

    def _check_whole_sid(self, field_name: str, sid: Sid) -> None:
        if len(sid) != self._level_count:
            raise InvalidInput(
                f"`{field_name}`: {format_sid(sid)!r:.80} has {len(sid)} codes, but an SID has {self._level_count}"
            )

    def _warm_up(self) -> None:
        """Load the deleted items, build lazy indexes and compile kernels, so that no request waits for them."""
        self.replica.get("", include_deleted=True)
        where = {name: {"$exists": True} for name in self.replica.attribute_schema} or None
        self.list_items(messages.ItemsRequest(where=where, exclude=[""], limit=1))
        self.find_allowed_codes(messages.AllowedRequest(prefixes=[()]))
