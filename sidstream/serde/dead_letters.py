"""Dead letters: rejected input records, with the reason in their headers."""

from enum import StrEnum

from sidstream.serde.records import (
    AS_OF_HEADER,
    ATTRIBUTES_HEADER,
    KEY_SCHEMA_HEADER,
    OP_HEADER,
    VALUE_SCHEMA_HEADER,
    Message,
    Record,
)

# `unpack_headers` adds this header, with a reason and a detail, to a record that could not be fully read.
ERROR_HEADER = "sidstream-fault"

_MAX_VALUE_BYTES = 900_000
_MAX_FIELD_BYTES = 4096
_MAX_ATTRIBUTES_BYTES = 96 << 10
_DECODING_HEADERS = (
    "content-type",
    "model",
    OP_HEADER,
    AS_OF_HEADER,
    ATTRIBUTES_HEADER,
    KEY_SCHEMA_HEADER,
    VALUE_SCHEMA_HEADER,
)


class Reason(StrEnum):
    TOO_LARGE = "too_large"
    INVALID_RECORD = "invalid_record"
    TOO_DEEP = "too_deep"
    INVALID_JSON = "invalid_json"
    INVALID_ID = "invalid_id"
    UNKNOWN_OP = "unknown_op"
    WRONG_MODEL = "wrong_model"
    INVALID_EMBEDDING = "invalid_embedding"
    WRONG_DIMENSION = "wrong_dimension"
    NAN_VALUE = "nan_value"
    INFINITE_VALUE = "infinite_value"
    ZERO_VECTOR = "zero_vector"
    WRONG_BYTE_ORDER = "wrong_byte_order"
    UNKNOWN_SCHEMA = "unknown_schema"
    INVALID_ATTRIBUTE = "invalid_attribute"


class InvalidEvent(Exception):
    """The record is rejected, and becomes a dead letter."""

    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason = reason
        self.detail = detail


def build_dead_letter(topic: str, record: Record, reason: Reason, detail: str) -> Message:
    metadata = {
        "reason": reason.value,
        "detail": detail[:300],
        "topic": topic,
        "partition": record.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
    }
    headers = [(name, str(value).encode(errors="replace")) for name, value in metadata.items()]
    # As in the decoder, names are case-insensitive and null headers are ignored.
    input_headers = {name.lower(): value for name, value in record.headers if value is not None}
    headers += [(name, value) for name, value in input_headers.items() if name in _DECODING_HEADERS]
    return truncate_dead_letter(Message(record.key, record.value, headers), _MAX_VALUE_BYTES)


def truncate_dead_letter(dead_letter: Message, max_value_bytes: int) -> Message:
    """Limit the size of the value, key and input headers, and add a `truncated` header if any was too long."""
    max_field_bytes = min(max_value_bytes, _MAX_FIELD_BYTES)
    key = dead_letter.key and dead_letter.key[:max_field_bytes]
    value = dead_letter.value and dead_letter.value[:max_value_bytes]
    max_header_bytes = dict.fromkeys(_DECODING_HEADERS, max_field_bytes)
    max_header_bytes[ATTRIBUTES_HEADER] = min(max_value_bytes, _MAX_ATTRIBUTES_BYTES)
    headers = {name: content and content[: max_header_bytes.get(name)] for name, content in dead_letter.headers}
    if (key, value, headers) == (dead_letter.key, dead_letter.value, dict(dead_letter.headers)):
        return dead_letter
    return Message(key, value, list({**headers, "truncated": b"true"}.items()))


def extract_input_message(dead_letter: Record) -> Message:
    """Return the input record inside `dead_letter`, for resending."""
    return Message(
        dead_letter.key, dead_letter.value, [pair for pair in dead_letter.headers if pair[0] in _DECODING_HEADERS]
    )
