"""Bitmaps over a trie's rows. Row `i` is bit `i % 64` of word `i // 64`."""

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints, Mask

Bitmap = NDArray[np.uint64]

WORD_BITS = 64
_BIT_MASKS = np.uint64(1) << np.arange(WORD_BITS, dtype=np.uint64)
_LOWER_BIT_MASKS = _BIT_MASKS - np.uint64(1)


def pack_mask(mask: Mask) -> Bitmap:
    """Convert a mask whose length is a multiple of `WORD_BITS`."""
    return np.packbits(mask, bitorder="little").view("<u8")


def create_bitmap(capacity: int, rows: Ints) -> Bitmap:
    """Return a bitmap of `capacity` bits in which `rows` are set."""
    if WORD_BITS * len(rows) < capacity:
        bitmap = np.zeros(capacity // WORD_BITS, np.uint64)
        np.bitwise_or.at(bitmap, rows >> 6, _BIT_MASKS[rows & 63])
        return bitmap
    mask = np.zeros(capacity, bool)
    mask[rows] = True
    return pack_mask(mask)


def get_bits(bitmap: Bitmap, rows: Ints) -> Mask:
    return bitmap[rows >> 6] & _BIT_MASKS[rows & 63] != 0


def set_bit(bitmap: Bitmap, row: int, value: bool) -> None:
    word = bitmap.item(row >> 6)
    bit = 1 << (row & 63)
    bitmap[row >> 6] = word | bit if value else word & ~bit


class RankedBitmap:
    """An immutable bitmap with cumulative popcounts, which count the set bits of any range in constant time."""

    def __init__(self, words: Bitmap) -> None:
        self.words = words
        self._ranks = np.zeros(len(words) + 1, np.int32)
        self._ranks[1:] = np.bitwise_count(words)
        self._ranks.cumsum(out=self._ranks)
        self.count = int(self._ranks[-1])

    def count_below(self, rows: Ints) -> Ints:
        """Return the number of set bits before each of `rows`, which must be less than the capacity."""
        word_indices = rows >> 6
        return self._ranks[word_indices] + np.bitwise_count(self.words[word_indices] & _LOWER_BIT_MASKS[rows & 63])
