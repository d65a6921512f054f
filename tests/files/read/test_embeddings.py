import base64
import csv
import gzip
import io
import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read import dialect, source
from sidstream.files.read.embeddings import read_embeddings
from sidstream.limits import MAX_DIMENSION, MAX_ID_BYTES

IDS = ["10", "2", "007", "7", "商品", 'a,"b"', "NA", "=1+1"]
VECTORS = np.random.default_rng(0).standard_normal((8, 20)).round(4).astype(np.float32)
DIMENSION_NAMES = [f"dim_{index}" for index in range(20)]


def format_csv(header, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows] if header else rows)
    return text.getvalue()


def format_wide_csv(item_ids, vectors, delimiter=","):
    return format_csv(
        ["item_id", *DIMENSION_NAMES],
        [[item_id, *vector] for item_id, vector in zip(item_ids, vectors, strict=True)],
        delimiter,
    )


def make_csv_writer(format_vector, delimiter=","):
    def write_csv(path, item_ids, vectors):
        rows = zip(item_ids, map(format_vector, vectors), strict=True)
        path.write_text(format_csv(["Item ID", "Embedding"], rows, delimiter))

    return write_csv


def format_jsonl(item_ids, vectors):
    pairs = zip(item_ids, vectors, strict=True)
    return "".join(json.dumps({"item_id": item_id, "embedding": vector.tolist()}) + "\n" for item_id, vector in pairs)


def write_parquet(path, item_ids, vectors):
    pq.write_table(pa.table({"sku": item_ids, "tags": [[1, 2]] * len(item_ids), "vector": list(vectors)}), path)


def write_part_files(path, item_ids, vectors):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for part_index, rows in ((2, slice(3)), (10, slice(3, None))):
        write_parquet(path / f"items-{part_index}.parquet", item_ids[rows], vectors[rows])


def write_wide_parquet(path, item_ids, vectors):
    # In text order, where dim_10 comes before dim_2.
    pq.write_table(pa.table({"id": item_ids} | dict(sorted(zip(DIMENSION_NAMES, vectors.T, strict=True)))), path)


WRITERS = {
    "a.npz": lambda path, ids, vectors: np.savez(path, ids=ids, embeddings=vectors),
    "compressed.npz": lambda path, ids, vectors: np.savez_compressed(path, item_id=ids, x=np.asfortranarray(vectors)),
    "a.parquet": write_parquet,
    "directory": write_part_files,
    "wide.parquet": write_wide_parquet,
    "a.jsonl": lambda path, ids, vectors: path.write_text(format_jsonl(ids, vectors)),
    "a.json": lambda path, ids, vectors: path.write_text(
        "[" + ",\n".join(format_jsonl(ids, vectors).splitlines()) + "]"
    ),
    "wide.csv": lambda path, ids, vectors: path.write_text(format_wide_csv(ids, vectors)),
    "wide.TSV": lambda path, ids, vectors: path.write_text(format_wide_csv(ids, vectors, "\t")),
    "python.csv": make_csv_writer(lambda vector: str(vector.tolist())),
    "python.tsv": make_csv_writer(lambda vector: str(vector.tolist()), "\t"),
    "scalars.csv": make_csv_writer(lambda vector: str(list(vector))),
    "numpy.csv": make_csv_writer(str),
    "repr.csv": make_csv_writer(repr),
    "base64.csv": make_csv_writer(lambda vector: base64.b64encode(vector.tobytes()).decode()),
}


def get_read_error(path, **options):
    with pytest.raises(InvalidInput) as error_info:
        read_embeddings(path, **options)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def assert_embeddings_equal(result, item_ids=IDS):
    assert result.item_ids == item_ids
    np.testing.assert_allclose(result.vectors, VECTORS, rtol=1e-5)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_items_gzipped_or_not(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, IDS, VECTORS)
    assert_embeddings_equal(read_embeddings(path))
    assert read_embeddings(path).has_ids
    if path.is_file():
        compressed = gzip.compress(path.read_bytes())
        path = tmp_path / f"{name}.gz"
        path.write_bytes(compressed)
        assert_embeddings_equal(read_embeddings(path))
        path.write_bytes(compressed[:-12])
        assert name in get_read_error(path)


@pytest.mark.parametrize("name", WRITERS)
def test_invalid_rows_are_counted_and_located(tmp_path, name):
    vectors = VECTORS.copy()
    vectors[1, 3] = np.nan
    vectors[2, 0] = np.inf
    vectors[3] = 0
    WRITERS[name](tmp_path / name, [*IDS[:5], "", "x" * (MAX_ID_BYTES + 1), "last"], VECTORS)
    assert re.search("2 bad rows.*has no id.*limit of 512 bytes", get_read_error(tmp_path / name))
    WRITERS[name](tmp_path / f"2{name}", IDS, vectors)
    message = get_read_error(tmp_path / f"2{name}")
    assert re.search(r"3 bad rows.*'2'\) has a NaN.*'007'\) has an infinite.*'7'\) is a zero", message)
    WRITERS[name](tmp_path / f"3{name}", [*IDS[:7], "007"], VECTORS)
    assert "id '007' is repeated" in get_read_error(tmp_path / f"3{name}")


@pytest.mark.parametrize("name", WRITERS)
def test_large_files_spill_to_a_memory_map(tmp_path, monkeypatch, name):
    monkeypatch.setattr(source, "SPILL_THRESHOLD_BYTES", 300)
    WRITERS[name](tmp_path / name, IDS, VECTORS)
    result = read_embeddings(tmp_path / name)
    assert isinstance(result.vectors, np.memmap)
    assert_embeddings_equal(result)


def add_index_column(text):
    lines = text.splitlines()
    return "\n".join([f",{lines[0]}", *(f"{row},{line}" for row, line in enumerate(lines[1:]))])


CANONICAL_CSV = format_wide_csv(IDS, VECTORS)
CSV_VARIANTS = {
    "bom and crlf": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "old mac": CANONICAL_CSV.replace("\n", "\r"),
    "title": "Spring catalogue\nExported 2024, by hand\n\n" + CANONICAL_CSV,
    "padded title": "Spring catalogue" + "," * 20 + "\n" + CANONICAL_CSV,
    "group names": "Item,Features" + "," * 19 + "\n" + CANONICAL_CSV,
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n" + "," * 20 + "\n  \n"),
    "capitals": CANONICAL_CSV.replace("item_id", "ITEM_ID").replace("dim", "Dim"),
    "pipes": format_wide_csv(IDS, VECTORS, "|"),
    "decimal commas": "sep=;\n" + format_wide_csv(IDS, VECTORS, ";").replace(".", ","),
    "decimal commas and an empty row": format_wide_csv(IDS, VECTORS, ";").replace(".", ",") + ";;\n",
    "spaces": format_wide_csv(IDS, VECTORS, ";").replace(";", "; "),
    "pandas index": add_index_column(CANONICAL_CSV),
    "pandas numbers": CANONICAL_CSV.replace("dim_", ""),
    "trailing separator": CANONICAL_CSV.replace("\n", ",\n"),
    "no header": CANONICAL_CSV.partition("\n")[2],
    "joined files": format_wide_csv(IDS[:3], VECTORS[:3]) + format_wide_csv(IDS[3:], VECTORS[3:]),
    "typographic minus": CANONICAL_CSV.replace("-", "\u2212"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_read_like_the_canonical_csv(tmp_path, variant):
    (tmp_path / "a.csv").write_bytes(CSV_VARIANTS[variant].encode())
    assert_embeddings_equal(read_embeddings(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Title\nid,vector\n\na,"[1\n 2]"\nb,"[1 x]"\n', r"line 6 \(id 'b'\) has 'x'"),
        ("id,d0,d1\na,1,2\nb,1\nc,1,2,3\nd,1,2\ne,1,2\n", r"line 3 .* 2 cells, not 3; line 4 .* 4 cells"),
        ("a,0.5\nb,0.5,0.5\nc,0.5,0.25\nd,0.5,0.25\n", "line 1"),
        ("id,vector\na,[1 2 3]\nb,[1 2]\nc,[3 4]\n", r"1 bad row: line 2 \(id 'a'\) has 3 values, not 2"),
        ("id,vector\na,[0.1 0.2 ... 0.3]\n", "shortened"),
        ('id,vector\na,"[[1, 2], [3, 4]]"\n', "nested"),
        ("id,title,vector\na,x,[1 2]\n,y,\n", "line 3 has no id"),
        ('id,d0,d1,title\na,1,2,"Best\nb,3,4,x\nc,5,6,"Other\nd,7,8,y\ne,1,1,z\n', "line 2 opens a quote"),
        ("id,vector\na,[1 2]\n b ,[1 2]\n", "spaces around its id"),
        ("id,vector\n1.0,[1 2]\n2.0,[1 2]\n", "written as a float"),
        ("id,d0,d1\na,1,2\nb,3,4\nTotal,4,6\n", "'Total', looks like a total"),
        ("id,d0,d1,d3\na,1,2,3\n", "jump from 'd1' to 'd3'"),
        ("id,sku,vector\na,b,[1 2]\n", "'id', 'sku'; choose with --id-column"),
        ("title,vector\na,[1 2]\n", "no obvious id column among 'title'"),
        ("id,a_vector,b_vector\na,[1 2],[3 4]\n", "'a_vector', 'b_vector'; choose with --embedding-column"),
        ("id,price,rating\na,1.5,2\n", "no vectors among"),
        ("5,9,2\n6,1,7\n", "could be ids"),
        ("id,vector\n", "no rows"),
        ("", "empty"),
        ('{"id": "a", "vector": [1, 2]}\n\n{"id": "b", "vec\n', "line 3 is not valid JSON"),
        ('{"id": true, "vector": [1, 2]}\n', "neither text nor a number"),
        ('{"id": "a", "vector": [1, 2]}\n{"id": NaN, "vector": [1, 2]}\n', "line 2 has no id"),
        (
            '{"id": "a", "vector": [1, 2]}\n{"id": "b", "vector": ' + "[" * 50_000 + "\n",
            "line 2 is not valid",
        ),
        ('{"id": "a", "vector": [' + "1," * MAX_DIMENSION + "1]}", "limit is 1 to 16,384"),
        ("x" * (5 << 20), "longer than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_or_ambiguous_file_is_rejected_with_its_cause(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    assert re.search(message, get_read_error(tmp_path / "a.txt"))


def test_options_resolve_ambiguous_columns(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,sku,a_vector,b_vector,e0,e1\n1.0,x,[1 2],[3 4],5,6\n")
    result = read_embeddings(path, id_column="SKU", embedding_column="B_Vector")
    assert (result.item_ids, result.vectors.tolist()) == (["x"], [[3, 4]])
    result = read_embeddings(path, id_column="id", embedding_column="e*")
    assert (result.item_ids, result.vectors.tolist()) == (["1.0"], [[5, 6]])
    path.write_text("5,9,2\n6,1,7\n")
    assert read_embeddings(path, embedding_column="*").vectors.tolist() == [[5, 9, 2], [6, 1, 7]]
    assert read_embeddings(path, id_column="first column").item_ids == ["5", "6"]


def test_json_ids_are_read_verbatim(tmp_path):
    item_ids = ['"007"', "7", "123456789012345678901234567890", '"\\u00e9"']
    lines = [f'{{"id": {item}, "price": NaN, "Vector": [1, 2]}}' for item in item_ids]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n\n".join(lines))
    assert read_embeddings(tmp_path / "a.jsonl").item_ids == ["007", "7", item_ids[2], "é"]


@pytest.mark.parametrize("irregular_row", ["\n" + "," * 21, '\nq,"two\nlines"' + ",1" * 20])
@pytest.mark.parametrize("block_bytes", range(1000, 1200, 25))
def test_an_irregular_row_in_a_later_block_drops_and_duplicates_no_row(
    tmp_path, monkeypatch, block_bytes, irregular_row
):
    monkeypatch.setattr(dialect, "BATCH_BYTES", block_bytes)
    vectors = np.tile(VECTORS, (20, 1))
    lines = format_csv(
        ["id", "title", *DIMENSION_NAMES], [[f"i{index}", "t", *vector] for index, vector in enumerate(vectors)]
    ).splitlines()
    (tmp_path / "a.csv").write_text("\n".join(line + irregular_row * (index == 90) for index, line in enumerate(lines)))
    result = read_embeddings(tmp_path / "a.csv")
    is_original = np.array(result.item_ids) != "q"
    assert [item_id for item_id in result.item_ids if item_id != "q"] == [f"i{index}" for index in range(160)]
    assert result.item_ids.count("q") == irregular_row.count("q")
    assert (result.vectors[is_original] == vectors).all()


def test_a_matrix_without_ids_gets_positional_ids(tmp_path):
    np.savetxt(tmp_path / "spaces.txt", VECTORS)
    np.savetxt(tmp_path / "commas.csv", VECTORS, delimiter=",")
    np.savez(tmp_path / "bare.npz", VECTORS)
    (tmp_path / "pandas.csv").write_text(add_index_column(format_csv(list(range(20)), VECTORS)))
    (tmp_path / "lists.jsonl").write_text("\n".join(str(row) for row in VECTORS.tolist()))
    for path in tmp_path.iterdir():
        assert_embeddings_equal(read_embeddings(path), list("01234567"))
        assert not read_embeddings(path).has_ids


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "f2", "f4", ">f4", "f8"])
def test_npy_is_memory_mapped_with_its_dtype(tmp_path, dtype):
    vectors = np.array([[0, 3], [2, 1], [0, 0]], dtype)
    np.save(tmp_path / "a.npy", vectors[:2])
    result = read_embeddings(tmp_path / "a.npy")
    assert isinstance(result.vectors, np.memmap)
    assert (result.vectors.dtype, result.item_ids, result.has_ids) == (dtype, ["0", "1"], False)
    np.save(tmp_path / "b.npy", vectors)
    assert "1 bad row: row 2 is a zero vector" in get_read_error(tmp_path / "b.npy")


def test_validation_does_not_underflow_or_overflow(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1e-30, 0], [1e30, 1e30]], np.float32))
    assert len(read_embeddings(tmp_path / "a.npy").item_ids) == 2


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([[PicklePayload(tmp_path / "executed")] * 2] * 8, dtype=object)
    np.save(tmp_path / "a.npy", objects)
    np.save(tmp_path / "good.npy", VECTORS)
    np.savez(tmp_path / "a.npz", ids=objects[:, 0], vectors=VECTORS)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(objects))
    for name in ("a.npy", "a.npz", "b.npy"):
        assert "pickle" in get_read_error(tmp_path / name).removeprefix(str(tmp_path))
    assert "pickled Python" in get_read_error(tmp_path / "good.npy", ids=tmp_path / "a.npy")
    assert not (tmp_path / "executed").exists()


def test_corrupt_or_wrongly_shaped_arrays_are_rejected(tmp_path):
    path = tmp_path / "a.npy"
    for array in (VECTORS[0], VECTORS[None], VECTORS.astype(complex), VECTORS.astype(str)):
        np.save(path, array)
        assert "real numbers shaped" in get_read_error(path)
    np.save(path, VECTORS)
    valid_bytes = path.read_bytes()
    for data, message in (
        (valid_bytes[:-1], "truncated"),
        (valid_bytes * 2, "follow the array"),
        (valid_bytes[:20], "header"),
    ):
        path.write_bytes(data)
        assert message in get_read_error(path)
    np.savez(tmp_path / "a.npz", np.tile(VECTORS, (99, 1)))
    path.write_bytes((tmp_path / "a.npz").read_bytes().replace(VECTORS[7].tobytes(), VECTORS[6].tobytes()))
    assert "CRC" in get_read_error(path)
    path.write_bytes(CANONICAL_CSV.encode("utf-16"))
    assert "not UTF-8" in get_read_error(path)


def test_id_files(tmp_path):
    np.save(tmp_path / "m.npy", VECTORS)
    np.save(tmp_path / "ids.npy", IDS)
    texts = {
        "plain.txt": "\n".join(IDS),
        "header.txt": "\ufeff" + "\r\n".join(["item_id", *IDS, "", ""]),
        "bare.csv": format_csv(None, [[item_id] for item_id in IDS]),
        "table.csv": format_csv(["title", "ASIN"], [["t", item_id] for item_id in IDS]),
        "list.json": json.dumps(IDS),
        "items.jsonl": format_jsonl(IDS, VECTORS),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
    for name in [*texts, "ids.npy"]:
        assert_embeddings_equal(read_embeddings(tmp_path / "m.npy", ids=tmp_path / name))
    for lines, message in (
        (IDS[1:], "7 ids, but there are 8 vectors"),
        (["id", *IDS[1:]], "7 ids, but there are 8 vectors"),
        ([*IDS[1:], "2"], "'2' is repeated, at entry 1 and entry 8"),
        (["", *IDS[1:]], "7 ids, but there are 8 vectors"),
    ):
        (tmp_path / "bad.txt").write_text("\n".join(lines))
        assert message in get_read_error(tmp_path / "m.npy", ids=tmp_path / "bad.txt")


def test_parquet_as_pandas_and_polars_write_it(tmp_path):
    path = tmp_path / "a.parquet"
    vectors = pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 20)
    index = {"kind": "range", "name": "item_id", "start": 1, "stop": 9, "step": 1}
    pq.write_table(pa.table({"emb": vectors}, metadata={"pandas": json.dumps({"index_columns": [index]})}), path)
    assert_embeddings_equal(read_embeddings(path), list("12345678"))
    times = pa.array(range(8), pa.timestamp("ns"))
    pq.write_table(pa.table({"id": pa.array(IDS).dictionary_encode(), "at": times, "emb": vectors}), path)
    assert_embeddings_equal(read_embeddings(path))
    pq.write_table(pa.table({"id": np.arange(8.0), "emb": vectors}), path)
    assert_embeddings_equal(read_embeddings(path), list("01234567"))
    pq.write_table(pa.table({"id": [1.0, 2.0**60], "emb": vectors[:2]}), path)
    assert "not an exact integer" in get_read_error(path)
    pq.write_table(pa.table({"id": list("abcde"), "emb": [None, [1.0], [1, None], [1, 2], [3, 4]]}), path)
    assert re.search("3 bad rows.*no vector.*1 values, not 2.*missing value", get_read_error(path))
