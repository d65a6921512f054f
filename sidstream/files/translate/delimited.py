"""Translation of CSV, TSV and plain lines. Every byte outside a translated code is kept."""

import csv
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, islice
from typing import IO, NamedTuple

from sidstream.errors import InvalidInput
from sidstream.files.translate.fields import FieldTranslator, matches_path
from sidstream.serde.row_errors import format_examples, quote_value

_BATCH_ROWS = 1 << 14
# The header is searched for in this many lines.
_SAMPLE_LINES = 50
# In order of priority.
_DELIMITERS = "\t,;| "
# `2` is the second column, and `2-` is every column from the second on.
_COLUMN_NUMBER = re.compile(r"([0-9]+)-?")


class _Row(NamedTuple):
    line_number: int
    # As it is in the file, with its quotes and its line ending.
    text: str
    cells: list[str]


def translate_lines(source: IO[str], target: IO[str], fields: FieldTranslator) -> None:
    """Treat each line as one value, whose path is empty."""
    for lines in batched(source, _BATCH_ROWS, strict=False):
        target.writelines(fields.translate_values(list(lines), ""))


def translate_delimited(source: IO[str], target: IO[str], fields: FieldTranslator) -> None:
    """A column's path is its name in the header or, if no pattern is a name, its number from 1."""
    csv.field_size_limit(sys.maxsize)
    sample_lines = list(islice(source, _SAMPLE_LINES))
    if sample_lines[0].startswith("\ufeff"):
        target.write("\ufeff")
        sample_lines[0] = sample_lines[0][1:]
    delimiter, header = _find_header(sample_lines, fields)
    rows = _parse_rows(chain(sample_lines, source), delimiter)
    if header is not None:
        while (row := next(rows)) != header:
            target.writelines(fields.translate_values([row.text], "(title)"))
        target.write(header.text)
    for batch in batched(rows, _BATCH_ROWS, strict=False):
        target.writelines(_translate_rows(batch, delimiter, header, fields))


def _parse_rows(lines: Iterable[str], delimiter: str) -> Iterator[_Row]:
    row_lines: list[str] = []

    def record_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(record_lines(), delimiter=delimiter, strict=True)
    try:
        for cells in reader:
            yield _Row(reader.line_num, "".join(row_lines), cells)
            row_lines.clear()
    except csv.Error as error:
        raise InvalidInput(f"line {reader.line_num} is not valid CSV: {error}") from None


def _find_header(sample_lines: list[str], fields: FieldTranslator) -> tuple[str, _Row | None]:
    """Return the delimiter, and the first row that has the most of the column names that the user gave."""
    patterns = [*fields.field_patterns, *fields.ignore_patterns]
    names = [pattern for pattern in patterns if pattern != "*" and not _COLUMN_NUMBER.fullmatch(pattern)]
    if not names:
        unquoted = "".join("".join(sample_lines).split('"')[::2])
        return next(filter(unquoted.__contains__, _DELIMITERS), ","), None
    candidates = []
    for delimiter in _DELIMITERS:
        with suppress(InvalidInput):
            for row in _parse_rows(sample_lines, delimiter):
                match_count = sum(any(matches_path(name, cell.strip()) for cell in row.cells) for name in names)
                # A title may mention a column's name between spaces.
                score = (match_count, delimiter != " " and len(row.cells) > 1, len(row.cells))
                candidates.append((score, delimiter, row))
    if not any(score[0] for score, _, _ in candidates):
        raise InvalidInput(
            f"no header has the column {format_examples(names)}; the first line is "
            f"{quote_value(sample_lines[0].strip())}. If the file has no header, give column numbers, as in --field 2"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _get_column_path(index: int, header: _Row | None, fields: FieldTranslator) -> str:
    name = header.cells[index].strip() if header is not None and index < len(header.cells) else ""
    if name and (fields.is_named(name) or fields.is_ignored(name)):
        return name
    for pattern in chain(fields.ignore_patterns, fields.field_patterns):
        if match := _COLUMN_NUMBER.fullmatch(pattern):
            # A number that is a name in the header is no column number.
            is_name = header is not None and pattern in header.cells
            if not is_name and (int(match[1]) <= index + 1 if pattern[-1] == "-" else int(match[1]) == index + 1):
                return pattern
    return name or str(index + 1)


def _translate_rows(
    rows: tuple[_Row, ...], delimiter: str, header: _Row | None, fields: FieldTranslator
) -> Iterator[str]:
    """Yield the text of each row, with its changed cells replaced."""
    columns = defaultdict(list)
    for row in rows:
        if header is not None and any(map(str.strip, row.cells[len(header.cells) :])):
            raise InvalidInput(
                f"line {row.line_number} has {len(row.cells)} cells, but the header has {len(header.cells)}; "
                f"quote each cell that contains {delimiter!r}"
            )
        for index, cell in enumerate(row.cells):
            columns[index].append(cell)
    translated_columns = [
        iter(fields.translate_values(cells, _get_column_path(index, header, fields)))
        for index, cells in columns.items()
    ]
    for row in rows:
        new_cells = list(map(next, translated_columns[: len(row.cells)]))
        yield row.text if new_cells == row.cells else _format_row(row, new_cells, delimiter)


def _format_row(row: _Row, new_cells: list[str], delimiter: str) -> str:
    """Write `new_cells` with the quoting and line ending of `row`. `csv.writer` would requote every cell."""
    offset = 0
    texts = []
    for cell, new_cell in zip(row.cells, new_cells, strict=True):
        is_quoted = row.text.startswith('"', offset)
        offset += len(cell) + 1 + (2 + cell.count('"') if is_quoted else 0)
        # A placeholder may bring characters that need quotes.
        if is_quoted or delimiter in new_cell or "\n" in new_cell or new_cell.startswith('"'):
            new_cell = '"' + new_cell.replace('"', '""') + '"'
        texts.append(new_cell)
    return delimiter.join(texts) + row.text[offset - 1 :]
