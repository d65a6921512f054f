"""Protobuf records, read by their schema's descriptors, with no generated classes."""

import base64
import importlib
import re
from collections.abc import Mapping
from typing import Any

# This registers Confluent's built-in files, such as confluent/meta.proto, in the default descriptor pool.
import confluent_kafka.schema_registry.protobuf  # noqa: F401
import numpy as np
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from sidstream.serde.dead_letters import InvalidEvent, Reason

# A schema imports these files without a registry reference.
_GOOGLE_FILE = re.compile(r"google/(protobuf|type)/(\w+)\.proto", re.ASCII)


class ProtobufReader:
    """Reads the messages of one schema."""

    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` has serialized descriptors by name, in base64: the imports, and then the record's own."""
        self._pool = descriptor_pool.DescriptorPool()
        self._added_files: set[str] = set()
        for name, text in files.items():
            self._file = FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
            self._file.name = name
            self._add_file(self._file)
        self._classes: dict[tuple[int, ...], Any] = {}

    def __call__(self, payload: bytes) -> Any:
        try:
            indexes, start = _read_message_indexes(payload)
            if indexes not in self._classes:
                self._classes[indexes] = self._get_message_class(indexes)
            return _convert_to_dict(self._classes[indexes].FromString(payload[start:]))
        except DecodeError, IndexError, UnicodeDecodeError:
            raise InvalidEvent(Reason.INVALID_RECORD, "the bytes do not match their Protobuf schema") from None

    def _add_file(self, file: Any) -> None:
        if file.name in self._added_files:
            return
        self._added_files.add(file.name)
        for name in file.dependency:
            if name not in self._added_files:
                if match := _GOOGLE_FILE.fullmatch(name):
                    importlib.import_module(f"google.{match[1]}.{match[2]}_pb2")
                builtin = descriptor_pool.Default().FindFileByName(name)
                self._add_file(FileDescriptorProto.FromString(builtin.serialized_pb))
        self._pool.Add(file)

    def _get_message_class(self, indexes: tuple[int, ...]) -> Any:
        names = [self._file.package]
        messages = self._file.message_type
        for index in indexes:
            names.append(messages[index].name)
            messages = messages[index].nested_type
        return GetMessageClass(self._pool.FindMessageTypeByName(".".join(filter(None, names))))


def _read_message_indexes(payload: bytes) -> tuple[tuple[int, ...], int]:
    """Return the message type's index path in its file, and the body's offset. An empty path means `(0,)`."""
    varints: list[int] = []
    cursor = 0
    while not varints or len(varints) <= varints[0]:
        # Zigzag varints. Two bytes reach 8,191, which is more than any file has messages.
        varint = payload[cursor]
        cursor += 1
        if varint & 0x80:
            varint = varint & 0x7F | payload[cursor] << 7
            cursor += 1
        if varint & 1 or varint >> 14:
            raise IndexError
        varints.append(varint >> 1)
    return tuple(varints[1:]) or (0,), cursor


def _convert_to_dict(message: Any) -> dict[str, Any]:
    """Protobuf does not send default values. An empty string counts as null, but 0 may be an id."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        is_empty = isinstance(value, str) and not value
        if is_empty or (field.has_presence and not message.HasField(field.name)):
            value = None
        elif field.message_type and field.message_type.GetOptions().map_entry:
            has_messages = field.message_type.fields_by_name["value"].message_type
            value = {str(key): _convert_to_dict(entry) if has_messages else entry for key, entry in value.items()}
        elif field.is_repeated:
            if field.cpp_type in (field.CPPTYPE_FLOAT, field.CPPTYPE_DOUBLE):
                value = np.array(value, np.float64)
            else:
                value = [] if field.message_type else list(value)
        elif field.message_type:
            value = _convert_to_dict(value)
        elif field.enum_type and value in field.enum_type.values_by_number:
            value = field.enum_type.values_by_number[value].name
        result[field.name] = value
    return result
