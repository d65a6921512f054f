"""Item attributes in a table: each is the column of its name."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from sidstream.errors import InvalidInput
from sidstream.files.read.columns import match_names, select_candidate
from sidstream.files.read.delimited import DelimitedTable
from sidstream.files.read.json_table import JsonTable
from sidstream.files.read.table import Table
from sidstream.serde.attributes import AttributeSchema, AttributeType, encode_attributes, validate_attributes
from sidstream.serde.row_errors import RowErrors, quote_value

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
# How pandas, R, Excel and SQL dumps write a missing value. As a keyword, each is a valid value: NA is Namibia.
_NULL_WORDS = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
# Excludes `1,234`, whose comma may be a thousands separator.
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+(e[-+]?\d+)?")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_LIST_ELEMENT = re.compile(rf"""\s*(?:({_QUOTED.pattern})\s*[,;|]?|([^,;|"'][^,;|]*)?(?:[,;|]|$))""", re.DOTALL)
_PARSE_CACHE_SIZE = 1 << 14


class AttributeRows(NamedTuple):
    """The attributes in a file."""

    # The attributes that have a column.
    names: list[str]
    # For each row, a JSON object in which null stands for an empty cell, or "". A key that a JSON record omits is
    # omitted here too, so that sending the row leaves that attribute unchanged.
    texts: list[str]


class AttributeReader:
    """Parses the attribute columns of a table's batches. `columns` maps each column name to its attribute."""

    def __init__(self, table: Table, schema: AttributeSchema) -> None:
        self._schema = schema
        self._is_json = isinstance(table, JsonTable)
        self._is_delimited = isinstance(table, DelimitedTable)
        self.columns: dict[str, str] = {}
        for name in schema:
            # A column that has the exact name of one attribute is no spelling of another.
            names = [column for column in table.sample if column == name or column not in schema]
            if matches := match_names(name, names) or match_names(f"attributes.{name}", names):
                column = select_candidate(f"attribute {name!r}", f"rename its column to {name}", names, matches)
                self.columns[column] = name
            if self._is_json:
                # The key may first occur after the sample.
                self.columns |= {name: name, f"attributes.{name}": name}
        if isinstance(table, JsonTable):
            table.set_raw_columns(self.columns)
        # The columns to request from `Table.iter_batches`.
        self.requested_columns = [] if self._is_json else list(self.columns)
        self._texts: list[str] = []
        self._present_names: set[str] = set()
        self._text_parsers = {name: lru_cache(_PARSE_CACHE_SIZE)(partial(self._parse_cell, name)) for name in schema}

    def add_batch(self, batch: pa.RecordBatch) -> RowErrors:
        """Parse the next batch, and return its errors by row index in `batch`."""
        if not self.columns:
            return {}
        rows: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        errors = RowErrors()
        for column, name in self.columns.items():
            array = batch[JsonTable.get_raw_name(column) if self._is_json else column]
            if self._is_json and array.null_count == len(array):
                continue
            self._present_names.add(name)
            is_nested = pa.types.is_nested(array.type)
            parse_cell: Callable[[Any], Any] = (
                partial(self._parse_cell, name) if is_nested else self._text_parsers[name]
            )
            for row, cell in enumerate(_convert_to_list(array)):
                if cell is None and self._is_json:
                    continue
                try:
                    rows[row][name] = parse_cell(cell)
                except InvalidInput as error:
                    errors.setdefault(row, f"has {quote_value(cell)} in column {quote_value(column)}: {error}")
        for row, values in enumerate(rows):
            try:
                self._texts.append(encode_attributes(validate_attributes(self._schema, values)))
            except InvalidInput as error:
                errors.setdefault(row, f"has invalid attributes: {error}")
        return errors

    def get_rows(self) -> AttributeRows | None:
        """Return the attributes of all batches, or None if the table has none."""
        names = [name for name in self._schema if name in self._present_names]
        return AttributeRows(names, self._texts) if names else None

    def _parse_cell(self, name: str, cell: Any) -> Any:
        if self._is_json:
            cell = None if cell == "NaN" else _decode_json_cell(cell)
        elif self._is_delimited:
            cell = cell.strip()
        return parse_attribute_cell(cell, self._schema[name])


def _decode_json_cell(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        raise InvalidInput("expected a finite JSON value") from None


def _convert_to_list(array: pa.Array) -> list[Any]:
    if array.type == pa.float32():
        # Through the shortest decimal form, so that 19.99 equals a filter's 19.99 and not 19.9899997.
        array = array.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_temporal(array.type):
        array = array.cast(pa.string())
    return array.to_pylist()


def parse_attribute_cell(cell: Any, attribute_type: AttributeType) -> Any:
    """Convert a cell to a value of `attribute_type`, or to None if the cell is empty.

    Raises:
        InvalidInput: if the cell is no spelling of that type.
    """
    if cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if attribute_type == "keyword":
        return _parse_keyword(cell)
    if attribute_type == "keywords":
        elements = _split_list(cell) if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
        return [_parse_keyword(element) for element in elements if element not in (None, "")]
    text = str(cell).strip().lower().replace("\u2212", "-")
    if not text or text in _NULL_WORDS:
        return None
    if attribute_type == "bool":
        if text not in _BOOLEANS:
            raise InvalidInput("expected true, false, yes, no, 1 or 0")
        return _BOOLEANS[text]
    if not (_NUMBER.fullmatch(text) or _DECIMAL_COMMA_NUMBER.fullmatch(text)):
        raise InvalidInput("expected a number with no unit or thousands separator")
    return float(text.replace(",", "."))


def _parse_keyword(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    # pandas casts an integer column with empty cells to float.
    is_number = isinstance(cell, int | float | Decimal) and not isinstance(cell, bool)
    if is_number and math.isfinite(cell) and cell == int(cell):
        return str(int(cell))
    raise InvalidInput("expected text or an integer")


def _split_list(text: str) -> list[Any]:
    """Split a list as JSON, Python, NumPy or PostgreSQL prints it, or values separated by `,`, `;` or `|`."""
    text = text.strip()
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=list[str | int | None])
    if text[:1] + text[-1:] in ("[]", "{}", "()"):
        text = text[1:-1].strip()
    elif text[:1] in ("[", "{"):
        raise InvalidInput("expected a closing bracket")
    elements = []
    offset = 0
    while offset < len(text):
        match = _LIST_ELEMENT.match(text, offset)
        if match is None or (match[2] or "").strip().startswith("..."):
            raise InvalidInput("expected a complete list with balanced quotes")
        elements.append(_unquote_literal(match[1]) if match[1] else (match[2] or "").strip())
        offset = match.end()
    return elements


def _unquote_literal(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
    except SyntaxError, ValueError:
        raise InvalidInput("expected valid escape sequences") from None
