"""Selection of the user, item, time and history columns. An ambiguous table is rejected."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sidstream.errors import InvalidInput
from sidstream.files.read.cells import is_number_cell
from sidstream.files.read.columns import (
    find_column,
    find_id_candidates,
    find_item_id_names,
    is_row_index,
    normalize_name,
    select_candidate,
)
from sidstream.files.read.interactions.histories import split_history
from sidstream.serde.row_errors import format_examples, quote_value
from sidstream.settings import InteractionsSettings

FORMAT_HINT = (
    "a file with no header needs --interactions-format: sequences (each line has a user's item ids), "
    "user-sequences (a user id and then item ids, or a JSON object of lists), "
    "or its column names, such as user,item,rating,timestamp"
)
# The value of --time-column and --history-column for a table that has no such column.
_NO_COLUMN = "none"

_USER_NAME = re.compile(r"uid|(user|session)(id)?|(customer|visitor|reviewer|account|member|client)id")
_TIME_NAME = re.compile(r"(event)?(time|timestamp)|ts|datetime|unix(review)?time|createdat")
_DATE_NAME = re.compile(r"(event)?date|day")
_TIME_WORD = re.compile(r"(?i)time|date|clock|year|month|week|day|hour|minute|second|(^|[\W_])(at|ts|dt)$")
_MEASURE_NAME = re.compile(r"ratings?|overall|stars|score|price|quantity|qty|amount|count|weight|label")
# A date as text or as YYYYMMDD, or Unix time from 1995 to 2033 in seconds or a finer unit.
_ABSOLUTE_TIME = re.compile(
    r"\d{1,4}([-/.]) ?\w{1,9}\1 ?\d.*|(\w+,? )?(\d\d?\.? [^\W\d]+\.?|[^\W\d]+\.? \d\d?),? \d{4}.*"
    r"|(19|20)\d\d[01]\d[0-3]\d|([89]|1\d)\d{8}(\d{3}){0,3}(\.\d*)?"
)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")

# Column name -> its non-empty values in the first rows.
type Sample = dict[str, list[Any]]


class InteractionColumns(NamedTuple):
    """`item` is None only if `history` is not. `times` are sort keys, the most significant first."""

    user: str
    item: str | None
    history: str | None
    times: list[str]

    def format_summary(self) -> str:
        order = f"times from {format_examples(self.times)}" if self.times else "taken in the order of the rows"
        items = " and ".join(map(quote_value, filter(None, [self.history, self.item])))
        return f"users from {quote_value(self.user)}, items from {items}, {order}"


def select_columns(sample: Sample, item_ids: Sequence[str], options: InteractionsSettings) -> InteractionColumns:
    """Return the columns that `options` name and, for the other roles, the only column that qualifies.

    `ids` are the catalog's item ids, by which a history column is detected.

    Raises:
        InvalidInput: if a role has no candidate or several. The message names the option.
    """
    names = list(sample)
    users = [name for name in names if _USER_NAME.fullmatch(_normalize_name(name))]
    # A bare `id` or `key` may identify the interaction or the user.
    items = [name for name in names if find_item_id_names([_normalize_name(name)])]
    items = [name for name in items if _normalize_name(name) not in ("id", "key", "uuid")]
    if not (users or items or options.user_column):
        # The first row may be data, so the message must not quote it: user ids are never logged.
        raise InvalidInput(f"no header names the user and item; pass --user-column and --item-column; {FORMAT_HINT}")

    user = _select_column("user", options.user_column, names, users)
    history = None
    if options.history_column not in (None, _NO_COLUMN):
        history = _find_column(options.history_column, names, "--history-column")
    items = [name for name in items if name not in (user, history)]
    unused = {name: cells for name, cells in sample.items() if name != user and not is_row_index(name)}
    if options.history_column is None:
        _check_no_history(unused, item_ids)
    item = None
    if options.item_column or items or not history:
        item = _select_column("item", options.item_column, names, items)

    if options.time_column == (_NO_COLUMN,):
        times = []
    elif options.time_column:
        times = [_find_column(name, names, "--time-column") for name in options.time_column]
    else:
        times = _select_time_column({name: unused[name] for name in unused if name not in (item, history)})
    if options.time_format and not times:
        raise InvalidInput("--time-format needs a time column; pass --time-column")
    selected = [name for name in (user, item, history, *times) if name]
    if len(set(selected)) < len(selected):
        raise InvalidInput(f"the column options select {quote_value(max(selected, key=selected.count))} twice")
    return InteractionColumns(user, item, history, times)


def _normalize_name(name: str) -> str:
    """RecBole appends a type to each name, as in `user_id:token`."""
    return normalize_name(name.partition(":")[0])


def _find_column(name: str, names: Sequence[str], option: str) -> str:
    matches = [other for other in names if _normalize_name(other) == normalize_name(name)]
    return find_column(matches[0] if len(matches) == 1 else name, names, f"check {option}")


def _select_column(role: str, name: str | None, names: Sequence[str], candidates: Sequence[str]) -> str:
    """`role` is "user" or "item". Only the documented name, such as `user_id`, outranks other candidates."""
    if name:
        return _find_column(name, names, f"--{role}-column")
    documented = [candidate for candidate in candidates if _normalize_name(candidate) == f"{role}id"]
    return select_candidate(f"{role} ids", f"pass --{role}-column", names, documented, candidates)


def _check_no_history(sample: Sample, item_ids: Sequence[str]) -> None:
    for name, cells in sample.items():
        histories = [split_history(cell) for cell in cells if not is_number_cell(cell)]
        values = {value for history in histories if len(history) > 1 for value in history}
        is_declared = "item" in name and name.endswith(":token_seq")
        if is_declared or (values and 2 * len(values.intersection(item_ids)) > len(values)):
            raise InvalidInput(
                f"{quote_value(name)} holds lists of item ids; pass --history-column {quote_value(name)} to read them "
                f"as users' earlier items, or --history-column {_NO_COLUMN} to ignore them"
            )


def _is_absolute_time(cell: Any) -> bool:
    # A sample has None for each value of a type such as timestamp or date.
    return cell is None or bool(_ABSOLUTE_TIME.fullmatch(str(cell).strip()))


def _select_time_column(sample: Sample) -> list[str]:
    """Return the time column, or no column if nothing in `sample` could define the order."""
    sample = {name: cells for name, cells in sample.items() if not find_id_candidates([name.partition(":")[0]])}
    absolute = [name for name, cells in sample.items() if any(map(_is_absolute_time, cells))]
    time_of_day = [name for name, cells in sample.items() if any(map(_TIME_OF_DAY.fullmatch, map(str, cells)))]
    candidates = [name for name in sample if name in absolute + time_of_day or _TIME_WORD.search(name)]
    documented = [name for name in absolute if _normalize_name(name) == "timestamp"]
    candidates = documented or candidates
    if len(candidates) == 1 and candidates != time_of_day:
        name = _normalize_name(candidates[0])
        if _TIME_NAME.fullmatch(name) or (_DATE_NAME.fullmatch(name) and absolute):
            return candidates
    # Any other number may be a position in the sequence.
    candidates = candidates or [
        name
        for name, cells in sample.items()
        if any(map(is_number_cell, cells)) and not _MEASURE_NAME.fullmatch(_normalize_name(name))
    ]
    if candidates:
        raise InvalidInput(
            f"the time could be in {format_examples(candidates, 10)}; pass --time-column NAME, --time-column DATE,TIME "
            f"for a date and a time of day, or --time-column {_NO_COLUMN} if the rows are in time order"
        )
    return []
