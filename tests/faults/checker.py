"""Checks safety invariants from an index's public topics and keys, with a different Kafka client than the services."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from tests.faults.workload import SHORT_TIMEOUT_CONFIG
from tests.subscriber import SubscriberView, check_invariant

_TOPICS = ("sids", "remaps", "dead-letters")
_HASHES = ("items", "sids", "clusters")


class Record(NamedTuple):
    offset: int
    value: bytes
    headers: list


class SafetyChecker:
    def __init__(self, index, codebook_sizes, threshold, reissue):
        self._index = index
        self._threshold = threshold
        loaded = [index.read_records(kind) for kind in _TOPICS]
        self.view = SubscriberView(*loaded[:2], codebook_sizes, reissue)
        self.dead_letters = set()
        self.published_item_ids = set()
        self.remap_begin_counts = Counter()
        self._offsets = {kind: len(records) for kind, records in zip(_TOPICS, loaded, strict=True)}
        # The `seq` of each record since the SID topic was last truncated.
        self.reread_seqs = set()
        self._consumer = self._create_consumer()
        index.callback(lambda: self._consumer.close())

    def _create_consumer(self):
        consumer = Consumer(
            {
                "bootstrap.servers": self._index.bootstrap_servers,
                "group.id": "checker",
                "enable.auto.commit": False,
                "auto.offset.reset": "error",
                "fetch.wait.max.ms": 100,
                **SHORT_TIMEOUT_CONFIG,
            }
        )
        consumer.assign(
            [TopicPartition(self._index.get_topic(kind), 0, offset) for kind, offset in self._offsets.items()]
        )
        return consumer

    def read(self):
        """Consume the records published since the last call."""
        records = defaultdict(list)
        known_event_count = len(self.view.events)
        for message in self._consumer.consume(20_000, 0):
            if message.error():
                continue
            kind = message.topic().rpartition(".")[2]
            self._offsets[kind] = message.offset() + 1
            records[kind].append(Record(message.offset(), message.value(), message.headers() or []))
            if kind == "dead-letters":
                self.dead_letters.add(message.key().decode())
            elif kind == "sids" and ("uuid", self.view.uuid) in (message.headers() or []):
                self.reread_seqs.add(json.loads(message.value()).get("seq"))
            elif kind == "remaps" and b'"begin"' in message.value()[:20]:
                self.remap_begin_counts[json.loads(message.value())["to"]] += 1
        self.view.read(records["sids"], records["remaps"])
        self.published_item_ids.update(event.get("item_id") for event in self.view.events[known_event_count:])

    def has_read_all(self):
        topic = TopicPartition(self._index.get_topic("sids"), 0)
        return self._offsets["sids"] == self._consumer.get_watermark_offsets(topic, 60)[1]

    def reread_from(self, offset):
        """Resume at the truncation `offset`. The view keeps the lost events, and checks later ones against them."""
        self._consumer.close()
        self._offsets["sids"] = offset
        self.reread_seqs = set()
        self._consumer = self._create_consumer()

    def read_consistent_keys(self, redis):
        """Return an atomic snapshot of the public keys, or None unless the topics are consumed to the same `seq`."""
        get_key = self._index.get_key
        seq = str(len(self.view.events))
        states = redis.hgetall(get_key("versions"))
        live = {int(version_id) for version_id, state in states.items() if state != "retired"}
        if redis.get(get_key("seq")) != seq or not live <= self.view.remaps.keys():
            return None
        names = ["versions", "attributes", *(f"v{version_id}:{kind}" for version_id in states for kind in _HASHES)]
        pipeline = redis.pipeline().get(get_key("seq")).get(get_key("active"))
        for name in names:
            pipeline.hgetall(get_key(name))
        pipeline_seq, active, *hashes = pipeline.execute()
        keys = dict(zip(names, hashes, strict=True), active=active)
        return keys if (pipeline_seq, keys["versions"]) == (seq, states) else None

    def check_invariants(self, keys, workload):
        view = self.view
        view.apply_events()
        view.check_redis(keys.get, self._threshold)
        check_invariant(view.states[int(keys["active"])] == "active", "the active version's key is wrong")
        mismatched = view.live_items ^ {item for item, vector in workload.latest_vectors.items() if vector is not None}
        check_invariant(
            not mismatched, f"{len(mismatched)} items are lost or wrongly live, such as {sorted(mismatched)[:4]}"
        )
        valid_keys = self.dead_letters - workload.invalid_keys - workload.lost_invalid_keys
        check_invariant(not valid_keys, f"valid events are dead letters: {sorted(valid_keys)[:4]}")
