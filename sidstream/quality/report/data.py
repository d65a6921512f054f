"""The input of a report."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from sidstream.core.arrays import Codes
from sidstream.errors import InvalidInput
from sidstream.quality.metrics import DepthQuality, compute_churn


@dataclass(frozen=True)
class VersionRow:
    version_id: int
    state: str
    created_at: float
    pins: Sequence[str]
    # Of its build: the version that it started from, and the fraction of items changed down to each level.
    item_count: int
    base_version_id: int | None
    churn: Sequence[float] | None
    silhouette: float | None


@dataclass(frozen=True)
class RandomBaseline:
    """The scores of the same SIDs after a random permutation of the items."""

    cosine_similarity: float
    # One for each level.
    silhouettes: Sequence[float]


@dataclass(frozen=True)
class ChurnCounts:
    """How a report's SIDs differ from another set, over the items that both contain."""

    # For each level, the number of compared items whose prefix differs down to that level.
    changed_counts: Sequence[int]
    compared_count: int
    # All items of the other set, compared or not.
    other_count: int


@dataclass(frozen=True)
class ReportData:
    """The items, SIDs and metrics that a report shows, whether from an index or from a file."""

    name: str
    item_ids: Sequence[str]
    sids: Codes
    quality: Sequence[DepthQuality]
    codebook_sizes: Sequence[int] | None = None
    titles: Mapping[str, str] = field(default_factory=dict)
    # All issued SIDs, including those of deleted items. None if they are the same as `sids`.
    issued_sids: Codes | None = None
    # By the name of the other set of SIDs.
    churn: Mapping[str, ChurnCounts] = field(default_factory=dict)
    versions: Sequence[VersionRow] = ()
    # None without vectors.
    random_baseline: RandomBaseline | None = None


def count_churn(
    items: Sequence[Hashable], sids: Codes, other_items: Sequence[Hashable], other_sids: Codes
) -> ChurnCounts:
    """Compare two sets of SIDs, each [items, levels], over the items that both contain.

    Raises:
        InvalidInput: if they differ in the number of levels, or have no item in common.
    """
    if sids.shape[1] != other_sids.shape[1]:
        raise InvalidInput(f"cannot compare SIDs of {sids.shape[1]} codes with SIDs of {other_sids.shape[1]}")
    other_row_by_item = {item: row for row, item in enumerate(other_items)}
    rows = [row for row, item in enumerate(items) if item in other_row_by_item]
    if not rows:
        raise InvalidInput("the SIDs to compare have no item in common")
    fractions = compute_churn(other_sids[[other_row_by_item[items[row]] for row in rows]], sids[rows])
    return ChurnCounts([round(fraction * len(rows)) for fraction in fractions], len(rows), len(other_items))
