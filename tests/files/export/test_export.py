import csv
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sidstream.client.trie.trie import Trie
from sidstream.errors import InvalidInput
from sidstream.files.export import writers
from sidstream.files.export.directory import write_export
from sidstream.files.export.formats import DEFAULT_FORMATS
from sidstream.files.sid_table import SidTable, read_sids, write_parquet

ITEM_IDS = ["007", "7", '=HYPERLINK("x")', "'=kept", "-5", "商品", " a;@b ", "two\r\nlines"]
SIDS = np.array([[10, 0], [2, 1], [2, 0], [9, 3], [0, 0], [1, 1], [11, 2], [3, 3]], np.int32)
TABLE = SidTable(ITEM_IDS, SIDS, (12, 4), model="mini", version=3, seq=90)


@pytest.fixture
def export_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_CHUNK_ROWS", 3)
    write_export(TABLE, tmp_path / "out", DEFAULT_FORMATS, {"index": "shop"})
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["", "manifest.json", "sids.parquet", "sids.jsonl", "sids.csv", "index.json"])
def test_every_table_format_round_trips(export_directory, name):
    result = read_sids(export_directory / name)
    assert (result.item_ids, result.sids.tolist()) == (ITEM_IDS, SIDS.tolist())


def test_the_manifest_describes_every_file(export_directory):
    manifest = json.loads((export_directory / "manifest.json").read_text())
    expected = {"index": "shop", "version": 3, "seq": 90, "model": "mini", "codebook_sizes": [12, 4], "count": 8}
    assert expected.items() <= manifest.items()
    assert {path.name for path in export_directory.iterdir()} == {"manifest.json", *manifest["files"]}
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((export_directory / name).read_bytes()).hexdigest() == entry["sha256"]


def test_tokens_cover_unused_codes_in_the_order_that_trainers_add_them(export_directory):
    index = json.loads((export_directory / "index.json").read_bytes().decode("ascii"))
    assert index["007"] == ["<a_10>", "<b_0>"]
    all_tokens = {f"<a_{code}>" for code in range(12)} | {f"<b_{code}>" for code in range(4)}
    assert json.loads((export_directory / "tokens.json").read_text()) == sorted(all_tokens)


def test_static_is_sorted_by_number_with_parallel_ids(export_directory):
    sids = np.load(export_directory / "static_sids.npy")
    item_ids = json.loads((export_directory / "static_ids.json").read_text())
    assert list(zip(sids.tolist(), item_ids, strict=True)) == sorted(zip(SIDS.tolist(), ITEM_IDS, strict=True))


def test_no_csv_cell_is_a_formula(export_directory):
    with (export_directory / "sids.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(cell.lstrip()[0] in "=+-@" for row in rows for cell in row.values())
    assert [row["item_id"][int(row["id_escaped"]) :] for row in rows] == ITEM_IDS


def test_a_checksum_mismatch_is_rejected(export_directory):
    assert Trie.from_export(export_directory).item([10, 0]) == "007"
    write_parquet(replace(TABLE, item_ids=ITEM_IDS[::-1]), export_directory / "sids.parquet")
    with pytest.raises(InvalidInput, match="checksum"):
        Trie.from_export(export_directory)


def test_a_new_export_leaves_no_file_of_the_old_one(export_directory):
    (export_directory / "notes.txt").write_text("mine")
    write_export(SidTable([], SIDS[:0], (12, 4)), export_directory, ["index-json"])
    names = {path.name for path in export_directory.iterdir()}
    assert names == {"manifest.json", "sids.parquet", "index.json", "tokens.json", "notes.txt"}
    assert read_sids(export_directory).item_ids == read_sids(export_directory / "index.json").item_ids == []


@pytest.mark.parametrize("rename_count", range(11))
def test_an_interrupted_export_is_detected_and_can_be_rerun(export_directory, monkeypatch, rename_count):
    new_table = replace(TABLE, item_ids=ITEM_IDS[::-1], version=4)
    remaining_renames = iter(range(rename_count))
    rename = Path.replace

    def rename_or_interrupt(source, target):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_or_interrupt)
        try:
            write_export(new_table, export_directory, DEFAULT_FORMATS)
        except KeyboardInterrupt:
            assert rename_count < 10
    if (export_directory / "manifest.json").exists():
        exported = read_sids(export_directory)
        assert all(
            read_sids(export_directory / name).item_ids == exported.item_ids
            for name in ("sids.csv", "sids.jsonl", "index.json")
        )
    else:
        with pytest.raises(InvalidInput, match="did not finish"):
            read_sids(export_directory)
    write_export(new_table, export_directory, DEFAULT_FORMATS)
    assert read_sids(export_directory).version == 4


@pytest.mark.parametrize("name", ["index.json", "manifest.json"])
def test_a_foreign_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InvalidInput, match=name):
        write_export(TABLE, tmp_path, DEFAULT_FORMATS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_an_invalid_table_is_not_exported(tmp_path):
    for table, message in (
        (replace(TABLE, sids=SIDS * 0), "collide"),
        (replace(TABLE, codebook_sizes=(4, 4)), "out of range"),
        (replace(TABLE, codebook_sizes=None), "codebook sizes"),
    ):
        with pytest.raises(InvalidInput, match=message):
            write_export(table, tmp_path / "out", ["csv"])
    assert not (tmp_path / "out").exists()
