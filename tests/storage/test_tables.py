"""Columns of ids that are too long for one Arrow array."""

import numpy as np

from sidstream.core.index.item_table import ItemTable
from sidstream.files.checksum import compute_checksum
from sidstream.files.remap import build_remap_table
from sidstream.storage import tables


def test_a_chunked_id_column_is_equivalent_to_one_array(monkeypatch):
    monkeypatch.setattr(tables, "_ARRAY_BYTES", 2048)
    item_ids = [f"{row:0>100}" for row in range(50)]
    rows = np.arange(50)
    items = ItemTable.from_ids(item_ids)
    sids = np.column_stack([rows, rows]).astype(np.int32)

    column = tables.build_id_column(items, rows)

    assert max(len("".join(chunk.to_pylist())) for chunk in column.chunks) <= 2048
    assert compute_checksum(column, sids) == compute_checksum(item_ids, sids)
    assert build_remap_table(column, rows >= 0, sids, sids) == build_remap_table(item_ids, rows >= 0, sids, sids)
    assert list(tables.to_items([tables.from_items(items, rows)]).item_ids) == item_ids
