import numpy as np
import pyarrow.parquet as pq
import torch

from sidstream.files.export.directory import write_export
from sidstream.files.sid_table import SidTable

SIDS = np.array([[1, 2, 3], [4, 5, 6]], np.int32)


def export_and_load(directory, table):
    write_export(table, directory, ["grid"])
    rows = pq.read_table(directory / "grid_rows.parquet").to_pydict()
    return torch.load(directory / "grid.pt", weights_only=True), dict(zip(*rows.values(), strict=True))


def test_the_tensor_is_int64_levels_by_items(tmp_path):
    tensor, rows = export_and_load(tmp_path, SidTable(["a", "b"], SIDS, (8, 8, 8)))
    assert (tensor.dtype, tensor.shape, rows) == (torch.int64, (3, 2), {"a": 0, "b": 1})
    # A user's history of rows becomes one run of codes.
    assert tensor.T[torch.tensor([1, 0])].view(-1).tolist() == [4, 5, 6, 1, 2, 3]


def test_rows_of_deleted_items_are_filled_with_minus_one(tmp_path):
    tensor, rows = export_and_load(tmp_path, SidTable(["a", "b"], SIDS, (8, 8, 8), np.array([2, 0]), row_count=4))
    assert rows == {"a": 2, "b": 0}
    assert tensor.T.tolist() == [[4, 5, 6], [-1, -1, -1], [1, 2, 3], [-1, -1, -1]]
