"""Arrow IPC files, and flattening of the nested types that they share with Parquet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sidstream.files.read.columns import check_unique_names
from sidstream.files.read.source import map_file
from sidstream.files.read.table import BATCH_BYTES, SAMPLE_ROWS, is_list, is_number, is_text
from sidstream.serde.row_errors import locate_by_row_index


def _iter_leaf_columns(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        yield name, column.dictionary_decode()
    elif isinstance(data_type, pa.BaseExtensionType) and is_list(data_type.storage_type):
        yield name, column.storage
    elif pa.types.is_struct(data_type):
        # BigQuery wraps a list as `list.element`.
        for field, values in zip(data_type, column.flatten(), strict=True):
            yield from _iter_leaf_columns(name if data_type.names == ["list"] else f"{name}.{field.name}", values)
    elif (
        is_list(data_type)
        and pa.types.is_struct(data_type.value_type)
        and data_type.value_type.names in (["element"], ["item"])
    ):
        ends = pc.cumulative_sum(pc.list_value_length(column).fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0]), ends])
        yield name, pa.LargeListArray.from_arrays(offsets, column.flatten().flatten()[0])
    else:
        yield name, column


def flatten_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decode dictionaries and flatten structs. A struct field becomes a column named like `response.embedding`."""
    if all(pa.types.is_primitive(data_type) or is_text(data_type) for data_type in batch.schema.types):
        return batch
    leaves = [
        leaf for pair in zip(batch.schema.names, batch.columns, strict=True) for leaf in _iter_leaf_columns(*pair)
    ]
    return pa.record_batch([column for _, column in leaves], names=[name for name, _ in leaves])


def build_sample(batch: pa.RecordBatch) -> dict[str, list[Any]]:
    """Return the non-null values of each column of `batch`, as `Table.sample` requires."""
    check_unique_names(batch.schema.names)
    sample = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        data_type = column.type.value_type if is_list(column.type) else column.type
        values = column.drop_null()
        # Some other types, such as pandas' timestamps, have no Python form. Only their presence matters.
        sample[name] = values.to_pylist() if is_text(data_type) or is_number(data_type) else [None] * len(values)
    return sample


def estimate_batch_rows(sample: dict[str, list[Any]], columns: Sequence[str]) -> int:
    cells = [cell for name in columns for cell in sample[name][:1]]
    row_bytes = 64 + 4 * sum(len(cell) if isinstance(cell, list | str) else 1 for cell in cells)
    return max(256, BATCH_BYTES // row_bytes)


class ArrowTable:
    """An Arrow file or stream. Feather is the same format."""

    def __init__(self, path: Path) -> None:
        self._data = pa.py_buffer(map_file(path))
        self.sample = build_sample(next(self._iter_slices(SAMPLE_ROWS), pa.record_batch([])))

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        return self._iter_slices(estimate_batch_rows(self.sample, columns))

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        return locate_by_row_index(rows)

    def _iter_slices(self, batch_rows: int) -> Iterator[pa.RecordBatch]:
        if self._data[:6].to_pybytes() == b"ARROW1":
            file = pa.ipc.open_file(self._data)
            stored_batches = map(file.get_batch, range(file.num_record_batches))
        else:
            stored_batches = pa.ipc.open_stream(self._data)
        for batch in stored_batches:
            # Arrow does not validate offsets on read, so a corrupt file would cause out-of-bounds access.
            batch.validate(full=True)
            yield from (flatten_batch(batch[start : start + batch_rows]) for start in range(0, len(batch), batch_rows))
