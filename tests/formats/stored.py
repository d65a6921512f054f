"""An index as files: its Redis keys, its topics' records and its storage."""

import base64
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

from sidstream.kafka.client import KafkaBroker
from sidstream.serde.records import Message
from tests.deployment import Deployment

FIXTURE_DIRECTORY = Path(__file__).parent
_TOPICS = ("embeddings", "sids", "remaps", "dead-letters")


class StoredIndex(Deployment):
    """The index name is part of the stored data, so each test gets unique topic names instead."""

    def __init__(self, server_environment, directory):
        super().__init__(server_environment, directory)
        self._topic_prefix = self.name
        self.name = "stored"
        self.update_settings(index__name=self.name, index__dimension=None)
        self.update_settings(**{f"kafka__{kind.replace('-', '_')}_topic": self.get_topic(kind) for kind in _TOPICS})
        self.callback(self.delete_redis_keys)
        describe = KafkaBroker.describe_topic

        # Kafka assigns topic ids itself, but the stored data contains them.
        def describe_with_fixed_id(broker, topic):
            info = describe(broker, topic)
            return info and replace(info, id=f"id-of-{topic.rpartition('.')[2]}")

        self.enter_context(mock.patch.object(KafkaBroker, "describe_topic", describe_with_fixed_id))

    def get_topic(self, kind):
        return f"{self._topic_prefix}.{kind}"

    def delete_redis_keys(self):
        for key in self.redis.scan_iter(self.get_key("*")):
            self.redis.delete(key)

    def save(self, directory):
        shutil.copytree(self.storage_directory, directory / "storage")
        execute_command = self._backends.store.execute_command
        keys = {
            key: _encode_bytes(execute_command("GET", key))
            if self.redis.type(key) == "string"
            else {
                field.decode(): _encode_bytes(value) for field, value in sorted(execute_command("HGETALL", key).items())
            }
            for key in sorted(self.redis.scan_iter(self.get_key("*")))
        }
        (directory / "redis.json").write_text(json.dumps(keys, indent=1) + "\n")
        for kind in _TOPICS:
            lines = (
                {
                    "key": _encode_bytes(record.key),
                    "value": _encode_bytes(record.value),
                    "headers": [(name, _encode_bytes(header_value)) for name, header_value in record.headers],
                }
                | ({"timestamp": record.timestamp} if kind == "embeddings" else {})
                for record in self.read_records(kind)
            )
            (directory / f"{kind}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def load_fixture(self, directory):
        shutil.copytree(directory / "storage", self.storage_directory)
        for key, value in json.loads((directory / "redis.json").read_text()).items():
            if isinstance(value, dict):
                self.redis.hset(key, mapping={field: _decode_bytes(text) for field, text in value.items()})
            else:
                self.redis.set(key, _decode_bytes(value))
        broker = self._backends.broker
        for kind in _TOPICS:
            broker.create_topic(self.get_topic(kind), 1, {"retention.ms": "-1"})
            lines = [json.loads(line) for line in (directory / f"{kind}.jsonl").read_text().splitlines()]
            messages = [
                Message(
                    _decode_bytes(line["key"]),
                    _decode_bytes(line["value"]),
                    [(name, _decode_bytes(header_value)) for name, header_value in line["headers"]],
                )
                for line in lines
            ]
            if kind == "embeddings":
                self.produce_records(
                    message._asdict() | {"timestamp_ms": line["timestamp"]}
                    for message, line in zip(messages, lines, strict=True)
                )
            else:
                broker.append(self.get_topic(kind), 0, messages)


def _encode_bytes(data):
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return ["base64", base64.b64encode(data).decode()]


def _decode_bytes(text):
    if isinstance(text, list):
        return base64.b64decode(text[1])
    return None if text is None else text.encode()
