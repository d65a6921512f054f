"""A directory of parts with a gap in their numbers is rejected by every reader."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read.embeddings import read_embeddings
from sidstream.files.read.ids import read_ids

JOB_ID = "0a1b2c3d-1111-2222-3333-444455556666-c000"


def write_parts(directory, pattern, part_indexes):
    for index in part_indexes:
        path = directory / pattern.format(index)
        path.parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"item_id": [f"sku{index}"], "embedding": [[1.5, 2.5]]}), path)


@pytest.mark.parametrize(
    ("pattern", "part_indexes", "missing_name"),
    [
        ("part-{:05d}", [0, 1, 3], "part-00002"),
        (f"part-{{:05d}}-{JOB_ID}.snappy.parquet", [1, 2], "part-00000"),
        ("part.{}.parquet", [0, 2, 3], "part.1"),
        ("data_{}.parquet", [1, 3], "data_2"),
        ("{:012d}.parquet", [0, 2], "000000000001"),
        ("v2-train-{:05d}-of-00003.parquet", [0, 1], "v2-train-00002"),
        ("day=3/part-{}.parquet", [0, 2], "part-1"),
    ],
)
def test_a_missing_part_is_named_until_it_is_declared_empty(tmp_path, pattern, part_indexes, missing_name):
    write_parts(tmp_path, pattern, part_indexes)
    for read_file in (read_embeddings, read_ids):
        with pytest.raises(InvalidInput, match=rf"missing \({missing_name}\)"):
            read_file(tmp_path)
    (tmp_path / f"{missing_name}.empty").touch()
    assert len(read_embeddings(tmp_path).item_ids) == len(part_indexes)


@pytest.mark.parametrize(
    ("pattern", "part_indexes"),
    [
        ("part-{}.parquet", [1, 2]),
        ("train-{:05d}-of-00002.parquet", [1, 2]),
        ("items_{}.parquet", [2023, 2026]),
        ("part-{}.parquet", [20260101, 20260201]),
        ("{}f3a9c-0.parquet", [0, 7]),
        (f"day=3/part-{{:05d}}-{JOB_ID}.parquet", [17, 120]),
    ],
)
def test_names_that_show_no_gap_are_read(tmp_path, pattern, part_indexes):
    write_parts(tmp_path, pattern, part_indexes)
    assert len(read_embeddings(tmp_path).item_ids) == len(part_indexes)
