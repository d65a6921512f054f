"""vllm-gr's `constraint_table_v2`: several tries of three token ids, as CSR arrays in a safetensors file."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidstream.core.arrays import Ints
from sidstream.errors import InvalidInput
from sidstream.files.export.options import ResolvedOptions
from sidstream.files.sid_table import SidTable

_TABLE_FORMAT = "constraint_table_v2"
# The engine's limit on the arrays' total size.
_MAX_TABLE_BYTES = 512 << 20


def write_vllm_gr(table: SidTable, options: ResolvedOptions, table_path: Path, config_path: Path) -> None:
    """Write one trie for each filter, then the window trie, and the engine's `gr.constraint_table` settings."""
    vocabulary = options.vocabulary
    assert vocabulary is not None
    assert vocabulary.model_size is not None
    triples = options.convert_to_token_ids(table.sids)
    tries = [triples] if options.filter_masks is None else [triples[mask] for mask in options.filter_masks]
    # On CUDA the engine rejects a reload that changes the table's lowest or highest token id, as a new or deleted item
    # can. This last trie holds both, and is used only by a request that names it.
    tries.append(np.array([list(map(min, options.token_ids)), list(map(max, options.token_ids))], np.int64))
    arrays = _build_csr_arrays(tries, vocabulary.model_size)
    if (byte_count := sum(array.nbytes for array in arrays.values())) > _MAX_TABLE_BYTES:
        raise InvalidInput(f"the vllm-gr table has {byte_count:,} bytes, above its limit of {_MAX_TABLE_BYTES:,}")
    metadata = {
        "format": _TABLE_FORMAT,
        "tokenizer_digest": vocabulary.digest,
        "vocab_size": vocabulary.model_size,
        "max_prefix1_degree": np.diff(arrays["prefix1_offsets"]).max(),
        "max_prefix2_degree": np.diff(arrays["prefix2_value_offsets"]).max(),
        "trie_count": len(tries),
    }
    content = _encode_safetensors(arrays, metadata)
    table_path.write_bytes(content)
    digests = {"artifact": f"sha256:{hashlib.sha256(content).hexdigest()}", "tokenizer": vocabulary.digest}
    config = {"path": f"./{table_path.name}", "format": _TABLE_FORMAT, "digests": digests}
    config_path.write_text(json.dumps(config, indent=2) + "\n")


def _build_csr_arrays(tries: list[Ints], vocabulary_size: int) -> dict[str, NDArray[Any]]:
    """Return the arrays for `tries`, each of which is token ids [items, 3], unsorted and with duplicates.

    A first token's row is `trie_id * vocabulary_size + first`, and a pair's key is `row * vocabulary_size + second`.
    """
    keys = np.concatenate(
        [(trie_id * vocabulary_size + trie[:, 0]) * vocabulary_size + trie[:, 1] for trie_id, trie in enumerate(tries)]
    )
    pair_keys, pair_indexes = np.unique(keys, return_inverse=True)
    third_tokens = np.concatenate([trie[:, 2] for trie in tries])
    leaf_pairs, leaf_tokens = np.divmod(np.unique(pair_indexes * vocabulary_size + third_tokens), vocabulary_size)
    pair_rows, second_tokens = np.divmod(pair_keys, vocabulary_size)
    trie_ids, first_tokens = np.divmod(np.unique(pair_rows), vocabulary_size)
    return {
        "first_token_ids": first_tokens.astype("<i4"),
        "prefix1_offsets": pair_rows.searchsorted(np.arange(len(tries) * vocabulary_size + 1)).astype("<i4"),
        "prefix1_values": second_tokens.astype("<i4"),
        "prefix1_pair_keys": pair_keys.astype("<i8"),
        "prefix2_value_offsets": leaf_pairs.searchsorted(np.arange(len(pair_keys) + 1)).astype("<i4"),
        "prefix2_values": leaf_tokens.astype("<i4"),
        "first_token_offsets": trie_ids.searchsorted(np.arange(len(tries) + 1)).astype("<i4"),
    }


def _encode_safetensors(arrays: dict[str, NDArray[Any]], metadata: dict[str, Any]) -> bytes:
    """The safetensors library orders metadata randomly, which would give equal tables different digests."""
    header: dict[str, Any] = {"__metadata__": {name: str(value) for name, value in metadata.items()}}
    offset = 0
    for name, array in arrays.items():
        offsets = [offset, offset + array.nbytes]
        header[name] = {"dtype": f"I{8 * array.itemsize}", "shape": [len(array)], "data_offsets": offsets}
        offset += array.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return b"".join([len(encoded).to_bytes(8, "little"), encoded, *(array.data for array in arrays.values())])
