"""Readers for SIDs in one column, in one column per level, or in a matrix."""

from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Codes, Ints, Matrix
from sidstream.errors import InvalidInput
from sidstream.files.export.formats import ESCAPED_COLUMN
from sidstream.files.read.columns import find_column, match_names, select_id_column, select_sid_columns
from sidstream.files.read.delimited import DelimitedTable
from sidstream.files.read.ids import check_inferred_ids, make_positional_ids
from sidstream.files.read.json_table import JsonTable
from sidstream.files.read.npy import parse_npy
from sidstream.files.read.source import map_file
from sidstream.files.read.table import (
    LogCallback,
    Table,
    format_columns,
    get_modal_length,
    is_list,
    read_rows,
    stack_rows,
)
from sidstream.limits import MAX_CODEBOOK_SIZE, MAX_LEVELS
from sidstream.serde.ids import check_ids, check_unique_ids
from sidstream.serde.row_errors import RowErrors, quote_value, raise_row_errors
from sidstream.serde.sid import parse_sid


def read_sid_table(
    table: Table,
    is_sidstream_file: bool,
    log_callback: LogCallback | None,
    sid_column: str | None,
    id_column: str | None,
) -> tuple[list[str], Codes, Ints | None]:
    """Return the ids, their SIDs [items, levels] and, if `is_sidstream_file`, any permanent row ids.

    `sid_column` and `id_column` are the values of --sid-column and --sid-id-column. A row whose id is a
    list, as in a map from SID to items, gives its SID to each of those items.
    """
    escape_columns = match_names(ESCAPED_COLUMN, list(table.sample))[:1]
    sample = {name: cells for name, cells in table.sample.items() if name not in escape_columns}
    if not sample:
        return [], np.empty((0, 1), np.int32), None
    columns = select_sid_columns(sample, sid_column)
    other_names = [name for name in sample if name not in columns]
    if id_column:
        id_column = find_column(id_column, other_names, "check --sid-id-column")
    elif columns == ["key"] and other_names == ["value"]:
        id_column = "value"
    else:
        id_column = select_id_column(other_names, "pass --sid-id-column")
    first_id = next(iter(sample.get(id_column or "", [])), None)
    is_json_list = isinstance(table, JsonTable) and id_column == "value" and str(first_id).startswith("[")
    list_column = id_column if is_json_list or isinstance(first_id, list) else None
    extra_values: dict[str, list[Any]] = {
        name: [] for name in escape_columns + ["row"] * (is_sidstream_file and "row" in sample)
    }
    id_lists: list[Any] = []
    chunks: list[Codes] = []

    def consume_batch(batch: pa.RecordBatch) -> RowErrors:
        codes, lengths, parse_errors = _parse_codes(batch.select(columns))
        level_count = len(columns) if len(columns) > 1 else chunks[0].shape[1] if chunks else get_modal_length(lengths)
        sids, length_errors = stack_rows(codes, lengths, level_count or 1, "codes")
        chunks.append(sids.astype(np.int32))
        id_lists.extend(batch[list_column].to_pylist() if list_column else [])
        for name, values in extra_values.items():
            values += batch[name].to_numpy(zero_copy_only=False).tolist()
        return _find_range_errors(sids) | length_errors | parse_errors

    item_ids = read_rows(
        table,
        None if list_column else id_column,
        [*columns, *extra_values, *filter(None, [list_column])],
        consume_batch,
    )
    sids = np.concatenate(chunks or [np.empty((0, 1), np.int32)])
    if list_column:
        id_lists = list(map(_parse_id_list, id_lists))
        item_ids = check_ids(list(chain.from_iterable(id_lists)))
        sids = sids.repeat(list(map(len, id_lists)), axis=0)
    if escape_columns:
        # A spreadsheet that saved the file again may already have removed the apostrophe.
        pairs = zip(item_ids, extra_values[escape_columns[0]], strict=True)
        item_ids = [cell.removeprefix("'") if str(flag).strip() == "1" else cell for cell, flag in pairs]
        check_unique_ids(item_ids, table.locate_rows)
    elif isinstance(table, DelimitedTable):
        check_inferred_ids(item_ids, ", or save the table as Parquet if the ids are right as they are")
    if log_callback:
        origin = f"ids from {quote_value(id_column)}" if id_column else "row numbers as ids"
        log_callback(f"{origin}, SIDs from {format_columns(columns)}")
    return (
        item_ids or make_positional_ids(len(sids)),
        sids,
        np.array(extra_values["row"], np.int64) if "row" in extra_values else None,
    )


def _parse_id_list(cell: Any) -> list[str]:
    decode = msgspec.json.decode if isinstance(cell, str) else msgspec.convert
    try:
        return list(map(str, decode(cell, type=list[int | str])))
    except msgspec.DecodeError:
        raise InvalidInput(f"expected a list of item ids in each row, got {quote_value(cell)}") from None


def read_sid_matrix(path: Path) -> Codes:
    array = parse_npy(map_file(path))
    if array.ndim != 2 or not array.shape[1] or array.dtype.kind not in "iuf" or (array % 1).any():
        raise InvalidInput(f"SIDs must be integers shaped [items, levels], not {array.dtype} shaped {array.shape}")
    raise_row_errors(_find_range_errors(array))
    return np.array(array, np.int32)


def _find_range_errors(sids: Matrix) -> RowErrors:
    if sids.shape[1] > MAX_LEVELS:
        raise InvalidInput(f"its SIDs have {sids.shape[1]:,} codes; the limit is {MAX_LEVELS}")
    return {
        row: f"has the SID {sids[row].tolist()}; codes run from 0 to at most {MAX_CODEBOOK_SIZE - 1:,}"
        for row in np.flatnonzero(((sids < 0) | (sids >= MAX_CODEBOOK_SIZE)).any(axis=1)).tolist()
    }


def _parse_codes(batch: pa.RecordBatch) -> tuple[Ints, Ints, RowErrors]:
    """Return the concatenated codes, the code count of each row, and the parse errors by row index."""
    column = batch[0]
    if batch.num_columns == 1 and is_list(column.type) and pa.types.is_integer(column.type.value_type):
        codes = np.asarray(column.flatten().cast(pa.int64()).fill_null(-1))
        return codes, pc.list_value_length(column).fill_null(0).to_numpy(), {}
    sids = []
    errors = {}
    for row, cells in enumerate(zip(*(column.to_pylist() for column in batch.columns), strict=True)):
        text = " ".join(map(str, cells))
        try:
            sids.append(parse_sid(text))
        except InvalidInput:
            sids.append(())
            errors[row] = f"has {quote_value(text)}, which is not an SID" if any(cells) else "has no SID"
    return np.fromiter(chain.from_iterable(sids), np.int64), np.array(list(map(len, sids))), errors
