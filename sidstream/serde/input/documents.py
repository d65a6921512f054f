"""Parse a key or a value, which is JSON or framed by a Schema Registry, and look up its fields."""

import binascii
import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import simdjson

from sidstream.limits import MAX_JSON_DEPTH
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.format import DEFAULT_FORMAT, InputFormat, RecordPart, SchemaId

LIST_TYPES = (simdjson.Array, list)
# Kafka Connect's JSON converter wraps each key and value in an object with exactly these fields.
_CONNECT_WRAPPER = {"schema", "payload"}
_CONNECT_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_MAX_DECIMAL_BYTES = 64
_is_short_base64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){0,171}[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2}").fullmatch

_STRINGS = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")] = 1
_DEPTH_STEP[list(b"]}")] = -1


class Parser:
    """Parses the keys or the values of records. A result is valid until the next call."""

    def __init__(self, input_format: InputFormat = DEFAULT_FORMAT, part: RecordPart = "value") -> None:
        self._get_schema_reader = input_format.get_schema_reader
        self._part = part
        self._simdjson = simdjson.Parser()
        # True if the last JSON text certainly has no list directly inside a list.
        self.is_flat = True

    def parse_json(self, text: bytes) -> Any:
        """Return the document, in which an object is simdjson's or a tuple of pairs. Raises InvalidEvent."""
        self.is_flat = text.find(b"[") == text.rfind(b"[") and text.rfind(b"{") <= 0
        if not self.is_flat:
            self._check_nesting(text)
        try:
            return self._simdjson.parse(text)
        except ValueError, RuntimeError:
            # A parser cannot be reused while a reference to its last result exists.
            self._simdjson = simdjson.Parser()
        try:
            # Python's parser also accepts NaN, Infinity and huge integers, so the error can name the real cause.
            return json.loads(text.decode("utf-8-sig"), object_pairs_hook=tuple)
        except ValueError as error:
            detail = f"not JSON ({error}); a raw vector needs its content-type header, or input.raw_vectors"
            raise InvalidEvent(Reason.INVALID_JSON, detail) from None

    def parse_framed(self, data: bytes) -> Any:
        """Deserialize `data`, which starts with a 0 and a schema id, or with a 1 and a schema UUID."""
        schema_id: SchemaId
        if data[:1] == b"\0" and len(data) >= 5:
            schema_id = int.from_bytes(data[1:5])
            payload = data[5:]
        elif data[:1] == b"\1" and len(data) >= 17:
            schema_id = UUID(bytes=data[1:17])
            payload = data[17:]
        else:
            raise InvalidEvent(Reason.INVALID_RECORD, "expected a schema id, as a Schema Registry frames it")
        if self._get_schema_reader is None:
            raise InvalidEvent(
                Reason.UNKNOWN_SCHEMA,
                f"not JSON; if it has schema {schema_id} of a Schema Registry, set input.registry_url, "
                "and if it is a raw vector, input.raw_vectors",
            )
        read = self._get_schema_reader(schema_id, self._part)
        return self.parse_json(payload) if read is None else read(payload)

    def _check_nesting(self, text: bytes) -> None:
        # Splitting is fast, and spares most records the scan of all their bytes.
        *prefixes, rest = text.split(b"[", MAX_JSON_DEPTH)
        self.is_flat = b"[" not in rest and all(prefix.rstrip().endswith(b":") for prefix in prefixes)
        if len(prefixes) + len(text.split(b"{", MAX_JSON_DEPTH)) <= MAX_JSON_DEPTH:
            return
        outside_strings = np.frombuffer(_STRINGS.sub(b"", text), np.uint8)
        if _DEPTH_STEP[outside_strings].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
            raise InvalidEvent(Reason.TOO_DEEP, f"JSON is nested past the limit of {MAX_JSON_DEPTH} levels")


class Fields:
    """The fields of a parsed object.

    Attributes:
        names: The field names. simdjson takes longer to report a missing field than to list all.
        schema: The object's Kafka Connect schema, if the record carries one.
    """

    __slots__ = ("names", "schema", "values")

    def __init__(self, values: Any, names: set[str], schema: Any) -> None:
        self.values = values
        self.names = names
        self.schema = schema

    def get(self, path: str) -> Any:
        """Return the value at a path such as `product.id`, or None. Connect's `bytes` fields are decoded."""
        if path in self.names:
            value = self.values[path]
            if self.schema is not None and type(value) is str and _is_short_base64(value):
                return _decode_connect_value(value, self._find_field_schema(path))
            return value
        name, dot, rest = path.partition(".")
        inner = self.get_object(name) if dot else None
        return inner.get(rest) if inner else None

    def get_object(self, path: str) -> Fields | None:
        """Return the object at `path`, or None. As in files, a list of one object counts as that object."""
        if path not in self.names and "." not in path:
            return None
        value = self.get(path)
        if isinstance(value, LIST_TYPES) and len(value) == 1:
            value = value[0]
        if (fields := get_fields(value)) and self.schema is not None:
            fields.schema = self._find_field_schema(path)
        return fields

    def _find_field_schema(self, name: str) -> Any:
        schema = get_fields(self.schema)
        entries = schema.get("fields") if schema else None
        for entry in entries if isinstance(entries, LIST_TYPES) else ():
            if (field := get_fields(entry)) and field.get("field") == name:
                return entry
        return None


def get_fields(document: Any, schema: Any = None) -> Fields | None:
    """Return the fields of `document`, or None unless it is an object. Raises InvalidEvent for a duplicate name."""
    document_type = type(document)
    if document_type is not simdjson.Object and document_type is not dict and document_type is not tuple:
        return None
    values = dict(document) if document_type is tuple else document
    names = set(values)
    if len(names) != len(document):
        # Parsers disagree on which occurrence counts, so the producer's meaning is unknown.
        raise InvalidEvent(Reason.INVALID_JSON, "the object has the same field twice")
    return Fields(values, names, schema)


def unwrap_connect(document: Any) -> tuple[Any, Fields | None]:
    """Remove Kafka Connect's wrapper, if any. Return the payload, and its fields if it is an object."""
    fields = get_fields(document)
    if fields is None or fields.names != _CONNECT_WRAPPER:
        return document, fields
    payload = fields.values["payload"]
    schema = fields.values["schema"]
    if type(payload) is str and _is_short_base64(payload):
        return _decode_connect_value(payload, schema), None
    return payload, get_fields(payload, schema)


def decode_decimal(unscaled: bytes, scale: object) -> Decimal | bytes:
    """Decode Avro's and Connect's decimal, a big-endian two's complement integer. Invalid input is returned."""
    with suppress(ArithmeticError):
        if 0 < len(unscaled) <= _MAX_DECIMAL_BYTES:
            return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-Decimal(str(scale))}")
    return unscaled


def format_value(value: object) -> str:
    """Describe `value` in at most 60 characters, for a dead letter's detail."""
    if value is None:
        return "missing"
    if isinstance(value, str | int | float | bytes | Decimal):
        return repr(value[:60] if isinstance(value, str | bytes) else value)[:60]
    return "a list or an object"


def _decode_connect_value(text: str, schema: Any) -> str | bytes | Decimal:
    """Connect's JSON converter writes `bytes`, and by default decimals, as base64."""
    fields = get_fields(schema)
    if fields is None or fields.get("type") != "bytes":
        return text
    try:
        data = binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        return text
    is_decimal = fields.get("name") == _CONNECT_DECIMAL
    return decode_decimal(data, fields.get("parameters.scale")) if is_decimal else data
