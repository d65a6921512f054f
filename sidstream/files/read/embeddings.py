"""The reader for embedding files of all formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.attributes import AttributeReader, AttributeRows
from sidstream.files.read.columns import (
    find_column,
    find_item_id_names,
    is_row_index,
    select_id_column,
    select_vector_columns,
)
from sidstream.files.read.delimited import AMBIGUOUS_COLUMN
from sidstream.files.read.ids import check_inferred_ids, is_plain_lines, make_positional_ids, parse_array_ids, read_ids
from sidstream.files.read.npy import NpzArchive, parse_npy
from sidstream.files.read.source import detect_format, map_file, wrap_read_errors
from sidstream.files.read.table import LogCallback, format_columns, read_rows
from sidstream.files.read.table_factory import open_table
from sidstream.files.read.vectors import VectorReader, check_no_integer_column
from sidstream.serde.attributes import AttributeSchema
from sidstream.serde.row_errors import RowErrors, format_examples, quote_value, raise_row_errors
from sidstream.serde.vectors import check_shape, find_vector_errors


@dataclass(frozen=True)
class Embeddings:
    """The items of an embedding file, in file order."""

    item_ids: list[str]
    # [items, dimension], not normalized, every row finite and not zero. Read-only if memory-mapped.
    vectors: Matrix
    # False if the file has no ids, so that `item_ids` are 0-based row indexes.
    has_ids: bool
    attributes: AttributeRows | None = None


class _ReadResult(NamedTuple):
    item_ids: list[str] | None
    vectors: Matrix
    # The selected columns or arrays, if the format has named ones.
    id_column: str | None = None
    columns: Sequence[str] = ()
    attributes: AttributeRows | None = None


def read_embeddings(
    path: Path,
    *,
    ids: Path | None = None,
    id_column: str | None = None,
    embedding_column: str | None = None,
    model: str | None = None,
    log_callback: LogCallback | None = None,
    attribute_schema: AttributeSchema | None = None,
    are_vectors_optional: bool = False,
) -> Embeddings:
    """Read .npy, .npz, Parquet, Arrow, JSON, CSV or TSV, optionally gzipped.

    Args:
        ids: a file of item ids in row order. `id_column` then refers to that file.
        model: if set, a row whose `model` column has another value is invalid.
        log_callback: receives one line with the selected columns.
        attribute_schema: the attributes to read from the columns of their names. If the file has none of them,
            they are read from the table `ids`.
        are_vectors_optional: accept a table with attributes and no vectors, and return vectors shaped [items, 0].

    Raises:
        InvalidInput: if the columns are ambiguous or any row is invalid.
    """
    path = Path(path)
    provided_ids = None if ids is None else read_ids(Path(ids), id_column, log_callback)
    with wrap_read_errors(path):
        is_array = detect_format(path) in ("npy", "npz")
        read_table = partial(
            _read_table, model=model, schema=attribute_schema or {}, are_vectors_optional=are_vectors_optional
        )
        item_ids, vectors, id_name, columns, attributes = (_read_array if is_array else read_table)(
            path, provided_ids, None if ids else id_column, embedding_column
        )
        if embedding_column is None and (is_array or len(columns) > 1):
            check_no_integer_column(vectors)
    item_count, dimension = vectors.shape
    if item_ids is not None and len(item_ids) != item_count:
        raise InvalidInput(f"{ids or path}: holds {len(item_ids):,} ids, but there are {item_count:,} vectors")
    if ids and attribute_schema and attributes is None:
        attributes = _read_id_table_attributes(Path(ids), attribute_schema, id_column is not None)
    if log_callback and columns:
        origin = f"ids from {quote_value(id_name)}, " if id_name else "" if ids else "row numbers as ids, "
        log_callback(f"{path}: {origin}vectors of {dimension:,} values from {format_columns(columns)}")
    if log_callback and attribute_schema:
        names = attributes.names if attributes else []
        missing_names = [name for name in attribute_schema if name not in names]
        suffix = f"; no column for {format_examples(missing_names, len(missing_names))}" if missing_names else ""
        log_callback(f"{path}: attributes: {format_examples(names, len(names)) or 'none'}{suffix}")
    has_ids = item_ids is not None or not item_count
    return Embeddings(item_ids or make_positional_ids(item_count), vectors, has_ids, attributes)


def _read_id_table_attributes(path: Path, schema: AttributeSchema, has_header: bool) -> AttributeRows | None:
    with wrap_read_errors(path):
        if detect_format(path) == "npy" or (is_plain_lines(path) and not has_header):
            return None
        table = open_table(path)
        reader = AttributeReader(table, schema)
        if reader.columns:
            read_rows(table, None, reader.requested_columns, reader.add_batch)
        return reader.get_rows()


def _read_array(
    path: Path, provided_ids: list[str] | None, id_column: str | None, embedding_column: str | None
) -> _ReadResult:
    requested_name = None if embedding_column == "*" else embedding_column
    if detect_format(path) == "npz":
        archive = NpzArchive(path)
        vector_name = archive.select_vector_array(requested_name)
        id_array_name = archive.select_id_array(id_column, vector_name) if provided_ids is None else None
        item_ids = parse_array_ids(archive[id_array_name]) if id_array_name else provided_ids
        result = _ReadResult(item_ids, archive[vector_name], id_array_name, [vector_name])
    elif requested_name or id_column:
        raise InvalidInput("a .npy file has no columns to choose from; give its ids with --ids")
    else:
        result = _ReadResult(provided_ids, parse_npy(map_file(path)))
    check_shape(result.vectors.shape, result.vectors.dtype)
    raise_row_errors(find_vector_errors(result.vectors), result.item_ids or ())
    return result


def _read_table(
    path: Path,
    provided_ids: list[str] | None,
    id_column: str | None,
    embedding_column: str | None,
    model: str | None,
    schema: AttributeSchema,
    are_vectors_optional: bool,
) -> _ReadResult:
    table = open_table(path)
    if not any(table.sample.values()):
        raise InvalidInput("holds no rows")
    id_name = id_column and find_column(id_column, list(table.sample))
    attribute_reader = AttributeReader(table, schema)
    sample = {
        name: cells for name, cells in table.sample.items() if name != id_name and name not in attribute_reader.columns
    }
    if AMBIGUOUS_COLUMN in sample and embedding_column is None:
        raise InvalidInput(
            f"with no header, its first column could be ids (--id-column {AMBIGUOUS_COLUMN!r}) "
            "or part of the vectors (--embedding-column '*')"
        )
    columns = select_vector_columns(sample, embedding_column, are_vectors_optional)
    if provided_ids is None and not id_name:
        vector_columns = set(columns)
        other_names = [
            name for name in sample if name not in vector_columns and (sample[name] or not is_row_index(name))
        ]
        if not find_item_id_names(other_names):
            # A column such as `sku` may be both the id and an attribute.
            other_names += find_item_id_names([name for name in table.sample if name in attribute_reader.columns])
        id_name = select_id_column(other_names, "choose with --id-column, or give --ids")
    reader = VectorReader(columns)
    model_columns = [name for name in table.sample if model and name.lower() == "model" and name != id_name]

    def consume_batch(batch: pa.RecordBatch) -> RowErrors:
        errors = attribute_reader.add_batch(batch) | (reader.add_batch(batch) if columns else {})
        for name in model_columns:
            errors |= _find_other_models(batch[name], model)
        return errors

    item_ids = read_rows(table, id_name, [*columns, *model_columns, *attribute_reader.requested_columns], consume_batch)
    attributes = attribute_reader.get_rows()
    if columns:
        vectors = reader.to_matrix()
    elif attributes:
        vectors = np.empty((len(attributes.texts), 0), np.float32)
    else:
        raise InvalidInput(
            f"no vectors and no declared attribute among {format_examples(table.sample, 10)}; "
            "choose the vectors with --embedding-column, or check index.attributes"
        )
    if id_column is None:
        check_inferred_ids(item_ids, f", or pass --id-column {id_name!r} if the ids are right as they are")
    is_default_index = id_name and id_column is None and is_row_index(id_name)
    if not id_name or (is_default_index and item_ids == make_positional_ids(len(item_ids))):
        return _ReadResult(provided_ids, vectors, None, columns, attributes)
    return _ReadResult(item_ids, vectors, id_name, columns, attributes)


def _find_other_models(column: pa.Array, model: str | None) -> RowErrors:
    """Return an error for each row of `column` that is neither empty nor `model`."""
    return {
        row: f"has model {quote_value(value)}, but index.model is {quote_value(model)} (if that column is not the "
        "embedding model, add `model` to input.ignore_fields)"
        for row, value in enumerate(column.to_pylist())
        if value not in (None, "") and str(value) != model
    }
