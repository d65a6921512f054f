"""Client-independent record types, header names and format versions."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sidstream.errors import NeedsOperator

# The newest format that this release reads, and the one that it writes to storage.
STORAGE_FORMAT = 3
# Events, Redis keys and checkpoints have only gained fields since this format, so its readers stay compatible.
PUBLIC_FORMAT = 1
# The `content-type` header of an input record whose value is a raw vector.
BINARY_CONTENT_TYPE = b"application/x-float32"
# `Producer` sends this, with deletes too. It fixes the encoding, so format heuristics and settings do not apply.
EXACT_BINARY_CONTENT_TYPE = BINARY_CONTENT_TYPE + b"; order=little; key=text"
# Confluent's serializers can put a schema's id in these headers instead of a payload prefix.
KEY_SCHEMA_HEADER = "__key_schema_id"
VALUE_SCHEMA_HEADER = "__value_schema_id"
# `upsert` or `update`, for a value that has no `op` field, such as a raw vector.
OP_HEADER = "sidstream-op"
# Marks a record of `sidstream sync`. The value is the dump's start time in milliseconds since 1970, as text.
AS_OF_HEADER = "sidstream-as-of"
# The attributes of a raw vector, as a JSON object. An update with an empty value changes only these.
ATTRIBUTES_HEADER = "sidstream-attributes"

Headers = Sequence[tuple[str, bytes | None]]


class Message(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers = ()


# A Message, or a plain tuple of its fields, which is much faster to construct.
MessageTuple = tuple[bytes | None, bytes | None, Headers]


class Record(Protocol):
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> Headers: ...


def check_format(format_version: int, source: str, max_version: int = STORAGE_FORMAT) -> None:
    if format_version > max_version:
        raise NeedsOperator(
            f"{source} has format {format_version}, but this sidstream reads up to {max_version}; upgrade it"
        )


def build_index_headers(uuid: str, epoch: int | None = None) -> Headers:
    headers = [("format", b"%d" % PUBLIC_FORMAT), ("uuid", uuid.encode())]
    return headers if epoch is None else [*headers, ("epoch", b"%d" % epoch)]
