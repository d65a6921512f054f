"""A third-party record is decoded as intended, or rejected with the name of the setting that decodes it."""

import base64
import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidstream.errors import InvalidInput
from sidstream.files.read.embeddings import read_embeddings
from sidstream.serde.decoder import Decoder
from sidstream.serde.input.format import InputFormat
from sidstream.serde.records import BINARY_CONTENT_TYPE, EXACT_BINARY_CONTENT_TYPE
from tests.serde.records import DIMENSION, MODEL, Record, decode_and_cross_check, quick_settings

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ONES = [1, 1, 1, 1]
UNIT_VECTOR = [0.5] * 4
RAW_VECTOR = struct.pack("<4f", *ONES)
BIG_ENDIAN_VECTOR = struct.pack(">4f", *ONES)
BINARY_HEADERS = [("content-type", BINARY_CONTENT_TYPE)]
DEBEZIUM = {"envelope": "debezium", "id_field": "id", "key_format": "json"}


def build_record(key, value=None, headers=()):
    encoded = [json.dumps(field).encode() if isinstance(field, dict) else field for field in (key, value)]
    return Record(*encoded, headers)


def build_row(**fields):
    return {"embedding": ONES, **fields}


def build_change(op, before=None, after=None):
    return {"before": before, "after": after, "op": op, "source": {"table": "items"}, "ts_ms": 1}


def wrap_in_connect(payload):
    return {"schema": {"type": "struct", "fields": [{"type": "int64"}] * 40}, "payload": payload}


def encode_long(number):
    return struct.pack(">q", number)


def get_rejection_detail(record, **settings):
    (rejection,) = Decoder(DIMENSION, MODEL, InputFormat(**settings)).decode([record])[1]
    # A dead letter truncates a longer detail.
    assert len(rejection.detail) <= 300
    return rejection.detail


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        (build_record(encode_long(123), build_row(item_id=123)), {"key_format": "integer"}, ("123", UNIT_VECTOR)),
        (build_record(encode_long(123)), {"key_format": "integer"}, ("123", None)),
        (build_record(encode_long(-2)), {"key_format": "integer"}, ("-2", None)),
        (build_record(struct.pack(">i", 200)), {"key_format": "integer"}, ("200", None)),
        (build_record(encode_long(77), RAW_VECTOR, BINARY_HEADERS), {"key_format": "integer"}, ("77", UNIT_VECTOR)),
        (build_record({"item_id": 123}, build_row(item_id=123)), {"key_format": "json"}, ("123", UNIT_VECTOR)),
        (build_record({"item_id": 123}), {"key_format": "json"}, ("123", None)),
        (build_record(wrap_in_connect({"item_id": 123})), {"key_format": "json"}, ("123", None)),
        (build_record(b' "a" '), {"key_format": "json"}, ("a", None)),
        (build_record(b'"a"'), {"key_format": "text"}, ('"a"', None)),
        (build_record(b"a\tb", RAW_VECTOR, BINARY_HEADERS), {"key_format": "text"}, ("a\tb", UNIT_VECTOR)),
        (build_record(b"Struct{id=6}", build_row(item_id=6)), {"key_format": "ignore"}, ("6", UNIT_VECTOR)),
        (build_record(b"product:6", build_row(item_id=6)), {"key_format": "ignore"}, ("6", UNIT_VECTOR)),
        (build_record(b"a2", build_row(brand_id=5)), {"ignore_fields": ("*_id",)}, ("a2", UNIT_VECTOR)),
        (build_record(None, build_row(product_id="a2")), {"id_field": "product_id"}, ("a2", UNIT_VECTOR)),
        (build_record(b"a", {"item_id": "a", "v": {"w": ONES}}), {"vector_field": "v.w"}, ("a", UNIT_VECTOR)),
        (build_record(b"a", {"item_id": "a", "v.w": ONES}), {"vector_field": "v.w"}, ("a", UNIT_VECTOR)),
        (build_record(b"a", BIG_ENDIAN_VECTOR, BINARY_HEADERS), {"byte_order": "big"}, ("a", UNIT_VECTOR)),
        (
            build_record(b"a", {"embedding": base64.b64encode(BIG_ENDIAN_VECTOR).decode()}),
            {"byte_order": "big"},
            ("a", UNIT_VECTOR),
        ),
        (build_record(b"a", RAW_VECTOR), {"raw_vectors": True}, ("a", UNIT_VECTOR)),
        (build_record(b"a", struct.pack("<4f", *[1.1] * 4)), {"raw_vectors": True}, ("a", UNIT_VECTOR)),
        (build_record(b"a", build_row(isDeleted=True)), {"delete_field": "isDeleted"}, ("a", None)),
        (build_record(b"a", build_row(is_deleted=1)), {"delete_field": "is_deleted"}, ("a", None)),
        (
            build_record(b"a", build_row(deleted_at=17)),
            {"delete_field": "deleted_at", "delete_values": ("*",)},
            ("a", None),
        ),
        (build_record(b"a", build_row(__op="d")), {"delete_field": "__op", "delete_values": ("d",)}, ("a", None)),
        (build_record(b"a", build_row(op="u")), {"delete_field": "op", "delete_values": ("d",)}, ("a", UNIT_VECTOR)),
        (
            build_record(b"a", build_row(type="ProductDeleted")),
            {"delete_field": "type", "delete_values": ("ProductDeleted",)},
            ("a", None),
        ),
        (build_record(b"a", build_row(status="removed")), {"ignore_fields": ("status",)}, ("a", UNIT_VECTOR)),
        (build_record({"id": 6}, build_change("c", after=build_row(id=6))), DEBEZIUM, ("6", UNIT_VECTOR)),
    ],
)
def test_rejection_names_a_setting_that_decodes_the_record(record, settings, expected):
    assert f"input.{next(iter(settings))}" in get_rejection_detail(record)
    assert decode_and_cross_check(record, InputFormat(**settings)) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (build_record(b"8", build_row(item_id=8, __deleted="true")), ("8", None)),
        (build_record(b"8", {"__deleted": True}), ("8", None)),
        (
            build_record(b"8", build_row(item_id=8, __deleted="false", deleted=False, deleted_at=None)),
            ("8", UNIT_VECTOR),
        ),
        (build_record(b"8", build_row(id=8, title="deleted", type="d", status="live", paid="yes")), ("8", UNIT_VECTOR)),
        (build_record(b"DE", {"item_id": 8, "op": "delete"}), ("8", None)),
        (build_record(b"8", wrap_in_connect(build_row(item_id=8))), ("8", UNIT_VECTOR)),
        (build_record(b"8", wrap_in_connect(None)), ("8", None)),
        (build_record(b"8", {"embedding": "[1, 1, 1, 1]"}), ("8", UNIT_VECTOR)),
        *((build_record(item.encode()), (item, None)) for item in ["{a-b}", "[x]", '"a" b', "商品", "a\u00a0b"]),
    ],
)
def test_unambiguous_record_needs_no_setting(record, expected):
    assert decode_and_cross_check(record) == expected


@pytest.mark.parametrize(
    ("record", "settings", "expected_detail"),
    [
        (build_record(b"DE", build_row(product_id="a2")), {}, "input.id_field"),
        (build_record(b"DE", build_row(market_id="DE", productId="a2")), {}, "input.id_field"),
        (build_record(b"DE", build_row(product={"sku": "a2"})), {}, "product.sku"),
        (build_record(b"DE", {"id": "a2", "op": "delete"}), {}, "input.id_field"),
        (build_record(b"DE", build_row(product_id="a2")), {"id_field": "product_id"}, "input.key_format to ignore"),
        (build_record(b"DE"), {"key_format": "ignore"}, "input.key_format is ignore"),
        (build_record(b"a", build_row(id="a")), {"id_field": "idd"}, "input.id_field"),
        (build_record({"id": 6}, build_row(id=6)), {}, "input.key_format to json"),
        (build_record({"id": 6}, build_row(id=6)), {"key_format": "json"}, "input.key_field"),
        (build_record(encode_long(5), build_row(item_id=6)), {"key_format": "integer"}, "a tombstone would miss"),
        (build_record(b"12345"), {"key_format": "integer"}, "4 or 8"),
        (build_record(b"sku"), {"key_format": "json"}, "input.key_format json"),
        (build_record(b"\0\0\0\0\7\2a"), {}, "input.key_format to registry"),
        (build_record(b"@" + b"a" * 32, None, [("__key_schema_id", b"\1" + bytes(16))]), {}, "to registry"),
        (build_record(b"a", b"\0\0\0\0\7\2a"), {}, "input.registry_url"),
        (build_record(b"a", RAW_VECTOR, BINARY_HEADERS), {"byte_order": "big"}, "input.byte_order to little"),
        (build_record(b"a", build_row(action="add")), {"delete_field": "action"}, "input.delete_values"),
        (build_record(b"a", build_row(deleted=True)), {"delete_field": "dleted"}, "may mean a delete"),
        (build_record(b"a", {"p": build_row(deleted=True)}), {"vector_field": "p.embedding"}, "p.deleted"),
        (
            build_record({"id": 6}, build_change("u", after=build_row(id=6, deleted=True))),
            DEBEZIUM,
            "input.delete_field",
        ),
        (
            build_record({"id": 6}, build_change("u", after={"id": 6, "embedding": None})),
            DEBEZIUM,
            "REPLICA IDENTITY FULL",
        ),
        (build_record(None, build_change("t")), DEBEZIUM, "truncated"),
        (build_record({"id": 6}, build_row(id=6)), DEBEZIUM, "input.envelope"),
        (build_record(None, build_change("u", build_row(id=5), build_row(id=6))), DEBEZIUM, "changes id"),
        (
            build_record({"id": 6}, build_change("u", after={"id": 6, "embedding": "__debezium_unavailable_value"})),
            DEBEZIUM,
            "REPLICA IDENTITY FULL",
        ),
        (build_record(b"a", {"tags": ["x"], "embedding": [[1], [1], [1], [1]]}), {}, "other than numbers"),
    ],
)
def test_ambiguous_record_is_rejected(record, settings, expected_detail):
    assert expected_detail in get_rejection_detail(record, **settings)
    assert isinstance(decode_and_cross_check(record, InputFormat(**settings)), str)


@pytest.mark.parametrize("wrap", [wrap_in_connect, lambda payload: payload])
def test_debezium_change_events(wrap):
    changes = [
        (build_change("r", after=build_row(id=6)), UNIT_VECTOR),
        (build_change("u", build_row(id=6), {"id": 6, "embedding": [2, 0, 0, 0]}), [1, 0, 0, 0]),
        (build_change("d", before={"id": 6, "embedding": None}), None),
        (build_change("d"), None),
        (None, None),
    ]
    for value, vector in changes:
        assert decode_and_cross_check(build_record(wrap({"id": 6}), wrap(value)), InputFormat(**DEBEZIUM)) == (
            "6",
            vector,
        )


@pytest.mark.parametrize("dimension", [32, 384])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.parametrize("kept_bits", [32, 19, 16, 12])
def test_vector_is_rejected_exactly_when_the_byte_order_is_wrong(dimension, scale, kept_bits):
    """Vectors that were once float16, bfloat16 or int8 have zeros in their last bits."""
    values = (np.random.default_rng(0).standard_normal((300, dimension)) * scale).astype(np.float32)
    values = (values.view(np.uint32) >> (32 - kept_bits) << (32 - kept_bits)).view(np.float32)
    for actual_order, kind in {"little": "<f4", "big": ">f4"}.items():
        records = [Record(b"a", vector.tobytes(), BINARY_HEADERS) for vector in values.astype(kind)]
        for configured_order in ("little", "big"):
            rejections = Decoder(dimension, None, InputFormat(byte_order=configured_order)).decode(records)[1]
            assert [r.reason for r in rejections] == ["wrong_byte_order"] * (
                0 if actual_order == configured_order else 300
            )


def generate_low_precision_vectors(kind, dimension):
    """Return [300, dimension] float32 in which most, but not all, low mantissa bytes are zero."""
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((300, dimension)) / 8).astype(np.float32)
    rounded = values.astype(np.float16).astype(np.float32)
    if kind == "mean of two":
        return (rounded + np.roll(rounded, 1, axis=0)) / 2
    if kind == "18 significant bits":
        return (values.view(np.uint32) >> 6 << 6).view(np.float32)
    rounded[:, 0] = values[:, 0]
    if kind == "sparse":
        rounded[:, 24:] = 0
    return rounded


@pytest.mark.parametrize("dimension", [64, 768])
@pytest.mark.parametrize("kind", ["mean of two", "18 significant bits", "one float32 value", "sparse"])
def test_byte_order_is_detected_when_only_some_low_bytes_are_zero(kind, dimension):
    values = generate_low_precision_vectors(kind, dimension)
    for actual_order, dtype in {"little": "<f4", "big": ">f4"}.items():
        records = [Record(b"a", vector.tobytes(), BINARY_HEADERS) for vector in values.astype(dtype)]
        for configured_order in ("little", "big"):
            rejections = Decoder(dimension, None, InputFormat(byte_order=configured_order)).decode(records)[1]
            assert [r.reason for r in rejections] == ["wrong_byte_order"] * (
                0 if actual_order == configured_order else 300
            )


def test_vectors_that_really_have_many_tiny_values_are_accepted():
    softmax = np.exp(np.random.default_rng(0).standard_normal((300, 64)) * 15)
    softmax /= softmax.sum(axis=1, keepdims=True)
    records = [Record(b"a", vector.tobytes(), BINARY_HEADERS) for vector in softmax.astype("<f4")]
    assert Decoder(64, None).decode(records)[1] == []


VALUES = [0.5, -0.25, 0.125, 1.0, 0.0, 0.75, -1.0, 0.375, 2.5, -1.5, 0.625, 0.875]


@pytest.mark.parametrize(
    ("embedding", "is_valid"),
    [
        ([VALUES], True),
        ([[VALUES]], True),
        # In text order, "10" precedes "2".
        (dict(sorted((str(index), value) for index, value in enumerate(VALUES))), True),
        ({f"dim_{index}": value for index, value in enumerate(VALUES, 1)}, True),
        ({"list": [{"element": value} for value in VALUES]}, True),
        ({"type": 1, "values": VALUES}, True),
        (list(map(str, VALUES)), True),
        (str([VALUES]), True),
        (str(np.array(VALUES)), True),
        (f"tensor({VALUES})", True),
        ("{" + ",".join(map(str, VALUES)) + "}", True),
        (base64.urlsafe_b64encode(np.array(VALUES, "<f4").tobytes()).decode(), True),
        (base64.b64encode(np.array(VALUES, ">f4").tobytes()).decode(), False),
        ([VALUES[:6], VALUES[6:]], False),
        ([[value] for value in VALUES], False),
        ({str(2 * index): value for index, value in enumerate(VALUES)}, False),
        ({"type": 0, "size": 99, "indices": list(range(12)), "values": VALUES}, False),
        ([*VALUES[1:], None], False),
        ([*VALUES[1:], True], False),
    ],
)
def test_the_stream_and_the_file_reader_agree_on_a_vector(tmp_path, embedding, is_valid):
    line = json.dumps({"item_id": "a", "embedding": embedding})
    path = tmp_path / "items.jsonl"
    path.write_text(line + "\n")
    batch, rejections = Decoder(len(VALUES), None).decode([Record(b"a", line.encode())])
    if is_valid:
        assert read_embeddings(path).vectors.tolist() == [VALUES]
        assert batch.vectors.tolist() == [pytest.approx(VALUES / np.linalg.norm(VALUES), abs=1e-3)]
    else:
        assert len(rejections) == 1
        with pytest.raises(InvalidInput):
            read_embeddings(path)


def test_field_path_traverses_a_single_element_list():
    input_format = InputFormat(vector_field="data.embedding")
    assert decode_and_cross_check(build_record(b"a", {"data": [build_row()]}), input_format) == ("a", UNIT_VECTOR)
    assert (
        decode_and_cross_check(build_record(b"a", {"data": [build_row(), build_row()]}), input_format)
        == "invalid_embedding"
    )


def make_struct(**fields):
    return {"type": "struct", "fields": [schema | {"field": name} for name, schema in fields.items()]}


def make_decimal_schema(scale=0):
    return {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": str(scale)},
    }


@pytest.mark.parametrize(
    ("id_schema", "text", "expected_id"),
    [
        (make_decimal_schema(), "MDk=", "12345"),
        (make_decimal_schema(), "AYag", "100000"),
        (make_decimal_schema(), "/w==", "-1"),
        ({"type": "string"}, "MDk=", "MDk="),
        (make_decimal_schema(scale=2), "MDk=", None),
        (make_decimal_schema(scale="x"), "MDk=", None),
        ({"type": "bytes"}, "AYag", None),
    ],
)
def test_an_id_is_decoded_by_its_connect_schema(id_schema, text, expected_id):
    row_schema = make_struct(embedding={"type": "array"}, id=id_schema)
    change_schema = make_struct(before=row_schema, after=row_schema, op={"type": "string"})
    create = {"schema": change_schema, "payload": build_change("c", after=build_row(id=text))}
    delete = {"schema": change_schema, "payload": build_change("d", before={"id": text})}
    flattened = {"schema": row_schema, "payload": build_row(id=text)}
    struct_key = {"schema": make_struct(id=id_schema), "payload": {"id": text}}
    for key in (struct_key, {"schema": id_schema, "payload": text}):
        for value, vector in [(create, UNIT_VECTOR), (delete, None), (None, None), (flattened, UNIT_VECTOR)]:
            settings = DEBEZIUM | {"envelope": None} if value is flattened else DEBEZIUM
            expected = (expected_id, vector) if expected_id else "invalid_id"
            assert decode_and_cross_check(build_record(key, value), InputFormat(**settings)) == expected


def test_decimal_without_its_schema_is_rejected():
    for value in (build_change("c", after=build_row(id="MDk=")), None):
        assert "decimal.handling.mode" in get_rejection_detail(build_record({"id": "MDk="}, value), **DEBEZIUM)


@pytest.mark.parametrize(("flag", "vector"), [("AA==", UNIT_VECTOR), ("AQ==", None)])
@pytest.mark.parametrize("delete_values", [(), ("*",), ("1",)])
def test_a_delete_marker_may_be_a_connect_decimal(flag, vector, delete_values):
    value = {"schema": make_struct(deleted=make_decimal_schema()), "payload": build_row(deleted=flag)}
    input_format = InputFormat(delete_field="deleted", delete_values=delete_values)
    assert decode_and_cross_check(build_record(b"a", value), input_format) == ("a", vector)


@pytest.mark.parametrize("wrap", [wrap_in_connect, lambda payload: payload])
@pytest.mark.parametrize(
    ("document_id", "item_id"),
    [(77, "77"), ("sku-9", "sku-9"), ({"$oid": "ab" * 12}, "ab" * 12), ({"$numberLong": "5"}, "5")],
)
def test_debezium_mongodb_change_events(wrap, document_id, item_id):
    key = wrap({"id": json.dumps(document_id)})
    document = json.dumps(build_row(_id=document_id))
    changes = [
        (build_change("c", after=document), UNIT_VECTOR),
        (build_change("u", document, document), UNIT_VECTOR),
        (build_change("d", before=document), None),
        (build_change("d"), None),
        (None, None),
    ]
    for value, vector in changes:
        event = build_record(key, wrap(value))
        for id_field in ("_id", None):
            input_format = InputFormat(envelope="debezium-mongodb", key_format="json", id_field=id_field)
            assert decode_and_cross_check(event, input_format) == (item_id, vector)
        if decode_and_cross_check(event, InputFormat(**DEBEZIUM)) != (item_id, vector):
            assert "input.envelope to debezium-mongodb" in get_rejection_detail(event, **DEBEZIUM)
    assert "capture.mode" in get_rejection_detail(build_record(key, build_change("u")), envelope="debezium-mongodb")
    nested = build_change("c", after=json.dumps({"_id": document_id, "embedding": [[1, 1], [1, 1]]}))
    assert decode_and_cross_check(build_record(key, nested), input_format) == "invalid_embedding"
    empty = build_change("c", after=json.dumps({"_id": document_id, "embedding": []})) | {"other": ONES}
    assert decode_and_cross_check(build_record(key, empty), input_format) == "wrong_dimension"


input_formats = st.builds(
    InputFormat,
    id_field=st.sampled_from([None, "id", "a.id"]),
    vector_field=st.sampled_from(["embedding", "a.embedding"]),
    ignore_fields=st.sampled_from([(), ("*",)]),
    key_format=st.sampled_from([None, "text", "integer", "json", "registry", "ignore"]),
    envelope=st.sampled_from([None, None, "debezium", "debezium-mongodb"]),
    delete_field=st.sampled_from([None, "op", "a.deleted"]),
    byte_order=st.sampled_from(["little", "big"]),
    get_schema_reader=st.just(lambda *_: None),
)
field_names = st.sampled_from(
    [
        "a",
        "id",
        "item_id",
        "embedding",
        "op",
        "before",
        "after",
        "schema",
        "payload",
        "deleted",
        "model",
        "\x00",
    ]
)
documents = st.recursive(
    st.sampled_from([None, True, 6, 1.5, "6", "d", "u", "[", "[[1]]", "\ud800", ONES, [ONES]]),
    lambda inner: st.dictionaries(field_names, inner, max_size=4),
    max_leaves=8,
).map(lambda document: json.dumps(document).encode())


@quick_settings
@given(input_formats, st.none() | documents | st.binary(max_size=8), st.none() | documents)
def test_under_any_settings_a_record_is_an_item_or_a_dead_letter(input_format, key, value):
    decode_and_cross_check(Record(key, value), input_format)


@quick_settings
@given(input_formats, st.text(min_size=1, max_size=8), st.sampled_from([RAW_VECTOR, None]))
def test_producer_records_are_decoded_under_any_settings(input_format, item_id, value):
    producer_record = Record(item_id.encode(), value, [("content-type", EXACT_BINARY_CONTENT_TYPE)])
    assert decode_and_cross_check(producer_record, input_format) == (item_id, value and UNIT_VECTOR)
