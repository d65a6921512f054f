"""Validation of item ids, shared by the file readers, the Python API and the record decoder."""

from collections.abc import Sequence

from sidstream.errors import InvalidInput
from sidstream.limits import MAX_ID_BYTES
from sidstream.serde.row_errors import RowErrors, RowLocator, locate_by_row_index, quote_value, raise_row_errors


def get_id_error(key: bytes) -> str | None:
    if len(key) > MAX_ID_BYTES:
        return f"has an id longer than the limit of {MAX_ID_BYTES} bytes"
    return None if key else "has no id"


def find_id_errors(item_ids: Sequence[str]) -> RowErrors:
    # A UTF-8 character takes at most four bytes.
    if all(item_ids) and 4 * max(map(len, item_ids), default=0) <= MAX_ID_BYTES:
        return {}
    return {row: error for row, item_id in enumerate(item_ids) if (error := get_id_error(item_id.encode()))}


def check_unique_ids(item_ids: Sequence[str], locate: RowLocator = locate_by_row_index) -> None:
    duplicate_count = len(item_ids) - len(set(item_ids))
    first_rows: dict[str, int] = {}
    for row, item_id in enumerate(item_ids if duplicate_count else ()):
        if first_rows.setdefault(item_id, row) != row:
            first, second = locate([first_rows[item_id], row])
            suffix = f"; {duplicate_count:,} rows in all repeat an earlier id" if duplicate_count > 1 else ""
            raise InvalidInput(f"id {quote_value(item_id)} is repeated, at {first} and {second}{suffix}")


def check_ids(item_ids: list[str], locate: RowLocator = locate_by_row_index) -> list[str]:
    """Return `item_ids`. Raises InvalidInput if one is empty, too long or duplicated."""
    raise_row_errors(find_id_errors(item_ids), item_ids, locate)
    check_unique_ids(item_ids, locate)
    return item_ids
