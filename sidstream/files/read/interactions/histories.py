"""History columns, in which each row repeats the user's earlier items, as in RecBole's `item_id_list`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from sidstream.errors import InvalidInput

_LIST_ELEMENT = re.compile(r"""[^\s,;|^\[\]'"]+""")

# A row's history, and its item as a list of at most one id.
type HistoryRow = tuple[list[str], list[str]]


def split_history(cell: Any) -> list[str]:
    """Return the item ids in a list, or in text such as `1 2 3` or `["a", "b"]`."""
    if isinstance(cell, list):
        return list(map(str, cell))
    return [] if cell is None else _LIST_ELEMENT.findall(str(cell))


def merge_histories(rows: Sequence[HistoryRow]) -> list[str]:
    """Return the sequence of one user, with each interaction once.

    `rows` may be in ascending or descending time order, and their histories may be truncated.

    Raises:
        InvalidInput: if the rows are not windows of one sequence.
    """
    for ordered in (rows, reversed(rows)):
        sequence = _chain_rows(sorted(ordered, key=lambda row: len(row[0])))
        if sequence is not None:
            return sequence
    raise InvalidInput(
        "the rows of one user have histories that do not continue each other; pass --time-column if they are "
        "out of order, --user-column for a column that identifies each sequence, or --history-column none"
    )


def _chain_rows(rows: Iterable[HistoryRow]) -> list[str] | None:
    sequence: list[str] = []
    previous_history = None
    for history, item in rows:
        if history[: len(sequence)] == sequence:
            sequence = history.copy()
        elif history != previous_history and sequence[-len(history) :] != history:
            return None
        sequence += item
        previous_history = history
    return sequence
