"""Named sets of item ids, which filter both decoding and ranking."""

import threading
from collections.abc import Iterable, Sequence
from typing import Protocol
from weakref import WeakSet

import numpy as np

from sidstream.client.arguments import ItemId, normalize_item_id, normalize_item_ids, to_list
from sidstream.core.arrays import Mask
from sidstream.errors import InvalidInput


class MembershipListener(Protocol):
    def refresh_membership(self, member_set: MemberSet, item_ids: set[str]) -> None:
        """Handle `item_ids`, each of which may have been added to or removed from `member_set`."""


class MemberSet:
    """The item ids of one named subset, with weak references to its listeners."""

    def __init__(self, item_ids: set[str]) -> None:
        self.item_ids = item_ids
        self._listeners: WeakSet[MembershipListener] = WeakSet()
        # Never held during a call to a listener, so listeners may acquire their own locks.
        self._lock = threading.Lock()

    def intersect_with(self, item_ids: set[str] | None) -> set[str]:
        """Return the members that are in `item_ids`, or all members if it is None."""
        with self._lock:
            return self.item_ids.copy() if item_ids is None else self.item_ids & item_ids

    def add_listener(self, listener: MembershipListener) -> None:
        with self._lock:
            self._listeners.add(listener)

    def update_members(self, ids_to_add: set[str], ids_to_remove: set[str] | None) -> None:
        """Apply the change and notify the listeners. `ids_to_remove=None` removes all but `ids_to_add`."""
        with self._lock:
            added_ids = ids_to_add - self.item_ids
            removed_ids = self.item_ids - ids_to_add if ids_to_remove is None else self.item_ids & ids_to_remove
            self.item_ids |= added_ids
            self.item_ids -= removed_ids
            listeners = list(self._listeners)
        if changed_ids := added_ids | removed_ids:
            for listener in listeners:
                listener.refresh_membership(self, changed_ids)


class Subset:
    """A set of items to which a request can be restricted, such as those in stock. Thread-safe.

    It stores only ids, so it works with any version and may contain items that have no SID yet. `a & b` is a
    read-only view of the intersection, and is cheap enough to create for each request.
    """

    def __init__(self, name: str, item_ids: Iterable[ItemId] = ()) -> None:
        if not isinstance(name, str):
            raise InvalidInput(f"a subset takes a name and then its item ids; {name!r:.80} is not a name")
        self.name = name
        # More than one only for an intersection.
        self.member_sets = frozenset([MemberSet(set(normalize_item_ids(item_ids)))])

    def __repr__(self) -> str:
        return f"<subset {self.name!r}>"

    def __and__(self, other: Subset) -> Subset:
        if not isinstance(other, Subset):
            return NotImplemented
        intersection = Subset(f"{self.name} & {other.name}")
        intersection.member_sets = self.member_sets | other.member_sets
        return intersection

    def __contains__(self, item_id: ItemId) -> bool:
        normalized_id = normalize_item_id(item_id)
        return all(normalized_id in member_set.item_ids for member_set in self.member_sets)

    def contains_many(self, item_ids: Iterable[ItemId]) -> Mask:
        """Return a mask of the `item_ids` that are in the subset."""
        normalized_ids = normalize_item_ids(item_ids)
        member_ids = set(normalized_ids)
        for member_set in self.member_sets:
            member_ids = member_set.intersect_with(member_ids)
        return np.fromiter(map(member_ids.__contains__, normalized_ids), bool, len(normalized_ids))

    def add(self, item_ids: Iterable[ItemId]) -> None:
        self._get_mutable_set().update_members(set(normalize_item_ids(item_ids)), set())

    def remove(self, item_ids: Iterable[ItemId]) -> None:
        """Remove `item_ids`. Ids that are not members are ignored."""
        self._get_mutable_set().update_members(set(), set(normalize_item_ids(item_ids)))

    def replace(self, item_ids: Iterable[ItemId]) -> None:
        """Atomically replace the members with `item_ids`."""
        self._get_mutable_set().update_members(set(normalize_item_ids(item_ids)), None)

    def _get_mutable_set(self) -> MemberSet:
        if len(self.member_sets) > 1:
            raise InvalidInput(f"{self.name!r} is a read-only intersection; change one of its operands")
        return next(iter(self.member_sets))


# The filters of a batch: a list of ids per request, and either one subset for all requests or one per request.
Exclude = Iterable[Iterable[ItemId]] | None
Within = Subset | Sequence[Subset | None] | None


def normalize_batch_filters(
    request_count: int, exclude: Exclude, within: Within
) -> tuple[list[list[str]], list[Subset | None]]:
    """Validate `exclude` and `within`, and return each as a list of `request_count` entries."""
    id_lists = [[] for _ in range(request_count)] if exclude is None else to_list(exclude, "lists of ids")
    if any(isinstance(item_ids, str | int) for item_ids in id_lists):
        raise InvalidInput("`exclude` takes one list of ids for each request, such as [['sku1', 'sku2']]")
    subsets: list[Subset | None] = (
        [within] * request_count if within is None or isinstance(within, Subset) else to_list(within, "subsets")
    )
    for subset in subsets:
        if not isinstance(subset, Subset | None):
            raise InvalidInput(f"`within` takes a Subset, or one for each request, not {subset!r:.80}")
    for name, entries in (("exclude", id_lists), ("within", subsets)):
        if len(entries) != request_count:
            raise InvalidInput(f"`{name}` has {len(entries)} entries for a batch of {request_count} requests")
    return list(map(normalize_item_ids, id_lists)), subsets
