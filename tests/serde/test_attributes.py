"""Attribute values, and their forms in input records."""

import base64
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pytest

from sidstream.errors import InvalidInput
from sidstream.serde.attributes import infer_attribute_type, merge_attribute_schemas, validate_attributes
from sidstream.serde.dead_letters import build_dead_letter, extract_input_message
from sidstream.serde.decoder import Decoder
from sidstream.serde.input.format import InputFormat
from sidstream.serde.records import ATTRIBUTES_HEADER, BINARY_CONTENT_TYPE, OP_HEADER
from tests.serde.records import DIMENSION, Record, build_record_batch, read_record_batch

SCHEMA = {"in_stock": "bool", "brand_id": "keyword", "countries": "keywords", "price": "number"}
VECTOR = [1, -1, 1, 1]
RAW_VECTOR = struct.pack("<4f", *VECTOR)
RAW_HEADER = ("content-type", BINARY_CONTENT_TYPE)
UPDATE_HEADER = (OP_HEADER, b"update")


def decode_attributes(value, headers=(), schema=SCHEMA, **settings):
    """Return "reason: detail", or the record's attributes and whether it has an embedding."""
    encoded = value if isinstance(value, bytes | None) else json.dumps(value).encode()
    records = read_record_batch(build_record_batch([(0, b"a", encoded, list(headers))]))
    batch, rejections = Decoder(DIMENSION, None, InputFormat(**settings), schema).decode(records)
    if rejections:
        return f"{rejections[0].reason}: {rejections[0].detail}"
    assert batch.vectors[0].any() == (not batch.is_attribute_only[0] and not batch.is_delete[0])
    assert batch.is_update[0] >= batch.is_attribute_only[0]
    return batch.attributes[0], bool(batch.vectors[0].any())


@pytest.mark.parametrize(
    "attributes",
    [{}, {"price": None}, {"countries": []}, {"in_stock": False, "brand_id": "ü", "countries": ["DE"], "price": 3}],
)
def test_every_form_gives_the_same_attributes(attributes):
    header = (ATTRIBUTES_HEADER, json.dumps(attributes).encode())
    assert decode_attributes({"embedding": VECTOR, "attributes": attributes}) == (attributes, True)
    assert decode_attributes({"embedding": VECTOR}, [header]) == (attributes, True)
    assert decode_attributes(RAW_VECTOR, [RAW_HEADER, header]) == (attributes, True)
    assert decode_attributes({"op": "update", "attributes": attributes}) == (attributes, False)
    assert decode_attributes({"attributes": attributes}, [UPDATE_HEADER]) == (attributes, False)
    assert decode_attributes(b"", [RAW_HEADER, UPDATE_HEADER, header]) == (attributes, False)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"colour": "red"}, "'colour' is not declared in index.attributes"),
        ({"\0": 1}, "is not declared"),
        ({"price": "12.5"}, "'price' is '12.5', but its type number takes a finite number"),
        ({"price": True}, "takes a finite number"),
        ({"price": float("nan")}, "takes a finite number"),
        ({"price": 2**53 + 1}, "would round"),
        ({"price": 10**400}, "would round"),
        ({"in_stock": 1}, "takes true or false"),
        ({"brand_id": 7}, "takes a string"),
        ({"brand_id": "\ud800"}, "not valid Unicode"),
        ({"brand_id": "ü" * 129}, "258 bytes; the limit is 256"),
        ({"countries": "DE"}, "takes a list of strings"),
        ({"countries": {}}, "takes a list of strings"),
        ({"countries": ["DE", None]}, "takes a list of strings"),
        ({"countries": ["x"] * 257}, "257 keywords; the limit is 256"),
        ({"countries": ["x" * 205] * 10}, "2,050 bytes; the limit is 2,048"),
        ([{"price": 1}], "object"),
    ],
)
def test_an_invalid_attribute_is_a_dead_letter(attributes, cause):
    for outcome in [
        decode_attributes({"embedding": VECTOR, "attributes": attributes}),
        decode_attributes(RAW_VECTOR, [RAW_HEADER, (ATTRIBUTES_HEADER, json.dumps(attributes).encode())]),
    ]:
        assert outcome.startswith("invalid_attribute: ")
        assert cause in outcome


def test_attributes_alone_need_an_update():
    assert 'attributes alone need op "update"' in decode_attributes({"attributes": {"price": 1}})
    assert decode_attributes(b"", [RAW_HEADER, (ATTRIBUTES_HEADER, b"{}")]).startswith("wrong_dimension")
    assert decode_attributes({"op": "update"}).startswith("invalid_embedding")


def test_a_delete_is_not_rejected_for_its_attributes():
    assert decode_attributes({"op": "delete", "attributes": {"colour": 1}}) == (None, False)
    assert decode_attributes(None, [(ATTRIBUTES_HEADER, b"invalid")]) == (None, False)


def test_an_index_without_attributes_ignores_the_field_but_rejects_the_header():
    assert decode_attributes({"embedding": VECTOR, "attributes": {"price": 1}}, schema={}) == (None, True)
    assert "not declared" in decode_attributes(RAW_VECTOR, [RAW_HEADER, (ATTRIBUTES_HEADER, b'{"a":1}')], schema={})


@pytest.mark.parametrize(
    ("fields", "settings", "expected"),
    [
        ({"title": "x"}, {}, None),
        ({"brand_id": 7, "in_stock": 0, "price": None}, {}, {"brand_id": "7", "in_stock": False, "price": None}),
        ({"countries": [49, "FR"]}, {}, {"countries": ["49", "FR"]}),
        ({"price": "free", "attributes": "x"}, {"ignore_fields": ("price", "attributes")}, None),
        ({"offer": {"eur": 2}, "price": "x"}, {"attribute_fields": {"price": "offer.eur"}}, {"price": 2}),
        ({"offer": None}, {"attribute_fields": {"price": "offer.eur"}}, {"price": None}),
        ({"offer": {}}, {"attribute_fields": {"price": "offer.eur"}}, None),
        ({"attributes": {"eur": 2, "size": 1}}, {"attribute_fields": {"price": "attributes.eur"}}, {"price": 2}),
    ],
)
def test_attributes_in_the_fields_of_another_format(fields, settings, expected):
    assert decode_attributes({"embedding": VECTOR} | fields, **settings) == (expected, True)


def test_a_dead_letter_names_the_field():
    settings = {"attribute_fields": {"price": "offer.eur"}}
    assert "from the field offer.eur" in decode_attributes({"embedding": VECTOR, "offer": {"eur": "2"}}, **settings)
    assert "offer is not an object" in decode_attributes({"embedding": VECTOR, "offer": '{"eur": 2}'}, **settings)


@pytest.mark.parametrize("has_variable_scale", [False, True])
def test_debezium_rows(has_variable_scale):
    unscaled = base64.b64encode((1250).to_bytes(2)).decode()
    price = {"scale": 2, "value": unscaled} if has_variable_scale else unscaled
    price_schema = (
        {"type": "struct", "fields": [{"field": "value", "type": "bytes"}]}
        if has_variable_scale
        else {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
    )
    row = {"embedding": VECTOR, "price": price, "in_stock": None, "brand_id": "__debezium_unavailable_value"}
    schema = {"fields": [{"field": "after", "fields": [{"field": "price"} | price_schema]}]}
    change = {"schema": schema, "payload": {"op": "u", "after": row}}
    assert decode_attributes(change, envelope="debezium") == ({"price": 12.5, "in_stock": None}, True)


def test_a_field_that_a_mongodb_document_lacks_is_unset():
    document = {"embedding": VECTOR, "price": {"$numberDecimal": "12.50"}, "brand_id": {"$numberLong": "7"}}
    change = {"op": "u", "after": json.dumps(document)}
    expected = {"price": 12.5, "brand_id": "7", "in_stock": None}
    assert decode_attributes(change, envelope="debezium-mongodb", ignore_fields=("countries",)) == (expected, True)


def test_a_dead_letter_keeps_the_attributes_header():
    record = Record(b"a", RAW_VECTOR, [RAW_HEADER, (ATTRIBUTES_HEADER, b'{"price": 1%s}' % (b" " * 20_000))])
    (rejection,) = Decoder(DIMENSION, None).decode([record])[1]
    assert extract_input_message(build_dead_letter("input", *rejection)).headers == record.headers


def test_corrupt_attributes_are_values_or_dead_letters():
    rng = random.Random(0)
    attributes = {"in_stock": True, "brand_id": "a", "countries": ["DE"], "price": {"$numberLong": "1"}}
    value = json.dumps({"op": "update", **attributes, "attributes": attributes | {"price": 1.5}}).encode()
    insertions = [b"NaN", b"1e999", b"{}", b"[]", b"null", b'"\\u0000"', b"9" * 400, b'{"$numberInt":[]}', b"\xff", b""]
    for _ in range(2000):
        start = rng.choice([index + 2 for index, byte in enumerate(value) if byte == ord(":")])
        decode_attributes(value[:start] + rng.choice(insertions) + value[start + rng.randrange(22) :])


def test_numpy_and_arrow_values_become_python_values():
    values = {"in_stock": np.True_, "brand_id": np.str_("a"), "countries": pa.scalar(["DE"]), "price": np.int8(-0)}
    result = validate_attributes(SCHEMA, values)
    assert json.dumps(result) == '{"in_stock": true, "brand_id": "a", "countries": ["DE"], "price": 0.0}'


@pytest.mark.parametrize(
    ("column", "expected"),
    [(np.ones(1, bool), "bool"), ([np.nan, "a"], "keyword"), (pa.array([None, []]), "keywords"), ([np.nan], "number")],
)
def test_a_type_is_inferred_from_the_first_value(column, expected):
    assert infer_attribute_type(column) == expected


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"price": "keyword"}, "a type cannot change"),
        ({"item_id": "keyword"}, "be none of"),
        ({"a.b": "bool"}, "must match"),
        ({f"name{index}": "bool" for index in range(29)}, "33 attributes; the limit is 32"),
    ],
)
def test_an_invalid_schema_change_is_rejected(declared, message):
    with pytest.raises(InvalidInput, match=message):
        merge_attribute_schemas(SCHEMA, declared)
