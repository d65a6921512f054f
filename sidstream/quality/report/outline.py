"""The whole tree of prefixes as flat columns, with a bounded number of its items."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidstream.core.arrays import Codes, Ints, Mask

_MAX_TITLE_CHARACTERS = 300


class Outline(NamedTuple):
    """What catalog.js reads. Nodes and items are both in SID order."""

    # From the root down to the clusters.
    levels: list[dict[str, list[int]]]
    items: dict[str, list[Any]]
    # Titles are dictionary-encoded by word, so that a search compares each distinct word only once.
    vocabulary: list[str]
    title_words: NDArray[np.int32]


def sort_prefixes(sids: Codes) -> tuple[Ints, list[Ints]]:
    """Return the argsort of `sids` and, for each depth from 0 to the last, the offset of each prefix in it."""
    order = np.lexsort(sids.T[::-1])
    is_start = np.arange(len(sids)) == 0
    starts: list[Ints] = [np.flatnonzero(is_start)]
    for column in sids[order].T:
        is_start[1:] |= column[1:] != column[:-1]
        starts.append(np.flatnonzero(is_start))
    return order, starts


def count_per_range(starts: Ints, positions: Ints) -> Ints:
    """Count the sorted `positions` in each of the consecutive ranges that begin at `starts`."""
    return np.diff(positions.searchsorted(starts), append=len(positions))


def build_outline(item_ids: Sequence[str], sids: Codes, titles: Mapping[str, str], max_items: int) -> Outline:
    order, starts = sort_prefixes(sids)
    sid_starts = starts.pop()
    items_per_sid = np.diff(sid_starts, append=len(sids))
    is_colliding = np.repeat(items_per_sid > 1, items_per_sid)
    sids = sids[order]
    sizes = [np.diff(level, append=len(sids)) for level in starts]
    texts = pa.array([titles.get(item, "") for item in item_ids], pa.large_string()).take(order)
    representatives, ranking = _rank_items(starts, sizes, pc.binary_length(texts).to_numpy() == 0, is_colliding)
    included = np.sort(ranking[:max_items])
    included_index = np.full(len(sids), -1)
    included_index[included] = np.arange(len(included))
    levels = [
        {
            "codes": sids[level, depth - 1].tolist() if depth else [],
            "sizes": sizes[depth].tolist(),
            "children": count_per_range(level, starts[depth + 1]).tolist() if depth + 1 < len(starts) else [],
            "colliding": count_per_range(level, np.flatnonzero(is_colliding)).tolist(),
            "includedCounts": count_per_range(level, included).tolist(),
            # Counted from the node's own first item, since small numbers compress well.
            "representatives": np.maximum(
                included_index[representatives[depth]] - included.searchsorted(level), -1
            ).tolist(),
        }
        for depth, level in enumerate(starts)
    ]
    words = pc.utf8_split_whitespace(pc.utf8_slice_codeunits(texts.take(included), 0, _MAX_TITLE_CHARACTERS))
    encoded = words.flatten().dictionary_encode()
    first_included = included.searchsorted(sid_starts)
    included_counts = count_per_range(sid_starts, included)
    items = {
        "ids": [item_ids[row] for row in order[included].tolist()],
        "lastCodes": sids[included, -1].tolist(),
        "wordCounts": words.value_lengths().to_numpy().tolist(),
        "collisions": np.column_stack([first_included, first_included + included_counts, items_per_sid])[
            (items_per_sid > 1) & (included_counts > 0)
        ].tolist(),
    }
    return Outline(levels, items, encoded.dictionary.to_pylist(), encoded.indices.to_numpy())


def _rank_items(
    starts: list[Ints], sizes: list[Ints], is_untitled: Mask, is_colliding: Mask
) -> tuple[list[Ints], Ints]:
    """Return each node's representative item, and all items by descending display priority.

    A node's representative is that of its largest child. Those of the upper levels rank first, then one item of every
    cluster, then the colliding items, then a second item of every cluster, and so on.
    """
    cluster = np.repeat(np.arange(len(starts[-1])), sizes[-1])
    titled_first = np.lexsort((is_untitled, cluster))
    rank = np.empty(len(cluster), np.int64)
    rank[titled_first] = np.arange(len(cluster)) - starts[-1][cluster]
    rank[is_colliding] = np.minimum(rank[is_colliding], 1)
    representatives: list[Ints] = [titled_first[starts[-1]]]
    for depth in range(len(starts) - 2, -1, -1):
        parent = starts[depth].searchsorted(starts[depth + 1], "right")
        largest_first = np.lexsort((-sizes[depth + 1], parent))
        representatives.insert(0, representatives[0][largest_first[starts[depth + 1].searchsorted(starts[depth])]])
        rank[representatives[0]] -= 1
    return representatives, np.lexsort((-sizes[-1][cluster], ~is_colliding, rank))
