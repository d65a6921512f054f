"""Format detection by magic bytes, transparent gzip, and a buffer that spills to disk."""

import io
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput

FileFormat = Literal["npy", "npz", "parquet", "arrow", "json", "text"]

# Several times the text size of a vector of the maximum dimension at full precision.
MAX_ROW_BYTES = 4 << 20
SPILL_THRESHOLD_BYTES = 256 << 20
BOM = b"\xef\xbb\xbf"

_SIGNATURES: dict[bytes, FileFormat] = {
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "npz",
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
}
_JSON_START = re.compile(rb'[\s\[]*(\{\s*"|\[\s*[-+.\de]+,)')
_CONVERSION_HINT = "which is not read; save it as .npy or Parquet"
# Magic bytes, as a regular expression -> error message.
_UNSUPPORTED_FORMATS = {
    rb"\x80[\x02-\x05]": "pickles are never loaded, as they can run code; save .npy or Parquet instead",
    rb"PK\x03\x04.{26}[^\0]*?data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF": (
        "it is a PyTorch file, which is a pickle and is never loaded; save the tensor with numpy.save"
    ),
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data; run `git lfs pull`",
    rb'.{4}\0{4}\{\s*"': f"it is a safetensors file, {_CONVERSION_HINT}",
    rb"(.{512})?\x89HDF\r\n": f"it is an HDF5 file, {_CONVERSION_HINT}",
    rb"Obj\x01": f"it is an Avro file, {_CONVERSION_HINT}",
    rb"ORC[\0-\x08\x11]": f"it is an ORC file, {_CONVERSION_HINT}",
    rb"FEA1\0": f"it is a Feather file of version 1, {_CONVERSION_HINT}",
    rb"SQLite format 3\0": f"it is an SQLite database, {_CONVERSION_HINT}",
    rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/)": (
        "it is an Excel workbook, which is not read; save it as CSV"
    ),
    rb"\x28\xb5\x2f\xfd": "it is compressed with zstd; decompress it, or use gzip",
    rb"BZh\d1AY&SY": "it is compressed with bzip2; decompress it, or use gzip",
    rb"\xfd7zXZ": "it is compressed with xz; decompress it, or use gzip",
    rb".{257}ustar[\0 ]": "it is a tar archive; extract it",
}


def is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_bytes(path: Path) -> IO[bytes]:
    # Arrow releases the GIL while it decompresses, so a read-ahead thread runs in parallel.
    return io.BufferedReader(pa.input_stream(path, "gzip")) if is_gzip(path) else path.open("rb")


def map_file(path: Path) -> Matrix:
    """Return the file's bytes as uint8: memory-mapped or, if it is gzipped, decompressed."""
    return spool_file(open_bytes(path)) if is_gzip(path) else np.memmap(path, np.uint8, "r")


def spool_file(file: IO[bytes]) -> Matrix:
    buffer = SpillBuffer(np.dtype(np.uint8))
    with file:
        while block := file.read(1 << 18):
            buffer.append(np.frombuffer(block, np.uint8))
    return buffer.to_array()


def open_text(path: Path) -> IO[str]:
    """Open as UTF-8. Lines end at LF, CRLF or CR, and keep their ending."""
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="")


def iter_lines(path: Path) -> Iterator[str]:
    """Yield each line with its terminator. Raise InvalidInput for one longer than `MAX_ROW_BYTES`."""
    with open_text(path) as file:
        while line := file.readline(MAX_ROW_BYTES + 1):
            if len(line) > MAX_ROW_BYTES:
                raise InvalidInput(f"a line is longer than the limit of {MAX_ROW_BYTES:,} bytes")
            yield line


def detect_format(path: Path) -> FileFormat:
    if path.is_dir():
        return "parquet"
    if path.exists() and not path.is_file():
        raise InvalidInput("a pipe or device cannot be read twice; save it to a file first")
    with open_bytes(path) as file:
        prefix = file.read(1024)
    if not prefix:
        raise InvalidInput("the file is empty")
    # In reverse order, because the length prefix of a safetensors file can look like a pickle header.
    for pattern, message in reversed(_UNSUPPORTED_FORMATS.items()):
        if re.match(pattern, prefix, re.DOTALL):
            raise InvalidInput(message)
    for signature, file_format in _SIGNATURES.items():
        if prefix.startswith(signature):
            return file_format
    has_json_suffix = {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:]))
    return "json" if has_json_suffix or _JSON_START.match(prefix.removeprefix(BOM)) else "text"


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and parse errors to a one-line InvalidInput that starts with `path`."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except UnicodeError:
        raise InvalidInput(f"{path}: not UTF-8 text; save it as UTF-8, .npy or Parquet") from None
    except (OSError, EOFError, zlib.error, BadZipFile, NotImplementedError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InvalidInput(f"{path}: cannot be read: {cause}") from None


class SpillBuffer:
    """An append-only array that moves from memory to a temporary file above `SPILL_THRESHOLD_BYTES`."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        # Untouched pages are not resident, and preallocation avoids a final copy.
        self._memory = np.empty(SPILL_THRESHOLD_BYTES // dtype.itemsize, dtype)
        self._file: IO[bytes] | None = None
        self._size = 0

    def append(self, values: Matrix) -> None:
        end = self._size + values.size
        if end <= len(self._memory):
            self._memory[self._size : end] = values.ravel()
        else:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    self._memory[: self._size].tofile(self._file)
                    self._memory = self._memory[:0].copy()
                values.tofile(self._file)
            except OSError as error:
                raise InvalidInput(
                    f"cannot write a temporary file in {tempfile.gettempdir()} ({error}); set TMPDIR"
                ) from None
        self._size = end

    def to_array(self) -> Matrix:
        """Return all values as a flat array. The temporary file is unlinked, and is freed with the array."""
        if self._file is None:
            return self._memory[: self._size]
        with self._file:
            return np.memmap(self._file, self._memory.dtype, "r", shape=(self._size,))
