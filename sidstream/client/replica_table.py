"""A replica's in-memory table, and the trie and rankers that are derived from it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple
from weakref import WeakSet

lazy import numpy as np

from sidstream.errors import SidstreamError
from sidstream.serde.attributes import AttributeSchema, AttributeValues, decode_attributes, encode_attributes
from sidstream.serde.sid import Sid
lazy from sidstream.client.ranking.cold_start_index import NeighborList
lazy from sidstream.client.ranking.ranker import Ranker
lazy from sidstream.client.trie.trie import Trie
lazy from sidstream.storage.tables import to_attribute_columns


class Change(NamedTuple):
    item_id: str
    # None for a delete.
    sid: Sid | None


class ReplicaTable:
    """The live items of one version and their attributes. Applies each change to its views: trie and rankers."""

    def __init__(self, codebook_sizes: Sequence[int]) -> None:
        self._codebook_sizes = codebook_sizes
        # Held during updates, so that any thread can build a view from a consistent table.
        self.lock = threading.RLock()
        self.items: dict[str, Sid] = {}
        # Item id -> JSON object, if not empty. Text is smaller than a dict, and the garbage collector skips it.
        self.attributes: dict[str, str] = {}
        # Replaced rather than mutated, because readers do not hold `lock`.
        self.attribute_schema: AttributeSchema = {}
        # The deletes consumed from the topic. Earlier ones are read from Redis on first use.
        self.deleted_items: dict[str, Sid] = {}
        self.has_earlier_deletes = False
        self.rankers: WeakSet[Ranker] = WeakSet()
        self.fatal_error: SidstreamError | None = None
        self._trie: Trie | None = None

    def get_trie(self) -> Trie:
        """Return the trie, which the first call builds."""
        self.raise_if_failed()
        if self._trie is None:
            with self.lock:
                self.raise_if_failed()
                if self._trie is None:
                    sids = np.array(list(self.items.values()), np.int32).reshape(-1, len(self._codebook_sizes))
                    schema = self.attribute_schema
                    texts = [self.attributes.get(item_id, "") for item_id in self.items] if schema else []
                    columns = to_attribute_columns(texts, schema) if schema else None
                    self._trie = Trie.from_sids(list(self.items), sids, self._codebook_sizes, columns, schema)
        return self._trie

    def get_attributes(self, item_id: str) -> AttributeValues | None:
        """Return the item's attributes, or None if it is not live. Needs no lock."""
        # An add stores the attributes before the SID, and a delete removes them after it.
        was_live = item_id in self.items
        text = self.attributes.get(item_id)
        return decode_attributes(text) if was_live and (text or item_id in self.items) else None

    def set_attributes(self, item_id: str, values: AttributeValues) -> None:
        """Replace the item's whole set, in the table and its views. The caller must hold `lock`."""
        if values:
            self.attributes[item_id] = encode_attributes(values)
        else:
            self.attributes.pop(item_id, None)
        if self._trie is not None:
            self._trie.set_attributes(item_id, values)

    def declare_attributes(self, schema: AttributeSchema) -> None:
        """Add the attributes of `schema` to the table and its views. The caller must hold `lock`."""
        self.attribute_schema = {**self.attribute_schema, **schema}
        if self._trie is not None:
            self._trie.declare_attributes(self.attribute_schema)
        for ranker in self.rankers if self.attribute_schema else ():
            ranker.set_attribute_source(self.get_trie())

    def apply_change(self, change: Change, neighbors: NeighborList = ()) -> None:
        """Update the table and its views. The caller must hold `lock`."""
        item_id, sid = change
        # Iterating over an empty WeakSet costs more than the rest of this method.
        rankers = self.rankers or ()
        if sid is None:
            self.items.pop(item_id, None)
            self.attributes.pop(item_id, None)
            if self._trie is not None:
                self._trie.remove(item_id)
            for ranker in rankers:
                ranker.remove(item_id)
        else:
            self.items[item_id] = sid
            if self._trie is not None:
                values = decode_attributes(self.attributes.get(item_id)) if self.attribute_schema else None
                self._trie.add(item_id, sid, values)
            for ranker in rankers:
                ranker.add(item_id, sid, neighbors)

    @contextmanager
    def detach_views(self) -> Iterator[None]:
        """Within the block, changes do not reach the views. The caller must hold `lock`."""
        trie, self._trie = self._trie, None
        rankers, self.rankers = self.rankers, WeakSet()
        try:
            yield
        finally:
            self._trie = trie
            self.rankers = rankers

    def set_fatal_error(self, error: SidstreamError) -> None:
        """Make every later read of the table and its views raise `error`. The caller must hold `lock`."""
        self.fatal_error = error
        if self._trie is not None:
            self._trie.set_fatal_error(error)
        for ranker in self.rankers:
            ranker.set_fatal_error(error)

    def raise_if_failed(self) -> None:
        if self.fatal_error is not None:
            # A copy, because raising one instance repeatedly grows its traceback without bound.
            raise copy(self.fatal_error)
