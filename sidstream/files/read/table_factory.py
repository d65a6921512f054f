"""Selection of the `Table` implementation by file format."""

from pathlib import Path

from sidstream.errors import InvalidInput
from sidstream.files.read.arrow import ArrowTable
from sidstream.files.read.delimited import DelimitedTable
from sidstream.files.read.json_table import JsonTable
from sidstream.files.read.parquet import ParquetTable
from sidstream.files.read.source import detect_format
from sidstream.files.read.table import Table


def open_table(path: Path) -> Table:
    file_format = detect_format(path)
    if file_format == "parquet":
        return ParquetTable(path)
    if file_format == "arrow":
        return ArrowTable(path)
    if file_format == "json":
        return JsonTable(path)
    if file_format == "text":
        return DelimitedTable(path)
    raise InvalidInput(f"expected a table (Parquet, Arrow, JSON, CSV or TSV), not a .{file_format} file or zip archive")
