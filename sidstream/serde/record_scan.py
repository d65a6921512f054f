"""The compiled parser of Kafka records (message format 2).

Its input is untrusted. Only `_read_varint` reads it, and checks the bound before each byte.
"""

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints
from sidstream.core.kernels.jit import njit

_INT64_MAX = (1 << 63) - 1


# Nothing here allocates, and reference counting would take most of the time.
@njit(cache=True, nogil=True, _nrt=False)
def scan_records(
    data: NDArray[np.uint8], slices: Ints, max_length: int, coordinates: Ints, spans: Ints, error_codes: Ints
) -> int:
    """Locate the key, value and headers of each record, and return -1 or the index of the first corrupt slice.

    Args:
        data: The bytes of all slices, concatenated.
        slices: [slice_count, 7]. Each slice's byte size, `start`, `end`, and the four fields of its `BatchHeader`.
        max_length: A longer record is truncated to this many bytes. `data` may lack the remainder.
        coordinates: Output, [3, record_count]. Partition, offset and timestamp.
        spans: Output, [5, record_count]. Key start and end, value start and end, and record end, as offsets
            into `data`. A null field starts at -1. The headers lie between the last two.
        error_codes: Output, [record_count]. The length of a truncated record, -1 if the timestamp overflows, or 0.
    """
    row_index = 0
    slice_end = 0
    for slice_index, batch_slice in enumerate(slices):
        next_start = slice_end
        slice_end += batch_slice[0]
        for record_index in range(batch_slice[2]):
            length, start = _read_varint(data, next_start, slice_end)
            end = start + min(length, max_length)
            if length <= 0 or end > slice_end:
                return slice_index
            next_start = start + min(length, slice_end - start)
            if record_index < batch_slice[1]:
                continue
            # The first byte holds unused attributes. Offsets in a slice are consecutive, so their deltas are skipped.
            timestamp_delta, cursor = _read_varint(data, start + 1, end)
            _, cursor = _read_varint(data, cursor, end)
            key_start, key_end = _read_span(data, cursor, end)
            value_start, value_end = _read_span(data, key_end, end)
            if value_end > end and length <= max_length:
                return slice_index
            spans[0, row_index] = key_start
            spans[1, row_index] = min(key_end, end)
            spans[2, row_index] = value_start
            spans[3, row_index] = min(value_end, end)
            spans[4, row_index] = end
            base_timestamp = batch_slice[5]
            timestamp_delta = 0 if batch_slice[6] else timestamp_delta
            is_valid = -_INT64_MAX - min(base_timestamp, 0) <= timestamp_delta <= _INT64_MAX - max(base_timestamp, 0)
            coordinates[0, row_index] = batch_slice[3]
            coordinates[1, row_index] = batch_slice[4] + record_index
            coordinates[2, row_index] = base_timestamp + timestamp_delta if is_valid else -1
            error_codes[row_index] = length if length > max_length else 0 if is_valid else -1
            row_index += 1
    return -1


@njit(cache=True, nogil=True, _nrt=False, forceinline=True)
def _read_span(data: NDArray[np.uint8], cursor: int, end: int) -> tuple[int, int]:
    """Return the start (-1 for null) and end of a length-prefixed field. An invalid prefix gives `end + 1`."""
    size, start = _read_varint(data, cursor, end)
    if size < 0 or start > end:
        return -1, start
    return start, start + min(size, end - start)


@njit(cache=True, nogil=True, _nrt=False, forceinline=True)
def _read_varint(data: NDArray[np.uint8], cursor: int, end: int) -> tuple[int, int]:
    """Return a zigzag varint and its end offset, or `(0, end + 1)` if it is too long or crosses `end`."""
    encoded = 0
    for index in range(min(10, end - cursor)):
        byte = int(data[cursor + index])
        encoded |= np.int64(byte & 0x7F) << 7 * index  # type: ignore[assignment]
        if byte < 0x80:
            return (encoded >> 1 & _INT64_MAX) ^ -(encoded & 1), cursor + index + 1
    return 0, end + 1
