"""Avro records, through fastavro."""

import json
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from io import BytesIO
from itertools import count
from typing import Any

import fastavro
import numpy as np
from fastavro.read import LOGICAL_READERS
from numpy.typing import NDArray

from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.documents import decode_decimal

_VECTOR_TYPE = "sidstream-vector"
_DECIMAL_TYPE = "sidstream-decimal"
_DTYPES = {"float": "<f4", "double": "<f8"}
# What fastavro raises for bytes that do not match the schema.
_DECODE_ERRORS = (EOFError, ValueError, IndexError, ArithmeticError, MemoryError, RecursionError)


class AvroReader:
    """Reads the records of one schema.

    fastavro creates a Python object for each number in an array, which takes most of its time. An array of the
    index's dimension nearly always has one layout, so a first attempt reads it as a `fixed`. A record with any
    other layout fails that attempt, and is read with the original schema.
    """

    def __init__(self, texts: Sequence[str], vector_name: str, dimension: int | None) -> None:
        """`texts` has the referenced schemas in dependency order, and then the record's own."""
        self._schemas = [_parse_schema(texts, vector_name, size) for size in dict.fromkeys([dimension, None])]

    def __call__(self, payload: bytes) -> Any:
        for schema in self._schemas:
            source = BytesIO(payload)
            try:
                record: Any = fastavro.schemaless_reader(source, schema)
            except _DECODE_ERRORS:
                continue
            if source.tell() == len(payload):
                return record["value"]
        raise InvalidEvent(Reason.INVALID_RECORD, "the bytes do not match their Avro schema")


def _parse_schema(texts: Sequence[str], vector_name: str, dimension: int | None) -> Any:
    """Return a record schema whose one field, `value`, has the last schema of `texts`."""
    type_numbers = count()

    def convert_to_fixed(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(convert_to_fixed, schema))
        if dimension is None or not isinstance(schema, dict) or schema["type"] != "array":
            return schema
        # Debezium declares the items of an array as ["null", "double"].
        is_union = isinstance(schema["items"], list)
        for branch, item in enumerate(schema["items"] if is_union else [schema["items"]]):
            if isinstance(item, str) and item in _DTYPES:
                shape = (dimension, _DTYPES[item], _encode_long(branch) if is_union else b"")
                size = len(_encode_long(dimension)) + dimension * _get_item_dtype(*shape[1:]).itemsize + 1
                name = f"sidstream.vector{next(type_numbers)}"
                return {"type": "fixed", "name": name, "shape": shape, "size": size, "logicalType": _VECTOR_TYPE}
        return schema

    def adapt_node(node: dict[str, Any]) -> dict[str, Any]:
        # An invalid default or precision, or a date past the year 9999, must not fail a record by a field that
        # is never read. Defaults apply only to a reader's schema.
        node.pop("default", None)
        if node.pop("logicalType", None) == "decimal":
            node["logicalType"] = _DECIMAL_TYPE
        if node.get("name") == vector_name and "type" in node:
            node["type"] = convert_to_fixed(node["type"])
        return node

    named_schemas: dict[str, Any] = {}
    *references, schema = (json.loads(text, object_hook=adapt_node) for text in texts)
    for reference in references:
        fastavro.parse_schema(reference, named_schemas)
    # fastavro keeps `named_schemas` only on a record, so a top-level union would lose its references.
    root = {"type": "record", "name": "SidstreamRoot", "fields": [{"name": "value", "type": schema}]}
    return fastavro.parse_schema(root, named_schemas)


def _read_vector(data: bytes, schema: Any, _: object) -> NDArray[Any]:
    """Read an array of one block: the count, each item after its union branch, and a terminating 0."""
    dimension, dtype, branch = schema["shape"]
    header = _encode_long(dimension)
    item_dtype = _get_item_dtype(dtype, branch)
    has_one_branch = not branch or data[len(header) : -1 : item_dtype.itemsize] == branch * dimension
    if not (data.startswith(header) and data[-1] == 0 and has_one_branch):
        raise ValueError
    return np.frombuffer(data, item_dtype, dimension, len(header))["value"]


def _read_decimal(data: bytes, schema: Any, _: object) -> Decimal | bytes:
    return decode_decimal(data, schema.get("scale", 0))


@cache
def _get_item_dtype(dtype: str, branch: bytes) -> np.dtype[Any]:
    return np.dtype({"names": ["value"], "formats": [dtype], "offsets": [len(branch)]})


@cache
def _encode_long(value: int) -> bytes:
    fastavro.schemaless_writer(encoded := BytesIO(), "long", value)
    return encoded.getvalue()


LOGICAL_READERS[f"fixed-{_VECTOR_TYPE}"] = _read_vector
LOGICAL_READERS[f"fixed-{_DECIMAL_TYPE}"] = _read_decimal
LOGICAL_READERS[f"bytes-{_DECIMAL_TYPE}"] = _read_decimal
