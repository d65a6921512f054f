"""Files of item ids. Ids are always strings, verbatim from the file."""

import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.columns import find_column, find_id_candidates, is_row_index, normalize_name, select_id_column
from sidstream.files.read.npy import parse_npy
from sidstream.files.read.source import detect_format, iter_lines, map_file, wrap_read_errors
from sidstream.files.read.table import LogCallback, Table, convert_to_id_list, read_rows
from sidstream.files.read.table_factory import open_table
from sidstream.serde.ids import check_ids
from sidstream.serde.row_errors import format_examples, quote_value

_FLOAT_ID = re.compile(r"\d+\.0+|\d\.\d+[eE]\+\d+")
_ID_WITH_VALUE = re.compile(r".+([:=;|,\t]\s*[-+]?\d*\.\d+([eE][-+]?\d+)?|:)")
_ID_WITH_NUMBER = re.compile(r"\d+[ :]+\S+|\S+:? +\d+")
_SUMMARY_LABELS = {"total", "totals", "grandtotal", "subtotal", "sum", "average", "mean"}


def make_positional_ids(count: int) -> list[str]:
    return [f"{row}" for row in range(count)]


def check_inferred_ids(item_ids: Sequence[str], hint: str = "") -> None:
    """Reject likely misreads: `1001.0` for 1001, `710:-1.18` for 710, or a final row of totals."""
    if item_ids and all(map(_FLOAT_ID.fullmatch, item_ids)):
        raise InvalidInput(f"every id is written as a float, such as {quote_value(item_ids[0])}; save integers{hint}")
    if item_ids and all(map(_ID_WITH_VALUE.fullmatch, item_ids)):
        raise InvalidInput(
            f"every id runs into a value, as {quote_value(item_ids[0])} does; use one separator throughout{hint}"
        )
    if item_ids and normalize_name(item_ids[-1]) in _SUMMARY_LABELS:
        raise InvalidInput(f"the last row, {quote_value(item_ids[-1])}, looks like a total; remove it{hint}")


def _read_id_lines(path: Path) -> list[str]:
    item_ids = list(filter(None, map(str.strip, iter_lines(path))))
    is_delimited = len(item_ids) > 1 and any(all(delimiter in line for line in item_ids) for delimiter in ",;|")
    is_numbered = len(item_ids) > 1 and all(map(_ID_WITH_NUMBER.fullmatch, item_ids))
    if is_delimited or is_numbered or any("\t" in line for line in item_ids):
        raise InvalidInput(
            f"its lines, such as {quote_value(item_ids[-1])}, seem to have several columns; keep only the ids, or add "
            "a header and pass --id-column. If each whole line is an id, save them as a JSON list"
        )
    has_header = bool(item_ids and item_ids[0].isidentifier() and find_id_candidates(item_ids[:1]))
    return check_ids(item_ids[has_header:], lambda rows: [f"entry {row + 1}" for row in rows])


def _resolve_id_column(table: Table, id_column: str | None) -> str | None:
    names = list(table.sample)
    data_names = [name for name in names if not is_row_index(name)]
    column = id_column or (
        data_names[0] if len(data_names) == 1 else select_id_column(names, "choose with --id-column")
    )
    # A map from id to row index lists the ids in row order only if the indexes are ascending.
    for name in (name for name in names if normalize_name(name) in ("value", "row", "idx") and name != column):
        row_indexes = [int(cell) for cell in map(str, table.sample[name]) if cell.isdecimal()]
        if len(row_indexes) == len(table.sample[name]) and row_indexes != sorted(row_indexes):
            raise InvalidInput(
                f"the row numbers beside its ids ({format_examples(row_indexes)}) are not in order; sort it"
            )
    return column and find_column(column, names)


def parse_array_ids(array: Matrix) -> list[str]:
    if array.shape[1:] not in ((), (1,)) or not array.shape or array.dtype.kind not in "iufSU":
        raise InvalidInput(f"ids must be a list of text or integers, not {array.dtype} shaped {array.shape}")
    return check_ids(convert_to_id_list(pa.array(array.reshape(-1).astype(array.dtype.newbyteorder("=")))))


def is_plain_lines(path: Path) -> bool:
    """Return whether the file has one value per line, so that commas and quotes are part of the values."""
    return detect_format(path) == "text" and not {".csv", ".tsv"} & set(map(str.lower, path.suffixes[-2:]))


def read_ids(path: Path, id_column: str | None = None, log_callback: LogCallback | None = None) -> list[str]:
    """Read one id per line, a .npy array, a JSON list, or the id column of a table."""
    with wrap_read_errors(path):
        if detect_format(path) == "npy":
            item_ids = parse_array_ids(parse_npy(map_file(path)))
        elif is_plain_lines(path) and id_column is None:
            item_ids = _read_id_lines(path)
        else:
            table = open_table(path)
            column = _resolve_id_column(table, id_column)
            item_ids = read_rows(table, column, [], lambda _: None)
            if log_callback:
                log_callback(f"{path}: ids from {quote_value(column)}")
        if id_column is None:
            check_inferred_ids(item_ids)
    return item_ids
