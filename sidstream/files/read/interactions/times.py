"""Conversion of a time column to sort keys."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.errors import InvalidInput
from sidstream.files.read.cells import is_number_cell
from sidstream.files.read.interactions.sequences import Times
from sidstream.files.read.table import is_number, is_text
from sidstream.serde.row_errors import RowErrors, quote_value

_NULL_TEXTS = ["", "NA", "N/A", "#N/A", "NULL", "null", "None", "NaN", "nan", "NaT", "\\N"]
_ZONE_SUFFIX = re.compile(r":\d\d([.,]\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$")
_YEAR_FIRST_DATE = re.compile(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)")
_ONE_DIGIT_HOUR = re.compile(r"(^|(?<= ))(?=\d:)")

type _Notation = Literal["number", "time of day", "date", "date with a zone"]

_ARROW_TYPES: dict[_Notation, pa.DataType] = {
    "number": pa.float64(),
    "date": pa.timestamp("ns"),
    "date with a zone": pa.timestamp("ns", "UTC"),
}


class TimeParser:
    """Parses the batches of one column. All text must be in `time_format` or in the first value's notation."""

    def __init__(self, time_format: str | None) -> None:
        self._time_format = time_format
        self._notation: _Notation | None = None

    def parse_column(self, column: pa.Array) -> tuple[Times, RowErrors]:
        """Return float64 sort keys [rows], with NaN for a missing time, and the errors by row index."""
        if pa.types.is_time(column.type) or (self._time_format and is_number(column.type)):
            column = column.cast(pa.string())
        if not is_text(column.type):
            return _convert_to_seconds(column), {}
        texts = pc.utf8_trim_whitespace(column.cast(pa.string()))
        texts = pc.if_else(pc.is_in(texts, pa.array(_NULL_TEXTS)), None, texts)
        if self._notation is None and texts.null_count < len(texts):
            self._notation = _detect_notation(texts.drop_null()[0].as_py())
        if not self._time_format and self._notation in _ARROW_TYPES:
            with suppress(pa.ArrowInvalid):
                return _convert_to_seconds(texts.cast(_ARROW_TYPES[self._notation])), {}

        encoded = texts.dictionary_encode()
        distinct_keys = pa.array(map(self._parse_text, encoded.dictionary.to_pylist()), pa.float64())
        keys = _convert_to_seconds(distinct_keys.take(encoded.indices))
        invalid_rows = np.flatnonzero(np.isnan(keys) & np.asarray(texts.is_valid())).tolist()
        expected = (
            f"does not match --time-format {self._time_format!r}"
            if self._time_format
            else "is not a number or an ISO 8601 time in the notation of the first row "
            "(pass --time-format, such as '%d/%m/%Y %H:%M')"
        )
        return keys, {row: f"has the time {quote_value(texts[row].as_py())}, which {expected}" for row in invalid_rows}

    def _parse_text(self, text: str) -> float:
        """Return NaN if `text` is invalid."""
        with suppress(ValueError, re.PatternError):
            if self._time_format:
                value = datetime.strptime(text, self._time_format)
            elif _detect_notation(text) != self._notation:
                return math.nan
            elif self._notation == "number":
                return float(text)
            elif self._notation == "time of day":
                value = datetime.combine(datetime(1970, 1, 1), time.fromisoformat(_normalize_time(text)))
            else:
                value = datetime.fromisoformat(_normalize_time(text))
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
        return math.nan


def _detect_notation(text: str) -> _Notation:
    if is_number_cell(text):
        return "number"
    if ":" in text[:3]:
        return "time of day"
    return "date with a zone" if _ZONE_SUFFIX.search(text) else "date"


def _normalize_time(text: str) -> str:
    """Rewrite `2026/1/5 9:00 UTC` as ISO 8601."""
    text = _YEAR_FIRST_DATE.sub(lambda match: "{}-{:0>2}-{:0>2}".format(*match.groups()), text)
    return _ONE_DIGIT_HOUR.sub("0", re.sub(r" ?(UTC|GMT)$", "Z", text))


def _convert_to_seconds(column: pa.Array) -> Times:
    """Return numbers unchanged, dates as Unix time, and NaN for null."""
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        values = column.to_numpy(zero_copy_only=False)
        return np.asarray((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if not (is_number(column.type) or pa.types.is_null(column.type)):
        raise InvalidInput(f"times must be numbers or dates, not {column.type}; check --time-column")
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
