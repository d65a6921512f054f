"""Records as Confluent's serializers write them, and a registry that fails in each way."""

import base64
import io
import json
import random
import struct
import uuid
from decimal import Decimal
from types import SimpleNamespace

import fastavro
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from sidstream.errors import Unavailable
from sidstream.kafka import registry as registry_module
from sidstream.runtime.input_format import create_input_format
from sidstream.serde.decoder import Decoder
from sidstream.settings import Settings
from tests.registry import FLOAT_ARRAY_SCHEMA, FakeRegistry, Serializers, build_avro_schema, build_protobuf_classes
from tests.serde.records import DIMENSION, Record, decode_and_cross_check, decode_record

VECTOR = [1.0, -1.0, 1.0, 1.0]
UNIT_VECTOR = [0.5, -0.5, 0.5, 0.5]
NULLABLE_ARRAY_SCHEMA = ["null", {"type": "array", "items": ["null", "double"]}]


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(registry_module, "_REPLICATION_LAG_SECONDS", 0.05)
    with FakeRegistry() as server:
        yield server


@pytest.fixture
def serializers(registry):
    return Serializers(registry.url)


def build_input_format(registry, **settings):
    return create_input_format(Settings(input={"registry_url": registry.url} | settings), DIMENSION)


def build_item_record(serializers, avro_type=FLOAT_ARRAY_SCHEMA, embedding=VECTOR):
    schema = build_avro_schema("Item", item_id="string", embedding=avro_type, title="string")
    return Record(
        b"a", serializers.create_avro_serializer(schema)({"item_id": "a", "embedding": embedding, "title": "x" * 40})
    )


@pytest.mark.parametrize(
    ("avro_type", "embedding", "expected"),
    [
        (FLOAT_ARRAY_SCHEMA, VECTOR, ("a", UNIT_VECTOR)),
        ({"type": "array", "items": "double"}, VECTOR, ("a", UNIT_VECTOR)),
        ({"type": "array", "items": "int"}, [7, -7, 7, 7], ("a", UNIT_VECTOR)),
        (NULLABLE_ARRAY_SCHEMA, VECTOR, ("a", UNIT_VECTOR)),
        ("bytes", struct.pack("<4f", *VECTOR), ("a", UNIT_VECTOR)),
        ("string", str(VECTOR), ("a", UNIT_VECTOR)),
        (FLOAT_ARRAY_SCHEMA, VECTOR[:3], "wrong_dimension"),
        (FLOAT_ARRAY_SCHEMA, [*VECTOR, 0], "wrong_dimension"),
        (FLOAT_ARRAY_SCHEMA, [float("nan")] * 4, "nan_value"),
        (NULLABLE_ARRAY_SCHEMA, None, "invalid_embedding"),
        (NULLABLE_ARRAY_SCHEMA, [1.0, None, 1.0, 0.0], "invalid_embedding"),
    ],
)
def test_vectors_in_avro(registry, serializers, avro_type, embedding, expected):
    assert (
        decode_and_cross_check(build_item_record(serializers, avro_type, embedding), build_input_format(registry))
        == expected
    )


@pytest.mark.parametrize("avro_type", [FLOAT_ARRAY_SCHEMA, NULLABLE_ARRAY_SCHEMA])
def test_single_block_avro_array_uses_the_fast_path(registry, serializers, monkeypatch, avro_type):
    record = build_item_record(serializers, avro_type)
    is_list_results = []
    read = fastavro.schemaless_reader

    def read_and_record(*arguments):
        result = read(*arguments)
        is_list_results.append(isinstance(result["value"]["embedding"], list))
        return result

    monkeypatch.setattr(fastavro, "schemaless_reader", read_and_record)
    assert decode_record(record, input_format=build_input_format(registry)) == ("a", UNIT_VECTOR)
    assert is_list_results == [False]


def test_an_avro_array_in_several_blocks(registry, serializers):
    """Java's blocking encoder writes a negative count, and then the block's size."""
    packed_vector = struct.pack("<4f", *VECTOR)
    chunks = [struct.pack("<2f", *VECTOR[offset : offset + 2]) for offset in (0, 2)]
    record = build_item_record(serializers)
    blocks = record.value.replace(b"\x08" + packed_vector, b"\x04" + chunks[0] + b"\x03\x10" + chunks[1])
    assert blocks != record.value
    assert decode_and_cross_check(record._replace(value=blocks), build_input_format(registry)) == ("a", UNIT_VECTOR)


@pytest.mark.parametrize(
    ("avro_type", "item_id"),
    [
        ({"type": "long"}, 2**60),
        (["null", "string"], "商品"),
        ({"type": "string", "logicalType": "uuid"}, uuid.UUID(int=7)),
        (["null", {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 0}], Decimal(1200)),
    ],
)
def test_ids_in_avro_keys_and_values(registry, serializers, avro_type, item_id):
    timestamp_type = {"type": "long", "logicalType": "timestamp-micros"}
    value = serializers.create_avro_serializer(
        build_avro_schema("Item", id=avro_type, embedding=FLOAT_ARRAY_SCHEMA, until=timestamp_type)
    )
    value = value({"id": item_id, "embedding": VECTOR, "until": 2**63 - 1})
    record_format = build_input_format(registry, id_field="id", key_format="registry")
    for key in (
        serializers.create_avro_serializer(build_avro_schema("Key", id=avro_type), "key")({"id": item_id}),
        serializers.create_avro_serializer(avro_type, "key")(item_id),
    ):
        assert decode_and_cross_check(Record(key, value), record_format) == (str(item_id), UNIT_VECTOR)
        assert decode_and_cross_check(Record(key, None), record_format) == (str(item_id), None)


def test_debezium_in_avro_with_a_schema_reference(registry, serializers):
    row = build_avro_schema("shop.Value", id="long", embedding=NULLABLE_ARRAY_SCHEMA)
    serializers.client.register_schema("row", Schema(json.dumps(row), "AVRO"))
    envelope = build_avro_schema(
        "shop.Envelope", before=["null", "shop.Value"], after=["null", "shop.Value"], op="string"
    )
    value = serializers.create_avro_serializer(envelope, references=[SchemaReference("shop.Value", "row", 1)])
    key = serializers.create_avro_serializer(build_avro_schema("Key", id="long"), "key")({"id": 6})
    record_format = build_input_format(registry, envelope="debezium", id_field="id", key_format="registry")
    new = {"id": 6, "embedding": VECTOR}
    short = {"id": 6, "embedding": [1.0]}
    for op, before, after in [("c", None, new), ("u", short, new), ("d", new, None)]:
        record = Record(key, value({"op": op, "before": before, "after": after}))
        assert decode_and_cross_check(record, record_format) == ("6", after and UNIT_VECTOR)


@pytest.mark.parametrize("in_headers", [False, True])
def test_protobuf_and_json_schema(registry, serializers, in_headers):
    key_class, item_class = build_protobuf_classes()
    json_schema = {"title": "Any", "type": "object"}
    settings = {"id_field": "id", "vector_field": "text.values", "key_format": "registry"}
    record_format = build_input_format(registry, **settings, delete_field="action", delete_values="DELETE")
    for key, value, make_key, make_value in [
        (
            serializers.create_protobuf_serializer(key_class, "key"),
            serializers.create_protobuf_serializer(item_class),
            key_class,
            item_class,
        ),
        (
            serializers.create_json_serializer(json_schema, "key"),
            serializers.create_json_serializer(json_schema),
            dict,
            dict,
        ),
    ]:
        # Protobuf leaves an id of 0 out of the bytes.
        for item_id, action, vector in [(0, "PUT", UNIT_VECTOR), (9, "PUT", UNIT_VECTOR), (9, "DELETE", None)]:
            headers = [] if in_headers else None
            fields = make_value(id=item_id, text={"values": VECTOR}, action=action)
            record = Record(key(make_key(id=item_id), headers), value(fields, headers), headers or ())
            assert decode_and_cross_check(record, record_format) == (str(item_id), vector)


def test_corrupt_records_are_items_or_dead_letters(registry, serializers):
    item_class = build_protobuf_classes()[1]
    message = serializers.create_protobuf_serializer(item_class)(
        item_class(id=1, text={"values": VECTOR}, model="mini")
    )
    rng = random.Random(0)
    for value, record_format in [
        (build_item_record(serializers, NULLABLE_ARRAY_SCHEMA).value, build_input_format(registry)),
        (message, build_input_format(registry, id_field="id", vector_field="text.values")),
    ]:
        assert decode_record(Record(None, value + b"\x07"), input_format=record_format) == "invalid_record"
        for _ in range(1000):
            offset = rng.randrange(5, len(value))
            replacement = rng.choice([rng.randbytes(rng.randrange(3)), b"\xfe" + b"\xff" * rng.randrange(12) + b"\x01"])
            decode_record(
                Record(None, value[:offset] + replacement + value[offset + rng.choice([0, 1, 99]) :]),
                input_format=record_format,
            )


@pytest.mark.parametrize(
    "failure",
    [
        (500, {"error_code": 50001, "message": "Error in the backend data store"}),
        (401, {"error_code": 401, "message": "Unauthorized"}),
        (429, b""),
        (404, b"<html>No such route</html>"),
        (200, b"<html>Sign in</html>"),
        (200, {}),
    ],
)
def test_a_failing_registry_is_an_outage_and_only_for_new_schemas(registry, serializers, failure):
    cached_record = build_item_record(serializers)
    new = build_item_record(serializers, NULLABLE_ARRAY_SCHEMA)
    record_format = build_input_format(registry)
    assert decode_record(cached_record, input_format=record_format) == ("a", UNIT_VECTOR)
    registry.failure = failure
    assert decode_record(cached_record, input_format=record_format) == ("a", UNIT_VECTOR)
    with pytest.raises(Unavailable, match=f"Schema Registry at {registry.url}"):
        decode_record(new, input_format=record_format)
    registry.failure = None
    assert decode_record(new, input_format=record_format) == ("a", UNIT_VECTOR)


def test_a_registry_that_is_down_is_an_outage():
    with FakeRegistry() as stopped:
        record = build_item_record(Serializers(stopped.url))
    with pytest.raises(Unavailable, match="refused"):
        decode_record(record, input_format=build_input_format(stopped))


def test_schema_lookup_waits_for_registry_replication(registry, serializers, monkeypatch):
    record = build_item_record(serializers)
    delayed_schema = registry.schemas.pop()
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: registry.schemas.append(delayed_schema))
    monkeypatch.setattr(registry_module, "time", clock)
    assert decode_record(record, input_format=build_input_format(registry)) == ("a", UNIT_VECTOR)


def test_a_schema_that_is_unknown_or_unreadable_makes_dead_letters(registry):
    registry.schemas.append({"id": 1, "schema": '{"type": "nonsense"}'})
    records = [Record(b"a", b"\0\0\0\0%c..." % schema_id) for schema_id in [9] * 500 + [1] * 500]
    rejections = Decoder(DIMENSION, None, build_input_format(registry)).decode(records)[1]
    assert [rejection.reason for rejection in rejections] == ["unknown_schema"] * 1000
    assert "has no schema 9" in rejections[0].detail
    assert "cannot be parsed" in rejections[-1].detail
    assert registry.requests < 20
    registry.failure = (404, b"")
    assert (
        decode_record(Record(b"a", b"\0\xff\xff\xff\xff"), input_format=build_input_format(registry))
        == "unknown_schema"
    )


def add_schema(registry, schema_id, subject, schema, references=(), **fields):
    """Register an Avro schema, or Protobuf's serialized text. `references` has pairs of name and subject."""
    registry.schemas.append(
        {
            "id": schema_id,
            "subject": subject,
            "version": 1,
            "schema": schema if isinstance(schema, str) else json.dumps(schema),
            "references": [{"name": name, "subject": target, "version": 1} for name, target in references],
            **fields,
        }
    )


def encode_avro(schema_id, schema, value):
    fastavro.schemaless_writer(payload := io.BytesIO(), schema, value)
    return b"\0" + schema_id.to_bytes(4) + payload.getvalue()


def test_an_avro_union_of_references(registry):
    price = build_avro_schema("shop.Price", cents="long")
    added = build_avro_schema("shop.Added", item_id="string", embedding=FLOAT_ARRAY_SCHEMA, price="shop.Price")
    removed = build_avro_schema("shop.Removed", item_id="string", op="string", price=["null", "shop.Price"])
    add_schema(registry, 1, "price", price)
    add_schema(registry, 2, "added", added, [("shop.Price", "price")])
    add_schema(registry, 3, "removed", removed, [("shop.Price", "price")])
    references = [("shop.Added", "added"), ("shop.Removed", "removed")]
    add_schema(registry, 4, "events", ["shop.Added", "shop.Removed"], references)
    add_schema(registry, 5, "alias", '"shop.Added"', references)
    inlined = build_avro_schema("shop.Added", item_id="string", embedding=FLOAT_ARRAY_SCHEMA, price=price)
    addition = {"item_id": "a", "embedding": VECTOR, "price": {"cents": 5}}
    for value, vector in [
        (encode_avro(4, [inlined, removed], addition), UNIT_VECTOR),
        (encode_avro(4, [inlined, removed], {"item_id": "a", "op": "delete", "price": None}), None),
        (encode_avro(5, inlined, addition), UNIT_VECTOR),
    ]:
        assert decode_and_cross_check(Record(b"a", value), build_input_format(registry)) == ("a", vector)


@pytest.mark.parametrize(
    ("valid_type", "value", "invalid_field"),
    [
        ("string", "x", {"type": "string", "default": None}),
        ("long", 3, {"type": "long", "default": "0"}),
        ("long", 0, {"type": {"type": "enum", "name": "Color", "symbols": ["RED"], "default": "BLUE"}}),
        ("bytes", b"\1", {"type": {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 5}}),
        ("bytes", b"\1", {"type": {"type": "bytes", "logicalType": "decimal", "scale": "two"}}),
    ],
)
def test_an_invalid_attribute_of_an_unrelated_avro_field_is_ignored(registry, valid_type, value, invalid_field):
    schema = build_avro_schema("Item", item_id="string", embedding=FLOAT_ARRAY_SCHEMA, other=valid_type)
    encoded = encode_avro(1, schema, {"item_id": "a", "embedding": VECTOR, "other": value})
    schema["fields"][-1] |= invalid_field
    add_schema(registry, 1, "items", schema)
    assert decode_and_cross_check(Record(b"a", encoded), build_input_format(registry)) == ("a", UNIT_VECTOR)


@pytest.mark.parametrize(
    ("path", "type_name"),
    [
        ("google/type/decimal.proto", "google.type.Decimal"),
        ("google/type/interval.proto", "google.type.Interval"),
        ("google/type/phone_number.proto", "google.type.PhoneNumber"),
        ("google/type/localized_text.proto", "google.type.LocalizedText"),
        ("confluent/type/decimal.proto", "confluent.type.Decimal"),
    ],
)
def test_protobuf_may_import_a_builtin_file_without_a_reference(registry, path, type_name):
    text = f"""syntax: "proto3" dependency: "{path}" message_type {{ name: "Item"
        field {{ name: "embedding" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }}
        field {{ name: "other" number: 2 type: TYPE_MESSAGE type_name: ".{type_name}" }} }}"""
    descriptor = text_format.Parse(text, FileDescriptorProto()).SerializeToString()
    add_schema(registry, 1, "items", base64.b64encode(descriptor).decode(), schemaType="PROTOBUF")
    value = b"\0\0\0\0\1\0\x0a\x10" + struct.pack("<4f", *VECTOR) + b"\x12\0"
    assert decode_and_cross_check(Record(b"a", value), build_input_format(registry)) == ("a", UNIT_VECTOR)


def test_schemas_and_their_references_are_found_in_a_context(registry):
    topic = Settings().get_topic("embeddings")
    text = build_avro_schema("Text", values=FLOAT_ARRAY_SCHEMA)
    key_schema = build_avro_schema("Key", item_id="string")
    # The default context has other schemas with the same ids, and one with the reference's subject.
    add_schema(registry, 1, "orders-key", build_avro_schema("Key", order="long"))
    add_schema(registry, 2, "text", build_avro_schema("Text", body="string"))
    add_schema(registry, 3, "orders-value", build_avro_schema("Order", total="double"))
    add_schema(registry, 1, f":.shop:{topic}-key", key_schema)
    add_schema(registry, 2, ":.shop:text", text)
    add_schema(registry, 3, f":.shop:{topic}-value", build_avro_schema("Item", text="Text"), [("Text", "text")])
    key = encode_avro(1, key_schema, {"item_id": "a"})
    value = encode_avro(3, build_avro_schema("Item", text=text), {"text": {"values": VECTOR}})
    input_format = build_input_format(registry, key_format="registry", vector_field="text.values")
    assert decode_and_cross_check(Record(key, value), input_format) == ("a", UNIT_VECTOR)


def test_attributes_in_avro_and_protobuf(registry, serializers):
    def decode_attributes(value, schema, **settings):
        decoder = Decoder(DIMENSION, None, build_input_format(registry, **settings), schema)
        batch, rejections = decoder.decode([Record(None, value)])
        assert not rejections
        return batch.attributes[0]

    avro_schema = build_avro_schema(
        "Item",
        item_id="string",
        embedding=FLOAT_ARRAY_SCHEMA,
        price={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        brand=["null", "string"],
        attributes={"type": "map", "values": {"type": "array", "items": "string"}},
    )
    row = {"item_id": "a", "embedding": VECTOR, "price": Decimal("12.50"), "brand": None, "attributes": {"tags": ["x"]}}
    schema = {"price": "number", "brand": "keyword", "tags": "keywords"}
    value = serializers.create_avro_serializer(avro_schema)(row)
    assert decode_attributes(value, schema) == {"price": 12.5, "brand": None, "tags": ["x"]}

    item_class = build_protobuf_classes()[1]
    settings = {
        "id_field": "id",
        "vector_field": "text.values",
        "attribute_fields": {"listed_at": "at.seconds", "label": "model"},
    }
    schema = {"listed_at": "number", "label": "keyword", "action": "keyword"}
    for fields, expected in [
        ({"at": {"seconds": 5}, "model": "x"}, {"listed_at": 5, "label": "x", "action": "PUT"}),
        ({}, {"listed_at": None, "label": None, "action": "PUT"}),
    ]:
        value = serializers.create_protobuf_serializer(item_class)(item_class(id=1, text={"values": VECTOR}, **fields))
        assert decode_attributes(value, schema, **settings) == expected


def test_attributes_in_a_protobuf_map(registry):
    text = """syntax: "proto3" message_type { name: "Item"
        field { name: "embedding" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
        field { name: "attributes" number: 2 type: TYPE_MESSAGE label: LABEL_REPEATED
            type_name: ".Item.AttributesEntry" }
        nested_type { name: "AttributesEntry" options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type: TYPE_STRING } } }"""
    descriptor = text_format.Parse(text, FileDescriptorProto()).SerializeToString()
    add_schema(registry, 1, "items", base64.b64encode(descriptor).decode(), schemaType="PROTOBUF")
    value = b"\0\0\0\0\1\0\x0a\x10" + struct.pack("<4f", *VECTOR) + b"\x12\x06\x0a\x01k\x12\x01v"
    batch, _ = Decoder(DIMENSION, None, build_input_format(registry), {"k": "keyword"}).decode([Record(b"a", value)])
    assert batch.attributes.tolist() == [{"k": "v"}]
