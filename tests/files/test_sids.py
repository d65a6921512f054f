import hashlib
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.checksum import compute_checksum
from sidstream.files.sid_import import import_sids
from sidstream.files.sid_table import SidTable, read_sids, write_parquet


def make_table(**sids):
    return SidTable(list(sids), np.array(list(sids.values()), np.int32))


def test_checksum_matches_its_specification_in_any_row_order():
    item_ids = ["é\n", "7", "007"]
    sids = np.array([[10, 2], [9, 1], [9, 0]])
    expected = "sha256:" + hashlib.sha256("10-2 3 é\n\n9-0 3 007\n9-1 1 7\n".encode()).hexdigest()
    assert compute_checksum(item_ids, sids) == compute_checksum(item_ids[::-1], sids[::-1]) == expected
    assert compute_checksum(item_ids[::-1], sids) != expected
    assert compute_checksum([], sids[:0]) == "sha256:" + hashlib.sha256().hexdigest()


@pytest.mark.parametrize(
    "text",
    [
        '{"007": ["<a_1>", "<b_20>", "<c_3>"], "7": ["<a_4>", "<b_5>", "<c_0>"]}',
        json.dumps({"007": [1, 20, 3], "7": [4, 5, 0]}, indent=2),
        '{"007": "<|sid_begin|><s_a_1><s_b_20><s_c_3><|sid_end|>", "7": "<s_a_4><s_b_5><s_c_0>"}',
        '{"007": "1-20-3", "7": "4-5-0"}',
        '{"sid": [1, 20, 3], "item_id": "007"}\n{"sid": [4, 5, 0], "item_id": 7}',
        "Item ID;Semantic ID\n007;1-20-3\n\n7;4-5-0\n",
        "007,1-20-3\n7,4-5-0\n",
        "item_id,title,sid\n007,x,<a_1><b_20><c_3>\n7,y,<a_4><b_5><c_0>\n",
        ",item_id,codes\n0,007,[ 1 20  3]\n1,7,[4 5 0]\n",
        "item_id,code_1,code_2,code_3\n007,1,20,3\n7,4.0,5.0,0.0\n",
    ],
)
def test_third_party_sid_formats_are_read(tmp_path, text):
    (tmp_path / "sids").write_text(text)
    result = read_sids(tmp_path / "sids")
    assert (result.item_ids, result.sids.tolist()) == (["007", "7"], [[1, 20, 3], [4, 5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [1, 2], "a": [3, 4]}', "'a' is repeated"),
        ('{"a": [1, 2], "b": [1, 3], "c": [1, 2, 3]}', r"'c'\) has 3 codes, not 2"),
        ('{"a": [1, -2]}', "not an SID"),
        ('{"a": [1, 2.5]}', "not an SID"),
        ('{"a": ["<b_1>", "<a_2>"]}', "not an SID"),
        ('{"a": [1, 65536]}', "at most 65,535"),
        ('{"a": [1, 2], "b": [1', "not valid JSON"),
        ("id,sid\na,1-2\nb,\n", r"line 3 \(id 'b'\) has no SID"),
    ],
)
def test_invalid_sids_are_rejected(tmp_path, text, message):
    (tmp_path / "sids").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_sids(tmp_path / "sids")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('{"1,20,3": ["007"], "4,5,0": [7]}', {"sid_column": "key"}),
        ('{"<a_1><b_20><c_3>": "007", "<a_4><b_5><c_0>": 7}', {"sid_column": "key"}),
        ("id,raw,final\n007,1-20-0,1-20-3\n7,4-5-0,4-5-0\n", {"sid_column": "final"}),
        ("id,tokens,codebook\n007,[1 276 515],[1 20 3]\n7,[4 261 512],[4 5 0]\n", {"sid_column": "codebook"}),
        ("id,c0,c1,dedup\n007,1,20,3\n7,4,5,0\n", {"sid_column": "c*,dedup"}),
        ("id,size1,size2,x\n007,1,2,1-20-3\n7,4,5,4-5-0\n", {"sid_column": "x"}),
        ("video,author,sid\n007,a,1-20-3\n7,b,4-5-0\n", {"id_column": "video"}),
    ],
)
def test_an_ambiguous_table_is_rejected_with_the_option_that_reads_it(tmp_path, text, options):
    (tmp_path / "sids").write_text(text)
    with pytest.raises(InvalidInput, match="--sid-column" if "sid_column" in options else "--sid-id-column"):
        read_sids(tmp_path / "sids")
    result = read_sids(tmp_path / "sids", **options)
    assert (result.item_ids, result.sids.tolist()) == (["007", "7"], [[1, 20, 3], [4, 5, 0]])


def test_a_map_from_sid_to_items_gives_each_item_the_sid(tmp_path):
    (tmp_path / "sids.json").write_text('{"1,2": [7, 8], "1,3": [], "1,4": [9]}')
    result = read_sids(tmp_path / "sids.json", sid_column="key")
    assert (result.item_ids, result.sids.tolist()) == (["7", "8", "9"], [[1, 2], [1, 2], [1, 4]])


@pytest.mark.parametrize(("member", "name"), [("codes/data.pkl", "PyTorch"), ("[Content_Types].xml", "Excel")])
def test_a_zip_based_format_is_named(tmp_path, member, name):
    with zipfile.ZipFile(tmp_path / "sids", "w") as archive:
        archive.writestr(member, b"")
    with pytest.raises(InvalidInput, match=f"it is an? {name}"):
        read_sids(tmp_path / "sids")


def test_a_code_above_int32_does_not_overflow(tmp_path):
    pq.write_table(pa.table({"item_id": ["a"], "sid": [[1, 2**32 + 1]]}), tmp_path / "a.parquet")
    with pytest.raises(InvalidInput, match="at most"):
        read_sids(tmp_path / "a.parquet")


@pytest.mark.parametrize("item_count", [0, 2])
def test_parquet_round_trip_preserves_all_fields(tmp_path, item_count):
    sids = np.array([[1, 2], [3, 4]], np.int32)[:item_count]
    rows = np.array([4, 0])[:item_count]
    write_parquet(SidTable(["007", "7"][:item_count], sids, (8, 9), rows, 6, "mini", 3, 90), tmp_path / "a")
    result = read_sids(tmp_path / "a")
    assert (result.item_ids, result.rows.tolist()) == (["007", "7"][:item_count], rows.tolist())
    assert np.array_equal(result.sids, sids)
    assert (result.codebook_sizes, result.row_count, result.model, result.version, result.seq) == (
        (8, 9),
        6,
        "mini",
        3,
        90,
    )


def test_imported_sids_follow_the_embedding_row_order():
    imported = import_sids(make_table(a=[0, 1], b=[7, 7]), ["b", "a"], (8, 8))
    assert (imported.sids.tolist(), imported.reassignments) == ([[7, 7], [0, 1]], [])


@pytest.mark.parametrize(
    ("sids", "item_ids", "message"),
    [
        (make_table(a=[0, 8]), ["a"], r"out of range.*'a' has \[0, 8\]"),
        (make_table(a=[0, 1, 2]), ["a"], "have 3 codes"),
        (make_table(a=[0, 1], b=[0, 2]), ["a", "c"], r"no SID \('c'\).*no embedding \('b'\)"),
        (make_table(a=[0, 1]), ["a", "a"], "'a' is repeated"),
        (make_table(a=[0, 1], b=[0, 2], c=[0, 1]), ["a", "b", "c"], r"2 items share one SID \(0-1: 'a', 'c'\)"),
        (SidTable(["a"], np.array([[0, 1]]), (4, 4)), ["a"], "made for codebook sizes"),
    ],
)
def test_import_rejects_incompatible_sids(sids, item_ids, message):
    with pytest.raises(InvalidInput, match=message):
        import_sids(sids, item_ids, (8, 8))


def test_collision_resolution_changes_only_the_last_code_of_duplicates():
    sids = np.random.default_rng(0).integers(0, (4, 4, 6), (100, 3)).astype(np.int32)
    item_ids = [f"i{index}" for index in range(100)]
    imported = import_sids(SidTable(item_ids, sids), item_ids, (4, 4, 16), resolve_collisions=True)
    _, first_rows = np.unique(sids, axis=0, return_index=True)
    assert len(np.unique(imported.sids, axis=0)) == 100
    assert (imported.sids[:, :-1] == sids[:, :-1]).all()
    assert (imported.sids[first_rows] == sids[first_rows]).all()
    assert imported.sids.max() < 16
    assert {reassignment.item_id for reassignment in imported.reassignments} == set(item_ids) - {
        item_ids[row] for row in first_rows
    }
    with pytest.raises(InvalidInput, match="only 6 codes"):
        import_sids(SidTable(item_ids, sids), item_ids, (4, 4, 6), resolve_collisions=True)


@pytest.mark.parametrize("level_count", [2, 4, 16])
def test_the_checksum_of_a_long_table_sorts_its_records_as_bytes(level_count, monkeypatch):
    monkeypatch.setattr("sidstream.files.checksum._CHUNK_RECORDS", 64)
    sids = np.random.default_rng(0).choice([*range(25), 100, 101, 65_535], (2000, level_count)).astype(np.int32)
    item_ids = [f"é{row}" for row in range(len(sids))]
    records = (
        f"{'-'.join(map(str, sid))} {len(item_id) + 1} {item_id}\n" for item_id, sid in zip(item_ids, sids, strict=True)
    )
    assert (
        compute_checksum(item_ids, sids)
        == "sha256:" + hashlib.sha256(b"".join(sorted(map(str.encode, records)))).hexdigest()
    )
