import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read.labels import read_labels

ITEMS = [
    {"item_id": "1", "title": "Soap, mild", "categories": ["Bath", "Soap"]},
    {"item_id": "2", "title": "Comb", "categories": ["Hair"]},
    {"item_id": "3", "title": None, "categories": []},
]


def test_the_label_column_defaults_to_titles(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    pq.write_table(pa.Table.from_pylist(ITEMS), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("ID;Title;Categories\n1;Soap, mild;Bath > Soap\n2;Comb;Hair\n3;;\n")
    for path in tmp_path.iterdir():
        assert read_labels(path, item_ids=["3", "1", "2"]) == {"1": "Soap, mild", "2": "Comb"}
        assert read_labels(path, "categories", item_ids=["1", "2"]) == {"1": "Bath > Soap", "2": "Hair"}


def test_one_based_ids_are_not_matched_to_zero_based_rows(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    with pytest.raises(InvalidInput, match="pass it as --ids"):
        read_labels(tmp_path / "a.jsonl", item_ids=["0", "1", "2"])
    with pytest.raises(InvalidInput, match="match none"):
        read_labels(tmp_path / "a.jsonl", item_ids=["x", "y"])


def test_lines_are_positional_and_must_match_the_item_count(tmp_path):
    path = tmp_path / "categories.txt.gz"
    path.write_bytes(gzip.compress(b"a > b, c\n\nd\n"))
    assert read_labels(path, item_ids=["x", "y", "z"]) == {"x": "a > b, c", "z": "d"}
    with pytest.raises(InvalidInput, match="3 labels for 2 items"):
        read_labels(path, item_ids=["0", "1"])
