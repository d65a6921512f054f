"""JSON as a `Table` of strings: JSON Lines, one list of records, or one object keyed by item id."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa

from sidstream.errors import InvalidInput
from sidstream.files.read.columns import find_id_candidates, is_vector_name
from sidstream.files.read.source import BOM, MAX_ROW_BYTES, open_bytes
from sidstream.files.read.table import SAMPLE_ROWS
from sidstream.files.read_ahead import ReadAhead
from sidstream.limits import MAX_JSON_DEPTH
from sidstream.serde.ids import check_unique_ids
from sidstream.serde.row_errors import quote_value

_BLOCK_BYTES = 1 << 20
# Values stay raw, so that numeric ids keep their exact text and vectors go to a faster parser.
_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw])
_NESTED = re.compile(rb"\[?\s*\{")
_ELEMENT = re.compile(rb'\{\s*"(?:element|item)"\s*:\s*([^{}\[\],]*?)\s*\}')


def _parse_members(text: bytes, location: str) -> Any:
    """Parse one level of an object or list, leaving its values as raw JSON. `location` prefixes errors."""
    with suppress(msgspec.DecodeError, RecursionError):
        return _DECODER.decode(text)
    try:
        # Python writes a missing value as NaN, which is invalid JSON but accepted by the json module.
        value = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error) if location.startswith("line") else error
        raise InvalidInput(f"{location} is not valid JSON: {cause}") from None
    if isinstance(value, dict):
        return {key: json.dumps(cell).encode() for key, cell in value.items()}
    return [json.dumps(cell).encode() for cell in value]


def _decode_cell(raw: Any) -> str | None:
    text = str(raw, "utf-8")
    return msgspec.json.decode(text) if text[0] == '"' else None if text in ("null", "NaN") else text


def _parse_record(entry: bytes, location: str) -> dict[str, Any]:
    """A bare list is a vector, and a bare string or number an id."""
    if entry[:1] == b"{":
        return _parse_members(entry, location)
    return {"embedding": entry} if entry[:1] == b"[" else {"id": _parse_members(b"[%b]" % entry, location)[0]}


def _iter_leaf_fields(name: str, raw: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Flatten nested objects into columns named like `response.body.embedding`."""
    if depth == MAX_JSON_DEPTH or not _NESTED.match(raw):
        yield name, raw
        return
    members = _parse_members(bytes(raw), quote_value(name))
    if isinstance(members, dict):
        # BigQuery wraps a list as `list.element`.
        for key, value in members.items():
            yield from _iter_leaf_fields(name if list(members) == ["list"] else f"{name}.{key}", value, depth + 1)
    elif _ELEMENT.match(members[0]):
        yield name, _ELEMENT.sub(rb"\1", bytes(raw))
    elif len(members) == 1:
        # Embedding APIs wrap the result in a list of length 1.
        yield from _iter_leaf_fields(name, members[0], depth + 1)
    else:
        yield name, raw


def _iter_blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield blocks of about `_BLOCK_BYTES` that end at a line boundary."""
    while block := file.read(_BLOCK_BYTES):
        if len(remainder := file.readline(MAX_ROW_BYTES + 1)) > MAX_ROW_BYTES:
            raise InvalidInput(f"a line is longer than the limit of {MAX_ROW_BYTES:,} bytes")
        yield block + remainder


def _read_document(path: Path) -> list[dict[str, Any]] | None:
    """Return the records of a file that is one list or object, or None for JSON Lines."""
    with open_bytes(path) as file:
        prefix = (file.read(4096) + file.readline(MAX_ROW_BYTES) + file.read(4096)).removeprefix(BOM).lstrip()
        first_line, _, remainder = prefix.partition(b"\n")
        with suppress(InvalidInput):
            if prefix[:1] not in (b"[", b"{") or (remainder.strip() and _parse_members(first_line, "") is not None):
                return None
        members = _parse_members(document := prefix + file.read(), "it")
    if isinstance(members, list):
        return [_parse_record(bytes(raw), f"row {row}") for row, raw in enumerate(members)]
    has_id = any(bytes(members[key])[0] not in b"[{" for key in find_id_candidates(list(members)[:SAMPLE_ROWS]))
    if has_id or (len(members) == 1 and is_vector_name(*members)):
        return [members]
    # Decoding to a dict drops duplicate keys.
    check_unique_ids([key for key, _ in json.loads(document, object_pairs_hook=list, parse_float=len)])
    return [
        (_parse_members(bytes(raw), key) if memoryview(raw)[0] in b"{" else {"value": raw})
        | {"key": json.dumps(key).encode()}
        for key, raw in members.items()
    ]


class JsonTable:
    """Each key of a record is a column. The keys of a file keyed by item id are the column `key`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._document_records = _read_document(path)
        self.sample: dict[str, list[Any]] = {}
        self._raw_columns: list[str] = []
        first_records = islice(self._iter_records(), SAMPLE_ROWS)
        self._nested_keys = {key for _, record in first_records for key, raw in record.items() if _NESTED.match(raw)}
        for _, record in islice(self._iter_flat_records(), SAMPLE_ROWS):
            for key, raw in record.items():
                self.sample.setdefault(key, []).extend(filter(None, [_decode_cell(raw)]))

    def set_raw_columns(self, columns: Iterable[str]) -> None:
        """Add the JSON text of `columns` to every batch, under `get_raw_name`. It is null only for an absent key."""
        self._raw_columns = list(columns)
        self._nested_keys |= {name.partition(".")[0] for name in self._raw_columns if "." in name}

    @staticmethod
    def get_raw_name(column: str) -> str:
        return f"\0{column}"

    def _iter_flat_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for location, record in self._iter_records():
            if nested_keys := self._nested_keys and [key for key in record if key in self._nested_keys]:
                flat_fields = {key: raw for key, raw in record.items() if key not in self._nested_keys}
                record = dict(leaf for key in nested_keys for leaf in _iter_leaf_fields(key, record[key])) | flat_fields
            yield location, record

    def _iter_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the location and the fields of each non-blank record."""
        if self._document_records is not None:
            yield from ((f"row {row}", record) for row, record in enumerate(self._document_records))
            return
        with open_bytes(self._path) as file, ReadAhead(_iter_blocks(file), 2) as blocks:
            for line_number, line in enumerate(chain.from_iterable(map(io.BytesIO, blocks)), 1):
                if entry := line.removeprefix(BOM).strip():
                    yield (location := f"line {line_number}"), _parse_record(entry, location)

    def iter_batches(self, columns: Sequence[str], id_column: str | None = None) -> Iterator[pa.RecordBatch]:
        row_bytes = 64 + sum(len(cell) for cells in self.sample.values() for cell in cells[:1])
        records = self._iter_flat_records()
        while chunk := list(islice(records, 1 + _BLOCK_BYTES // row_bytes)):
            for location, record in chunk if id_column else ():
                if memoryview(record.get(id_column or "", b"null"))[0] in b"[{tf":
                    raise InvalidInput(f"{location} has an id that is neither text nor a number")
            texts = {name: [_decode_cell(record.get(name, b"null")) for _, record in chunk] for name in columns}
            for name in self._raw_columns:
                raw_cells = [record.get(name) for _, record in chunk]
                texts[self.get_raw_name(name)] = [None if raw is None else str(raw, "utf-8") for raw in raw_cells]
            yield pa.record_batch({name: pa.array(cells, pa.string()) for name, cells in texts.items()})

    def locate_rows(self, rows: Sequence[int]) -> list[str]:
        return [
            location for row, (location, _) in enumerate(islice(self._iter_flat_records(), rows[-1] + 1)) if row in rows
        ]
