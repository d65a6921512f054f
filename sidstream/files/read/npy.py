"""NumPy's .npy and .npz files. Only the header and plain values are read, so nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from sidstream.core.arrays import Matrix
from sidstream.errors import InvalidInput
from sidstream.files.read.columns import (
    find_column,
    find_id_candidates,
    find_item_id_names,
    is_vector_name,
    select_candidate,
    select_id_column,
)
from sidstream.files.read.source import map_file, spool_file


def _read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return read_header(file)
    except ValueError, SyntaxError, tokenize.TokenError:
        raise InvalidInput("the array's header is corrupt") from None


def parse_npy(data: Matrix) -> Matrix:
    """Return a zero-copy view of the array in `data`, the uint8 contents of a .npy file."""
    shape, is_fortran_order, dtype = _read_header(file := pa.BufferReader(data))
    if dtype.hasobject:
        raise InvalidInput(
            "holds pickled Python objects, which are never loaded; save numpy.stack(vectors) or ids.astype(str)"
        )
    trailing_bytes = len(data) - file.tell() - math.prod(shape) * dtype.itemsize
    if trailing_bytes < 0 or not dtype.itemsize or min(shape, default=0) < 0:
        raise InvalidInput(f"the file is truncated or corrupt: expected an array of shape {shape}")
    if trailing_bytes:
        raise InvalidInput(f"{trailing_bytes:,} bytes follow the array; save all rows in one numpy.save call")
    return data[file.tell() :].view(dtype).reshape(shape, order="F" if is_fortran_order else "C")


class NpzArchive:
    """A .npz file. Its arrays are selected by name, like the columns of a table."""

    def __init__(self, path: Path) -> None:
        self._data = map_file(path)
        self._zip = zipfile.ZipFile(pa.BufferReader(self._data))
        members = [name for name in self._zip.namelist() if name.endswith(".npy")]
        if not members:
            raise InvalidInput("a zip archive with no NumPy arrays; extract it")
        self._shapes = {name.removesuffix(".npy"): _read_header(self._zip.open(name))[0] for name in members}
        self._matrix_names = [name for name, shape in self._shapes.items() if shape[1:] not in ((), (1,))]

    def select_vector_array(self, requested_name: str | None) -> str:
        names = list(self._shapes)
        matrix_names = self._matrix_names
        vector_names = list(filter(is_vector_name, matrix_names))
        # A name such as `embedding` takes precedence only over narrower matrices.
        width = max((self._shapes[name][1] for name in vector_names), default=0)
        candidates = [name for name in matrix_names if name in vector_names or self._shapes[name][1] > width]
        return find_column(
            requested_name or select_candidate("vectors", "choose with --embedding-column", names, candidates, names),
            names,
        )

    def select_id_array(self, requested_name: str | None, vector_name: str) -> str | None:
        other_names = [name for name, shape in self._shapes.items() if name != vector_name and shape]
        leading_shape = self._shapes[vector_name][:1]
        parallel_names = [
            name for name in other_names if name not in self._matrix_names and self._shapes[name][:1] == leading_shape
        ]
        if requested_name:
            return find_column(requested_name, other_names)
        names = find_item_id_names(other_names) or parallel_names or find_id_candidates(other_names)
        return select_id_column(names, "choose with --id-column, or give --ids")

    def __getitem__(self, name: str) -> Matrix:
        member = self._zip.getinfo(f"{name}.npy")
        if member.compress_type != zipfile.ZIP_STORED:
            return parse_npy(spool_file(self._zip.open(member)))
        # A member's 30-byte header ends with the lengths of the two fields between it and the contents.
        start = member.header_offset + 30
        start += int(self._data[start - 4 : start].view("<u2").sum())
        member_data = self._data[start : start + member.file_size]
        if zlib.crc32(member_data.data) != member.CRC:
            raise InvalidInput(f"array {name!r} is corrupt: its CRC does not match")
        return parse_npy(member_data)
