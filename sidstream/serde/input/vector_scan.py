"""The compiled fast path for vectors. It rejects nothing: any value that it skips goes to the general path."""

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.json_floats import Bytes, get_byte, parse_float_list, skip_whitespace
from sidstream.limits import MAX_EVENT_BYTES

# A sentinel list start: the value has the size of a raw vector, and was copied as one.
RAW_VECTOR = -1
_QUOTE, _BACKSLASH, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT = b'"\\[]{'


@njit(cache=True, nogil=True, _nrt=False)
def scan_vectors(data: Bytes, value_spans: Ints, vectors: Floats, list_spans: Ints) -> None:
    """Read the candidate vector of each value, for the decoder to confirm.

    Args:
        data: Untrusted bytes.
        value_spans: [2, record_count]. Each value's start (-1 for null) and end in `data`.
        vectors: Output, [record_count, dimension].
        list_spans: Output, [2, record_count], zero on entry. The offsets in the value of the text between a
            parsed list's brackets. The start is `RAW_VECTOR` for a copied value, and stays 0 for a skipped one.
    """
    for index in range(len(vectors)):
        if value_spans[0, index] < 0:
            continue
        value = data[value_spans[0, index] : value_spans[1, index]]
        if len(value) == 4 * vectors.shape[1]:
            vector_bytes = vectors[index].view(np.uint8)
            for offset in range(len(value)):
                vector_bytes[offset] = value[offset]
            list_spans[0, index] = RAW_VECTOR
        elif len(value) <= MAX_EVENT_BYTES and get_byte(value, 0) == _OPEN_OBJECT:
            list_spans[0, index], list_spans[1, index] = _find_vector_list(value, vectors[index])


@njit(cache=True, nogil=True, _nrt=False)
def _find_vector_list(text: Bytes, vector: Floats) -> tuple[int, int]:
    """Parse the first list of exactly `len(vector)` numbers, and return its span or `(0, 0)`.

    A text with an empty list is skipped, so that the decoder can empty this list and still identify it.
    """
    cursor = start = end = 0
    while cursor < len(text):
        byte = get_byte(text, cursor)
        cursor += 1
        if byte == _QUOTE:
            while cursor < len(text) and get_byte(text, cursor) != _QUOTE:
                cursor += 2 if get_byte(text, cursor) == _BACKSLASH else 1
            cursor += 1
        elif byte == _OPEN_LIST:
            if get_byte(text, skip_whitespace(text, cursor)) == _CLOSE_LIST:
                return 0, 0
            if not end:
                start = cursor
                end = parse_float_list(text, cursor, vector)
                cursor = max(cursor, end)
    return start if end else 0, end
