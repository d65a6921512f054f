"""Vectors written as text, in a file's cell or a record's field."""

import binascii
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import simdjson

from sidstream.core.arrays import Matrix
from sidstream.serde.row_errors import quote_value

# What Python, NumPy and PyTorch print around a vector's values.
_WRAPPED = re.compile(r"(?s)(?:(?:np\.)?array\(|tensor\()?[\[({]++([^\[\]]*?)(?:\]+(?:[^\[\]]*\))?|[)}])")
_NUMPY_SCALAR = re.compile(r"(?:np|numpy)\.\w+\(([^()]*)\)")
is_base64 = re.compile(r"(?!\d++$)[A-Za-z0-9+/_-]{6,}={0,2}").fullmatch


class InvalidVectorText(ValueError):
    """The message is a predicate, to follow a subject such as "line 3"."""


def parse_floats(texts: Sequence[str]) -> Matrix:
    """Parse numbers as float64. Raises InvalidVectorText for any other text."""
    with suppress(ValueError):
        return np.array(texts, dtype=np.float64)
    values = np.empty(len(texts))
    for index, text in enumerate(texts):
        try:
            values[index] = float(text.replace("\u2212", "-").strip("'\" "))
        except ValueError:
            raise InvalidVectorText(
                f"has {quote_value(text)}, which is not a number" if text else "lacks a value"
            ) from None
    return values


def parse_vector(json_parser: simdjson.Parser, cell: str | None) -> Matrix:
    """Parse a JSON list, what Python, NumPy or PyTorch prints, or base64 of little-endian float32.

    Returns:
        [dimension]. float32 for base64, otherwise float64.

    Raises:
        InvalidVectorText: if `cell` is none of these.
    """
    text = (cell or "").strip()
    # simdjson would flatten nested lists silently.
    if text[:1] == "[" and text[-1] == "]" and text.find("[", 1) < 0:
        with suppress(ValueError, TypeError, RuntimeError):
            if "," in text[:64]:
                return np.frombuffer(json_parser.parse(text).as_buffer(of_type="d"))  # type: ignore[union-attr]
            return np.fromstring(text[1:-1].strip(), sep=" ")
    if is_base64(text[:64]):
        try:
            padded = text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4)
            return np.frombuffer(binascii.a2b_base64(padded, strict_mode=True), "<f4")
        except ValueError:
            raise InvalidVectorText(
                f"has {quote_value(text)}, which is neither numbers nor base64 of float32"
            ) from None
    if "..." in text:
        raise InvalidVectorText("has a vector that was shortened with '...' when printed; save vector.tolist()")
    text = _NUMPY_SCALAR.sub(r"\1", text)
    text = (match[1] if (match := _WRAPPED.fullmatch(text)) else text).strip()
    if "[" in text or "]" in text:
        raise InvalidVectorText("has a vector that is truncated or nested")
    if ";" in text or "|" in text:
        return parse_floats(re.split("[;|]", text.replace(",", ".")))
    return parse_floats(text.removesuffix(",").split("," if "," in text else None))
