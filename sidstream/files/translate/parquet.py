"""Translation of a Parquet file, which keeps its schema."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidstream.files.read.parquet import open_parquet
from sidstream.files.read.table import is_list, is_text
from sidstream.files.read_ahead import ReadAhead
from sidstream.files.translate.fields import SAMPLE_SIZE, FieldTranslator, join_path
from sidstream.files.translate.text import TOKEN_PATTERN, is_token
from sidstream.files.translate.translator import replace_list_values

_BATCH_ROWS = 1 << 16


def translate_parquet(path: Path, output: Path, fields: FieldTranslator) -> None:
    file = open_parquet(path)
    schema = file.schema_arrow

    def translate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = zip(batch.columns, schema.names, strict=True)
        return pa.record_batch([_translate_array(*column, fields) for column in columns], schema=schema)

    with (
        pq.ParquetWriter(output, schema) as writer,
        ReadAhead(file.iter_batches(_BATCH_ROWS), 2) as source_batches,
        ReadAhead(map(translate_batch, source_batches), 1) as translated_batches,
    ):
        for batch in translated_batches:
            writer.write_batch(batch)


def _translate_array(array: pa.Array, path: str, fields: FieldTranslator) -> pa.Array:
    """Return `array` translated, with the same type."""
    data_type = array.type
    if fields.is_ignored(path) or array.null_count == len(array):
        return array
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.wrap_array(_translate_array(array.storage, path, fields))
    if pa.types.is_dictionary(data_type):
        return _translate_array(array.dictionary_decode(), path, fields).dictionary_encode().cast(data_type)
    if is_text(data_type):
        return fields.translate_strings(array.cast(pa.large_string()), path).cast(data_type)
    if pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type):
        # Some writers store strings without marking them as UTF-8.
        if fields.is_named(path) or pc.match_substring_regex(array, TOKEN_PATTERN).true_count:
            return fields.translate_strings(array.cast(pa.large_string()), path).cast(data_type)
    elif pa.types.is_struct(data_type):
        children = [
            _translate_array(child, join_path(path, field.name), fields)
            for child, field in zip(array.flatten(), data_type, strict=True)
        ]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=array.is_null())
    elif pa.types.is_map(data_type):
        entries = array.view(pa.list_(pa.field("entries", data_type.field(0).type, nullable=False)))
        return _translate_array(entries, path, fields).view(data_type)
    elif is_list(data_type):
        if pa.types.is_integer(data_type.value_type):
            return fields.translate_code_lists(array, path)
        if pa.types.is_floating(data_type.value_type) and not fields.is_named(path):
            fields.translate_values(array.drop_null()[:SAMPLE_SIZE].to_pylist(), path)
            return array
        values = array.flatten()
        if is_text(values.type) and any(map(is_token, values[:SAMPLE_SIZE].to_pylist())):
            return pa.array(fields.translate_values(array.to_pylist(), path), data_type)
        result = _translate_array(values, path, fields)
        return array if result is values else replace_list_values(array, result)
    elif fields.is_named(path):
        # This raises, unless the values are padding.
        fields.translate_values(array.to_pylist(), path)
    return array
