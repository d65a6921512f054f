"""Search results that carry their request's filter, so that the ranker applies it too."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from sidstream.client.filters.expression import Expression
from sidstream.client.filters.subset import Subset


@dataclass(frozen=True, eq=False)
class RequestFilter:
    """The `exclude`, `within` and `where` arguments of one request."""

    excluded_ids: frozenset[str] = frozenset()
    subset: Subset | None = None
    expression: Expression | None = None
    # The name of a subset that was dropped by pickling.
    dropped_subset_name: str | None = None

    def select_allowed(self, item_ids: list[str]) -> list[str]:
        """Return the ids that pass `exclude` and `within`, in order."""
        member_ids = (
            item_ids if self.subset is None else compress(item_ids, self.subset.contains_many(item_ids).tolist())
        )
        return [item_id for item_id in member_ids if item_id not in self.excluded_ids]

    def attach_to(self, beams: Iterable[tuple[Any, float]]) -> list[tuple[Any, float]]:
        """Return the (item id or prefix, score) pairs as a list that carries this filter."""
        if not (self.excluded_ids or self.subset or self.expression) and self.dropped_subset_name is None:
            return list(beams)
        # The pairs keep the filter through slicing and sorting. The list keeps it when there are no pairs.
        result = _FilteredBeamList(map(_FilteredBeam, beams))
        carriers: list[Any] = [result, *result]
        for carrier in carriers:
            carrier.request_filter = self
        return result

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A subset is mutable state of one process, and cannot be pickled.
        subset_name = self.dropped_subset_name if self.subset is None else self.subset.name
        return RequestFilter, (self.excluded_ids, None, self.expression, subset_name)


class _FilteredBeam(tuple[Any, float]):
    request_filter: RequestFilter


class _FilteredBeamList(list[tuple[Any, float]]):
    request_filter: RequestFilter


def get_attached_filters(beams: list[Any]) -> set[RequestFilter]:
    """Return the filter of each search that contributed to `beams`."""
    carrier_types = (_FilteredBeam, _FilteredBeamList)
    return {carrier.request_filter for carrier in (beams, *beams) if isinstance(carrier, carrier_types)}
