"""Error messages for invalid rows: a total count, and the first few as examples."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from sidstream.errors import InvalidInput

_MAX_EXAMPLES = 5

# Maps a row index to its error, as a predicate that follows a subject such as "line 3".
RowErrors = dict[int, str]
# Maps ascending zero-based row indexes to their locations in the input, such as "line 12".
RowLocator = Callable[[Sequence[int]], list[str]]


def locate_by_row_index(rows: Sequence[int]) -> list[str]:
    return [f"row {row}" for row in rows]


def quote_value(value: object) -> str:
    """Return `repr(value)`, which escapes control characters, truncated to 60 characters."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def format_examples(values: Iterable[object], limit: int = _MAX_EXAMPLES) -> str:
    examples = [quote_value(value) for value in islice(values, limit + 1)]
    return ", ".join(examples[:limit] + ["..."] * (len(examples) > limit))


def raise_row_errors(errors: RowErrors, item_ids: Sequence[str] = (), locate: RowLocator = locate_by_row_index) -> None:
    """Raise InvalidInput unless `errors` is empty. Each example names its location and, if known, its item id."""
    if not errors:
        return
    rows = sorted(errors)[:_MAX_EXAMPLES]
    examples = [
        location
        + (f" (id {quote_value(item_ids[row])})" if row < len(item_ids) and item_ids[row] else "")
        + f" {errors[row]}"
        for row, location in zip(rows, locate(rows), strict=True)
    ]
    suffix = f"; and {len(errors) - _MAX_EXAMPLES:,} more" if len(errors) > _MAX_EXAMPLES else ""
    raise InvalidInput(f"{len(errors):,} bad row{'s' * (len(errors) > 1)}: {'; '.join(examples)}{suffix}")
