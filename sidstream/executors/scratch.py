"""An array as bytes in a scratch file, of which a task reads only the rows that it asks for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sidstream.core.arrays import Matrix
from sidstream.core.build.executor import StoredArray
from sidstream.errors import Unavailable

# Takes an offset and a size in bytes.
type ReadRange = Callable[[int, int], bytes]


@dataclass(frozen=True)
class ScratchArray:
    read: ReadRange
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, write: Callable[[memoryview], ReadRange], source: StoredArray) -> ScratchArray:
        array = np.ascontiguousarray(source[:])
        return cls(write(array.reshape(-1).view(np.uint8).data), array.dtype, array.shape)

    def __getitem__(self, rows: slice) -> Matrix:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        size = (stop - start) * row_bytes
        data = self.read(start * row_bytes, size) if size else b""
        if len(data) != size:
            raise Unavailable(
                f"short read from a scratch file: expected {size} bytes at offset {start * row_bytes}, got {len(data)}"
            )
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape[1:])
