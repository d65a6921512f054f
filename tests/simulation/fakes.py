"""In-memory fakes of Kafka and storage. test_contracts.py checks that they behave like the real ones."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

from sidstream.errors import Unavailable
from sidstream.kafka.broker import BatchTooLarge, OffsetOutOfRange, TopicInfo
from sidstream.serde.packed import PackedRecords
from sidstream.storage.object_store import MissingFile
from tests.serde.records import build_record_batch, read_record_batch


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list


class FakeBroker:
    timeout_seconds = 10

    def __init__(self):
        self.topics = {}
        self._clock_ms = 0
        # The oldest offset that can be read, by topic and partition. Checkers can still read earlier ones.
        self.start_offsets = Counter()
        self._configs = {}
        self._groups = defaultdict(dict)
        self._deletions = Counter()
        # The offset at which each leader epoch began, by topic and partition.
        self._epoch_starts = {}

    def describe_topic(self, topic):
        if topic not in self.topics:
            return None
        end_offsets = dict(enumerate(map(len, self.topics[topic])))
        epochs = {partition: len(starts) - 1 for partition, starts in enumerate(self._epoch_starts[topic])}
        return TopicInfo(
            f"id {self._deletions[topic]} of {topic}",
            {partition: self.start_offsets[topic, partition] for partition in end_offsets},
            end_offsets,
            epochs,
        )

    def get_epoch_end_offsets(self, topic, epochs):
        starts = self._epoch_starts[topic]
        logs = self.topics[topic]
        return {
            partition: [*starts[partition], len(logs[partition]), 0][min(epoch, len(starts[partition])) + 1]
            for partition, epoch in epochs.items()
        }

    def get_offsets_for_timestamp(self, topic, end_offsets, timestamp_ms):
        logs = self.topics[topic]
        return {
            partition: next((record.offset for record in logs[partition] if record.timestamp >= timestamp_ms), end)
            for partition, end in end_offsets.items()
        }

    def get_topic_config(self, topic):
        return {"cleanup.policy": "delete"} | self._configs[topic]

    def count_brokers(self):
        return 1

    def create_topic(self, topic, partitions, config):
        if topic in self.topics:
            return False
        self.topics[topic] = [[] for _ in range(partitions)]
        self._configs[topic] = dict(config)
        self._epoch_starts[topic] = [[0] for _ in range(partitions)]
        return True

    def delete_topic(self, topic):
        self._deletions[topic] += self.topics.pop(topic, None) is not None
        self._groups.pop(topic, None)

    def truncate_partition(self, topic, partition, end):
        """Elect a leader that has only the records before `end`."""
        del self.topics[topic][partition][end:]
        starts = self._epoch_starts[topic][partition]
        starts[:] = [*(min(start, end) for start in starts), len(self.topics[topic][partition])]

    def get_leader_epoch(self, topic, partition, offset):
        return bisect_right(self._epoch_starts[topic][partition], offset) - 1

    def expire_records(self, topic):
        for partition, log in enumerate(self.topics[topic]):
            self.start_offsets[topic, partition] = len(log)

    def append(self, topic, partition, messages):
        if topic not in self.topics:
            raise Unavailable(f"no topic {topic}")
        if sum(len(value or b"") for _, value, _ in messages) > 1 << 20:
            raise BatchTooLarge(topic)
        log = self.topics[topic][partition]
        base_offset = len(log)
        for key, value, headers in messages:
            self._clock_ms += 1
            log.append(Record(partition, len(log), self._clock_ms, key, value, list(headers)))
        return base_offset

    def create_consumer(self, topic):
        return FakeConsumer(self, topic)

    def commit_group_offsets(self, group, topic, offsets):
        self._groups[topic][group] = dict(offsets)

    def get_group_offsets(self, group, topic):
        return self._groups[topic].get(group, {})

    def close(self):
        pass


class FakeConsumer:
    def __init__(self, broker, topic):
        self._broker = broker
        self._topic = topic
        self._partitions = broker.topics[topic]
        self._positions = {}
        self._epochs = {}
        self._rotation = 0

    def seek(self, offsets, epochs=None):
        self._positions = dict(offsets)
        self._epochs = {partition: epoch for partition, epoch in (epochs or {}).items() if partition in offsets}

    def poll_packed(self, limit, timeout_seconds):
        """Encode the records as Kafka does, so that the writer runs its real parser and decoder."""
        chunks = []
        for partition, group in groupby(self.poll(limit, timeout_seconds), lambda record: record.partition):
            records = list(group)
            contents = [(record.timestamp, record.key, record.value, record.headers) for record in records]
            chunks += read_record_batch(build_record_batch(contents, base=records[0].offset), partition).chunks
        return PackedRecords(chunks)

    def poll(self, limit, timeout_seconds):
        # The first partition rotates, so that one may run ahead of another, as in a real fetch.
        order = list(self._positions)
        self._rotation = (self._rotation + 1) % len(order)
        fetched = []
        epoch_end_offsets = self._broker.get_epoch_end_offsets(self._topic, self._epochs)
        for partition in order[self._rotation :] + order[: self._rotation]:
            start = self._positions[partition]
            end = epoch_end_offsets.get(partition, len(self._partitions[partition]))
            if not self._broker.start_offsets[self._topic, partition] <= start <= end:
                raise OffsetOutOfRange(f"no offset {start}")
            records = self._partitions[partition][start : start + limit - len(fetched)]
            self._positions[partition] += len(records)
            fetched += records
            if records:
                self._epochs[partition] = self._broker.get_leader_epoch(self._topic, partition, records[-1].offset)
        return fetched

    def get_positions(self):
        return dict(self._positions)

    def get_leader_epochs(self):
        return dict(self._epochs)

    def close(self):
        pass


class FakeObjectStore:
    location = "memory"

    def __init__(self):
        self.files = {}

    def put(self, name, data):
        self.files[name] = bytes(data)

    def get(self, name):
        if name not in self.files:
            raise MissingFile(f"storage has no {name}")
        return self.files[name]

    def get_range(self, name, start, size):
        return self.get(name)[start : start + size]

    def list_names(self, directory):
        return sorted(name for name in self.files if name.rpartition("/")[0] == directory)

    def delete(self, name):
        self.files.pop(name, None)

    def delete_partial_writes(self, older_than):
        pass
