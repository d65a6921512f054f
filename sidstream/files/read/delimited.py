"""CSV, TSV and other delimited text, as a `Table` of strings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Ints, Mask
from sidstream.errors import InvalidInput
from sidstream.files.read.cells import is_fraction, is_number_cell, is_vector_cell
from sidstream.files.read.columns import check_unique_names
from sidstream.files.read.dialect import Dialect, parse_delimited, sniff_dialect, strip_padding
from sidstream.files.read.source import SpillBuffer, is_gzip, iter_lines
from sidstream.files.read.table import SAMPLE_ROWS
from sidstream.files.read_ahead import ReadAhead
from sidstream.serde.row_errors import RowErrors, quote_value, raise_row_errors

# With no header, a first column of integers beside more integers could be ids or a dimension.
AMBIGUOUS_COLUMN = "first column"
_TRAILING_FRACTION = re.compile(r"[.,]\d+([eE][-+]?\d+)?$")
_TRAILING_INTEGER = re.compile(r"[^\w.+-]([-+]?\d+)$")


def read_sample_lines(path: Path) -> list[str]:
    """Return at least `SAMPLE_ROWS` leading lines, extended so that the last does not end inside quotes."""
    lines = []
    quote_count = 0
    for line in iter_lines(path):
        lines.append(line)
        quote_count += line.count('"')
        if len(lines) >= SAMPLE_ROWS * (100 if quote_count % 2 else 1):
            break
    return [*lines, "\n"]


def _has_joined_value(first_cells: list[str], second_cells: list[str]) -> bool:
    """Return whether each of `first_cells` is an id joined to a value, as in `710:-1.18 0.25` or `710 3,5`."""
    if not first_cells or not all(map(is_number_cell, second_cells)) or any(map(is_number_cell, first_cells)):
        return False
    matches = [_TRAILING_FRACTION.search(cell) or _TRAILING_INTEGER.search(cell) for cell in first_cells]
    integers = [match[1] for match in matches if match and match.re is _TRAILING_INTEGER]
    # Distinct integers beside fractions, as in `user:1,0.25`, are part of the id.
    is_counter = len(set(integers)) == len(first_cells) and any(map(is_fraction, second_cells))
    return all(matches) and not is_counter


def _generate_header(columns: list[list[str]]) -> list[str]:
    names = [f"dim_{index}" if cells else "" for index, cells in enumerate(columns)]
    if len(columns) == 1:
        return ["value"]
    if all(is_number_cell(cell) and not is_fraction(cell) for cell in chain(*columns)):
        return [AMBIGUOUS_COLUMN, *names[1:]]
    return names if any(map(is_fraction, columns[0])) else ["id", *(names[1:] if names[2:] else ["value"])]


class DelimitedTable:
    """Every cell is a string. Title rows, blank rows and repeated headers are skipped."""

    def __init__(self, path: Path, dialect: Dialect | None = None) -> None:
        self._path = path
        sample_lines = read_sample_lines(path)
        self._dialect = dialect = dialect or sniff_dialect(sample_lines)
        columns: list[list[str]] = [[] for _ in range(dialect.column_count)]
        for batch in self._parse_batches([], sample_lines):
            for cells, column in zip(columns, batch.columns, strict=True):
                cells += filter(None, map(str.strip, column.to_pylist()))
        if not dialect.header and len(columns) > 1 and _has_joined_value(*columns[:2]):
            raise InvalidInput(
                f"in {quote_value(columns[0][0])} an id seems to run into the first value; use one separator "
                "throughout, or add a header if that is the id"
            )
        header = dialect.header or _generate_header(columns)
        # A trailing delimiter may be on the header alone, or on every row but the header.
        header = [*header, ""] if len(header) < len(columns) and not columns[-1] else header
        header = header[:-1] if len(header) > len(columns) and not header[-1] else header
        if len(header) != len(columns):
            raise InvalidInput(f"the header has {len(header):,} cells, but the rows have {len(columns):,}")
        names = [cell.removeprefix("#").strip() or cell or f"Unnamed: {index}" for index, cell in enumerate(header)]
        check_unique_names(names)
        self.sample: dict[str, list[Any]] = dict(zip(names, columns, strict=True))

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        names = list(self.sample)
        malformed_rows = list[Any]()
        offset = 0
        value_columns = [name for name in columns if name != id_column]
        # An unclosed quote in a number or vector column is detected when the cell is parsed.
        parsed_columns = {name for name in value_columns if any(map(is_number_cell, self.sample[name]))}
        parsed_columns |= {name for name in value_columns[:1] if any(map(is_vector_cell, self.sample[name]))}
        lines = iter_lines(self._path)
        with ReadAhead(self._parse_batches(malformed_rows)) as batches:
            for batch in batches:
                batch = batch.rename_columns(names)
                batch = batch if (is_data := self._get_data_mask(batch)).all() else batch.filter(is_data)
                errors = self._find_unclosed_quotes(
                    batch.select([name for name in names if name not in parsed_columns])
                )
                errors |= _find_padded_id(batch[id_column], lines) if id_column else {}
                raise_row_errors({offset + row: error for row, error in errors.items()}, (), self.locate_rows)
                offset += len(batch)
                if len(batch):
                    yield batch
        malformed_rows = [row for row in malformed_rows if row.text.strip(self._dialect.delimiter + " \t")]
        errors = {row.number: f"has {row.actual_columns:,} cells, not {len(names):,}" for row in malformed_rows}
        raise_row_errors(errors, (), lambda keys: [f"line {line}" for line in self._map_line_numbers()[0][list(keys)]])

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        line_numbers, record_numbers = self._map_line_numbers()
        return [f"line {line}" for line in line_numbers[record_numbers[list(rows)]]]

    def _parse_batches(self, malformed_rows: list[Any], lines: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
        delimiter, is_padded, column_count, skip_rows, _ = self._dialect
        if lines is None and not is_padded:
            source = pa.input_stream(self._path, compression="gzip" if is_gzip(self._path) else None)
        else:
            buffer = SpillBuffer(np.dtype(np.uint8))
            for line in lines or iter_lines(self._path):
                text = strip_padding(line, delimiter) if is_padded else line
                buffer.append(np.frombuffer(text.encode(), np.uint8))
            source = pa.BufferReader(buffer.to_array())
        return parse_delimited(source, delimiter, column_count, malformed_rows.append, skip_rows)

    def _get_data_mask(self, batch: pa.RecordBatch) -> Mask:
        """Return false for blank rows and for copies of the header, which concatenated files contain."""
        header = self._dialect.header if self._dialect.column_count > 1 else None
        is_data = np.zeros(len(batch), np.bool_)
        for index in range(batch.num_columns):
            name = header[index] if header and index < len(header) else ""
            is_data |= ~np.asarray(pc.is_in(pc.utf8_trim(batch[index], " \t\ufeff"), pa.array(["", name])))
            if is_data.all():
                break
        return is_data

    def _find_unclosed_quotes(self, batch: pa.RecordBatch) -> RowErrors:
        """An unclosed quote absorbs the rows up to the next quote, and can still yield the expected cell count."""
        # In free text, a space follows the delimiter character.
        bare_delimiter = re.compile(f"[{self._dialect.delimiter}](?! )")
        return {
            row: "opens a quote that is not closed where its cell ends (if it is, save the table as Parquet)"
            for column in batch.columns
            for row in pc.indices_nonzero(pc.match_substring_regex(column, "[\r\n]")).to_pylist()
            if len(bare_delimiter.findall(column[row].as_py())) >= self._dialect.column_count - 1 > 0
        }

    def _map_line_numbers(self) -> tuple[Ints, Ints]:
        """Return the first line number of each parser record, and the record number of each data row."""
        malformed_rows: list[Any] = []
        is_data = []
        newline_counts = []
        for batch in self._parse_batches(malformed_rows):
            is_data += self._get_data_mask(batch).tolist()
            newline_counts += reduce(pc.add, (pc.count_substring(cells, "\n") for cells in batch.columns)).to_pylist()
        extra_lines = np.zeros(1 + self._dialect.skip_rows + len(is_data) + len(malformed_rows), np.int64)
        malformed_numbers = [row.number for row in malformed_rows]
        record_numbers = np.setdiff1d(np.arange(1 + self._dialect.skip_rows, len(extra_lines)), malformed_numbers)
        extra_lines[record_numbers] = newline_counts
        extra_lines[malformed_numbers] = [row.text.count("\n") for row in malformed_rows]
        return np.arange(len(extra_lines)) + np.cumsum(extra_lines) - extra_lines, record_numbers[is_data]


def _find_padded_id(item_ids: pa.Array, lines: Iterator[str]) -> RowErrors:
    """Report the first unquoted id with surrounding spaces. Arrow drops quotes, so `lines` is searched."""
    for row in pc.indices_nonzero(pc.match_substring_regex(item_ids, r"^[ \t]+\S.*$|^.*\S[ \t]+$")).to_pylist():
        quoted_id = '"{}"'.format(item_ids[row].as_py().replace('"', '""'))
        if "\r" not in quoted_id and not any(quoted_id in line for line in lines):
            return {row: "has spaces around its id: remove them, or quote the id to keep them"}
    return {}
