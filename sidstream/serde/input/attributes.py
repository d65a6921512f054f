"""Read the attributes of an input record."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

import simdjson

from sidstream.errors import InvalidInput
from sidstream.serde.attributes import AttributeSchema, AttributeType, AttributeValues, validate_attributes
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.debezium import UNAVAILABLE_VALUE
from sidstream.serde.input.documents import Fields, Parser, decode_decimal, format_value, get_fields
from sidstream.serde.input.format import MONGODB_ENVELOPE, InputFormat
from sidstream.serde.records import ATTRIBUTES_HEADER

_OBJECT_FIELD = "attributes"
_MISSING = object()
# MongoDB's extended JSON wraps a number's text in an object with one of these fields.
_MONGODB_NUMBERS = {"$numberInt": int, "$numberLong": int, "$numberDouble": float, "$numberDecimal": float}


class AttributeReader:
    """Reads attributes from a header, from a row's `attributes` object, and from the row's own fields.

    Attributes:
        paths: The fields of a row that hold attributes.
    """

    def __init__(self, schema: AttributeSchema, input_format: InputFormat) -> None:
        self._schema = schema
        self._format = input_format
        self._parser = Parser()
        self._path_by_name = {name: name for name in schema if not input_format.is_ignored(name)} | {
            name: path for name, path in input_format.attribute_fields.items() if name in schema
        }
        # A path into `attributes` means that the field is another system's, with names of its own.
        self._reads_object = (
            bool(schema)
            and not input_format.is_ignored(_OBJECT_FIELD)
            and not any(path.partition(".")[0] == _OBJECT_FIELD for path in self._path_by_name.values())
        )
        self.paths = {*self._path_by_name.values(), *[_OBJECT_FIELD] * self._reads_object}

    def read_header(self, content: bytes) -> AttributeValues:
        """Parse the value of `ATTRIBUTES_HEADER`. Raises InvalidEvent."""
        try:
            fields = get_fields(self._parser.parse_json(content))
        except InvalidEvent:
            fields = None
        if fields is None:
            raise _create_error(f"header {ATTRIBUTES_HEADER} is not a JSON object with distinct names")
        return self._read_object(fields, "")

    def read_row(self, row: Fields) -> AttributeValues | None:
        """Return the attributes that `row` names, or None if it has no field for any. Raises InvalidEvent."""
        values: AttributeValues = {}
        for name, path in self._path_by_name.items():
            value = _find_field(row, path)
            # A MongoDB change has the whole document, from which `$unset` removes the field.
            if value is _MISSING and self._format.envelope == MONGODB_ENVELOPE:
                value = None
            if value is not _MISSING:
                value = _convert_column_value(value, self._schema[name])
                if value not in (UNAVAILABLE_VALUE, [UNAVAILABLE_VALUE]):
                    values |= self._validate_values({name: value}, f" (from the field {path})")
        if not self._reads_object or _OBJECT_FIELD not in row.names or row.values[_OBJECT_FIELD] is None:
            return values or None
        hint = f"; if {_OBJECT_FIELD} is an unrelated field, add it to input.ignore_fields"
        if (fields := get_fields(row.values[_OBJECT_FIELD])) is None:
            raise _create_error(f"{_OBJECT_FIELD} is not an object{hint}")
        return values | self._read_object(fields, hint)

    def _read_object(self, fields: Fields, hint: str) -> AttributeValues:
        # Checked first, because simdjson cannot look up a name that contains NUL.
        if undeclared_names := fields.names - self._schema.keys():
            name = format_value(min(undeclared_names, key=str))
            raise _create_error(f"attribute {name} is not declared in index.attributes{hint}")
        return self._validate_values({name: _to_builtin(fields.values[name]) for name in sorted(fields.names)}, "")

    def _validate_values(self, values: dict[str, Any], suffix: str) -> AttributeValues:
        try:
            return validate_attributes(self._schema, values)
        except InvalidInput as error:
            raise _create_error(f"{error}{suffix}") from None


def _find_field(row: Fields, path: str) -> Any:
    """Like `row.get`, but return `_MISSING` for an absent field. A field of a null object is None."""
    if path in row.names:
        value = row.get(path)
        # Debezium's VariableScaleDecimal, which is PostgreSQL's NUMERIC without a scale.
        inner = row.get_object(path) if get_fields(value) else None
        if inner and inner.names == {"scale", "value"} and isinstance(unscaled := inner.get("value"), bytes):
            return decode_decimal(unscaled, inner.get("scale"))
        return value
    name, dot, rest = path.partition(".")
    if not dot or name not in row.names:
        return _MISSING
    if inner := row.get_object(name):
        return _find_field(inner, rest)
    if row.get(name) is not None:
        raise _create_error(f"{name} is not an object, but input.attribute_fields has the path {path}")
    return None


def _to_builtin(value: Any) -> Any:
    if isinstance(value, simdjson.Array):
        return value.as_list()
    if isinstance(value, simdjson.Object):
        return value.as_dict()
    # Python's parser gives an object as a tuple of pairs, and the Protobuf reader a list of floats as an array.
    return dict(value) if type(value) is tuple else value.tolist() if hasattr(value, "tolist") else value


def _convert_column_value(value: Any, attribute_type: AttributeType) -> Any:
    """Convert a database's unambiguous representations: an integer as a keyword, and 0 or 1 as a bool."""
    value = _to_builtin(value)
    if type(value) is dict and len(value) == 1:
        ((name, text),) = value.items()
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            value = _MONGODB_NUMBERS[name](text)
    if isinstance(value, Decimal) and attribute_type != "number" and value.as_tuple().exponent == 0:
        value = int(value)
    if attribute_type == "keywords" and type(value) is list:
        return [str(element) if type(element) is int else element for element in value]
    if type(value) is int and attribute_type == "keyword":
        return str(value)
    return bool(value) if type(value) is int and attribute_type == "bool" and value in (0, 1) else value


def _create_error(detail: str) -> InvalidEvent:
    return InvalidEvent(Reason.INVALID_ATTRIBUTE, detail)
