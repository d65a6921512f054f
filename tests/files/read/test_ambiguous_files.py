"""Files that are easy to misread. Each is read correctly, or rejected with the cause and the fix."""

import base64
import bz2
import json
import lzma
import re
import struct

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read.embeddings import read_embeddings
from sidstream.files.read.labels import read_labels
from sidstream.files.sid_import import import_sids
from sidstream.files.sid_table import read_sids
from tests.files.read.test_embeddings import IDS, VECTORS, assert_embeddings_equal, format_csv, get_read_error

SKUS = [f"sku{row}" for row in range(8)]
VECTOR_LISTS = VECTORS.tolist()


def write_text(path, text):
    path.write_text(text)
    return path


def write_tables(directory, **columns):
    """Write the same table as Parquet, Feather, an Arrow stream and JSON Lines, and return the paths."""
    table = pa.table(columns)
    pq.write_table(table, directory / "a.parquet")
    pyarrow.feather.write_feather(table, directory / "a.feather", chunksize=3)
    with pa.ipc.new_stream(directory / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    write_text(directory / "a.jsonl", "\n".join(map(json.dumps, table.to_pylist())))
    return [directory / f"a.{suffix}" for suffix in ("parquet", "feather", "arrow", "jsonl")]


@pytest.mark.parametrize(
    ("id_delimiter", "delimiter"),
    [
        (":", " "),
        (":", ","),
        ("=", " "),
        (": ", " "),
        (":", "\t"),
        (" ", ","),
        (" ", "\t"),
        ("/", " "),
        ("->", ";"),
        (", ", "\t"),
        ("#", ","),
    ],
)
@pytest.mark.parametrize("vectors", [VECTORS, (VECTORS * 9).astype(int)])
def test_an_id_joined_to_the_first_value_is_rejected(tmp_path, id_delimiter, delimiter, vectors):
    lines = [f"{710 + row}{id_delimiter}{delimiter.join(map(str, vector))}" for row, vector in enumerate(vectors)]
    assert "one separator" in get_read_error(write_text(tmp_path / "a.txt", "\n".join(lines)))


def test_integers_beside_the_vectors_do_not_become_a_dimension(tmp_path):
    integers = np.arange(8) % 3
    for name, matrix in {"first": np.c_[integers, VECTORS], "last": np.c_[VECTORS, integers]}.items():
        np.save(tmp_path / "a.npy", matrix)
        np.savez(tmp_path / "a.npz", ids=SKUS, vectors=matrix)
        np.savetxt(tmp_path / "a.txt", matrix)
        write_text(
            tmp_path / "a.csv",
            format_csv(None, [[item_id, *vector] for item_id, vector in zip(SKUS, matrix, strict=True)]),
        )
        for path in tmp_path.iterdir():
            assert f"the {name} value of every vector is a whole number" in get_read_error(path)
            assert read_embeddings(path, embedding_column="*").vectors.shape == (8, 21)


def test_integer_dimensions_are_accepted(tmp_path):
    for matrix in (np.c_[np.zeros(8), VECTORS], (VECTORS * 99).round(), np.eye(8)):
        np.save(tmp_path / "a.npy", matrix)
        assert (read_embeddings(tmp_path / "a.npy").vectors == matrix).all()


@pytest.mark.parametrize("line", ["sku{0}\t{0}", "{0}\tsku{0}", "sku{0} {0}", "sku{0},{0}", "sku{0};Red shoe"])
def test_an_id_file_with_a_second_column_is_rejected(tmp_path, line):
    np.save(matrix := tmp_path / "m.npy", VECTORS)
    ids = write_text(tmp_path / "ids.txt", "\n".join(map(line.format, range(8))))
    assert "several columns" in get_read_error(matrix, ids=ids)


def test_a_map_from_id_to_row_must_be_in_row_order(tmp_path):
    np.save(matrix := tmp_path / "m.npy", VECTORS)
    pairs = list(zip(SKUS, range(8), strict=True))
    for name, format_pairs in {
        "a.tsv": lambda rows: format_csv(None, rows, "\t"),
        "a.json": lambda rows: json.dumps(dict(rows)),
    }.items():
        assert_embeddings_equal(read_embeddings(matrix, ids=write_text(tmp_path / name, format_pairs(pairs))), SKUS)
        assert "not in order" in get_read_error(matrix, ids=write_text(tmp_path / name, format_pairs(pairs[::-1])))


@pytest.mark.parametrize("features", [[1, 0, 1], [0.5, 0.25], [0.5] * 40])
def test_a_vector_like_name_does_not_override_another_embedding_column(tmp_path, features):
    np.savez(archive := tmp_path / "a.npz", ids=IDS, features=[features[:3]] * 8, bert=VECTORS)
    for path in [*write_tables(tmp_path, id=IDS, features=[features] * 8, bert=VECTOR_LISTS), archive]:
        assert "'features', 'bert'; choose with --embedding-column" in get_read_error(path)
        assert_embeddings_equal(read_embeddings(path, embedding_column="bert"))


def test_short_lists_and_lists_of_ids_are_not_the_vectors(tmp_path):
    other_columns = {"coordinates": [[52.5, 13.4]] * 8, "tokens": [list(range(30))] * 8, "category_ids": [[1, 2]] * 8}
    for path in write_tables(tmp_path, id=IDS, embedding=VECTOR_LISTS, **other_columns):
        assert_embeddings_equal(read_embeddings(path))
    for path in write_tables(tmp_path, id=IDS, category_ids=other_columns["category_ids"]):
        assert "no vectors among" in get_read_error(path)


def test_spark_dense_vectors_are_read_and_sparse_vectors_rejected(tmp_path):
    dense = [{"type": 1, "size": None, "indices": None, "values": row} for row in VECTOR_LISTS]
    for path in write_tables(tmp_path, id=IDS, category_ids=[[1, 2]] * 8, w2v=dense):
        assert_embeddings_equal(read_embeddings(path))
    sparse = [{"type": 0, "size": 99, "indices": [index, 50], "values": [0.5, 1.5]} for index in range(8)]
    for path in write_tables(tmp_path, id=IDS, category_ids=[[1, 2]] * 8, features=sparse):
        assert "sparse" in get_read_error(path)


@pytest.mark.parametrize("name", ["brand_id", "sellerId", "Category ID"])
def test_a_foreign_key_is_not_inferred_as_the_item_id(tmp_path, name):
    for path in write_tables(tmp_path, title=SKUS, **{name: IDS}, embedding=VECTOR_LISTS):
        assert re.search("no obvious id column .* --id-column", get_read_error(path))
        assert_embeddings_equal(read_embeddings(path, id_column=name))
        with pytest.raises(InvalidInput, match="lacks some of the items"):
            read_labels(path, item_ids=["2", "3"])
    for path in write_tables(tmp_path, article_id=IDS, embedding=VECTOR_LISTS):
        assert_embeddings_equal(read_embeddings(path))


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">f4", "<f2"])
@pytest.mark.parametrize("seed", range(4))
def test_base64_of_another_dtype_is_rejected(tmp_path, dtype, seed):
    exact = np.random.default_rng(seed).standard_normal((8, 32)) / [1, 20][seed % 2]
    vectors = exact if seed < 2 else exact.astype("f4")
    cells = [base64.b64encode(row.astype(dtype).tobytes()).decode() for row in vectors]
    for path in write_tables(tmp_path, id=IDS, embedding=cells):
        assert "does not look like little-endian float32" in get_read_error(path)


def test_a_directory_must_hold_one_table(tmp_path):
    def write_directory(name, first, second, **extra_columns):
        for relative_path, rows, extra in ((first, slice(3), {}), (second, slice(3, None), extra_columns)):
            (path := tmp_path / name / relative_path).parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"id": IDS[rows], "embedding": VECTOR_LISTS[rows]} | extra), path)
        return tmp_path / name

    assert_embeddings_equal(read_embeddings(write_directory("a", "day=9/0.parquet", "day=10/0.parquet")))
    assert "'items', 'users' may hold different tables" in get_read_error(
        write_directory("b", "items/0.parquet", "users/0.parquet")
    )
    assert "different tables" in get_read_error(write_directory("c", "0.parquet", "old/0.parquet"))
    assert "only some have 'age'" in get_read_error(
        write_directory("d", "items.parquet", "users.parquet", age=range(5))
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,code_0,code_1,code_2,dedup\na,1,2,3,0\nb,1,2,4,0\n", "'dedup' could be one more level"),
        ("id,c1,c2,n\na,1,2,0\nb,1,3,0\n", "'n' could be one more level"),
        ("id,sid,collision_index\na,1-2,0\nb,1-3,0\n", "'collision_index' could be one more level"),
        ("id,code_0,code_1,code_2\na,1,2,\nb,1,3,\n", "has 2 codes, not 3"),
        ("id,code_0,code_1,code_2\na,1,,2\nb,1,,3\n", "has 2 codes, not 3"),
        ("id,code_0,code_1\na,1,2\nb,1,3\nTotal,2,5\n", "looks like a total"),
        ("id,code_0,code_1\na,1,2\nb,1,3\n,2,5\n", "line 4 has no id"),
        ("id,sid\n1.0,1-2\n2.0,1-3\n", "written as a float"),
    ],
)
def test_no_level_is_dropped_and_no_total_becomes_an_item(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        read_sids(write_text(tmp_path / "a.csv", text))


def test_categories_are_never_titles(tmp_path):
    path = write_text(tmp_path / "a.csv", "id,title,category\na,Soap,Bath\nb,Comb,Hair\n")
    assert read_labels(path, item_ids=["a", "b"], categories=True) == {"a": "Bath", "b": "Hair"}
    assert read_labels(path, item_ids=["a", "b"]) == {"a": "Soap", "b": "Comb"}
    for text in ("id,title\na,Soap\n", "id,title,brand\na,Soap,Acme\n"):
        with pytest.raises(InvalidInput, match="--category-column"):
            read_labels(write_text(path, text), item_ids=["a"], categories=True)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_object_keyed_by_id_is_a_table(tmp_path, indent):
    path = tmp_path / "item.json"
    assert_embeddings_equal(
        read_embeddings(write_text(path, json.dumps(dict(zip(IDS, VECTOR_LISTS, strict=True)), indent=indent)))
    )
    items = {
        item_id: {"title": f"The {item_id}", "brand_id": 4, "emb": row}
        for item_id, row in zip(IDS, VECTOR_LISTS, strict=True)
    }
    assert_embeddings_equal(read_embeddings(write_text(path, json.dumps(items, indent=indent))))
    assert read_labels(path, item_ids=IDS) == {item_id: f"The {item_id}" for item_id in IDS}
    assert "'a' is repeated" in get_read_error(write_text(path, '{"a": [1, 2], "b": [1, 2], "a": [3, 4]}'))


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("embedding", lambda row: row),
        ("embedding", lambda row: {"list": [{"element": value} for value in row]}),
        ("embedding.body.embedding", lambda row: {"status": 200, "body": {"id": "r1", "embedding": row}}),
    ],
)
def test_arrow_files_and_nested_fields_are_read(tmp_path, name, wrap):
    for path in write_tables(tmp_path, id=IDS, embedding=list(map(wrap, VECTOR_LISTS))):
        log_lines = []
        assert_embeddings_equal(read_embeddings(path, log_callback=log_lines.append))
        assert log_lines == [f"{path}: ids from 'id', vectors of 20 values from {name!r}"]
        assert_embeddings_equal(read_embeddings(path, embedding_column=name))


def test_batch_api_responses_are_read_by_custom_id(tmp_path):
    responses = (
        {
            "id": f"request{index}",
            "custom_id": IDS[index],
            "response": {"body": {"data": [{"index": 0, "embedding": row}]}},
        }
        for index, row in enumerate(VECTOR_LISTS)
    )
    path = write_text(tmp_path / "a.jsonl", "\n".join(map(json.dumps, responses)))
    assert "'id', 'custom_id'; choose" in get_read_error(path)
    assert_embeddings_equal(read_embeddings(path, id_column="custom_id"))


def test_an_sid_matrix_is_aligned_with_the_embedding_rows(tmp_path):
    np.save(path := tmp_path / "sids.npy", [[3, 1], [0, 2]])
    assert import_sids(read_sids(path), ["b", "a"], (4, 4)).sids.tolist() == [[3, 1], [0, 2]]
    with pytest.raises(InvalidInput, match="2 SIDs with no ids, but 3 embeddings"):
        import_sids(read_sids(path), ["a", "b", "c"], (4, 4))
    np.save(static := tmp_path / "static_sids.npy", [[0, 2], [3, 1]])
    write_text(tmp_path / "static_ids.json", '["a", "b"]')
    assert import_sids(read_sids(static), ["b", "a"], (4, 4)).sids.tolist() == [[3, 1], [0, 2]]
    for matrix, message in ((VECTORS, "must be integers"), ([[1, -1]], "codes run from 0")):
        np.save(path, matrix)
        with pytest.raises(InvalidInput, match=message):
            read_sids(path)


@pytest.mark.parametrize(
    ("magic_bytes", "name"),
    [
        (struct.pack("<Q", 0x280) + b'{"vectors":{"dtype":"F32"', "safetensors"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS"),
        (b"Obj\x01\x04", "Avro"),
        (pa.compress(b"id,vector", "zstd", asbytes=True), "zstd"),
        (bz2.compress(b"id,vector"), "bzip2"),
        (lzma.compress(b"id,vector"), "xz"),
    ],
)
def test_an_unsupported_format_is_named(tmp_path, magic_bytes, name):
    (tmp_path / "data.parquet").write_bytes(magic_bytes)
    for path in (tmp_path / "data.parquet", tmp_path):
        assert name in get_read_error(path).removeprefix(str(path))
