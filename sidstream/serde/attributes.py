"""Item attributes: their types, validation and JSON encoding."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal, get_args

import msgspec

from sidstream.errors import InvalidInput
from sidstream.limits import (
    ATTRIBUTE_NAME_PATTERN,
    MAX_ATTRIBUTES,
    MAX_KEYWORD_BYTES,
    MAX_KEYWORDS,
    MAX_KEYWORDS_BYTES,
    RESERVED_ATTRIBUTE_NAMES,
)
from sidstream.serde.row_errors import quote_value

AttributeType = Literal["bool", "keyword", "keywords", "number"]
AttributeSchema = Mapping[str, AttributeType]
AttributeValue = bool | str | list[str] | float | None
# In a change, None unsets an attribute. An item's stored set has no None.
AttributeValues = dict[str, AttributeValue]

# A float64 represents every integer up to this magnitude.
_MAX_EXACT_INTEGER = 2**53
_EXPECTED_VALUES = {
    "bool": "true or false",
    "keyword": "a string",
    "keywords": "a list of strings",
    "number": "a finite number",
}
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode_values = msgspec.json.Decoder(AttributeValues).decode


def encode_attributes(values: Mapping[str, AttributeValue]) -> str:
    """Return the JSON object of `values` with sorted names, or "" if it is empty. Equal sets give equal text."""
    return _encode_sorted(values).decode() if values else ""


def decode_attributes(text: str | bytes | None) -> AttributeValues:
    """Invert `encode_attributes`."""
    return _decode_values(text) if text else {}


def merge_attribute_schemas(stored: AttributeSchema, declared: AttributeSchema) -> dict[str, AttributeType]:
    """Return `stored`, followed by the attributes that only `declared` has.

    Raises:
        InvalidInput: if `declared` changes a type or has an invalid name or type, or there are too many attributes.
    """
    for name, attribute_type in declared.items():
        if not re.fullmatch(ATTRIBUTE_NAME_PATTERN, name) or name in RESERVED_ATTRIBUTE_NAMES:
            raise InvalidInput(
                f"attribute name {quote_value(name)} must match {ATTRIBUTE_NAME_PATTERN}, and be none of "
                + ", ".join(sorted(RESERVED_ATTRIBUTE_NAMES))
            )
        if attribute_type not in get_args(AttributeType):
            raise InvalidInput(f"attribute {name!r} has type {attribute_type!r}; expected {get_args(AttributeType)}")
        if stored.get(name, attribute_type) != attribute_type:
            raise InvalidInput(
                f"index.attributes declares {name!r} as {attribute_type}, but the index has it as {stored[name]}; "
                "a type cannot change, so declare an attribute with another name"
            )
    schema = {**stored, **declared}
    if len(schema) > MAX_ATTRIBUTES:
        raise InvalidInput(f"the index would have {len(schema)} attributes; the limit is {MAX_ATTRIBUTES}")
    return schema


def validate_attributes(schema: AttributeSchema, values: Mapping[str, Any]) -> AttributeValues:
    """Return `values` as plain Python values, with each number as a float. NumPy and Arrow values are accepted.

    Raises:
        InvalidInput: if a name is not in `schema`, or a value has the wrong type or exceeds a limit.
    """
    result: AttributeValues = {}
    for name, value in values.items():
        if (attribute_type := schema.get(name)) is None:
            raise InvalidInput(f"attribute {quote_value(name)} is not declared in index.attributes")
        result[name] = _validate_value(name, attribute_type, value)
    return result


def infer_attribute_type(column: Iterable[Any]) -> AttributeType:
    """Return the type of the first value of `column` that is neither None nor NaN. All NaN gives `number`.

    Args:
        column: A sequence, or a NumPy or Arrow array.

    Raises:
        InvalidInput: if `column` has only nulls, or that value is of no attribute type.
    """
    has_nan = False
    for value in map(_to_python, column):
        if isinstance(value, float) and math.isnan(value):
            has_nan = True
        elif isinstance(value, bool):
            return "bool"
        elif isinstance(value, str):
            return "keyword"
        elif isinstance(value, int | float | Decimal):
            return "number"
        elif isinstance(value, list | tuple | set | frozenset):
            return "keywords"
        elif value is not None:
            raise InvalidInput(f"{quote_value(value)} is not a bool, a string, a list of strings or a number")
    if not has_nan:
        raise InvalidInput("cannot infer the type of an attribute that has no values; declare its type")
    return "number"


def _to_python(value: Any) -> Any:
    """Convert a NumPy or Arrow value, without importing either library."""
    return value.tolist() if hasattr(value, "tolist") else value.as_py() if hasattr(value, "as_py") else value


def _validate_value(name: str, attribute_type: AttributeType, value: Any) -> AttributeValue:
    if type(value) not in (bool, str, float, int, list):
        value = _to_python(value)
    if value is None or (attribute_type == "bool" and isinstance(value, bool)):
        return value
    if attribute_type == "number" and isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
            raise InvalidInput(f"attribute {name!r} is an integer beyond 2**53, which a float64 would round")
        # The addition turns -0.0 into 0.0.
        if math.isfinite(number := float(value) + 0.0):
            return number
    elif attribute_type == "keyword" and isinstance(value, str):
        _measure_keyword(name, value)
        return str(value)
    elif attribute_type == "keywords" and isinstance(value, list | tuple | set | frozenset):
        if len(value) > MAX_KEYWORDS:
            raise InvalidInput(f"attribute {name!r} has {len(value):,} keywords; the limit is {MAX_KEYWORDS}")
        if all(isinstance(keyword, str) for keyword in value):
            if (size := sum(_measure_keyword(name, keyword) for keyword in value)) > MAX_KEYWORDS_BYTES:
                raise InvalidInput(f"attribute {name!r} has {size:,} bytes; the limit is {MAX_KEYWORDS_BYTES:,}")
            return list(map(str, sorted(value) if isinstance(value, set | frozenset) else value))
    raise InvalidInput(
        f"attribute {name!r} is {quote_value(value)}, but its type {attribute_type} takes "
        + _EXPECTED_VALUES[attribute_type]
    )


def _measure_keyword(name: str, keyword: str) -> int:
    """Return the UTF-8 size of `keyword`. Raises InvalidInput if it has none, or exceeds the limit."""
    try:
        size = len(keyword.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"attribute {name!r} has a keyword that is not valid Unicode") from None
    if size > MAX_KEYWORD_BYTES:
        raise InvalidInput(f"attribute {name!r} has a keyword of {size:,} bytes; the limit is {MAX_KEYWORD_BYTES}")
    return size
