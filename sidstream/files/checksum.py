"""The order-independent checksum of an SID table, stored in manifests and remaps."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.core.arrays import Codes, Ints

_CHUNK_RECORDS = 1 << 16


def compute_checksum(item_ids: Sequence[str] | pa.Array | pa.ChunkedArray, sids: Codes) -> str:
    """Return `sha256:` and the hex digest of one UTF-8 record per item, sorted bytewise and concatenated.

    A record is the SID, the id's length in bytes and the id, as in `12-7-200-3 4 sku7`, then a line feed.
    `sids` has the shape [items, levels].
    """
    digest = hashlib.sha256()
    string_type = pa.large_string()
    sids = np.asarray(sids)
    if isinstance(item_ids, pa.ChunkedArray):
        item_ids = item_ids.cast(string_type).combine_chunks()
    if len(item_ids):
        space, dash, line_feed, empty = (pa.scalar(character, string_type) for character in (" ", "-", "\n", ""))
        id_array = item_ids if isinstance(item_ids, pa.Array) else pa.array(item_ids, string_type)
        keys = _compute_sort_keys(sids)
        order = np.argsort(keys)
        keys.sort()
        starts = np.unique(np.searchsorted(keys, keys[::_CHUNK_RECORDS]))[1:]
        for rows, chunk_keys in zip(np.split(order, starts), np.split(keys, starts), strict=True):
            chunk_ids = id_array.take(rows).cast(string_type)
            codes = sids.take(rows, axis=0)
            sid_texts = pc.binary_join_element_wise(*(pa.array(level).cast(string_type) for level in codes.T), dash)
            id_lengths = pc.binary_length(chunk_ids).cast(string_type)
            records = pc.binary_join_element_wise(sid_texts, space, id_lengths, space, chunk_ids, line_feed, empty)
            if (chunk_keys[1:] == chunk_keys[:-1]).any():
                records = records.sort()
            _, offsets, data = records.buffers()
            start, end = np.frombuffer(offsets, np.int64)[[0, len(records)]]
            digest.update(data[start:end])
    return f"sha256:{digest.hexdigest()}"


def _compute_sort_keys(sids: Codes) -> Ints:
    """Return int64 keys [items] that sort like the text of the leading codes; integers sort much faster.

    The orders agree because the dash or space after a code sorts before any digit.
    """
    keys = np.zeros(len(sids), np.int64)
    key_count = 1
    for level in sids.T:
        codes = pa.array(level).dictionary_encode()
        if (key_count := key_count * len(codes.dictionary)) >= 2**63:
            break
        ranks = np.argsort(np.argsort(codes.dictionary.to_numpy().astype(str))).astype(np.int32)
        keys *= len(ranks)
        keys += ranks[codes.indices.to_numpy()]
    return keys
