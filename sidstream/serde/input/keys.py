"""Item ids, from a record's key or from a field."""

import json
import re
from contextlib import suppress
from decimal import Decimal

from sidstream.limits import MAX_ID_BYTES
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.ids import get_id_error
from sidstream.serde.input.documents import Parser, format_value, get_fields, unwrap_connect
from sidstream.serde.input.format import MONGODB_ENVELOPE, InputFormat

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")
_INTEGER_BYTES = (4, 8)
# A structured key may carry its schema, so it can be much longer than its id.
_MAX_KEY_BYTES = 1 << 16
# MongoDB Extended JSON wraps an ObjectId or an integer in an object with one of these fields.
_MONGODB_ID_TYPES = {"$oid", "$numberLong", "$numberInt"}
_is_extended_json = re.compile(r'(?s)".*"|\{\s*".*\}').fullmatch
# Padded base64 of up to 8 bytes.
_is_base64_integer = re.compile(r"(?:[A-Za-z0-9+/]{4}){0,2}[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=").fullmatch


class KeyReader:
    """Reads item ids. Without `input.key_format`, it rejects a key that may be other than text."""

    def __init__(self, input_format: InputFormat) -> None:
        self._key_format = input_format.key_format
        self._envelope = input_format.envelope
        # Debezium's MongoDB connector always names the key's field `id`.
        id_field = "id" if self._envelope == MONGODB_ENVELOPE else input_format.id_field or "item_id"
        self._path = input_format.key_field or id_field.rpartition(".")[2]
        self._parser = Parser(input_format, "key")

    def read_id(self, key: bytes | None, schema_header: bytes | None) -> str:
        """Return the id in `key`. Raises InvalidEvent if it has none, or does not match `input.key_format`."""
        if not key:
            raise _make_error("there is no key to take the item id from; if a field has it, set input.id_field")
        if self._key_format is None:
            # Most keys pass this test, which is faster than the exact one.
            is_plain = key.isalnum() or (
                key[-1] not in b'}]" ' and key.isascii() and not _CONTROL_CHARACTER.search(key)
            )
            if is_plain and not schema_header and len(key) <= MAX_ID_BYTES:
                return key.decode()
            _check_text_key(key, schema_header)
            return decode_id(key)
        if self._key_format == "text":
            return decode_id(key)
        if self._key_format == "ignore":
            raise _make_error("the item id is only in the key, but input.key_format is ignore")
        if self._key_format == "integer":
            if len(key) not in _INTEGER_BYTES:
                raise _make_error(f"the key has {len(key):,} bytes, but input.key_format integer takes 4 or 8")
            return str(int.from_bytes(key, signed=True))
        return self._read_structured_key(key, schema_header)

    def convert_id(self, value: object, name: str, is_typed: bool) -> str:
        """Return a field's value as an item id.

        Args:
            value: The parsed value.
            name: The field's name, for the error.
            is_typed: Whether the record has a schema, which distinguishes text from base64.

        Raises:
            InvalidEvent: unless `value` is text or an integer.
        """
        if self._envelope == MONGODB_ENVELOPE:
            if (wrapper := get_fields(value)) and len(wrapper.names) == 1 and wrapper.names < _MONGODB_ID_TYPES:
                value = wrapper.get(*wrapper.names)
        elif self._envelope and not is_typed and type(value) is str and _is_base64_integer(value):
            raise _make_error(
                f"{name} is {value!r}, which may be a decimal in base64; set the connector's "
                "decimal.handling.mode to string, or use Connect's JSON converter with schemas.enable"
            )
        if type(value) is str and value.isascii() and 0 < len(value) <= MAX_ID_BYTES:
            return value
        if type(value) is bytes:
            raise _make_error(f"{name} is binary, not text; in Debezium, set binary.handling.mode to hex")
        # A database's NUMBER column arrives as a decimal.
        is_integer = type(value) is int or (isinstance(value, Decimal) and value.as_tuple().exponent == 0)
        if type(value) is not str and not is_integer:
            raise _make_error(f"{name} is {format_value(value)}; expected a string or an integer")
        return decode_id(str(value).encode(errors="surrogatepass"))

    def _read_structured_key(self, key: bytes, schema_header: bytes | None) -> str:
        if len(key) > _MAX_KEY_BYTES:
            raise _make_error(f"the key has {len(key):,} bytes; the limit is {_MAX_KEY_BYTES:,}")
        try:
            if self._key_format == "json":
                document = self._parser.parse_json(key)
            else:
                document = self._parser.parse_framed(schema_header + key if schema_header else key)
        except InvalidEvent as error:
            if error.reason is Reason.UNKNOWN_SCHEMA:
                raise
            detail = f"the key {format_value(key)} does not match input.key_format {self._key_format}"
            raise _make_error(detail) from None
        value, fields = unwrap_connect(document)
        is_typed = value is not document or self._key_format == "registry"
        if fields and (value := fields.get(self._path)) is None:
            raise _make_error(f"the key has no field {self._path!r}; set input.key_field")
        if fields and fields.names == {"id"} and type(value) is str:
            value = self._parse_mongodb_key(value)
        return self.convert_id(value, "the key", is_typed)

    def _parse_mongodb_key(self, text: str) -> object:
        """Debezium's MongoDB connector serializes the document's `_id` into a string of Extended JSON."""
        if self._envelope == MONGODB_ENVELOPE:
            return Parser().parse_json(text.encode(errors="surrogatepass"))
        if _is_extended_json(text):
            raise _make_error(
                f"the key's id {format_value(text)} is itself JSON; for Debezium's MongoDB connector, "
                f"set input.envelope to {MONGODB_ENVELOPE}"
            )
        return text


def decode_id(data: bytes | None) -> str:
    """Decode a UTF-8 id. Raises InvalidEvent if it is empty, too long or not UTF-8."""
    if not data or len(data) > MAX_ID_BYTES:
        raise _make_error(f"the record {get_id_error(data or b'')}")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise _make_error("the item id is not UTF-8") from None


def _check_text_key(key: bytes, schema_header: bytes | None) -> None:
    """Raise InvalidEvent, naming the likely `input.key_format`, if `key` may be other than text."""
    formats = []
    if schema_header:
        formats.append("registry")
    elif _CONTROL_CHARACTER.search(key) or key.decode(errors="ignore").encode() != key:
        formats += ["integer"] * (len(key) in _INTEGER_BYTES) + ["registry"] * (key[0] == 0 and len(key) > 5)
        formats = formats or ["ignore"]
    elif key.startswith(b"Struct{"):
        # Kafka Connect's string converter writes a row's key in this form.
        formats.append("ignore")
    elif key.lstrip().startswith((b"{", b"[", b'"')):
        with suppress(ValueError, RecursionError):
            json.loads(key[:_MAX_KEY_BYTES])
            formats.append("json")
    if formats:
        raise _make_error(
            f"the key {format_value(key)} is not plain text; set input.key_format to {' or '.join(formats)}, "
            "or to text if it is the item id verbatim"
        )


def _make_error(detail: str) -> InvalidEvent:
    return InvalidEvent(Reason.INVALID_ID, detail)
