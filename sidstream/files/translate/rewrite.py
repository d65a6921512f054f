"""Rewriting a file of histories with another version's SIDs."""

import gzip
import io
import json
from collections.abc import Callable
from pathlib import Path

from sidstream.errors import InvalidInput
from sidstream.files.atomic import replace_atomically
from sidstream.files.read.source import detect_format, open_bytes, wrap_read_errors
from sidstream.files.translate.delimited import translate_delimited, translate_lines
from sidstream.files.translate.fields import FieldTranslator
from sidstream.files.translate.json_file import translate_json
from sidstream.files.translate.parquet import translate_parquet
from sidstream.serde.sid import format_sid


def rewrite_histories(
    path: Path, output: Path, fields: FieldTranslator, log_callback: Callable[[str], None]
) -> Path | None:
    """Translate the file at `path` into `output`, which is replaced atomically.

    Returns:
        The file that lists the fallback and missing SIDs, or None if there are none.

    Raises:
        InvalidInput: if the file cannot be parsed, or some of its SIDs would stay in the old version.
    """
    if output.exists() and output.samefile(path):
        raise InvalidInput("name another output: a file that is translated twice holds other items' SIDs")
    listing_path = output.with_name(f"{output.name}.stand-ins.json")
    with replace_atomically(output) as temporary_path, wrap_read_errors(path):
        _translate_file(path, temporary_path, fields, compress=output.suffix == ".gz")
        for note in fields.check_complete():
            log_callback(f"{path}: {note}")
        fallback_sids = {format_sid(old): format_sid(new) for old, new in fields.translator.fallback_sids.items()}
        if entries := fallback_sids | dict.fromkeys(map(format_sid, fields.translator.missing_sids)):
            with replace_atomically(listing_path) as temporary_listing:
                temporary_listing.write_text(json.dumps(entries, indent=0, sort_keys=True) + "\n")
            return listing_path
        listing_path.unlink(missing_ok=True)
        return None


def _translate_file(path: Path, output: Path, fields: FieldTranslator, compress: bool) -> None:
    file_format = detect_format(path)
    if file_format == "parquet":
        translate_parquet(path, output, fields)
        return
    if file_format not in ("text", "json"):
        raise InvalidInput("histories must be Parquet, JSON, JSON Lines, CSV, TSV or plain text")
    is_table = not {".csv", ".tsv"}.isdisjoint(map(str.lower, path.suffixes[-2:]))
    with open_bytes(path) as source, gzip.open(output, "wb", 1) if compress else output.open("wb") as target:
        if file_format == "json" and not is_table:
            translate_json(source, target, fields)  # type: ignore[arg-type]
            return
        with (
            io.TextIOWrapper(source, "utf-8", newline="") as source_text,
            io.TextIOWrapper(target, "utf-8", newline="") as target_text,
        ):
            has_columns = is_table or {*fields.field_patterns, *fields.ignore_patterns} - {"*"}
            (translate_delimited if has_columns else translate_lines)(source_text, target_text, fields)
