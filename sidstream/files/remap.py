"""The remap table (each item's old and new SID), and the previous SIDs for the warm start of a rebuild from files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sidstream.core.arrays import Codes, Mask
from sidstream.errors import InvalidInput
from sidstream.files.atomic import replace_atomically
from sidstream.files.sid_table import SidTable


def build_remap_table(
    item_ids: list[str] | pa.Array | pa.ChunkedArray, had_sid: Mask, old_sids: Codes, new_sids: Codes
) -> pa.Table:
    """Return the columns `item_id`, `old_sid` and `new_sid`.

    `old_sids` has one row for each true value of `had_sid` [items]; `old_sid` is null for the other items.
    """
    columns = (
        pa.array(item_ids, pa.string()) if isinstance(item_ids, list) else item_ids,
        _build_sid_column(old_sids, had_sid),
        _build_sid_column(new_sids, np.ones(len(item_ids), bool)),
    )
    return pa.table(list(columns), names=["item_id", "old_sid", "new_sid"])


def write_remap(table: pa.Table, path: Path) -> None:
    with replace_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, compression="zstd", write_page_checksum=True)


def lookup_previous_sids(previous: SidTable, item_ids: list[str]) -> tuple[Mask, Codes]:
    """Return a mask [items] of the `item_ids` that are in `previous`, and their SIDs [matches, levels]."""
    indexes = pc.index_in(pa.array(item_ids, pa.large_string()), pa.array(previous.item_ids, pa.large_string()))
    rows = indexes.fill_null(-1).to_numpy()
    if item_ids and previous.item_ids and (rows < 0).all():
        raise InvalidInput(
            f"no item has a previous SID: the ids look like {item_ids[0]!r} now, "
            f"and like {previous.item_ids[0]!r} before"
        )
    return rows >= 0, previous.sids[rows[rows >= 0]]


def _build_sid_column(sids: Codes, has_sid: Mask) -> pa.Array:
    """Return a list column with one row of `sids` for each true value of `has_sid`, and null elsewhere."""
    offsets = np.zeros(len(has_sid) + 1, np.int64)
    np.cumsum(has_sid, out=offsets[1:])
    offsets *= sids.shape[1]
    list_type = pa.list_(pa.field("element", pa.int32()))
    codes = np.ascontiguousarray(sids, np.int32).ravel()
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), codes, list_type, mask=pa.array(~has_sid))
