"""Translation of JSON Lines, or of one JSON document."""

from itertools import chain
from typing import IO, Any

import msgspec

from sidstream.errors import InvalidInput
from sidstream.files.read.source import BOM
from sidstream.files.translate.fields import FieldTranslator

_BATCH_BYTES = 8 << 20
# Fractions stay as their text, so that no digit of another field changes.
_DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)
_ENCODER = msgspec.json.Encoder()
_PARSE_ERRORS = (msgspec.DecodeError, RecursionError)


def translate_json(source: IO[bytes], target: IO[bytes], fields: FieldTranslator) -> None:
    """Keep every other value and the order of keys. Whitespace and string escapes are normalized."""
    lines = [source.readline().removeprefix(BOM), *source.readlines(_BATCH_BYTES)]
    first_line = next(filter(bytes.strip, lines), b"")
    try:
        first_record = _DECODER.decode(first_line)
    except _PARSE_ERRORS:
        document = _decode_json(b"".join(chain(lines, source)), "the file")
        (translated,) = fields.translate_values([document], "")
        target.write(msgspec.json.format(_ENCODER.encode(translated), indent=2) + b"\n")
        return

    has_spaces = first_line.count(b" ") > _ENCODER.encode(first_record).count(b" ")
    line_number = 1
    while lines:
        try:
            records = list(map(_DECODER.decode, lines))
        except _PARSE_ERRORS:
            numbered_lines = enumerate(lines, line_number)
            records = [_decode_json(line, f"line {index}") for index, line in numbered_lines if line.strip()]
        records = fields.translate_values(records, "")
        if has_spaces:
            target.writelines(msgspec.json.format(_ENCODER.encode(record), indent=0) + b"\n" for record in records)
        else:
            target.write(_ENCODER.encode_lines(records))
        line_number += len(lines)
        lines = source.readlines(_BATCH_BYTES)


def _decode_json(data: bytes, location: str) -> Any:
    try:
        return _DECODER.decode(data)
    except _PARSE_ERRORS as error:
        raise InvalidInput(f"{location} is not valid JSON: {error}") from None
