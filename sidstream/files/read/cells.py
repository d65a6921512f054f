"""Detection of numbers and vectors in table cells."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import simdjson

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.serde.vector_text import InvalidVectorText, is_base64, parse_floats, parse_vector

_NUMBER = re.compile(r"\s*[-+\u2212]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+\u2212]?\d+)?\s*")
_VECTOR_START = re.compile(
    r"(?i)\s*((np\.)?array\(|tensor\()?[\[({]+\s*(np\.|[-+]?\.?\d|nan|-?inf)|[a-z0-9+/_-]{84}|([-+.e\d]+[ ,;|]+){15}"
)


def is_number_cell(cell: Any) -> bool:
    return bool(_NUMBER.fullmatch(cell)) if isinstance(cell, str) else hasattr(cell, "as_integer_ratio")


def is_fraction(text: str) -> bool:
    return is_number_cell(text) and not text.strip().lstrip("+-\u2212").isdigit()


def is_vector_cell(cell: Any) -> bool:
    """Return whether `cell` is a list of numbers, or a run of numbers or base64 too long to be accidental."""
    if isinstance(cell, list):
        return any(map(is_number_cell, cell[:8]))
    match = isinstance(cell, str) and _VECTOR_START.match(cell)
    return bool(match and (not match[3] or cell.rstrip().endswith(("]", ")", "}"))))


def parse_first_vector(cells: Sequence[Any]) -> Matrix:
    """Return the first of `cells` that parses as a vector, or an empty array."""
    for cell in cells:
        with suppress(InvalidVectorText):
            if isinstance(cell, list):
                values = parse_floats([str(value).replace(",", ".") for value in cell if is_number_cell(value)])
            else:
                values = parse_vector(simdjson.Parser(), cell)
            if len(values):
                return np.where(np.isfinite(values), values, 0)
    return np.empty(0)


def check_base64(cell: str, vectors: Matrix) -> None:
    """If `cell` is base64, reject `vectors` [rows, dimension] that cannot have been encoded as `<f4`.

    Base64 carries no dtype. Bytes of any other dtype, read as float32, span many orders of magnitude.
    """
    values = np.abs(vectors[:64])
    magnitudes = values[np.isfinite(values) & (values > 0)]
    if not is_base64(cell.strip()[:64]) or len(magnitudes) < 4:
        return
    low_quantile, high_quantile = np.quantile(magnitudes.astype(np.float64), [0.1, 0.9])
    # The low 32 bits of low-precision float64 values are zero. Byte-swapped low-precision values are tiny.
    if (
        high_quantile > 1e4 * low_quantile
        or low_quantile < 1e-30
        or magnitudes.max() > 1e15
        or (len(magnitudes) > 8 and not values[:, ::2].any())
    ):
        raise InvalidInput(
            "its base64 does not look like little-endian float32; if it is float64, float16 or big-endian, "
            "encode vector.astype('<f4') instead, or save lists of numbers"
        )
