"""Operations on integer labels [rows]. Labels are dense if every value from 0 to the maximum occurs."""

from itertools import pairwise

import numpy as np

from sidstream.core.arrays import Floats, Ints, Matrix
from sidstream.core.groups import NONE


def encode_labels(codes: Ints) -> Ints:
    """Number from 0, in sorted order, the distinct values of [items] or non-negative rows of [items, depth]."""
    if codes.ndim == 1:
        if codes.dtype.kind == "i" and len(codes) and codes.min() >= 0 and codes.max() < 2 * len(codes):
            # Few enough values to tick off in a table, which is several times as fast as sorting.
            occurs = np.zeros(int(codes.max()) + 1, np.bool_)
            occurs[codes] = True
            return (np.cumsum(occurs) - 1)[codes]
        return np.unique(codes, return_inverse=True)[1]
    # Columns are packed into one key for as long as they fit, since sorting is the cost.
    keys: Ints = np.zeros(len(codes), np.int64)
    for column in codes.T:
        digits = encode_labels(column) if column.max(initial=0) >= 2**31 else column.astype(np.int64)
        radix = int(digits.max(initial=0)) + 1
        if (int(keys.max(initial=0)) + 1) * radix >= 2**63:
            keys = encode_labels(keys)
        keys = keys * radix + digits
    return encode_labels(keys)


def count_labels(labels: Ints) -> int:
    """Return the maximum label plus one."""
    return int(labels.max(initial=NONE)) + 1


def count_distinct(labels: Ints) -> int:
    """Return the number of distinct labels other than NONE."""
    return int(np.count_nonzero(np.bincount(labels[labels != NONE])))


def encode_pairs(first: Ints, second: Ints) -> Ints:
    """Return dense labels for the distinct pairs of two non-negative labels, in sorted order."""
    return encode_labels(first.astype(np.int64) * count_labels(second) + second)


def argsort_labels(labels: Ints) -> Ints:
    """Return a stable argsort. Sorting keys that contain the row index is several times as fast as `argsort`."""
    keys = labels.astype(np.int64) << 32 | np.arange(len(labels))
    keys.sort()
    return keys & 0xFFFFFFFF


def group_rows(labels: Ints, min_count: int = 0) -> list[Ints]:
    """Return the ascending rows of each label, for at least `min_count` labels."""
    order = argsort_labels(labels)
    bounds = [0, *np.cumsum(np.bincount(labels, minlength=min_count)).tolist()]
    return [order[start:stop] for start, stop in pairwise(bounds)]


def batch_rows_by_label(labels: Ints, batch_size: int) -> list[Ints]:
    """Return all rows in label order, in batches of about `batch_size` that never split a label."""
    order = argsort_labels(labels)
    sorted_labels = labels[order]
    starts = np.unique(np.searchsorted(sorted_labels, sorted_labels[::batch_size])).tolist()
    return [order[start:stop] for start, stop in pairwise([*starts, len(order)])]


def label_groups(groups: list[Ints]) -> Ints:
    """Return the index in `groups` of each row: the inverse of `group_rows`."""
    sizes = [len(rows) for rows in groups]
    labels = np.empty(sum(sizes), np.int64)
    labels[np.concatenate(groups)] = np.repeat(np.arange(len(groups)), sizes)
    return labels


def get_group_values(labels: Ints, values: Matrix) -> Matrix:
    """Return, for each of the dense `labels`, the entry of `values` [rows, ...] of one of its rows."""
    rows = np.empty(count_labels(labels), np.int64)
    rows[labels] = np.arange(len(labels))
    return values[rows]


def rank_pairs(labels: Ints, values: Ints, weights: Floats | None = None) -> tuple[Ints, Ints]:
    """Return the distinct (label, value) pairs by descending total weight, without those whose value is NONE."""
    has_value = values != NONE
    radix = max(count_labels(values), 1)
    keys = labels[has_value].astype(np.int64) * radix + values[has_value]
    pairs, inverse = np.unique(keys, return_inverse=True)
    totals = np.bincount(inverse, None if weights is None else weights[has_value])
    return np.divmod(pairs[np.argsort(-totals, kind="stable")], radix)


def find_majority(labels: Ints, values: Ints, weights: Floats | None = None) -> Ints:
    """Return each label's weighted most frequent value, or NONE if all its values are NONE."""
    pair_labels, pair_values = rank_pairs(labels, values, weights)
    distinct_labels, first_pairs = np.unique(pair_labels, return_index=True)
    result = np.full(count_labels(labels), NONE)
    result[distinct_labels] = pair_values[first_pairs]
    return result
