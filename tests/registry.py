"""A fake Schema Registry on a loopback port, and Confluent's own serializers to write to it.

It implements only the REST endpoints that the serializers and sidstream call.
"""

import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, text_format, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

FLOAT_ARRAY_SCHEMA = {"type": "array", "items": "float"}
_PROTO_FILES = [
    """name: "vector.proto" package: "shop" syntax: "proto3"
    message_type { name: "Vector" field { name: "values" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }""",
    """name: "item.proto" package: "shop" syntax: "proto3"
    dependency: ["vector.proto", "google/protobuf/timestamp.proto"]
    enum_type { name: "Action" value { name: "PUT" number: 0 } value { name: "DELETE" number: 1 } }
    message_type { name: "Key" field { name: "id" number: 1 type: TYPE_INT64 } }
    message_type { name: "Events" nested_type { name: "Item"
        field { name: "id" number: 1 type: TYPE_INT64 }
        field { name: "text" number: 2 type: TYPE_MESSAGE type_name: ".shop.Vector" }
        field { name: "action" number: 3 type: TYPE_ENUM type_name: ".shop.Action" }
        field { name: "at" number: 4 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
        field { name: "model" number: 5 type: TYPE_STRING }
    } }""",
]


def build_protobuf_classes():
    """Return a key class, and an item class that is nested in the file's second message and imports two files."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in _PROTO_FILES:
        pool.AddSerializedFile(text_format.Parse(text, FileDescriptorProto()).SerializeToString())
    return [GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}")) for name in ("Key", "Events.Item")]


def build_avro_schema(record_name, /, **fields):
    return {
        "type": "record",
        "name": record_name,
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }


class Serializers:
    """Each method returns `serialize(value, headers=None) -> bytes`. With headers, the schema's id goes there."""

    def __init__(self, url, options=None):
        self.client = SchemaRegistryClient({"url": url, **(options or {})})

    def create_avro_serializer(self, schema, part="value", references=()):
        schema = Schema(json.dumps(schema), "AVRO", list(references))
        return self._create_serializer(part, lambda conf: AvroSerializer(self.client, schema, conf=conf))

    def create_json_serializer(self, schema, part="value"):
        return self._create_serializer(part, lambda conf: JSONSerializer(json.dumps(schema), self.client, conf=conf))

    def create_protobuf_serializer(self, message_class, part="value"):
        return self._create_serializer(part, lambda conf: ProtobufSerializer(message_class, self.client, conf))

    def _create_serializer(self, part, create):
        topic = uuid.uuid4().hex
        conf = {"subject.name.strategy.type": "TOPIC"}
        prefixed = create(conf)
        in_header = create(conf | {"schema.id.serializer": header_schema_id_serializer})
        return lambda value, headers=None: (prefixed if headers is None else in_header)(
            value, SerializationContext(topic, part, headers)
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        server.requests += 1
        if server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            return self._send_reply(401, {"error_code": 401, "message": "Unauthorized"})
        if server.failure:
            return self._send_reply(*server.failure)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        match unquote(url.path).split("/")[1:]:
            case ["schemas", "ids", schema_id]:
                entries = server.find_by_id(int(schema_id), query.get("subject", ""))
            case ["schemas", "ids", schema_id, "versions"]:
                entries = server.find_by_id(int(schema_id), query.get("subject", ""))
                return self._send_reply(200, [{"subject": e["subject"], "version": e["version"]} for e in entries])
            case ["schemas", "guids", guid]:
                entries = [entry for entry in server.schemas if entry["guid"] == guid]
            case ["subjects", subject, "versions", version]:
                entries = [e for e in server.schemas if (e["subject"], e["version"]) == (subject, int(version))]
            case _:
                return self._send_reply(404, {"error_code": 404, "message": "HTTP 404 Not Found"})
        if not entries:
            return self._send_reply(404, {"error_code": 40403, "message": "Schema not found"})
        as_text = entries[0].get("schemaType") == "PROTOBUF" and query.get("format") != "serialized"
        return self._send_reply(200, entries[0] | ({"schema": 'syntax = "proto3";'} if as_text else {}))

    def do_POST(self):
        """Register a schema, or look it up."""
        entry = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        entry |= {"subject": unquote(urlsplit(self.path).path.split("/")[2]), "version": 1}
        schemas = self.server.schemas
        if not (matches := [other for other in schemas if entry.items() <= other.items()]):
            schemas += (matches := [entry | {"id": len(schemas) + 1, "guid": str(uuid.uuid4())}])
        self._send_reply(200, matches[0])

    def _send_reply(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class FakeRegistry(ThreadingHTTPServer):
    """Set `login` to require basic auth for GET requests, and `failure` to the status and body of their responses."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.schemas = []
        self.login = None
        self.failure = None
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def find_by_id(self, schema_id, subject):
        """Search the subject in every context, or without one the default context.

        Unlike Confluent's registry, this does not fall back to the default context for another subject.
        """
        entries = [entry for entry in self.schemas if entry["id"] == schema_id]
        if not subject:
            return [entry for entry in entries if not entry.get("subject", "").startswith(":.")]
        return [e for e in entries if subject in (e.get("subject"), e.get("subject", "").rpartition(":")[2])]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
