"""Conversion of a table's vector columns to a float32 matrix."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import simdjson

from sidstream.core.arrays import Ints, Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.cells import check_base64
from sidstream.files.read.source import SpillBuffer
from sidstream.files.read.table import get_modal_length, is_list, is_number, is_text, stack_rows
from sidstream.serde.row_errors import RowErrors, format_examples, quote_value
from sidstream.serde.vector_text import InvalidVectorText, parse_floats, parse_vector
from sidstream.serde.vectors import check_shape, find_vector_errors

_DECIMAL_COMMA = r"^\D?0,\d|,(\d\d?|\d{4,})([eE].*)?$"


class VectorReader:
    """Accumulates and validates the vectors in the batches of one table."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = list(columns)
        self._parse_vector = partial(parse_vector, simdjson.Parser())
        self._buffer = SpillBuffer(np.dtype(np.float32))
        self._dimension = 0

    def add_batch(self, batch: pa.RecordBatch) -> RowErrors:
        column = batch[self._columns[0]]
        if len(self._columns) > 1:
            values, lengths, errors = self._concatenate_columns(batch.select(self._columns))
        elif is_text(column.type):
            values, lengths, errors = _parse_rows(column.to_pylist(), self._parse_vector)
        elif is_list(column.type) and is_number(column.type.value_type):
            values = np.asarray(column.flatten().cast(pa.float32(), safe=False))
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            errors = {}
        else:
            raise InvalidInput(f"column {quote_value(self._columns[0])} holds {column.type}, not vectors")
        is_first = not self._dimension
        self._dimension = self._dimension or get_modal_length(lengths)
        matrix, length_errors = stack_rows(values, lengths, self._dimension or 1, "values")
        check_shape(matrix.shape, matrix.dtype)
        if is_first and len(self._columns) == 1 and is_text(column.type) and not (errors or length_errors):
            check_base64(column[0].as_py(), matrix)
        self._buffer.append(matrix)
        missing_errors = dict.fromkeys(np.flatnonzero(lengths == 0).tolist(), "has no vector")
        return find_vector_errors(matrix) | length_errors | missing_errors | errors

    def to_matrix(self) -> Matrix:
        return self._buffer.to_array().reshape(-1, self._dimension or 1)

    def _concatenate_columns(self, batch: pa.RecordBatch) -> tuple[Matrix, Ints, RowErrors]:
        data_types = set(batch.schema.types)
        if not all(is_number(data_type) or is_text(data_type) or data_type == pa.null() for data_type in data_types):
            raise InvalidInput(f"the vector's columns hold {format_examples(map(str, data_types))}, not numbers")
        lengths = np.full(len(batch), batch.num_columns)
        if data_types == {pa.float32()}:
            return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False)).ravel(), lengths, {}
        columns = batch.columns if len(data_types) == 1 else [column.cast(pa.string()) for column in batch.columns]
        cells = pa.chunked_array(columns)
        # The comma in 1,234 could be a thousands separator, so another cell must show that it is decimal.
        if is_text(cells.type) and pc.any(pc.match_substring_regex(cells[:2000], _DECIMAL_COMMA)).as_py():
            cells = pc.replace_substring(cells, ",", ".")
        try:
            floats = cells.cast(pa.float32(), safe=False).to_numpy()
        except pa.ArrowInvalid:
            return _parse_rows(cells.fill_null("").to_numpy().reshape(len(columns), -1).T.tolist(), parse_floats)
        return floats.reshape(len(columns), -1).T.ravel(), lengths, {}


def check_no_integer_column(vectors: Matrix) -> None:
    """Reject a first or last column of ids or categories, which would dominate every distance."""
    if vectors.dtype.kind != "f" or min(vectors.shape) < 3:
        return
    rows = np.asarray(vectors[:: 1 + len(vectors) // 100], np.float64)
    is_integral = (rows == np.floor(rows)).all(axis=0)
    for position, index in (("first", 0), ("last", -1)):
        if is_integral[index] and rows[:, index].any() and is_integral.mean() <= 0.5:
            raise InvalidInput(
                f"the {position} value of every vector is a whole number, like an id or a category; take that "
                "column out or name it in a header, or pass --embedding-column '*' if it is a dimension"
            )


def _parse_rows(cells: Iterable[Any], parse_row: Callable[[Any], Matrix]) -> tuple[Matrix, Ints, RowErrors]:
    """Return the concatenated values, the value count of each row, and the parse errors by row index."""
    rows = []
    errors = {}
    for row, cell in enumerate(cells):
        try:
            rows.append(parse_row(cell))
        except InvalidVectorText as error:
            rows.append(np.empty(0))
            errors[row] = str(error)
    with np.errstate(over="ignore"):
        return np.concatenate(rows, dtype=np.float32), np.array(list(map(len, rows))), errors
