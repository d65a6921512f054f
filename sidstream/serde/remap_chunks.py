"""Encode the chunks of the remaps topic from Arrow columns, without a Python object for each row."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sidstream.serde.remaps import Chunk, encode_message

_MAX_CHUNK_BYTES = 500_000
_MAX_CHUNK_ROWS = 5000
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'


def encode_remap_chunks(
    old_version_id: int | None, new_version_id: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[bytes]:
    """Yield the `batches` of a remap table as `Chunk` messages, numbered from 0. The output is deterministic."""
    chunk_index = 0
    for batch in filter(len, batches):
        rows = _encode_rows(batch)
        offsets = np.frombuffer(rows.buffers()[1], np.int32)
        data = memoryview(rows.buffers()[2])
        pending = [
            (first_row, min(first_row + _MAX_CHUNK_ROWS, len(batch)))
            for first_row in range(0, len(batch), _MAX_CHUNK_ROWS)
        ]
        while pending:
            start, stop = pending.pop(0)
            items = msgspec.Raw(b"".join([b"[", data[offsets[start] : offsets[stop] - 1], b"]"]))
            value = encode_message(Chunk(old_version_id, new_version_id, chunk_index, items))  # type: ignore[arg-type]
            if len(value) > _MAX_CHUNK_BYTES:
                pending[:0] = (start, (start + stop) // 2), ((start + stop) // 2, stop)
            else:
                chunk_index += 1
                yield value


def _encode_rows(batch: pa.RecordBatch) -> pa.Array:
    """Return each row as JSON, followed by a comma."""
    item_ids = batch["item_id"]
    needs_escape = pc.match_substring_regex(item_ids, _NEEDS_ESCAPE)
    if needs_escape.true_count:
        escaped = [encode_message(item_id)[1:-1].decode() for item_id in item_ids.filter(needs_escape).to_pylist()]
        item_ids = pc.replace_with_mask(item_ids, needs_escape, pa.array(escaped))
    old_sids, new_sids = (
        pc.binary_join(batch[name].cast(pa.list_(pa.string())), ",") for name in ("old_sid", "new_sid")
    )
    old_sids = pc.binary_join_element_wise("[", old_sids, "]", "").fill_null("null")
    return pc.binary_join_element_wise('["', item_ids, '",', old_sids, ",[", new_sids, "]],", "")
