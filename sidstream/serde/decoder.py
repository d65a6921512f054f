"""Decode the records of the input topic into a batch and dead letters."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.core.index.item_table import NOT_SYNC, EventBatch
from sidstream.core.kernels.float16 import normalize_to_float16
from sidstream.limits import MAX_EVENT_BYTES
from sidstream.serde.attributes import AttributeSchema
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.attributes import AttributeReader
from sidstream.serde.input.format import DEFAULT_FORMAT, MONGODB_ENVELOPE, InputFormat
from sidstream.serde.input.headers import RecordMetadata, parse_headers
from sidstream.serde.input.keys import KeyReader, decode_id
from sidstream.serde.input.rows import RowReader
from sidstream.serde.input.vector_scan import RAW_VECTOR, scan_vectors
from sidstream.serde.input.vectors import EMPTY_LIST, NO_VECTOR, Vector, find_invalid_vectors
from sidstream.serde.packed import BatchHeader, BatchSlice, PackedRecords, RecordColumns, get_columns, unpack_headers
from sidstream.serde.records import EXACT_BINARY_CONTENT_TYPE, KEY_SCHEMA_HEADER, VALUE_SCHEMA_HEADER, Headers, Record


class Rejection(NamedTuple):
    record: Record
    reason: Reason
    detail: str


class _BatchBuilder:
    """The columns of a batch under construction, with a row for each record."""

    def __init__(self, record_count: int, dimension: int) -> None:
        self.ids = [""] * record_count
        self.vectors = np.empty((record_count, dimension), "<f4")
        self.deletes = np.zeros(record_count, np.bool_)
        self.updates = np.zeros(record_count, np.bool_)
        self.as_of = np.full(record_count, NOT_SYNC, np.int64)
        self.attributes = np.full(record_count, None, object)
        self.is_attribute_only = np.zeros(record_count, np.bool_)
        # The rows whose byte order comes from `input.byte_order`.
        self.unverified_rows: list[int] = []
        self.errors: dict[int, tuple[Reason, str]] = {}

    def set_vector(self, index: int, vector: Vector) -> None:
        """Store an array, or packed float32 of unverified byte order. Raises InvalidEvent for a wrong size."""
        dimension = self.vectors.shape[1]
        if vector is NO_VECTOR:
            self.is_attribute_only[index] = True
            return
        if isinstance(vector, bytes):
            if len(vector) != 4 * dimension:
                detail = f"{len(vector)} bytes; dimension {dimension} takes {4 * dimension} as float32"
                raise InvalidEvent(Reason.WRONG_DIMENSION, detail)
            vector = np.frombuffer(vector, "<f4")
            self.unverified_rows.append(index)
        elif len(vector) != dimension:
            raise InvalidEvent(Reason.WRONG_DIMENSION, f"{len(vector)} values; the dimension is {dimension}")
        self.vectors[index] = vector

    def build_batch(self, coordinates: Ints, byte_order: str) -> EventBatch:
        """Validate the vectors, add the failures to `errors`, and return the rows that have no error."""
        if byte_order == "big":
            self.vectors[self.unverified_rows] = self.vectors[self.unverified_rows].byteswap()
        is_unused = self.deletes | self.is_attribute_only
        is_unused[list(self.errors)] = True
        self.errors |= find_invalid_vectors(self.vectors, is_unused, self.unverified_rows, byte_order)
        is_unused[list(self.errors)] = True
        # Normalization has a slow path for zero rows.
        self.vectors[is_unused] = 1
        vectors = normalize_to_float16(self.vectors)
        vectors[is_unused] = 0
        partitions, offsets, timestamps = coordinates
        updates = self.updates & ~self.deletes
        batch = EventBatch(
            self.ids,
            vectors,
            self.deletes,
            partitions,
            offsets,
            timestamps,
            updates,
            self.as_of,
            self.attributes,
            self.is_attribute_only,
        )
        return batch[np.delete(np.arange(len(batch)), list(self.errors))] if self.errors else batch


class Decoder:
    """Decodes input records, and rejects those that are invalid or ambiguous. Not thread-safe."""

    def __init__(
        self,
        dimension: int,
        model: str | None,
        input_format: InputFormat = DEFAULT_FORMAT,
        attribute_schema: AttributeSchema | None = None,
    ) -> None:
        """If `model` is given, a record that names another model is rejected."""
        self._dimension = dimension
        self._format = input_format
        self._model = None if input_format.is_ignored("model") else model
        self._keys = KeyReader(input_format)
        self._attributes = AttributeReader(attribute_schema or {}, input_format)
        self._rows = RowReader(input_format, self._keys, self._attributes, self._model)

    def decode(self, records: Sequence[Record]) -> tuple[EventBatch, list[Rejection]]:
        """Return the batch of valid records, and a rejection for each other record, in offset order.

        Raises:
            Unavailable: if the Schema Registry is unreachable, or a record batch is corrupt.
        """
        columns = get_columns(records)
        builder = _BatchBuilder(len(records), self._dimension)
        with np.errstate(all="ignore"):
            self._read_records(columns, builder)
            builder.errors |= columns.errors
            batch = builder.build_batch(columns.coordinates, self._format.byte_order)
        rejections = [Rejection(records[index], *error) for index, error in builder.errors.items()]
        rejections.sort(key=lambda rejection: (rejection.record.partition, rejection.record.offset))
        return batch, rejections

    def find_item_id(self, record: Record) -> str | None:
        """Return the id of a record that may be invalid, or None if it cannot be determined."""
        headers = {name.lower(): content for name, content in record.headers}
        with suppress(InvalidEvent):
            if headers.get("content-type") == EXACT_BINARY_CONTENT_TYPE:
                return decode_id(record.key)
            if item_id := self._rows.find_id(record.value or b"", headers.get(VALUE_SCHEMA_HEADER)):
                return item_id
        with suppress(InvalidEvent):
            if self._format.key_format is None:
                return decode_id(record.key)
            return self._keys.read_id(record.key, headers.get(KEY_SCHEMA_HEADER))
        return None

    def _read_records(self, columns: RecordColumns, builder: _BatchBuilder) -> None:
        """Fill one row of `builder` for each record."""
        list_spans = np.zeros_like(columns.value_spans)
        scan_vectors(np.frombuffer(columns.data, np.uint8), columns.value_spans, builder.vectors, list_spans)
        # Producers nearly always repeat their headers. Tombstones are cached separately: their model is not checked.
        caches: tuple[dict[bytes, RecordMetadata], ...] = ({}, {})
        rows = zip(columns.keys, columns.headers, *columns.value_spans.tolist(), *list_spans.tolist(), strict=True)
        for index, (key, headers, start, end, list_start, list_end) in enumerate(rows):
            is_tombstone = start < 0
            try:
                if type(headers) is not bytes:
                    metadata = self._parse_headers(headers, is_tombstone)
                elif (metadata := caches[is_tombstone].get(headers)) is None:
                    metadata = self._parse_headers(unpack_headers(headers), is_tombstone)
                    caches[is_tombstone][headers] = metadata
                if metadata.is_update:
                    builder.updates[index] = True
                if metadata.as_of != NOT_SYNC:
                    builder.as_of[index] = metadata.as_of
                if not is_tombstone and end - start > MAX_EVENT_BYTES:
                    raise InvalidEvent(Reason.TOO_LARGE, f"{end - start:,} bytes; the limit is {MAX_EVENT_BYTES:,}")
                if not is_tombstone and not metadata.is_raw:
                    value = columns.data[start:end]
                    self._read_structured(builder, index, key, value, metadata, list_start, list_end)
                    continue
                builder.ids[index] = (
                    decode_id(key) if metadata.is_exact else self._keys.read_id(key, metadata.key_schema)
                )
                if is_tombstone:
                    builder.deletes[index] = True
                    continue
                if metadata.attributes is not None:
                    builder.attributes[index] = self._attributes.read_header(metadata.attributes)
                if start == end and metadata.is_update and metadata.attributes is not None:
                    builder.set_vector(index, NO_VECTOR)
                elif list_start != RAW_VECTOR:
                    builder.set_vector(index, columns.data[start:end])
                elif not metadata.is_exact:
                    builder.unverified_rows.append(index)
            except InvalidEvent as error:
                builder.errors[index] = error.reason, error.detail

    def _parse_headers(self, headers: Headers, is_tombstone: bool) -> RecordMetadata:
        return parse_headers(headers, self._format, None if is_tombstone else self._model)

    def _read_structured(
        self,
        builder: _BatchBuilder,
        index: int,
        key: bytes | None,
        value: bytes,
        metadata: RecordMetadata,
        list_start: int,
        list_end: int,
    ) -> None:
        """Fill row `index` from a JSON or framed value. `list_start` and `list_end` are from `scan_vectors`."""
        event = None
        # A MongoDB document is inside a string, which the scan skips.
        if list_end and not metadata.value_schema and self._format.envelope != MONGODB_ENVELOPE:
            # Parse the rest, with the scanned list emptied. An error's detail must come from the whole value.
            try:
                event = self._rows.read_event(key, value[:list_start] + value[list_end:], metadata)
            except InvalidEvent:
                event = None
        if event is None or event[1] is not EMPTY_LIST:
            event = self._rows.read_event(key, value, metadata)
            if event[1] is None:
                builder.deletes[index] = True
            else:
                builder.set_vector(index, event[1])
        builder.ids[index], _, is_update, attributes = event
        if attributes is not None:
            builder.attributes[index] = attributes
        if is_update:
            builder.updates[index] = True


def compile_decoder() -> None:
    """Compile the decoder's kernels, by decoding one record with the key `a` and a raw vector."""
    batch_slice = BatchSlice(BatchHeader(0, 0, 0, False), b"\x16\0\0\0\2a\x08\0\0\x80\x3f\0", 0, 1)
    Decoder(1, None, InputFormat(raw_vectors=True)).decode(PackedRecords([batch_slice]))
