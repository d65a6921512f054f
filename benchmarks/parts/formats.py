"""The daemon's rate on records that a Schema Registry frames, beside JSON."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.data import load_catalog, load_stream_vectors
from benchmarks.harness import ROUNDS, make_json_events, open_deployment
from sidstream.serde.records import Message
from tests.deployment import make_item_ids
from tests.registry import FLOAT_ARRAY_SCHEMA, FakeRegistry, Serializers, build_avro_schema, build_protobuf_classes
from tests.servers import Servers

# In a small index the search is quick, so decoding has its largest fraction of the time.
_ITEMS = 20_000


def measure_input_formats(data_directory: Path, servers: Servers) -> None:
    base_vectors = load_catalog(data_directory)[:_ITEMS]
    new_vectors = load_stream_vectors(data_directory)[:_ITEMS]

    def make_events(key: Callable[[int], bytes], value: Callable[[int, list[float]], bytes]) -> list[Message]:
        return [Message(key(index), value(index, vector.tolist())) for index, vector in enumerate(new_vectors)]

    with FakeRegistry() as registry:
        serializers = Serializers(registry.url)
        key_class, item_class = build_protobuf_classes()
        row = build_avro_schema("Row", id="long", embedding=["null", {"type": "array", "items": ["null", "double"]}])
        avro = serializers.create_avro_serializer(build_avro_schema("Item", id="long", embedding=FLOAT_ARRAY_SCHEMA))
        avro_key = serializers.create_avro_serializer(build_avro_schema("Key", id="long"), "key")
        change = serializers.create_avro_serializer(
            build_avro_schema("Envelope", before=["null", row], after=["null", "Row"], op="string")
        )
        proto = serializers.create_protobuf_serializer(item_class)
        proto_key = serializers.create_protobuf_serializer(key_class, "key")
        registry_settings = {
            "input__registry_url": registry.url,
            "input__key_format": "registry",
            "input__id_field": "id",
        }
        formats: dict[str, tuple[list[Message], dict[str, Any]]] = {
            "JSON": (make_json_events(new_vectors), {}),
            "Avro": (
                make_events(lambda n: avro_key({"id": n}), lambda n, v: avro({"id": n, "embedding": v})),
                registry_settings,
            ),
            "Debezium in Avro": (
                make_events(
                    lambda n: avro_key({"id": n}),
                    lambda n, v: change({"op": "c", "before": None, "after": {"id": n, "embedding": v}}),
                ),
                registry_settings | {"input__envelope": "debezium"},
            ),
            "Protobuf": (
                make_events(
                    lambda n: proto_key(key_class(id=n)),
                    lambda n, v: proto(item_class(id=n, text={"values": v})),
                ),
                registry_settings | {"input__vector_field": "text.values"},
            ),
        }
        rates = defaultdict(list)
        for _ in range(ROUNDS):
            for name, (messages, settings) in formats.items():
                with open_deployment(servers, **settings) as deployment:
                    deployment.load(make_item_ids(_ITEMS), base_vectors)
                    rates[name].append(deployment.measure_rate(deployment.start_daemon(), messages))
                    if (items := deployment.run_json("status")["items"]) != 2 * _ITEMS:
                        raise SystemExit(f"{name}: the index has {items:,} items, so records were rejected")
    for name, samples in rates.items():
        ratio = statistics.median(samples) / statistics.median(rates["JSON"])
        rounds = ", ".join(f"{r:,.0f}" for r in samples)
        print(f"{name}: {statistics.median(samples):,.0f} items/s, {ratio:.0%} of JSON (rounds: {rounds})")
