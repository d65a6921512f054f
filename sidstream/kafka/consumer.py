"""The `Consumer` implementation on kafka-python."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from kafka import KafkaConsumer, TopicPartition, errors

from sidstream.kafka import compat
from sidstream.kafka.broker import OffsetOutOfRange
from sidstream.kafka.errors import translate_errors
from sidstream.serde.packed import PackedRecords
from sidstream.serde.records import Record

_FETCH_BYTES = 16 << 20


class TopicConsumer:
    """A KafkaConsumer with manual partition assignment, no consumer group and no automatic offset reset."""

    def __init__(self, config: Mapping[str, Any], address: str, topic: str) -> None:
        self._address = address
        self._topic = topic
        self._partitions: list[TopicPartition] = []
        with self._translate_errors():
            self._consumer = KafkaConsumer(
                **config,
                enable_auto_commit=False,
                auto_offset_reset="none",
                isolation_level="read_committed",
                allow_auto_create_topics=False,
                metrics_enabled=False,
                fetch_max_wait_ms=100,
                # Every new consumer sleeps this long before its first fetch.
                retry_backoff_ms=20,
                fetch_max_bytes=_FETCH_BYTES,
                max_partition_fetch_bytes=_FETCH_BYTES // 2,
            )
        compat.install_bounded_fetcher(self._consumer)

    def seek(self, offsets: Mapping[int, int], leader_epochs: Mapping[int, int] | None = None) -> None:
        self._partitions = [TopicPartition(self._topic, partition) for partition in offsets]
        self._consumer.assign(self._partitions)
        for entry in self._partitions:
            leader_epoch = (leader_epochs or {}).get(entry.partition, -1)
            compat.seek_with_epoch(self._consumer, entry, offsets[entry.partition], leader_epoch)

    def poll(self, limit: int, timeout_seconds: float) -> Sequence[Record]:
        return list(self.poll_packed(limit, timeout_seconds))

    def poll_packed(self, limit: int, timeout_seconds: float) -> PackedRecords:
        with self._translate_errors():
            return PackedRecords(chain.from_iterable(self._consumer.poll(timeout_seconds * 1000, limit).values()))

    def get_positions(self) -> dict[int, int]:
        with self._translate_errors():
            return {entry.partition: self._consumer.position(entry, 0) for entry in self._partitions}

    def get_leader_epochs(self) -> dict[int, int]:
        epochs = {entry.partition: compat.get_leader_epoch(self._consumer, entry) for entry in self._partitions}
        return {partition: epoch for partition, epoch in epochs.items() if epoch >= 0}

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=1000)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with translate_errors(self._address, f"read {self._topic}"):
            try:
                yield
            except (errors.OffsetOutOfRangeError, errors.LogTruncationError) as error:
                raise OffsetOutOfRange(f"Kafka no longer has the next offset of {self._topic}: {error}") from None
