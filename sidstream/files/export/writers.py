"""One function per export format. Each writes the paths that `FORMAT_FILES` names for it."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy import torch

from sidstream.files.export.formats import ESCAPED_COLUMN, SID_MARKER_TOKENS
from sidstream.files.export.options import ResolvedOptions
from sidstream.files.export.vllm_gr import write_vllm_gr
from sidstream.files.sid_table import SidTable, write_parquet

# No decoder can emit it, so GRID's prefix check never offers a deleted item.
GRID_MISSING_CODE = -1

# A chunk allocates too few objects to trigger a garbage collection, which is slow in a large process.
_CHUNK_ROWS = 200
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def _iter_chunks(table: SidTable) -> Iterator[Iterator[tuple[str, list[int]]]]:
    for start in range(0, len(table.item_ids), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        yield zip(table.item_ids[rows], table.sids[rows].tolist(), strict=True)


def _write_jsonl(table: SidTable, _: ResolvedOptions, path: Path) -> None:
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for chunk in _iter_chunks(table):
            file.write(encoder.encode_lines({"item_id": item_id, "sid": sid} for item_id, sid in chunk))


def _write_csv(table: SidTable, _: ResolvedOptions, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(f"item_id,sid,{ESCAPED_COLUMN}\n")
        # Every id is quoted, so that no spreadsheet splits it at a semicolon and finds a formula there.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        for chunk in _iter_chunks(table):
            for item_id, sid in chunk:
                is_escaped = int(bool(_FORMULA.match(item_id)))
                # A list, because a spreadsheet reads 12-7-20 as a date.
                writer.writerow(("'" * is_escaped + item_id, str(sid), is_escaped))


def _write_index_json(table: SidTable, options: ResolvedOptions, index_path: Path, tokens_path: Path) -> None:
    tokens = options.tokens
    # ASCII only: its consumers open it in whatever encoding their locale has.
    with index_path.open("w", encoding="ascii") as file:
        file.write("{")
        for chunk_index, chunk in enumerate(_iter_chunks(table)):
            entries = {item_id: list(map(list.__getitem__, tokens, sid, strict=False)) for item_id, sid in chunk}
            file.write(", " * (chunk_index > 0) + json.dumps(entries)[1:-1])
        file.write("}\n")
    _write_tokens(options, tokens_path)


def _write_tokens(options: ResolvedOptions, path: Path) -> None:
    """Write every token, in the order in which to add them to a tokenizer."""
    tokens = [token for level_tokens in options.tokens for token in level_tokens]
    # FlashRec expects the markers right after the last code. LC-Rec and its descendants sort their tokens as text.
    tokens = [*tokens, *SID_MARKER_TOKENS] if options.is_numeric_order else sorted(tokens)
    path.write_text(json.dumps(tokens) + "\n")


def _write_grid(table: SidTable, _: ResolvedOptions, tensor_path: Path, rows_path: Path) -> None:
    rows = np.arange(len(table.item_ids)) if table.rows is None else table.rows
    row_count = max(table.row_count or 0, int(rows.max()) + 1 if len(rows) else 0)
    matrix = np.full((table.sids.shape[1], row_count), GRID_MISSING_CODE, np.int64)
    matrix[:, rows] = table.sids.T
    torch.save(torch.from_numpy(matrix), tensor_path)
    columns = {"item_id": pa.array(table.item_ids, pa.string()), "row": pa.array(rows, pa.int64())}
    pq.write_table(pa.table(columns), rows_path)


def _write_static(table: SidTable, _: ResolvedOptions, sids_path: Path, ids_path: Path) -> None:
    # NumPy uses radix sort for 16-bit keys, which is several times faster, and every code fits in uint16.
    order = np.lexsort(table.sids.T[::-1].astype(np.uint16))
    np.save(sids_path, np.ascontiguousarray(table.sids[order], np.int32))
    ids_path.write_bytes(msgspec.json.encode([table.item_ids[row] for row in order.tolist()]) + b"\n")


def _write_flashrec(table: SidTable, options: ResolvedOptions, catalog_path: Path, tokens_path: Path) -> None:
    catalog: dict[str, list[str]] = {}
    for chunk in _iter_chunks(table):
        for item_id, (first, second, third) in chunk:
            catalog.setdefault(f"{first},{second},{third}", []).append(item_id)
    catalog_path.write_bytes(msgspec.json.encode(catalog) + b"\n")
    _write_tokens(options, tokens_path)


def _write_nvidia_sid_gr(table: SidTable, options: ResolvedOptions, path: Path) -> None:
    encoder = msgspec.json.Encoder()
    token_table = replace(table, sids=options.convert_to_token_ids(table.sids).astype(np.int32))
    with path.open("wb") as file:
        for chunk in _iter_chunks(token_table):
            file.write(encoder.encode_lines({"item_id": item_id, "token_ids": ids} for item_id, ids in chunk))


WRITERS: dict[str, Callable[..., None]] = {
    "parquet": lambda table, _, path: write_parquet(table, path),
    "jsonl": _write_jsonl,
    "csv": _write_csv,
    "index-json": _write_index_json,
    "grid": _write_grid,
    "static": _write_static,
    "flashrec": _write_flashrec,
    "vllm-gr": write_vllm_gr,
    "nvidia-sid-gr": _write_nvidia_sid_gr,
}
