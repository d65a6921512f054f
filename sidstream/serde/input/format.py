"""The format of an input topic's records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal
from uuid import UUID

# Deserializes the bytes after the schema id into dicts, lists, arrays and scalars.
type SchemaReader = Callable[[bytes], Any]
type SchemaId = int | UUID
type RecordPart = Literal["key", "value"]

MONGODB_ENVELOPE = "debezium-mongodb"


@dataclass(frozen=True)
class InputFormat:
    """The `[input]` settings that the decoder uses. docs/operations/settings.md describes them."""

    id_field: str | None = None
    vector_field: str = "embedding"
    attribute_fields: Mapping[str, str] = field(default_factory=dict)
    ignore_fields: tuple[str, ...] = ()
    key_format: Literal["text", "integer", "json", "registry", "ignore"] | None = None
    key_field: str | None = None
    envelope: Literal["debezium", "debezium-mongodb"] | None = None
    delete_field: str | None = None
    delete_values: tuple[str, ...] = ()
    raw_vectors: bool = False
    byte_order: Literal["little", "big"] = "little"
    # Returns None for a JSON Schema, whose records are plain JSON. Raises Unavailable in a registry outage.
    get_schema_reader: Callable[[SchemaId, RecordPart], SchemaReader | None] | None = None

    def is_ignored(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self.ignore_fields)


DEFAULT_FORMAT = InputFormat()
