"""The `Table` protocol, the row-reading loop, and conversions of Arrow columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Ints, Matrix
from sidstream.errors import InvalidInput
from sidstream.serde.ids import check_unique_ids, find_id_errors
from sidstream.serde.row_errors import RowErrors, quote_value, raise_row_errors

SAMPLE_ROWS = 30
# Small enough to stay in the CPU cache while it is converted and validated.
BATCH_BYTES = 4 << 20

# Receives one line that names the columns that a reader selected.
LogCallback = Callable[[str], object]


class Table(Protocol):
    """Named columns, read in batches. A row that breaks the format's syntax raises InvalidInput."""

    # Column name -> its non-empty values in the first `SAMPLE_ROWS` rows.
    sample: dict[str, list[Any]]

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        """Yield batches that contain at least `columns`. `id_column` names the one that holds item ids."""

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        """Return a location for error messages, such as "line 12", for each of the ascending `rows`."""


def read_rows(
    table: Table,
    id_column: str | None,
    columns: Sequence[str],
    consume_batch: Callable[[pa.RecordBatch], RowErrors | None],
) -> list[str]:
    """Pass each batch to `consume_batch`, and return the item ids, or an empty list if `id_column` is None.

    Raises:
        InvalidInput: if `consume_batch` returned any row errors, or an id is invalid or repeated.
    """
    item_ids: list[str] = []
    errors = RowErrors()
    offset = 0
    for batch in table.iter_batches(list(dict.fromkeys(filter(None, [id_column, *columns]))), id_column):
        errors |= {offset + row: reason for row, reason in (consume_batch(batch) or {}).items()}
        item_ids += convert_to_id_list(batch[id_column]) if id_column else []
        offset += len(batch)
    raise_row_errors(errors | find_id_errors(item_ids), item_ids, table.locate_rows)
    check_unique_ids(item_ids, table.locate_rows)
    return item_ids


def format_columns(columns: Sequence[str]) -> str:
    if len(columns) == 1:
        return quote_value(columns[0])
    return f"the {len(columns):,} columns {quote_value(columns[0])} to {quote_value(columns[-1])}"


def convert_to_id_list(column: pa.Array) -> list[str]:
    """Return ids as strings, with "" for a null or blank one."""
    texts = convert_to_id_array(column)
    return pc.if_else(pc.utf8_is_space(texts), "", texts).fill_null("").to_pylist()


def convert_to_id_array(column: pa.Array) -> pa.Array:
    """Return ids as Arrow strings."""
    if pa.types.is_floating(column.type):
        # pandas casts integer columns with nulls to float. The values are exact while they fit the mantissa.
        values = column.to_numpy(zero_copy_only=False)
        is_exact = (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)) & (values == np.floor(values))
        if len(inexact_values := values[~is_exact & ~np.isnan(values)]):
            raise InvalidInput(f"the id {inexact_values[0]} is a float that is not an exact integer")
        column = pa.array(np.where(is_exact, values, 0).astype(np.int64), mask=~is_exact)
    elif isinstance(column.type, pa.UuidType):
        column = pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    elif pa.types.is_nested(column.type) or pa.types.is_boolean(column.type):
        raise InvalidInput(f"ids must be text or integers, not {column.type}")
    return column.cast(pa.string())


def get_modal_length(lengths: Ints) -> int:
    """Return the most frequent non-zero length, or 0. Unlike the first row's, it cannot be an outlier."""
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())


def stack_rows(values: Matrix, lengths: Ints, width: int, unit: str) -> tuple[Matrix, RowErrors]:
    """Reshape the concatenated rows `values` to [rows, width]. A row of another length is an error, and all ones."""
    has_width = lengths == width
    if has_width.all():
        return values.reshape(-1, width), {}
    matrix = np.ones((len(lengths), width), values.dtype)
    matrix[has_width] = values[np.repeat(has_width, lengths)].reshape(-1, width)
    return matrix, {row: f"has {lengths[row]:,} {unit}, not {width:,}" for row in np.flatnonzero(~has_width).tolist()}


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_number(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)
