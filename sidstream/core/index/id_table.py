"""Item ids by row, and rows by id, in a fifth of the memory that Python's strings and a dict would take."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints, ensure_capacity
from sidstream.core.groups import NONE
from sidstream.core.kernels.hash_table import find_rows, insert_rows
from sidstream.core.kernels.jit import njit

# An id from a Python caller may be any string.
_UTF8 = ("utf-8", "surrogatepass")


class StringArray(NamedTuple):
    """UTF-8 strings in Arrow's layout: string `i` is `data[offsets[i] : offsets[i + 1]]`."""

    offsets: NDArray[np.int64]
    data: NDArray[np.uint8]

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        joined = "".join(strings)
        lengths = map(len, strings if joined.isascii() else (string.encode(*_UTF8) for string in strings))
        offsets = np.zeros(len(strings) + 1, np.int64)
        np.cumsum(np.fromiter(lengths, np.int64, len(strings)), out=offsets[1:])
        return cls(offsets, np.frombuffer(bytearray(joined, *_UTF8), np.uint8))

    def tolist(self) -> list[str]:
        data = self.data.tobytes()
        return [data[start:end].decode(*_UTF8) for start, end in pairwise(self.offsets.tolist())]


class IdTable:
    """The append-only id index. One thread may append while others `take` rows that exist already."""

    def __init__(self, item_ids: StringArray) -> None:
        self._strings = item_ids
        self._count = len(item_ids.offsets) - 1
        # Holds the first `_hashed_count` rows. It is filled on first use: most readers never look up an id.
        self._hash_table = np.zeros(0, np.int32)
        self._hashed_count = 0
        # Differs between processes, against hash flooding. A pickle must keep it.
        self._seed = np.uint64(hash(__name__) % 2**64)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return iter(self.take(np.arange(self._count)).tolist())

    def __getitem__(self, row: int) -> str:
        return self.take(np.array([row])).tolist()[0]

    def compute_max_id_bytes(self) -> int:
        return int(np.diff(self._strings.offsets[: self._count + 1]).max(initial=0))

    def take(self, rows: Ints) -> StringArray:
        """Return the ids of `rows`. Raises IndexError if a row does not exist."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._count:
            raise IndexError(f"rows {rows.min()} to {rows.max()} are out of range for {self._count:,} ids")
        return StringArray(*_gather_strings(*self._strings, np.array(rows, np.int64)))

    def find_rows(self, item_ids: StringArray) -> Ints:
        """Return each id's row, or NONE."""
        if 3 * self._count >= 2 * len(self._hash_table):
            self._hash_table = np.full(2 * self._count + 64, NONE, np.int32)
            self._hashed_count = 0
        insert_rows(self._hash_table, *self._strings, self._hashed_count, self._count, self._seed)
        self._hashed_count = self._count
        return find_rows(self._hash_table, *self._strings, *item_ids, self._seed)

    def append(self, item_ids: StringArray) -> None:
        start = self._strings.offsets[self._count]
        count = self._count + len(item_ids.offsets) - 1
        offsets = ensure_capacity(self._strings.offsets, count + 1)
        data = ensure_capacity(self._strings.data, start + len(item_ids.data))
        offsets[self._count : count + 1] = start + item_ids.offsets
        data[start : start + len(item_ids.data)] = item_ids.data
        self._strings = StringArray(offsets, data)
        self._count = count


@njit(cache=True, nogil=True)
def _gather_strings(offsets: Ints, data: NDArray[np.uint8], rows: Ints) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    new_offsets = np.zeros(len(rows) + 1, np.int64)
    for index, row in enumerate(rows):
        new_offsets[index + 1] = new_offsets[index] + offsets[row + 1] - offsets[row]
    new_data = np.empty(new_offsets[-1], np.uint8)
    for index, row in enumerate(rows):
        for byte in range(new_offsets[index + 1] - new_offsets[index]):
            new_data[new_offsets[index] + byte] = data[offsets[row] + byte]
    return new_offsets, new_data
