"""The headers of an input record."""

from dataclasses import dataclass

from sidstream.core.index.item_table import NOT_SYNC
from sidstream.serde.dead_letters import ERROR_HEADER, InvalidEvent, Reason
from sidstream.serde.input.documents import format_value
from sidstream.serde.input.format import InputFormat
from sidstream.serde.records import (
    AS_OF_HEADER,
    ATTRIBUTES_HEADER,
    BINARY_CONTENT_TYPE,
    EXACT_BINARY_CONTENT_TYPE,
    KEY_SCHEMA_HEADER,
    OP_HEADER,
    VALUE_SCHEMA_HEADER,
    Headers,
)


@dataclass(slots=True)
class RecordMetadata:
    """A record's encoding and operation, according to its headers and the settings."""

    # The value is a packed float32 vector.
    is_raw: bool
    # The content type is `EXACT_BINARY_CONTENT_TYPE`, so the `[input]` settings do not apply.
    is_exact: bool = False
    key_schema: bytes | None = None
    value_schema: bytes | None = None
    is_update: bool = False
    # Milliseconds since 1970 for a sync record, otherwise NOT_SYNC.
    as_of: int = NOT_SYNC
    # The unparsed value of `ATTRIBUTES_HEADER`.
    attributes: bytes | None = None


def parse_headers(headers: Headers, input_format: InputFormat, model: str | None) -> RecordMetadata:
    """Interpret `headers`. Raises InvalidEvent if one is malformed, or names a model other than `model`."""
    metadata = RecordMetadata(input_format.raw_vectors)
    for name, content in headers:
        if content is None:
            continue
        name = name.lower()
        if name == "content-type":
            metadata.is_exact = content == EXACT_BINARY_CONTENT_TYPE
            metadata.is_raw |= content.partition(b";")[0].strip().lower() == BINARY_CONTENT_TYPE
        elif name == "model":
            check_model(content.decode(errors="replace"), model)
        elif name == KEY_SCHEMA_HEADER:
            metadata.key_schema = content
        elif name == VALUE_SCHEMA_HEADER:
            metadata.value_schema = content
        elif name == OP_HEADER:
            if content not in (b"upsert", b"update"):
                detail = f'header {OP_HEADER} is {format_value(content)}, not "upsert" or "update"'
                raise InvalidEvent(Reason.UNKNOWN_OP, detail)
            metadata.is_update = content == b"update"
        elif name == AS_OF_HEADER:
            if not content.isdigit() or len(content) > 18:
                detail = f"header {AS_OF_HEADER} is {format_value(content)}, not a time in milliseconds since 1970"
                raise InvalidEvent(Reason.INVALID_RECORD, detail)
            metadata.as_of = int(content)
        elif name == ATTRIBUTES_HEADER:
            metadata.attributes = content
        elif name == ERROR_HEADER:
            reason, _, detail = content.decode(errors="replace").partition(" ")
            raise InvalidEvent(Reason.TOO_LARGE if reason == Reason.TOO_LARGE else Reason.INVALID_RECORD, detail)
    return metadata


def check_model(actual: object, expected: str | None) -> None:
    """Raise InvalidEvent if both models are given and differ."""
    if actual is not None and expected is not None and actual != expected:
        raise InvalidEvent(Reason.WRONG_MODEL, f"model is {format_value(actual)}; the index uses {expected!r}")
