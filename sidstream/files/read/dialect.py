"""Parsing of delimited text with Arrow, and detection of its dialect from the first lines."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from sidstream.errors import InvalidInput
from sidstream.files.read.cells import is_fraction, is_number_cell, is_vector_cell
from sidstream.files.read.columns import TITLE_NAMES, find_id_candidates, is_vector_name, normalize_name
from sidstream.files.read.table import BATCH_BYTES

# In order of priority: files with tabs or semicolons often have commas inside their cells.
_DELIMITERS = "\t;|, "
_NO_DELIMITER = "\x1f"


class Dialect(NamedTuple):
    delimiter: str
    # Spaces follow the delimiters, or align the columns.
    is_padded: bool = False
    column_count: int = 1
    # The rows before the data: titles and the header.
    skip_rows: int = 0
    header: list[str] | None = None


def parse_delimited(
    source: Any, delimiter: str, column_count: int, on_malformed_row: Callable[[Any], Any], skip_rows: int = 0
) -> Iterator[pa.RecordBatch]:
    """Yield string columns. Rows without `column_count` cells go to `on_malformed_row`; empty lines are kept."""
    names = list(map(str, range(column_count)))
    with pyarrow.csv.open_csv(
        source,
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=BATCH_BYTES, column_names=names, skip_rows_after_names=skip_rows
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: on_malformed_row(row) or "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ) as reader:
        yield from reader


def strip_padding(line: str, delimiter: str) -> str:
    return re.sub(rf'("[^"]*")|^ +| +(?=\r?$)| *([{delimiter}]) *', r"\1\2", line)


def _is_padded(sample_lines: list[str], delimiter: str) -> bool:
    unquoted = "".join("".join(sample_lines).split('"')[::2])
    if delimiter == " ":
        return "  " in unquoted or "\n " in f"\n{unquoted}"
    return 2 * unquoted.count(f"{delimiter} ") > unquoted.count(delimiter)


def _split_rows(sample_lines: list[str], delimiter: str) -> tuple[list[Any], list[str]]:
    """Return the multi-cell rows, as `pyarrow.csv.InvalidRow`, and the text of the single-cell rows."""
    if _is_padded(sample_lines, delimiter):
        sample_lines = [strip_padding(line, delimiter) for line in sample_lines]
    rows: list[Any] = []
    batches = parse_delimited(pa.py_buffer("".join(sample_lines).encode()), delimiter, 1, rows.append)
    single_cells = [cell.strip() for batch in batches for cell in batch[0].to_pylist()]
    return [row for row in rows if row.text.strip(delimiter + ' "')], single_cells


def _parse_cells(row: Any, delimiter: str) -> list[str]:
    (batch,) = parse_delimited(pa.py_buffer(f"{row.text}\n".encode()), delimiter, row.actual_columns, [].append)
    return [column[0].as_py().strip() for column in batch.columns]


def _is_data_row(cells: list[str]) -> bool:
    if any(is_fraction(cell) or is_vector_cell(cell) for cell in cells):
        return True
    if find_id_candidates(cells[:2]) or not all(map(is_number_cell, filter(None, cells[1:]))):
        return any(re.fullmatch(r"\d+(-\d+)+|(<\w_\d+>\s*)+", cell) for cell in cells[1:])
    # pandas names a matrix's columns 0, 1, 2, ...
    numbers = list(filter(is_number_cell, cells))
    return len(numbers) < 2 or all(numbers != list(map(str, range(start, start + len(numbers)))) for start in (0, 1))


def _find_header(rows: list[Any], dialect: Dialect) -> Dialect:
    """Set the header to the first row above the data that names an id column, else the first non-title row."""
    result = dialect
    for row in rows:
        cells = _parse_cells(row, dialect.delimiter)
        is_title = not any(cells[1:]) or 2 * sum(map(bool, cells)) < dialect.column_count
        if is_title and not any(map(is_fraction, cells)):
            continue
        if _is_data_row(cells):
            return result if result.header else dialect._replace(skip_rows=row.number - 1)
        if find_id_candidates(cells) or not result.header:
            result = dialect._replace(skip_rows=row.number, header=cells)
        if find_id_candidates(cells):
            break
    return result


def detect_headerless_dialect(sample_lines: list[str], names: list[str]) -> Dialect:
    """Return the dialect whose delimiter splits the first row of `head` into one cell for each of `names`.

    Raises:
        InvalidInput: if no delimiter does.
    """
    for delimiter in ("::", *_DELIMITERS):
        # Arrow's delimiter is one character, so `::` is read as two colons around an empty column.
        header = delimiter.join(names).split(delimiter[0]) if delimiter == "::" else names
        rows, _ = _split_rows(sample_lines, delimiter[0])
        if rows and rows[0].actual_columns == len(header) and delimiter in rows[0].text:
            return Dialect(delimiter[0], _is_padded(sample_lines, delimiter[0]), len(header), header=header)
    raise InvalidInput(
        f"--interactions-format names {len(names)} columns, but no separator (tab, space, ',', ';', '|' or '::') "
        f"splits the first row into {len(names)} cells"
    )


def sniff_dialect(sample_lines: list[str]) -> Dialect:
    """Return the dialect whose delimiter splits the most `sample_lines` into the same number of cells."""
    candidates = []
    for delimiter in filter("".join(sample_lines).__contains__, _DELIMITERS):
        rows, single_cells = _split_rows(sample_lines, delimiter)
        if not rows or (delimiter == " " and not all(map(is_number_cell, rows[-1].text.split()[1:]))):
            continue
        # Later rows win a tie, as titles come first.
        ((column_count, row_count),) = Counter(row.actual_columns for row in reversed(rows)).most_common(1)
        if row_count > sum(map(bool, single_cells[rows[0].number - 1 :])):
            dialect = Dialect(delimiter, _is_padded(sample_lines, delimiter), column_count)
            candidates.append((row_count / (len(rows) + sum(map(bool, single_cells))), rows, dialect))
    if candidates:
        return _find_header(*max(candidates, key=lambda candidate: candidate[0])[1:])
    # A single column has a header only if it is a known name; otherwise the first value would be lost.
    for row_number, cell in enumerate(_split_rows(sample_lines, _NO_DELIMITER)[1], 1):
        if cell:
            is_column_name = find_id_candidates([cell]) or is_vector_name(cell) or normalize_name(cell) in TITLE_NAMES
            if is_column_name and not any(map(str.isdigit, cell)):
                return Dialect(_NO_DELIMITER, skip_rows=row_number, header=[cell])
            return Dialect(_NO_DELIMITER)
    raise InvalidInput("holds no rows")
