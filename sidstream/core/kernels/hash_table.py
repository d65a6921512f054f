"""A hash table from byte strings to rows, with linear probing. It stores only rows, and compares the keys in place.

Strings are in Arrow's layout: string `i` is `data[offsets[i] : offsets[i + 1]]`. `table` is int32 [capacity], where
the capacity exceeds every row. An entry is NONE, or a row with a tag in its spare high bits. The tag is part of the
key's hash, which spares most comparisons with other keys.
"""

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit
from sidstream.core.kernels.memory import prefetch_element

Bytes = NDArray[np.uint8]
Hashes = NDArray[np.uint64]

_PREFETCH_DISTANCE = 16


@njit(cache=True, nogil=True)
def hash_strings(offsets: Ints, data: Bytes, seed: np.uint64) -> Hashes:
    """Return a 64-bit hash of each string. The empty string hashes to 0."""
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for index in range(len(hashes)):
        state = seed
        for offset in range(np.uint64(offsets[index]), np.uint64(offsets[index + 1])):
            state = (state ^ np.uint64(data[offset])) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
        if offsets[index + 1] > offsets[index]:
            hashes[index] = state
    return hashes


@njit(cache=True, nogil=True)
def insert_rows(table: Ints, offsets: Ints, data: Bytes, start: int, stop: int, seed: np.uint64) -> None:
    """Insert the strings from `start` up to `stop`. A later row replaces an earlier row with the same key."""
    hashes = hash_strings(offsets[start : stop + 1], data, seed)
    tag_mask = _get_tag_mask(table)
    for index in range(len(hashes)):
        prefetch_element(table, _get_first_slot(table, hashes[min(index + _PREFETCH_DISTANCE, len(hashes) - 1)]))
        row = start + index
        slot = _find_key(table, tag_mask, hashes[index], offsets, data, offsets, data, row)
        table[slot] = np.int64(hashes[index]) & tag_mask | row


@njit(cache=True, nogil=True)
def find_rows(
    table: Ints, offsets: Ints, data: Bytes, key_offsets: Ints, key_data: Bytes, seed: np.uint64
) -> NDArray[np.int64]:
    """Return the row of each string of `key_offsets` and `key_data`, or NONE."""
    hashes = hash_strings(key_offsets, key_data, seed)
    tag_mask = _get_tag_mask(table)
    rows = np.empty(len(hashes), np.int64)
    last = len(hashes) - 1
    # The first pass matches tags only, so that the second can prefetch the keys that it compares.
    for index in range(len(hashes)):
        prefetch_element(table, _get_first_slot(table, hashes[min(index + _PREFETCH_DISTANCE, last)]))
        slot = _find_tag(table, tag_mask, hashes[index], _get_first_slot(table, hashes[index]))
        rows[index] = NONE if table[slot] == NONE else table[slot] & ~tag_mask
    for index in range(len(hashes)):
        prefetch_element(offsets, rows[min(index + 2 * _PREFETCH_DISTANCE, last)])
        prefetch_element(data, offsets[max(rows[min(index + _PREFETCH_DISTANCE, last)], 0)])
        if rows[index] != NONE and not _is_equal(offsets, data, rows[index], key_offsets, key_data, index):
            slot = _find_key(table, tag_mask, hashes[index], offsets, data, key_offsets, key_data, index)
            rows[index] = NONE if table[slot] == NONE else table[slot] & ~tag_mask
    return rows


# Reference counting would take longer than these functions do.
_inlined = njit(cache=True, nogil=True, _nrt=False, forceinline=True)


@_inlined
def _get_tag_mask(table: Ints) -> int:
    row_limit = 1
    while row_limit < len(table):
        row_limit *= 2
    return -row_limit & 0x7FFFFFFF


@_inlined
def _get_first_slot(table: Ints, key_hash: np.uint64) -> np.int64:
    return np.int64((key_hash >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))


@_inlined
def _find_tag(table: Ints, tag_mask: int, key_hash: np.uint64, first_slot: int) -> int:
    """Return the next slot from `first_slot` on that is empty or has the tag of `key_hash`."""
    slot = first_slot if first_slot < len(table) else 0
    while table[slot] != NONE and (table[slot] ^ np.int64(key_hash)) & tag_mask:
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@_inlined
def _find_key(
    table: Ints, tag_mask: int, key_hash: np.uint64, offsets: Ints, data: Bytes,
    key_offsets: Ints, key_data: Bytes, index: int,
) -> int:  # fmt: skip
    """Return the slot that has string `index` of `key_offsets` and `key_data`, or the empty slot where it belongs."""
    slot = _find_tag(table, tag_mask, key_hash, _get_first_slot(table, key_hash))
    while table[slot] != NONE and not _is_equal(offsets, data, table[slot] & ~tag_mask, key_offsets, key_data, index):
        slot = _find_tag(table, tag_mask, key_hash, slot + 1)
    return slot


@_inlined
def _is_equal(offsets: Ints, data: Bytes, row: int, key_offsets: Ints, key_data: Bytes, index: int) -> bool:
    start = offsets[row]
    key_start = key_offsets[index]
    length = offsets[row + 1] - start
    if length != key_offsets[index + 1] - key_start:
        return False
    byte = 0
    while byte < length and data[np.uint64(start + byte)] == key_data[np.uint64(key_start + byte)]:
        byte += 1
    return byte == length
