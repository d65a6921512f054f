"""Attribute columns, as users' programs save them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read.attributes import parse_attribute_cell
from sidstream.files.read.embeddings import read_embeddings
from sidstream.serde.attributes import decode_attributes

SCHEMA = {"in_stock": "bool", "brand_id": "keyword", "countries": "keywords", "price": "number"}
EXPECTED = [
    {"in_stock": True, "brand_id": "7", "countries": ["DE", "NA"], "price": 19.99},
    {"in_stock": False, "brand_id": None, "countries": None, "price": None},
]


def read_rows(path, **options):
    embeddings = read_embeddings(path, attribute_schema=SCHEMA, **options)
    return embeddings.item_ids, embeddings.vectors.shape[1], list(map(decode_attributes, embeddings.attributes.texts))


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_typed_columns(tmp_path, write):
    columns = {
        "article_id": ["a", "b"],
        "embedding": [[0.5, 0.25], [0.1, 0.2]],
        "in_stock": [1, 0],
        "brand_id": [7.0, float("nan")],
        "countries": [["DE", "NA"], None],
        "price": pa.array([19.99, None], pa.float32()),
    }
    write(pa.table(columns), str(tmp_path / "items"))
    assert read_rows(tmp_path / "items") == (["a", "b"], 2, EXPECTED)


@pytest.mark.parametrize(
    ("text", "dimension"),
    [
        ("id,In Stock,brand_id,countries,price,x0,x1\na,TRUE,7,\"['DE', 'NA']\",19.99,.5,.2\nb,no,,,,.1,.3\n", 2),
        ("id;in_stock;brand_id;countries;price\na;yes;7;DE|NA;19,99\nb;FALSE;;;NA\n", 0),
    ],
)
def test_delimited_text(tmp_path, text, dimension):
    (path := tmp_path / "items.csv").write_text(text)
    assert read_rows(path, are_vectors_optional=True) == (["a", "b"], dimension, EXPECTED)


def test_the_table_of_ids_holds_the_attributes_of_a_matrix(tmp_path):
    np.save(tmp_path / "items.npy", np.full((2, 3), 0.5))
    (tmp_path / "items.csv").write_text("sku,in_stock\na,t\nb,f\n")
    expected = [{"in_stock": True}, {"in_stock": False}]
    assert read_rows(tmp_path / "items.npy", ids=tmp_path / "items.csv") == (["a", "b"], 3, expected)


def test_json_distinguishes_an_absent_key_from_null_and_finds_late_keys(tmp_path):
    records = [{"id": row, "price": row} for row in range(40)]
    records += [{"id": "a", "price": None, "in_stock": "yes"}, {"id": "b", "attributes": {"countries": ["DE"]}}]
    (path := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = read_rows(path, are_vectors_optional=True)[2]
    assert rows[39:] == [{"price": 39}, {"price": None, "in_stock": True}, {"countries": ["DE"]}]


@pytest.mark.parametrize(
    "text", ['["DE", "a b"]', "['DE', 'a b']", "['DE' 'a b']", '{DE,"a b"}', "[DE, a b]", "DE, a b", "DE;a b", "DE|a b"]
)
def test_lists_as_text(text):
    assert parse_attribute_cell(text, "keywords") == ["DE", "a b"]


@pytest.mark.parametrize(
    ("column", "cell"),
    [("in_stock", "maybe"), ("price", '"1,234"'), ("price", "$5"), ("price", "1e999"), ("countries", "['DE'")],
)
def test_a_bad_value_names_its_line_and_column(tmp_path, column, cell):
    (path := tmp_path / "items.csv").write_text(f"item_id,{column}\na,1\nb,{cell}\n")
    with pytest.raises(InvalidInput, match=rf"line 3 \(id 'b'\).*'{column}'"):
        read_rows(path, are_vectors_optional=True)


def test_a_table_needs_vectors_or_attributes(tmp_path):
    (path := tmp_path / "items.csv").write_text("item_id,cost\na,1\nb,2\n")
    with pytest.raises(InvalidInput, match="no vectors and no declared attribute"):
        read_rows(path, are_vectors_optional=True)
