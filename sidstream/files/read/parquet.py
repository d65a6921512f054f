"""A Parquet file, or a directory of part files as Spark and Dask write them."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sidstream.errors import InvalidInput
from sidstream.files.read.arrow import build_sample, estimate_batch_rows, flatten_batch
from sidstream.files.read.columns import check_unique_names
from sidstream.files.read.part_numbers import EMPTY_PART_SUFFIX, check_part_numbers
from sidstream.files.read.source import detect_format, is_gzip, map_file
from sidstream.files.read.table import SAMPLE_ROWS
from sidstream.files.read_ahead import ReadAhead
from sidstream.serde.row_errors import format_examples

_BATCHES_AHEAD = 16


def _list_part_files(directory: Path) -> list[Path]:
    if (directory / "_delta_log").exists():
        raise InvalidInput("a Delta table's directory also holds deleted rows; write it out as plain Parquet")
    part_paths = []
    for path in directory.rglob("*"):
        if path.is_file() and not any(name[0] in "._" for name in path.relative_to(directory).parts):
            with path.open("rb") as file:
                is_parquet = file.read(4) == b"PAR1"
            if not is_parquet and path.suffix.lower() == ".parquet":
                # Raises an error that names the format, if it is a known unsupported one.
                detect_format(path)
            if is_parquet or path.suffix.lower() == ".parquet":
                part_paths.append(path)
    # Hive-style partitions such as `day=3` belong to one table. Other subdirectories may be other tables.
    subdirectories = sorted({re.sub(r"=[^/]*", "=", str(path.parent.relative_to(directory))) for path in part_paths})
    if len(subdirectories) > 1:
        raise InvalidInput(f"subdirectories {format_examples(subdirectories)} may hold different tables; pass only one")
    if not part_paths:
        raise InvalidInput("the directory holds no Parquet files")
    check_part_numbers([*part_paths, *directory.rglob(f"*{EMPTY_PART_SUFFIX}")])
    # Natural sort: part-2 must precede part-10, or row indexes would not match an id file.
    return sorted(part_paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def open_parquet(path: Path) -> pq.ParquetFile:
    source = pa.BufferReader(map_file(path)) if is_gzip(path) else path
    # Without a buffer size, a whole row group is read at once, and that can be the whole file.
    return pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)


def _read_range_index(file: pq.ParquetFile) -> dict[str, tuple[int, int]]:
    """Return name -> (start, step) of a pandas RangeIndex, which is stored only in the metadata."""
    try:
        (index,) = json.loads(file.metadata.metadata[b"pandas"])["index_columns"]
        name = index["name"]
        start = int(index["start"])
        step = int(index["step"])
        has_all_rows = len(range(start, index["stop"], step)) == file.metadata.num_rows
    except KeyError, TypeError, ValueError:
        return {}
    if not has_all_rows or (name is None and (start, step) == (0, 1)) or name in file.schema_arrow.names:
        return {}
    return {str(name or "index"): (start, step)}


def _iter_file_batches(file: pq.ParquetFile, columns: Sequence[str], batch_rows: int) -> Iterator[pa.RecordBatch]:
    index = {name: steps for name, steps in _read_range_index(file).items() if name in columns}
    stored_names = [name for name in columns if name not in index]
    if missing_names := set(stored_names) - set(file.schema_arrow.names):
        raise InvalidInput(f"a part file has no column {format_examples(missing_names)}")
    offset = 0
    for batch in file.iter_batches(batch_rows, columns=stored_names):
        for name, (start, step) in index.items():
            batch = batch.append_column(name, pa.array(start + step * np.arange(offset, offset + len(batch))))
        offset += len(batch)
        yield flatten_batch(batch)


class ParquetTable:
    """One file, or the part files of a directory in natural sort order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._part_paths = _list_part_files(path) if path.is_dir() else [path]
        self._first_rows: list[int] = []
        for part_path in self._part_paths:
            file = open_parquet(part_path)
            if file.metadata.num_rows:
                break
        self.metadata: dict[bytes, bytes] = file.metadata.metadata or {}
        self._stored_names = set(file.schema_arrow.names)
        self._names = [*file.schema_arrow.names, *_read_range_index(file)]
        check_unique_names(self._names)
        first_batch = next(_iter_file_batches(file, self._names, SAMPLE_ROWS), None)
        self.sample = build_sample(first_batch) if first_batch else {name: [] for name in self._names}

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        # A struct is read whole for any of its fields.
        required_names = {*columns, *(name.partition(".")[0] for name in columns)}
        stored_names = [name for name in self._names if name in required_names]
        batch_rows = estimate_batch_rows(self.sample, columns)

        def read_part(part_path: Path) -> Iterator[pa.RecordBatch]:
            file = open_parquet(part_path)
            if file.metadata.num_rows and (mismatched_names := set(file.schema_arrow.names) ^ self._stored_names):
                raise InvalidInput(
                    f"the part files have different schemas: only some have {format_examples(sorted(mismatched_names))}"
                    "; pass one table"
                )
            yield from _iter_file_batches(file, stored_names, batch_rows)

        self._first_rows = []
        offset = 0
        # Arrow decodes a column on one core, so parts are read two at a time.
        for start in range(0, len(self._part_paths), 2):
            with ExitStack() as stack:
                readers = [read_part(part_path) for part_path in self._part_paths[start : start + 2]]
                for batches in [stack.enter_context(ReadAhead(reader, _BATCHES_AHEAD)) for reader in readers]:
                    self._first_rows.append(offset)
                    for batch in batches:
                        offset += len(batch)
                        yield batch

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        locations = []
        for row in rows:
            part_index = bisect_right(self._first_rows, row) - 1
            name = f" of {self._part_paths[part_index].relative_to(self._path)}" if self._path.is_dir() else ""
            locations.append(f"row {row - self._first_rows[part_index]}{name}")
        return locations
