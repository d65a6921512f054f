"""A SIMD parser of JSON number lists, which takes half the time of simdjson's buffer for a 384-value record.

It fails on any number that it might round differently from Python. Every read is checked against the text's end.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from sidstream.core.arrays import Floats
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.llvm import INT32, emit_load, trailing_zeros

Bytes = NDArray[np.uint8]

# Nothing here allocates, and reference counting would take most of the time.
_inline = njit(cache=True, nogil=True, _nrt=False, forceinline=True)

_CLOSE, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _E = b"],-+.0e"
_SPACE_BITS = sum(1 << space for space in b" \t\n\r")
_MAX_DIGITS = 40
_MAX_POWER = 80
_WINDOW_BYTES = 32
_POWERS = np.array([float(f"1e{power}") for power in range(-_MAX_POWER, _MAX_POWER + 1)])
_EACH_BYTE = 0x0101010101010101


@njit(cache=True, nogil=True, _nrt=False)
def parse_float_list(text: Bytes, cursor: int, vector: Floats) -> int:
    """Parse `len(vector)` numbers from `cursor` into `vector`. Return the offset of the closing bracket, or 0."""
    for i in range(len(vector)):
        value, cursor = _parse_number(text, skip_whitespace(text, cursor))
        if not cursor:
            return 0
        vector[i] = value
        cursor = skip_whitespace(text, cursor)
        if get_byte(text, cursor) != (_COMMA if i + 1 < len(vector) else _CLOSE):
            return 0
        cursor += 1
    return cursor - 1


@_inline
def _parse_number(text: Bytes, cursor: int) -> tuple[float, int]:
    """Return a JSON number and its end offset, which is 0 unless the value is sure to round to the right float32."""
    is_negative = get_byte(text, cursor) == _MINUS
    start = cursor + is_negative
    value, cursor = _parse_fraction(text, cursor, start)
    if cursor:
        # The sign is random, so a branch on it would be slow.
        return value * (1 - 2 * is_negative), cursor
    value, cursor = (0.0, start + 1) if get_byte(text, start) == _ZERO else _parse_digits(text, start, 0.0)
    integer_end = cursor
    power = 0
    if integer_end == start:
        return 0.0, 0
    if get_byte(text, cursor) == _POINT:
        value, cursor = _parse_digits(text, cursor + 1, value)
        power = integer_end + 1 - cursor
        if not power:
            return 0.0, 0
    if get_byte(text, cursor) | 0x20 == _E:
        sign = get_byte(text, cursor + 1)
        exponent_start = cursor + (2 if sign in (_MINUS, _PLUS) else 1)
        exponent, cursor = _parse_digits(text, exponent_start, 0.0)
        if cursor == exponent_start or exponent > _MAX_POWER:
            return 0.0, 0
        power += -int(exponent) if sign == _MINUS else int(exponent)
    if cursor - start > _MAX_DIGITS or abs(power) > _MAX_POWER:
        return 0.0, 0
    value *= _POWERS[power + _MAX_POWER]
    if _is_near_halfway(value, 32) or value > 1e38 or 0 < value < 1e-37:
        return 0.0, 0
    # The integer -0 is plain 0.
    return value * (1 - 2 * (is_negative & ((value > 0) | (cursor > integer_end)))), cursor


@_inline
def _parse_fraction(text: Bytes, cursor: int, start: int) -> tuple[float, int]:
    """The fast path for nearly all values: "0." and digits from `start`, which is after any sign."""
    if cursor + _WINDOW_BYTES > len(text) or _get_word(text, start) & 0xFFFF != _POINT << 8 | _ZERO:
        return 0.0, 0
    first_sixteen, length = _load_fraction_digits(np.intp(text.ctypes.data) + cursor, start + 2 - cursor)
    value = first_sixteen * 1e-16
    end = cursor + length
    # From 0.0001 up, the dropped digits amount to fewer than 16,384 float64 ULPs.
    if value < 1e-4 or _is_near_halfway(value, 16_384) or length == _WINDOW_BYTES or get_byte(text, end) | 0x20 == _E:
        return 0.0, 0
    return value, end


@_inline
def _is_near_halfway(value: float, ulps: int) -> bool:
    """Return whether `value` is within `ulps` float64 ULPs of the midpoint of two float32 values."""
    return bool((np.float64(value).view(np.int64) - (1 << 28) + ulps) & ((1 << 29) - 1) < 2 * ulps)


@intrinsic
def _load_fraction_digits(_: Any, address: Any, skipped: Any) -> Any:
    """Return the digits after the first `skipped` bytes, truncated or padded to 16, and the number's byte length."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def make_vector(bits: int, values: Any) -> Any:
            return ir.VectorType(ir.IntType(bits), len(values))(list(values))

        def load_digits(address: Any, count: int) -> Any:
            zeros = make_vector(8, [_ZERO] * count)
            return builder.sub(emit_load(builder, address, zeros.type), zeros)

        address, skipped = arguments
        nines = make_vector(8, [9] * _WINDOW_BYTES)
        non_digits = builder.bitcast(builder.icmp_unsigned(">", load_digits(address, _WINDOW_BYTES), nines), INT32)
        # The next number waits for this length, so it is found without waiting for the sign.
        length = builder.cttz(builder.and_(non_digits, INT32(~0b111)), cgutils.false_bit)
        non_digits = builder.lshr(non_digits, builder.trunc(skipped, INT32))
        # A bit for each position before the first that has no digit.
        leading = builder.and_(builder.sub(non_digits, INT32(1)), builder.not_(non_digits))
        digit_mask = builder.bitcast(builder.trunc(leading, ir.IntType(16)), make_vector(1, [0] * 16).type)
        digits = builder.select(digit_mask, load_digits(builder.add(address, skipped), 16), make_vector(8, [0] * 16))
        # Adjacent digits combine into pairs, then fours, then eights. The earlier digits are a lane's lower half.
        for bits, factor in ((16, 10), (32, 100), (64, 10_000)):
            half = bits // 2
            count = 128 // bits
            digits = builder.bitcast(digits, make_vector(bits, [0] * count).type)
            earlier = builder.and_(digits, make_vector(bits, [(1 << half) - 1] * count))
            later = builder.lshr(digits, make_vector(bits, [half] * count))
            digits = builder.add(builder.mul(earlier, make_vector(bits, [factor] * count)), later)
        high, low = (builder.extract_element(digits, INT32(lane)) for lane in range(2))
        number = builder.add(builder.mul(high, high.type(10**8)), low)
        return context.make_tuple(builder, signature.return_type, [number, builder.zext(length, high.type)])

    return types.UniTuple(types.int64, 2)(types.intp, types.intp), generate


@_inline
def _parse_digits(text: Bytes, cursor: int, value: float) -> tuple[float, int]:
    """Append decimal digits to `value`, up to eight at a time."""
    while True:
        word = _get_word(text, cursor) ^ (_ZERO * _EACH_BYTE)
        # Only a digit is now below 10, so only in a digit's byte are the top four bits clear after adding 6.
        non_digits = (word | ((word & 0x0F * _EACH_BYTE) + 6 * _EACH_BYTE)) & ~(0x0F * _EACH_BYTE)
        if non_digits:
            count = trailing_zeros(non_digits) >> 3
            last = word << (63 - 8 * count) << 1
            return value * _POWERS[_MAX_POWER + count] + _combine_digits(last), cursor + count
        value = value * 1e8 + _combine_digits(word)
        cursor += 8


@_inline
def _combine_digits(word: int) -> int:
    """The first digit is in the lowest byte. Adjacent digits combine into pairs, then fours, then all eight."""
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF
    return (word * 10_000 + (word >> 32)) & 0xFFFFFFFF


@_inline
def skip_whitespace(text: Bytes, cursor: int) -> int:
    while _SPACE_BITS >> min(get_byte(text, cursor), 63) & 1:
        cursor += 1
    return cursor


@_inline
def get_byte(data: Bytes, cursor: int) -> Any:
    """Return the byte, or 0 outside `data`."""
    return np.int64(data[np.uint64(cursor)]) if np.uint64(cursor) < np.uint64(len(data)) else 0


@_inline
def _get_word(data: Bytes, cursor: int) -> Any:
    """Return eight bytes, little-endian."""
    if 0 <= cursor <= len(data) - 8:
        return _load_word(np.intp(data.ctypes.data) + cursor)
    word = 0
    for i in range(8):
        word |= get_byte(data, cursor + i) << 8 * i
    return word


@intrinsic
def _load_word(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_load(builder, arguments[0], ir.IntType(64))

    return types.int64(types.intp), generate
