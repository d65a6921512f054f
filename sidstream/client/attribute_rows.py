"""Conversion of a producer's `attributes` argument to one JSON object for each item."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sidstream.client.arguments import to_list
from sidstream.errors import InvalidInput
from sidstream.serde.attributes import (
    AttributeSchema,
    encode_attributes,
    infer_attribute_type,
    merge_attribute_schemas,
    validate_attributes,
)
from sidstream.serde.row_errors import RowErrors, raise_row_errors

# Attribute name -> one value for each item, or one mapping for each item. A data frame or Arrow table is the former.
Attributes = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


def encode_attribute_rows(attributes: Attributes | None, item_ids: list[str], schema: AttributeSchema) -> list[bytes]:
    """Return a JSON object for each of `item_ids`, or b"" if it names no attribute. Null unsets an attribute.

    A producer need not know the index's schema. The type of a name that is not in `schema` is that of its first
    value, so that mixed types and oversized values are still rejected.

    Raises:
        InvalidInput: if a column's length is not `len(item_ids)`, or a name or value is invalid.
    """
    if attributes is None:
        return [b""] * len(item_ids)
    rows = _convert_to_rows(attributes, len(item_ids))
    inferred_schema: dict[str, Any] = {}
    for name in {name: None for row in rows for name in row if name not in schema}:
        if not isinstance(name, str):
            raise InvalidInput(f"attribute names must be text, not {name!r:.80}")
        # Null is valid for any type.
        value = next((value for row in rows if (value := row.get(name)) is not None), True)
        try:
            inferred_schema[name] = infer_attribute_type([value])
        except InvalidInput as error:
            raise InvalidInput(f"attribute {name!r}: {error}") from None
    schema = merge_attribute_schemas(schema, inferred_schema)
    objects = []
    errors = RowErrors()
    for index, row in enumerate(rows):
        try:
            objects.append(encode_attributes(validate_attributes(schema, row)).encode())
        except InvalidInput as error:
            errors[index] = f"is invalid: {error}"
    raise_row_errors(errors, item_ids)
    return objects


def _convert_to_rows(attributes: Any, item_count: int) -> list[dict[str, Any]]:
    # Arrow's `columns` are arrays, whereas those of pandas and Polars are names.
    names = getattr(attributes, "column_names", getattr(attributes, "columns", None))
    if names is None and not isinstance(attributes, Mapping):
        rows = to_list(attributes, "attributes")
        if len(rows) != item_count or not all(isinstance(row, Mapping) for row in rows):
            raise InvalidInput(f"`attributes` must be a dict of columns, or {item_count:,} dicts: one for each item")
        return [{name: _replace_missing(value) for name, value in row.items()} for row in rows]
    rows = [{} for _ in range(item_count)]
    for name in attributes if names is None else names:
        column = attributes[name]
        values = column.to_pylist() if hasattr(column, "to_pylist") else to_list(column, f"values of {name!r}")
        if str(getattr(column, "dtype", getattr(column, "type", ""))).lower() in ("float32", "float"):
            # Through the shortest decimal form, so that 19.99 equals a filter's 19.99 and not 19.9899997.
            values = [float(str(np.float32(value))) if isinstance(value, float) else value for value in values]
        if len(values) != item_count:
            raise InvalidInput(f"attribute {name!r} has {len(values):,} values for {item_count:,} items")
        for row, value in zip(rows, values, strict=True):
            row[name] = _replace_missing(value)
    return rows


def _replace_missing(value: Any) -> Any:
    """Return None for NaN and `pandas.NA`, which mark a missing value in a column of any type."""
    is_missing = value != value if isinstance(value, float) else type(value).__name__ == "NAType"
    return None if is_missing else value
