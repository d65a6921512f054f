"""Records in Kafka's batch encoding. The decoder reads them without creating an object for each."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import IO, Any, NamedTuple, cast

import numpy as np

from sidstream.core.arrays import Ints
from sidstream.errors import Unavailable
from sidstream.limits import MAX_EVENT_BYTES
from sidstream.serde.dead_letters import ERROR_HEADER, Reason
from sidstream.serde.records import Headers, Record
lazy from sidstream.serde.record_scan import scan_records

# The largest value, plus an allowance for the key and headers.
MAX_RECORD_BYTES = MAX_EVENT_BYTES + (64 << 10)
_MAX_HEADERS = 1000
_MAX_VARINT_BYTES = 10


class BatchHeader(NamedTuple):
    """The fields of a batch header that apply to all its records."""

    partition: int
    base_offset: int
    base_timestamp: int
    # If true, `base_timestamp` is the broker's, and the records' timestamp deltas are ignored.
    is_log_append_time: bool


class BatchSlice(NamedTuple):
    """The records with indexes `[start, end)` in `data`, which is decompressed and has consecutive offsets."""

    header: BatchHeader
    data: bytes | memoryview
    start: int
    end: int


class RecordColumns(NamedTuple):
    """The fields of a sequence of records, without an object for each."""

    # [3, record_count]: partition, offset and timestamp.
    coordinates: Ints
    keys: list[bytes | None]
    # Each record's headers, or their bytes for `unpack_headers`.
    headers: Iterable[Any]
    data: bytes
    # [2, record_count]: each value's start (-1 for null) and end in `data`.
    value_spans: Ints
    # By record index: the reason and detail for a record that could not be fully read.
    errors: dict[int, tuple[Reason, str]]


class StoredRecord(NamedTuple):
    """A record of a slice. One that could not be fully read reports `error` in its first header."""

    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    packed_headers: bytes
    error: tuple[Reason, str] | None

    @property
    def headers(self) -> Headers:
        """Unpacked on each access, because a header of 2 bytes takes 100 as Python objects."""
        return unpack_headers(self.packed_headers, self.error)


class PackedRecords(Sequence[Record]):
    """Records in order. Slices are unpacked on the first access to a record."""

    def __init__(self, chunks: Iterable[BatchSlice | Record]) -> None:
        self.chunks = list(chunks)
        self._length = sum(map(count_records, self.chunks))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._records[index]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    @cached_property
    def _records(self) -> list[Record]:
        records: list[Any] = []
        for is_slice, chunks in groupby(self.chunks, lambda chunk: isinstance(chunk, BatchSlice)):
            if not is_slice:
                records += chunks
                continue
            columns = _parse_slices(cast(list[BatchSlice], list(chunks)))
            values = [None if start < 0 else columns.data[start:end] for start, end in columns.value_spans.T.tolist()]
            errors = map(columns.errors.get, range(len(values)))
            fields = (*columns.coordinates.tolist(), columns.keys, values, columns.headers, errors)
            records += map(StoredRecord, *fields, strict=True)
        return records


def count_records(chunk: BatchSlice | Record) -> int:
    return chunk.end - chunk.start if isinstance(chunk, BatchSlice) else 1


def get_columns(records: Sequence[Record]) -> RecordColumns:
    """Return the fields of `records`. Raises Unavailable if a slice is corrupt."""
    if (
        records
        and isinstance(records, PackedRecords)
        and all(isinstance(chunk, BatchSlice) for chunk in records.chunks)
    ):
        return _parse_slices(cast(list[BatchSlice], records.chunks))
    coordinates = np.array([(record.partition, record.offset, record.timestamp) for record in records], np.int64)
    values = [record.value or b"" for record in records]
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    ends = sizes.cumsum()
    starts = np.where([record.value is None for record in records], -1, ends - sizes)
    keys = [record.key for record in records]
    headers = (record.headers for record in records)
    spans = np.stack([starts, ends])
    return RecordColumns(coordinates.reshape(-1, 3).T.copy(), keys, headers, b"".join(values), spans, {})


def split_batch(header: BatchHeader, stream: IO[bytes], count: int) -> Iterator[BatchSlice]:
    """Yield each of the `count` records in `stream` as its own slice, truncated to `MAX_RECORD_BYTES`.

    This reads a batch of any size in bounded memory, and allows gaps between its offsets.

    Raises:
        EOFError, IndexError: if the batch is corrupt.
    """
    for _ in range(count):
        prefix = _read_exactly(stream, 1)
        while prefix[-1] & 0x80 and len(prefix) < _MAX_VARINT_BYTES:
            prefix += _read_exactly(stream, 1)
        length, _ = _read_varint(prefix, 0)
        body = _read_exactly(stream, min(length, MAX_RECORD_BYTES))
        for skipped in range(MAX_RECORD_BYTES, length, MAX_RECORD_BYTES):
            _read_exactly(stream, min(length - skipped, MAX_RECORD_BYTES))
        _, timestamp_end = _read_varint(body, 1)
        offset = header.base_offset + _read_varint(body, timestamp_end)[0]
        if offset >> 63:
            raise IndexError(f"offset {offset} is out of range")
        yield BatchSlice(header._replace(base_offset=offset), prefix + body, 0, 1)


def unpack_headers(data: bytes, error: tuple[Reason, str] | None = None) -> Headers:
    """Parse a record's headers. `error`, or else any defect of the headers, is prepended as `ERROR_HEADER`."""
    headers: list[tuple[str, bytes | None]] = []
    defect = None
    try:
        count, cursor = _read_varint(data, 0)
        if count > _MAX_HEADERS:
            defect = f"{count:,} headers; the limit is {_MAX_HEADERS:,}"
        for _ in range(min(count, _MAX_HEADERS)):
            name, cursor = _read_field(data, cursor)
            content, cursor = _read_field(data, cursor)
            try:
                headers.append(((name or b"").decode(), content))
            except UnicodeDecodeError:
                defect = "a header's name is not UTF-8"
    except IndexError:
        defect = "the headers are truncated"
    if defect and not error:
        error = Reason.INVALID_RECORD, defect
    return [(ERROR_HEADER, " ".join(error).encode()), *headers] if error else headers


def _parse_slices(slices: Sequence[BatchSlice]) -> RecordColumns:
    data = b"".join([batch_slice.data for batch_slice in slices])
    table = np.array(
        [(len(batch_slice.data), batch_slice.start, batch_slice.end, *batch_slice.header) for batch_slice in slices],
        np.int64,
    )
    count = int((table[:, 2] - table[:, 1]).sum())
    coordinates = np.empty((3, count), np.int64)
    spans = np.empty((5, count), np.int64)
    error_codes = np.empty(count, np.int64)
    corrupt_index = scan_records(
        np.frombuffer(data, np.uint8), table, MAX_RECORD_BYTES, coordinates, spans, error_codes
    )
    if corrupt_index >= 0:
        # The broker validates each batch on append, so this is corruption, not invalid input.
        offset = slices[corrupt_index].header.base_offset
        raise Unavailable(f"the batch at offset {offset} is corrupt: a record does not fit its length")
    key_starts, key_ends, value_ends, record_ends = spans[[0, 1, 3, 4]].tolist()
    keys = [None if start < 0 else data[start:end] for start, end in zip(key_starts, key_ends, strict=True)]
    headers = [data[start:end] for start, end in zip(value_ends, record_ends, strict=True)]
    errors = {
        index: (Reason.TOO_LARGE, f"a record of {length:,} bytes; the limit is {MAX_EVENT_BYTES:,}")
        if (length := int(error_codes[index])) > 0
        else (Reason.INVALID_RECORD, "the timestamp is out of range")
        for index in np.flatnonzero(error_codes).tolist()
    }
    return RecordColumns(coordinates, keys, headers, data, spans[2:4], errors)


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size < 0 or len(data := stream.read(size)) < size:
        raise EOFError("a record's length does not fit its batch")
    return data


def _read_field(data: bytes, cursor: int) -> tuple[bytes | None, int]:
    length, start = _read_varint(data, cursor)
    return (None, start) if length < 0 else (data[start : start + length], start + length)


def _read_varint(data: bytes, cursor: int) -> tuple[int, int]:
    """Return a zigzag varint and its end offset. Raises IndexError if it is truncated or too long."""
    encoded = 0
    for index in range(_MAX_VARINT_BYTES):
        byte = data[cursor + index]
        encoded |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return (encoded >> 1) ^ -(encoded & 1), cursor + index + 1
    raise IndexError(f"a varint is longer than {_MAX_VARINT_BYTES} bytes")
