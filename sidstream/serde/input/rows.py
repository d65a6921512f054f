"""Read an event from a structured value: its item id, operation, vector and attributes."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from sidstream.serde.attributes import AttributeValues
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.attributes import AttributeReader
from sidstream.serde.input.debezium import unwrap_change
from sidstream.serde.input.documents import Fields, Parser, format_value, get_fields, unwrap_connect
from sidstream.serde.input.format import MONGODB_ENVELOPE, InputFormat
from sidstream.serde.input.headers import RecordMetadata, check_model
from sidstream.serde.input.keys import KeyReader
from sidstream.serde.input.vectors import NO_VECTOR, Vector, convert_vector

# Debezium adds this field to a row when it flattens its envelope.
_DEBEZIUM_MARKER = "__deleted"
_FALSE_TEXTS = {"none", "", "false", "f", "0", "no", "n"}
_TRUE_TEXTS = {"true", "t", "1", "yes", "y"}

# A match only rejects the record and names a setting. It never determines the record's meaning.
_FLAG_NAMES = re.compile(r"(?i)_*(is_?)?(deleted?|removed|tombstone)(_?(at|on|flag))?")
_VERB_NAMES = re.compile(r"(?i)_*(op|operation|action|event|(event_?|change_?|op_?)?type|status|state)")
_DELETE_VERBS = re.compile(r"(?i)(.*[._ ])?(deleted?|removed?)|(?-i:.*[a-z](Deleted|Removed))")
_ID_NAMES = re.compile(r"(?i:(.*[_.-])?(id|uuid|sku|asin)|(item|product)(id)?)|.*[a-z](Id|ID)")
_is_id_name = lru_cache(1024)(_ID_NAMES.fullmatch)


class RowReader:
    """Reads values according to the `[input]` settings, and rejects one whose other fields make it ambiguous."""

    def __init__(
        self, input_format: InputFormat, keys: KeyReader, attributes: AttributeReader, model: str | None
    ) -> None:
        self._format = input_format
        self._keys = keys
        self._attributes = attributes
        self._model = model
        self._parser = Parser(input_format)
        self._id_field = input_format.id_field or "item_id"
        self._delete_values = set(map(str.lower, input_format.delete_values))
        self._vector_parent = input_format.vector_field.rpartition(".")[0]
        self._reads_op = input_format.delete_field != "op" and not input_format.is_ignored("op")
        # Field names already known not to resemble a delete marker.
        self._neutral_names: set[str] = set()

    def read_event(
        self, key: bytes | None, value: bytes, metadata: RecordMetadata
    ) -> tuple[str, Vector | None, bool, AttributeValues | None]:
        """Return the item id, the vector, whether the record is an update, and its attributes.

        The vector is None for a delete, and `NO_VECTOR` for an update of attributes alone.

        Raises:
            InvalidEvent: if the record is invalid or ambiguous.
            Unavailable: if the Schema Registry is unreachable.
        """
        row, is_delete = self._parse_row(value, metadata.value_schema)
        op = row.values["op"] if self._reads_op and "op" in row.names else None
        is_delete = is_delete or self._is_delete(row, op)
        if (id_value := row.get(self._id_field)) is not None:
            item_id = self._convert_id(row, id_value)
            # With the default settings, a key that equals the id needs no parsing.
            if key and not is_delete and (self._format.key_format or key != item_id.encode()):
                self._check_key(key, metadata.key_schema, item_id)
        elif self._format.id_field and not is_delete:
            raise InvalidEvent(Reason.INVALID_ID, f"{self._id_field} is missing; check input.id_field")
        else:
            item_id = self._keys.read_id(key, metadata.key_schema)
            if not self._format.id_field and len(row.names) > 1 - is_delete:
                self._check_other_ids(row, item_id, "")
        if is_delete:
            return item_id, None, False, None
        if "model" in row.names:
            check_model(row.values["model"], self._model)
        is_update = op == "update" or metadata.is_update
        attributes = self._attributes.read_row(row) if self._attributes.paths else None
        if metadata.attributes is not None:
            attributes = self._attributes.read_header(metadata.attributes) | (attributes or {})
        vector = row.get(self._format.vector_field)
        if vector is None and attributes is not None and is_update:
            return item_id, NO_VECTOR, True, attributes
        if vector is None and attributes is not None and not self._format.envelope:
            detail = f'{self._format.vector_field} (input.vector_field) is missing; attributes alone need op "update"'
            raise InvalidEvent(Reason.INVALID_EMBEDDING, detail)
        # A MongoDB document is parsed from a string, so `is_flat` does not describe it.
        is_flat = self._parser.is_flat and self._format.envelope != MONGODB_ENVELOPE
        return item_id, convert_vector(vector, self._format, is_flat), is_update, attributes

    def find_id(self, value: bytes, schema_header: bytes | None) -> str | None:
        """Return the id in `value` without validating its other fields, or None. Raises InvalidEvent."""
        row, _ = self._parse_row(value, schema_header)
        id_value = row.get(self._id_field)
        return None if id_value is None else self._convert_id(row, id_value)

    def _parse_row(self, value: bytes, schema_header: bytes | None) -> tuple[Fields, bool]:
        """Return the row inside any envelopes, and whether an envelope deletes it. A tombstone's row is empty."""
        # No JSON text starts with a 0 byte.
        if schema_header or value[:1] == b"\0":
            document = self._parser.parse_framed((schema_header or b"") + value)
        else:
            document = self._parser.parse_json(value)
        payload, row = unwrap_connect(document)
        is_delete = payload is None and document is not None
        if row is None and not is_delete:
            raise InvalidEvent(Reason.INVALID_JSON, "the value is not an object")
        if row and self._format.envelope:
            row, is_delete = unwrap_change(row, self._format)
        return row or Fields({}, set(), None), is_delete

    def _convert_id(self, row: Fields, value: object) -> str:
        # Avro and Protobuf deserialize to a dict.
        return self._keys.convert_id(value, self._id_field, row.schema is not None or type(row.values) is dict)

    def _is_delete(self, row: Fields, op: Any) -> bool:
        if op == "delete":
            return True
        if op not in (None, "upsert", "update"):
            is_change = "after" in row.names
            setting = "input.envelope to debezium" if is_change else "input.delete_field or input.ignore_fields"
            detail = f'op is {format_value(op)}, not "upsert", "update" or "delete"; set {setting}'
            raise InvalidEvent(Reason.UNKNOWN_OP, detail)
        if _DEBEZIUM_MARKER in row.names and _normalize_text(row.values[_DEBEZIUM_MARKER]) == "true":
            return True
        if self._format.delete_field and self._is_delete_value(row.get(self._format.delete_field)):
            return True
        if not row.names <= self._neutral_names:
            self._check_other_markers(row, "")
        if self._vector_parent and (parent := row.get_object(self._vector_parent)):
            self._check_other_markers(parent, f"{self._vector_parent}.")
        return False

    def _is_delete_value(self, value: Any) -> bool:
        text = _normalize_text(value)
        if self._delete_values:
            return text not in _FALSE_TEXTS if "*" in self._delete_values else text in self._delete_values
        if text not in _FALSE_TEXTS and text not in _TRUE_TEXTS:
            raise InvalidEvent(
                Reason.UNKNOWN_OP,
                f"{self._format.delete_field} is {format_value(value)}, not true or false; set input.delete_values",
            )
        return text in _TRUE_TEXTS

    def _check_key(self, key: bytes, schema_header: bytes | None, item_id: str) -> None:
        """A tombstone has only its key, so with any other key it would not delete this item."""
        if self._format.key_format != "ignore" and (key_id := self._keys.read_id(key, schema_header)) != item_id:
            raise InvalidEvent(
                Reason.INVALID_ID,
                f"the key is {format_value(key_id)}, but the item id is {format_value(item_id)}, so a tombstone "
                "would miss the item; key by the id, or set input.key_format to ignore",
            )

    def _check_other_ids(self, row: Fields, item_id: str, prefix: str) -> None:
        """Reject a row whose id comes from the key, if a field that is named like an id differs from it."""
        for name in row.names:
            # simdjson cannot look up a name that contains NUL.
            if name == self._format.vector_field or prefix + name in self._attributes.paths or not name.isprintable():
                continue
            value = row.values[name]
            path = prefix + name
            if not isinstance(value, str | int):
                if (inner := get_fields(value)) and not self._format.is_ignored(path):
                    self._check_other_ids(inner, item_id, f"{path}.")
            elif _is_id_name(name[-60:]) and str(row.get(name)) != item_id and not self._format.is_ignored(path):
                raise InvalidEvent(
                    Reason.INVALID_ID,
                    f"the key is {format_value(item_id)}, but {path[-60:]} is {format_value(value)}; set "
                    "input.id_field if that is the item id, or add it to input.ignore_fields",
                )

    def _check_other_markers(self, row: Fields, prefix: str) -> None:
        """Reject a row with a field that resembles a delete marker, unless the settings name that field."""
        for name in sorted(row.names - self._neutral_names):
            is_flag = _FLAG_NAMES.fullmatch(name)
            if not is_flag and not _VERB_NAMES.fullmatch(name):
                self._neutral_names.add(name)
                continue
            value = row.get(name)
            if is_flag:
                may_delete = _normalize_text(value) not in _FALSE_TEXTS
            else:
                verb = value[-60:] if isinstance(value, str) else ""
                may_delete = bool(_DELETE_VERBS.fullmatch(verb)) or (verb in ("d", "D") and "op" in name.lower())
            path = prefix + name
            if may_delete and path != self._format.delete_field and not self._format.is_ignored(path):
                raise InvalidEvent(
                    Reason.UNKNOWN_OP,
                    f"{path[-60:]} is {format_value(value)}, which may mean a delete; set input.delete_field and "
                    "input.delete_values if so, or add it to input.ignore_fields",
                )


def _normalize_text(value: Any) -> str:
    return str(value).lower() if value is None or isinstance(value, str | int | float | Decimal) else "other"
