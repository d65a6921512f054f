"""Convert a field's value to a vector, and validate the vectors of a batch."""

import re
from typing import Any

import numpy as np
import simdjson
from numpy.typing import NDArray

from sidstream.core.arrays import Floats, Mask
from sidstream.core.kernels.jit import njit
from sidstream.serde.dead_letters import InvalidEvent, Reason
from sidstream.serde.input.debezium import UNAVAILABLE_VALUE
from sidstream.serde.input.documents import LIST_TYPES, Fields, format_value, get_fields
from sidstream.serde.input.format import InputFormat
from sidstream.serde.vector_text import InvalidVectorText, parse_floats, parse_vector
from sidstream.serde.vectors import INFINITE_ERROR, NAN_ERROR, ZERO_ERROR, find_vector_errors

# Bytes are packed float32, whose byte order the decoder determines.
type Vector = NDArray[Any] | bytes

# Identifies a vector field that is exactly `[]`, not a string or a wrapper that holds no values.
EMPTY_LIST = np.empty(0)
# The vector of an update that has only attributes.
NO_VECTOR = np.empty(0)

# The squared norm of any real embedding lies between these. Bytes in the wrong order give random exponents.
_MIN_SQUARED_NORM = 1e-30
_MAX_SQUARED_NORM = 1e16
# The bit pattern of 1e-15. A low mantissa byte of zero, read as the exponent, gives a smaller magnitude.
_TINY_BITS = int(np.float32(1e-15).view(np.uint32))
_REASONS = {NAN_ERROR: Reason.NAN_VALUE, INFINITE_ERROR: Reason.INFINITE_VALUE, ZERO_ERROR: Reason.ZERO_VECTOR}
_INDEXED_NAME = re.compile(r"(\D{0,60})(\d{1,9})", re.ASCII)


def convert_vector(value: Any, input_format: InputFormat, is_flat: bool) -> Vector:
    """Convert the value of `input.vector_field`. It accepts the same representations as the file reader.

    Args:
        value: The parsed value.
        input_format: The settings, for the error's detail.
        is_flat: Whether the JSON text certainly has no nested list.

    Raises:
        InvalidEvent: if `value` is not a vector.
    """
    name = input_format.vector_field
    if type(value) is simdjson.Array and not len(value):
        return EMPTY_LIST
    try:
        # simdjson's buffer would silently flatten nested lists.
        if is_flat and type(value) is simdjson.Array:
            return np.frombuffer(value.as_buffer(of_type="d"), np.float64)
    except TypeError, ValueError:
        pass
    if isinstance(value, np.ndarray | bytes):
        return value
    # For an unchanged array of numbers, Debezium sends null.
    if value == UNAVAILABLE_VALUE or (value is None and input_format.envelope == "debezium"):
        raise _make_error(
            f"the row has no {name} (input.vector_field); to have PostgreSQL send an unchanged one, "
            "give the table REPLICA IDENTITY FULL"
        )
    try:
        if isinstance(value, str):
            vector = parse_vector(simdjson.Parser(), value)
            # Only base64 gives float32.
            return vector.tobytes() if vector.dtype == np.float32 else vector
        if (elements := _get_elements(value)) is None:
            raise _make_error(
                f"{name} is {format_value(value)}, not a vector; if another field has it, set input.vector_field"
            )
        types = set(map(type, elements))
        if types <= {int, float}:
            return np.array(elements, np.float64)
        if types <= {int, float, str}:
            return parse_floats(list(map(str, elements)))
    except InvalidVectorText as error:
        raise _make_error(f"{name} {error}") from None
    except OverflowError:
        raise InvalidEvent(Reason.INFINITE_VALUE, f"{name} holds an integer too large for a float") from None
    raise _make_error(f"{name} holds something other than numbers")


def find_invalid_vectors(
    vectors: Floats, is_unused: Mask, unverified_rows: list[int], byte_order: str
) -> dict[int, tuple[Reason, str]]:
    """Return the reason and detail, by row, for each vector that is zero, not finite or byte-swapped.

    Args:
        vectors: [row_count, dimension].
        is_unused: [row_count]. Rows to skip.
        unverified_rows: The rows that were read in `byte_order` only because the settings say so.
        byte_order: `little` or `big`.
    """
    is_abnormal = ~_has_normal_norm(vectors)
    is_suspect = is_abnormal | _has_many_tiny_values(vectors.view(np.uint32)) if unverified_rows else is_abnormal
    rows = np.flatnonzero(is_suspect & ~is_unused)
    if not len(rows):
        return {}
    errors = {
        int(rows[index]): (_REASONS[error], f"the embedding {error}")
        for index, error in find_vector_errors(vectors[rows]).items()
    }
    swapped = vectors[rows].byteswap()
    is_swapped = _has_normal_norm(swapped) & (is_abnormal[rows] | ~_has_many_tiny_values(swapped.view(np.uint32)))
    other_order = "big" if byte_order == "little" else "little"
    detail = f"the values are plausible only as {other_order}-endian float32; set input.byte_order to {other_order}"
    swapped_rows = rows[is_swapped & np.isin(rows, unverified_rows)]
    return errors | dict.fromkeys(swapped_rows.tolist(), (Reason.WRONG_BYTE_ORDER, detail))


def _has_normal_norm(vectors: Floats) -> Mask:
    squared_norms = np.vecdot(vectors, vectors)
    return (squared_norms > _MIN_SQUARED_NORM) & (squared_norms < _MAX_SQUARED_NORM)


@njit(cache=True, nogil=True)
def _has_many_tiny_values(bits: NDArray[np.uint32]) -> Mask:
    """Whether at least 2, and over an eighth, of each row's nonzero float32 values are below 1e-15."""
    result = np.empty(len(bits), np.bool_)
    for row_index in range(len(bits)):
        row = bits[row_index]
        zero_count = np.int32(0)
        small_count = np.int32(0)
        for index in range(len(row)):
            magnitude = np.int32(row[index] & 0x7FFFFFFF)
            zero_count = np.int32(zero_count + (magnitude == np.int32(0)))
            small_count = np.int32(small_count + (magnitude < np.int32(_TINY_BITS)))
        tiny_count = int(small_count - zero_count)
        result[row_index] = tiny_count > 1 and 8 * tiny_count > len(row) - zero_count
    return result


def _get_elements(value: Any) -> list[Any] | None:
    """Return a vector's elements without their wrappers, or None if `value` has no known layout."""
    if fields := get_fields(value):
        # BigQuery wraps a list as `list.element`. Type 1 is Spark's dense vector.
        if fields.names == {"list"}:
            return _get_elements(fields.get("list"))
        if fields.get("type") == 1 and "values" in fields.names:
            return _get_elements(fields.get("values"))
        return _get_indexed_elements(fields)
    if not isinstance(value, LIST_TYPES):
        return None
    elements: list[Any] = value if isinstance(value, list) else value.as_list()
    # A model's output for a batch of one.
    if len(elements) == 1 and isinstance(elements[0], list):
        return _get_elements(elements[0])
    if elements and (first := get_fields(elements[0])) and first.names in ({"element"}, {"item"}):
        return [wrapper and wrapper.get(*first.names) for wrapper in map(get_fields, elements)]
    return elements


def _get_indexed_elements(fields: Fields) -> list[Any] | None:
    """Return the values of `{"0": …, "1": …}` or `{"dim_1": …}` in index order, if the indexes are consecutive."""
    matches = list(filter(None, map(_INDEXED_NAME.fullmatch, fields.names)))
    if len(matches) != len(fields.names) or len({match[1] for match in matches}) != 1:
        return None
    names = {int(match[2]): match[0] for match in matches}
    if max(names) - min(names) + 1 != len(names) or len(names) != len(matches):
        return None
    # simdjson looks up a field in linear time.
    values = dict(fields.values.items())
    return [values[names[index]] for index in sorted(names)]


def _make_error(detail: str) -> InvalidEvent:
    return InvalidEvent(Reason.INVALID_EMBEDDING, detail)
