"""The immutable base of a trie: SIDs as sorted integer keys, and their item ids in compressed blocks."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sidstream.core.arrays import Ints, Mask

# SIDs encoded as integers, in the same order. The dtype is uint32, uint64, or object if 64 bits are too few.
Keys = NDArray[Any]

_IDS_PER_BLOCK = 512
_CODEC = pa.Codec("zstd", compression_level=1)
_HASH_MASK = 0xFFFF_FFFF
_HASH_CHUNK_SIZE = 65_536


class KeySpace:
    """A mixed-radix encoding of SIDs as integer keys, in which each prefix is a contiguous key range."""

    def __init__(self, codebook_sizes: Sequence[int]) -> None:
        self.sizes = tuple(int(size) for size in codebook_sizes)
        # spans[depth] is the length of the key range of a prefix with `depth` codes.
        self.spans = [math.prod(self.sizes[depth:]) for depth in range(len(self.sizes) + 1)]
        key_count = self.spans[0]
        self.dtype = np.dtype(np.uint32 if key_count <= 1 << 32 else np.uint64 if key_count <= 1 << 64 else object)

    def encode_prefixes(self, prefixes: Ints) -> Keys:
        """Return the lowest key of each prefix. `prefixes` is [count, depth], with all codes in range."""
        keys = np.zeros(len(prefixes), self.dtype)
        for level in range(prefixes.shape[1]):
            keys += prefixes[:, level].astype(self.dtype) * self.spans[level + 1]
        return keys

    def encode_prefix(self, prefix: Sequence[int]) -> int | None:
        """Return the lowest key of `prefix`, or None if it is too long or has a code out of range."""
        if len(prefix) > len(self.sizes):
            return None
        key = 0
        for code, size, span in zip(prefix, self.sizes, self.spans[1:], strict=False):
            if not 0 <= code < size:
                return None
            key += int(code) * span
        return key

    def find_prefix_ranges(self, sorted_keys: Keys, prefix_keys: Any, depth: int) -> tuple[Any, Any]:
        """Return the start and stop indices in `sorted_keys` of each encoded prefix of `depth` codes."""
        # With any other dtype, NumPy would first convert all of `sorted_keys`.
        first_keys = np.asarray(prefix_keys, self.dtype)
        last_keys = first_keys + (self.spans[depth] - 1)
        return sorted_keys.searchsorted(first_keys), sorted_keys.searchsorted(last_keys, "right")

    def count_by_prefix(self, sorted_keys: Keys, prefix_keys: Keys, depth: int) -> Ints:
        starts, stops = self.find_prefix_ranges(sorted_keys, prefix_keys, depth)
        return stops - starts

    def mark_children(self, mask: Mask, sorted_keys: Keys, prefix_keys: Keys, depth: int, value: bool) -> None:
        """Set `mask[i, code] = value` wherever one of `sorted_keys` continues `prefix_keys[i]` with `code`."""
        if not len(sorted_keys):
            return
        rows, key_indices = expand_ranges(*self.find_prefix_ranges(sorted_keys, prefix_keys, depth))
        mask[rows, self.extract_codes(sorted_keys[key_indices], depth)] = value

    def extract_codes(self, keys: Keys, level: int) -> Ints:
        return (keys // self.spans[level + 1] % self.sizes[level]).astype(np.intp)

    def mark_run_starts(self, sorted_keys: Keys, depth: int) -> Mask:
        """Return a mask of the `sorted_keys` that are the first with their prefix of `depth` codes."""
        prefixes = sorted_keys // self.spans[depth]
        is_start = np.ones(len(sorted_keys), bool)
        is_start[1:] = prefixes[1:] != prefixes[:-1]
        return is_start


def expand_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Concatenate the ranges. Return the range index and the value of each element."""
    counts = stops - starts
    values = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
    return np.repeat(np.arange(len(counts)), counts), values


def hash_item_ids(item_ids: Sequence[str]) -> Keys:
    return (np.fromiter(map(hash, item_ids), np.int64, len(item_ids)) & _HASH_MASK).astype(np.uint32)


def sort_keys(keys: Keys) -> tuple[Keys, Ints]:
    """Return the sorted keys and their argsort."""
    if keys.dtype != np.uint32:
        order = keys.argsort()
        return keys[order], order
    # NumPy's sort is much faster than its argsort, so sort 64-bit values with the index in the low 32 bits.
    pairs = np.empty(len(keys), "<u8")
    words = pairs.view("<u4")
    words[0::2] = np.arange(len(keys), dtype=np.uint32)
    words[1::2] = keys
    pairs.sort()
    return words[1::2].copy(), words[0::2].copy()


class PackedIds:
    """Item ids in compressed blocks of lengths and text. Python strings would dominate the trie's memory."""

    def __init__(self, item_ids: pa.LargeStringArray) -> None:
        self._count = len(item_ids)
        _, offset_buffer, text = item_ids.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, self._count + 1)
        lengths = np.diff(offsets)
        self._length_dtype = np.min_scalar_type(lengths.max(initial=0))
        lengths = lengths.astype(self._length_dtype)
        # (compressed block, uncompressed size)
        self._blocks: list[tuple[bytes, int]] = []
        for start in range(0, self._count, _IDS_PER_BLOCK):
            stop = min(start + _IDS_PER_BLOCK, self._count)
            block = lengths[start:stop].tobytes() + text[offsets[start] : offsets[stop]].to_pybytes()
            self._blocks.append((_CODEC.compress(block, asbytes=True), len(block)))

    def _decompress_blocks(self, block_indices: Iterable[int]) -> pa.LargeStringArray:
        lengths = [np.zeros(1, self._length_dtype)]
        texts = []
        for block_index in block_indices:
            block = _CODEC.decompress(*self._blocks[block_index], asbytes=True)
            id_count = min(_IDS_PER_BLOCK, self._count - block_index * _IDS_PER_BLOCK)
            lengths.append(np.frombuffer(block, self._length_dtype, id_count))
            texts.append(block[lengths[-1].nbytes :])
        offsets = np.concatenate(lengths).cumsum(dtype=np.int64)
        return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts)))

    def get_id(self, index: int) -> str:
        block_index, block_offset = divmod(index, _IDS_PER_BLOCK)
        block = _CODEC.decompress(*self._blocks[block_index], asbytes=True)
        id_count = min(_IDS_PER_BLOCK, self._count - block_index * _IDS_PER_BLOCK)
        lengths = np.frombuffer(block, self._length_dtype, id_count)
        start = lengths.nbytes + int(lengths[:block_offset].sum())
        return block[start : start + lengths.item(block_offset)].decode()

    def read_range(self, start: int, stop: int) -> list[str]:
        first_block, block_offset = divmod(start, _IDS_PER_BLOCK)
        block_indices = range(first_block, -(-stop // _IDS_PER_BLOCK))
        return self._decompress_blocks(block_indices).slice(block_offset, stop - start).to_pylist()

    def take_ids(self, indices: Ints) -> pa.LargeStringArray:
        block_indices, inverse = np.unique(indices // _IDS_PER_BLOCK, return_inverse=True)
        return self._decompress_blocks(block_indices.tolist()).take(inverse * _IDS_PER_BLOCK + indices % _IDS_PER_BLOCK)

    def to_arrow(self) -> pa.LargeStringArray:
        return self._decompress_blocks(range(len(self._blocks)))


class SortedSids:
    """An immutable set of SIDs and their item ids, sorted so that a prefix is a range of rows."""

    def __init__(
        self, key_space: KeySpace, keys: Keys, item_ids: pa.LargeStringArray, hashes: Keys | None = None
    ) -> None:
        """`keys` must be sorted and distinct. `item_ids` and their optional `hashes` are in the same order."""
        self.key_space = key_space
        self.keys = keys
        self.item_ids = PackedIds(item_ids)
        self._hash_index = None if hashes is None else sort_keys(hashes)
        # branch_keys[depth] has at least one key for every child of every prefix of that depth. A depth shares
        # the array of the next one unless its own would be at least 8 times shorter.
        self.branch_keys = [keys]
        for depth in range(len(key_space.sizes) - 1, 0, -1):
            child_keys = self.branch_keys[0]
            is_start = key_space.mark_run_starts(child_keys, depth)
            is_sparse = 8 * np.count_nonzero(is_start) <= len(child_keys)
            self.branch_keys.insert(0, child_keys[is_start] if is_sparse else child_keys)

    @cached_property
    def branch_rows(self) -> list[Ints | None]:
        """Per depth, the row of each branch key and then the row count, or None if the branch keys are `keys`."""
        return [
            None if keys is self.keys else np.append(self.keys.searchsorted(keys), len(self.keys))
            for keys in self.branch_keys
        ]

    def __getstate__(self) -> dict[str, Any]:
        # String hashes differ between processes.
        return self.__dict__ | {"_hash_index": None}

    def get_hash_index(self) -> tuple[Keys, Ints]:
        """Return the sorted id hashes and their rows. Built lazily, for updates and filters only."""
        if self._hash_index is None:
            hashes = np.empty(len(self.keys), np.uint32)
            for start in range(0, len(hashes), _HASH_CHUNK_SIZE):
                stop = min(start + _HASH_CHUNK_SIZE, len(hashes))
                hashes[start:stop] = hash_item_ids(self.item_ids.read_range(start, stop))
            self._hash_index = sort_keys(hashes)
        return self._hash_index

    def find_item_row(self, item_id: str) -> int | None:
        """Return the item's row, or None. Several times faster than `find_rows` for one id."""
        hashes, rows = self.get_hash_index()
        id_hash = np.uint32(hash(item_id) & _HASH_MASK)
        index = int(hashes.searchsorted(id_hash))
        while index < len(hashes) and hashes[index] == id_hash:
            if self.item_ids.get_id(row := rows.item(index)) == item_id:
                return row
            index += 1
        return None

    def find_rows(self, item_ids: Sequence[str]) -> tuple[Ints, Ints]:
        """Return the indices in `item_ids` of the items in this set, and their rows."""
        hashes, rows = self.get_hash_index()
        query_hashes, order = sort_keys(hash_item_ids(item_ids))
        indices, candidates = expand_ranges(
            hashes.searchsorted(query_hashes), hashes.searchsorted(query_hashes, "right")
        )
        query_indices = order[indices].astype(np.intp)
        rows = rows[candidates].astype(np.intp)
        query_ids = pa.array(item_ids, pa.large_string()).take(query_indices)
        is_match = pc.equal(query_ids, self.item_ids.take_ids(rows)).to_numpy(zero_copy_only=False)
        return query_indices[is_match], rows[is_match]

    def find_key_row(self, key: int) -> int | None:
        row = int(self.keys.searchsorted(np.asarray(key, self.key_space.dtype)))
        return row if row < len(self.keys) and self.keys[row] == key else None
