"""The values of one attribute by row, and their evaluation to bitmaps. Not thread-safe."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidstream.client.filters.bitmap import WORD_BITS, Bitmap, create_bitmap, pack_mask, set_bit
from sidstream.client.filters.expression import COMPARISONS, Condition
from sidstream.client.trie.sorted_sids import expand_ranges
from sidstream.core.arrays import Ints, Mask

# Up to this many bytes of values, one vectorized comparison for each value is faster than a hash lookup.
_MAX_COMPARED_BYTES = 256
_MIN_SPARE_ENTRIES = 1024
_UNSET = -1


class NumberColumn:
    """A `number` attribute, as float64 [capacity] with NaN for unset."""

    def __init__(self, values: NDArray[np.float64], capacity: int) -> None:
        self._values = np.full(capacity, np.nan)
        # The addition turns -0.0 into 0.0, which a hash lookup would distinguish.
        np.add(values, 0.0, out=self._values[: len(values)])

    def take_rows(self, rows: Ints, capacity: int) -> Self:
        return type(self)(self._values[rows], capacity)

    def get_value(self, row: int) -> float | None:
        value = self._values.item(row)
        return None if np.isnan(value) else value

    def set_value(self, row: int, value: float | None) -> None:
        self._values[row] = np.nan if value is None else value

    def evaluate_condition(self, condition: Condition) -> Bitmap:
        if condition.operator == "$exists":
            return ~pack_mask(np.isnan(self._values))
        if condition.operator == "$in":
            return pack_mask(_match_any(self._values, list(condition.operands)))
        return pack_mask(COMPARISONS[condition.operator](self._values, condition.operands[0]))


class TermColumn:
    """A `bool`, `keyword` or `keywords` attribute, as a dictionary-encoded list of terms for each row.

    A row's terms are a range of entries. A change appends a new range, and the entries are compacted when they
    are full. A term that at least 1/64 of the rows have also has a bitmap; the others are found by a scan.
    """

    def __init__(self, terms: list[Any], codes: Ints, lengths: Ints, capacity: int) -> None:
        """`codes` index `terms`, row after row. `lengths` has each row's number of codes, or -1 if it is unset."""
        self._capacity = capacity
        self._load_entries(terms, codes, lengths)

    def take_rows(self, rows: Ints, capacity: int) -> Self:
        return type(self)(self._terms, self._gather_codes(rows), self._lengths[rows], capacity)

    def get_value(self, row: int) -> list[Any] | None:
        start = self._starts.item(row)
        length = self._lengths.item(row)
        if length == _UNSET:
            return None
        return [self._terms[code] for code in self._entry_codes[start : start + length].tolist()]

    def set_value(self, row: int, terms: list[Any] | None) -> None:
        previous_terms = self.get_value(row)
        if terms == previous_terms:
            return
        if self._entry_count + len(terms or ()) > len(self._entry_codes):
            self._load_entries(self._terms, self._gather_codes(np.arange(self._capacity)), self._lengths)
        for entry, term in enumerate(previous_terms or (), self._starts.item(row)):
            self._entry_codes[entry] = 0
            if term in self._bitmaps:
                set_bit(self._bitmaps[term], row, False)
        self._starts[row] = self._entry_count
        self._lengths[row] = _UNSET if terms is None else len(terms)
        for term in terms or ():
            self._append_entry(row, term)

    def evaluate_condition(self, condition: Condition) -> Bitmap:
        if condition.operator == "$exists":
            return pack_mask(self._lengths != _UNSET)
        known_terms = self._codes.keys() & condition.operands
        rare_codes = [self._codes[term] for term in known_terms - self._bitmaps.keys()]
        entry_codes = self._entry_codes[: self._entry_count if rare_codes else 0]
        result = create_bitmap(self._capacity, self._entry_rows[np.flatnonzero(_match_any(entry_codes, rare_codes))])
        for term in known_terms & self._bitmaps.keys():
            result |= self._bitmaps[term]
        return result

    def _gather_codes(self, rows: Ints) -> Ints:
        starts = self._starts[rows].astype(np.intp)
        return self._entry_codes[expand_ranges(starts, starts + self._lengths[rows].clip(0))[1]]

    def _load_entries(self, terms: list[Any], codes: Ints, lengths: Ints) -> None:
        """Replace the contents, as in the constructor, and drop the terms that no row has."""
        counts = np.bincount(codes, minlength=len(terms))
        used_codes = np.flatnonzero(counts)
        # Code 0 marks an entry that is not in use.
        self._terms = [None, *map(terms.__getitem__, used_codes.tolist())]
        self._codes = {term: code for code, term in enumerate(self._terms) if code}
        new_codes = (counts > 0).cumsum().astype(np.min_scalar_type(len(used_codes)))
        self._lengths = np.full(self._capacity, _UNSET, np.int16)
        self._lengths[: len(lengths)] = lengths
        entry_counts = self._lengths.clip(0)
        self._starts = entry_counts.cumsum(dtype=np.uint32) - entry_counts.astype(np.uint32)
        self._entry_count = len(codes)
        spare_count = max(_MIN_SPARE_ENTRIES, len(codes) // 2, self._capacity // 16)
        self._entry_codes = np.pad(new_codes[codes], (0, spare_count))
        self._entry_rows = np.pad(np.arange(self._capacity, dtype=np.int32).repeat(entry_counts), (0, spare_count))
        self._bitmaps = {
            self._terms[code]: create_bitmap(self._capacity, self._entry_rows[(self._entry_codes == code).nonzero()])
            for code in new_codes[counts * WORD_BITS >= self._capacity].tolist()
        }

    def _append_entry(self, row: int, term: Any) -> None:
        if term not in self._codes:
            self._codes[term] = code = len(self._terms)
            self._terms.append(term)
            if code >> 8 * self._entry_codes.itemsize:
                self._entry_codes = self._entry_codes.astype(np.min_scalar_type(code))
        self._entry_codes[self._entry_count] = self._codes[term]
        self._entry_rows[self._entry_count] = row
        self._entry_count += 1
        if term in self._bitmaps:
            set_bit(self._bitmaps[term], row, True)


def _match_any(array: NDArray[Any], values: list[Any]) -> Mask:
    if not values:
        return np.zeros(len(array), bool)
    if len(values) * array.itemsize > _MAX_COMPARED_BYTES:
        return pc.is_in(pa.array(array), pa.array(np.array(values, array.dtype))).to_numpy(zero_copy_only=False)
    mask = array == values[0]
    for value in values[1:]:
        mask |= array == value
    return mask
