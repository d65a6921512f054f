"""A steady stream of adds, updates, deletes and invalid events, with a model of the expected state."""

import json
import random
import threading
import time
from contextlib import contextmanager

import numpy as np
from confluent_kafka import Producer

from tests.subscriber import check_invariant

DIMENSION = 16
_BINARY_HEADERS = [("content-type", b"application/x-float32")]
_INVALID_VALUES = [b"", b"short", bytes(4 * DIMENSION), np.full(DIMENSION, np.nan, "<f4").tobytes()]
_TICK_SECONDS = 0.05
# For the tests' own Kafka clients, so that they are never the slowest to recover from a broker failure.
SHORT_TIMEOUT_CONFIG = {
    "socket.timeout.ms": 3000,
    "socket.connection.setup.timeout.ms": 2000,
    "topic.metadata.refresh.interval.ms": 1000,
    "metadata.max.age.ms": 900_000,
    "reconnect.backoff.max.ms": 200,
    "log_level": 0,
}


class Workload:
    def __init__(self, bootstrap, topic, partitions, seed, per_second):
        self._bootstrap = bootstrap
        self._topic = topic
        # The seconds between ticks, and the events in each.
        self._rate = (_TICK_SECONDS, round(per_second * _TICK_SECONDS))
        self._rng = random.Random(seed)
        self._vector_rng = np.random.default_rng(seed)
        self._centroids = self._vector_rng.standard_normal((40, DIMENSION))
        # Each item's last vector, or None after a delete.
        self.latest_vectors = {}
        self.sent_count = 0
        # The keys of invalid events: those that must be dead letters, and those that Kafka may have lost unread.
        self.invalid_keys = set()
        self.lost_invalid_keys = set()
        self._live = []
        self._deleted = []
        self._timestamps = {}
        self._errors = []
        # (partition, offset) of each key's last acknowledged event since the last safety check.
        self._acknowledged = {}
        self._thread = None
        self._stop = threading.Event()
        self.create_producer(partitions)

    def create_producer(self, partitions):
        """Replace the producer, as needed after the topic has changed."""
        self._partitions = partitions
        self._producer = Producer(
            {
                "bootstrap.servers": self._bootstrap,
                "enable.idempotence": True,
                "on_delivery": self._on_delivery,
                **SHORT_TIMEOUT_CONFIG,
            }
        )

    def create_catalog(self, count):
        """Return item ids and vectors for `sidstream load`. The workload keeps about `count` items live."""
        self._size = count
        self._live = [f"loaded{index}" for index in range(count)]
        # No event touches these, so lookups of them have one right answer.
        self.static_item_ids = [f"anchor{index}" for index in range(10)]
        self.latest_vectors = {item: self._sample_vector() for item in self._live + self.static_item_ids}
        return list(self.latest_vectors), np.array(list(self.latest_vectors.values()))

    def start(self):
        self._stop.clear()
        self._thread = threading.Thread(target=self._produce_events, daemon=True)
        self._thread.start()

    def stop(self):
        self._stop.set()
        if self._thread:
            self._thread.join()

    @contextmanager
    def reduce_rate(self):
        """Four events a second."""
        previous_rate = self._rate
        self._rate = (0.25, 1)
        yield
        self._rate = previous_rate

    def flush(self):
        assert not self._producer.flush(120), "Kafka has not taken the input"
        check_invariant(not self._errors, f"Kafka refused input: {self._errors[:1]}")

    def add(self, count, partition):
        """Send new items to one partition, while the stream is stopped."""
        items = [f"added{self.sent_count + index}" for index in range(count)]
        for item in items:
            self._send_item(item, self._sample_vector(), partition)
        self._live += items
        self.flush()
        return items

    def send_markers(self):
        """Send a new item to each partition. Once these have SIDs, everything before them has been read."""
        return {item for partition in range(self._partitions) for item in self.add(1, partition)}

    def clear_acknowledgments(self):
        self._acknowledged.clear()

    def resend_lost(self, is_lost):
        """Resend only the events for which `is_lost(partition, offset)` holds, as the runbook prescribes."""
        lost = {key for key, source in self._acknowledged.items() if is_lost(*source)}
        self.lost_invalid_keys |= lost & self.invalid_keys
        self.invalid_keys -= lost
        for item in sorted(lost & self.latest_vectors.keys()):
            self._send_item(item, self.latest_vectors[item])
        self.flush()

    def _on_delivery(self, error, message):
        if error:
            self._errors.append(error)
        elif message.timestamp()[1] == self._timestamps[key := message.key().decode()]:
            self._acknowledged[key] = (message.partition(), message.offset())

    def _produce_events(self):
        while not self._stop.wait(self._rate[0]):
            for _ in range(self._rate[1]):
                self._send_random_event()
            self._producer.poll(0)

    def _send_random_event(self):
        rng = self._rng
        kind = self._rng.random()
        if kind < 0.02:
            self.invalid_keys.add(key := f"bad{self.sent_count}")
            self._produce_record(key, rng.choice(_INVALID_VALUES), _BINARY_HEADERS)
        elif kind < 0.22:
            # The last few items often get several events in one batch.
            self._send_item(rng.choice(self._live[-rng.choice([20, len(self._live)]) :]), self._sample_vector())
        elif rng.random() < len(self._live) / (2 * self._size):
            self._deleted.append(item := self._live.pop(rng.randrange(len(self._live))))
            self._send_item(item, None)
        else:
            is_reinsert = self._deleted and rng.random() < 0.25
            item = self._deleted.pop(rng.randrange(len(self._deleted))) if is_reinsert else f"item{self.sent_count}"
            self._live.append(item)
            self._send_item(item, self._sample_vector())

    def _sample_vector(self):
        centroid = self._rng.choice(self._centroids)
        return (centroid + 0.5 * self._vector_rng.standard_normal(DIMENSION)).astype("<f4")

    def _send_item(self, item, vector, partition=None):
        self.latest_vectors[item] = vector
        if vector is not None and self._rng.random() < 0.1:
            value = json.dumps({"item_id": item, "embedding": vector.tolist()})
            self._produce_record(item, value, [], partition)
        else:
            self._produce_record(item, None if vector is None else vector.tobytes(), _BINARY_HEADERS, partition)

    def _produce_record(self, key, value, headers, partition=None):
        # An item's events go to any partition, so their timestamps decide which is the last.
        timestamp = self._timestamps[key] = max(int(time.time() * 1000), self._timestamps.get(key, 0) + 1)
        partition = self._rng.randrange(self._partitions) if partition is None else partition
        self._producer.produce(self._topic, value, key, partition, timestamp=timestamp, headers=headers)
        self.sent_count += 1
