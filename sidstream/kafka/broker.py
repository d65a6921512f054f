"""The Kafka client interfaces, which the simulation also implements, and the operations built on them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from sidstream.errors import NeedsOperator, Unavailable
from sidstream.serde.packed import PackedRecords
from sidstream.serde.records import MessageTuple, Record

# A cluster with fewer brokers gets the largest factor that it accepts.
DEFAULT_REPLICATION_FACTOR = 3
# Below the broker's default `message.max.bytes` of 1 MiB.
_MAX_BATCH_BYTES = 950_000
_RECORD_OVERHEAD_BYTES = 24
_MIN_DEAD_LETTER_RETENTION_MS = 30 * 86_400_000


class BatchTooLarge(NeedsOperator):
    """The batch exceeds the topic's `max.message.bytes`."""


class OffsetOutOfRange(NeedsOperator):
    """The consumer's position is outside the log, or the log was truncated below it."""


@dataclass(frozen=True)
class TopicInfo:
    # Distinguishes a re-created topic from the original. None before Kafka 2.8.
    id: str | None
    start_offsets: dict[int, int]
    # The last stable offsets, which stop at the first open transaction.
    end_offsets: dict[int, int]
    # By partition; incremented at every leader election. Empty before Kafka 2.3.
    leader_epochs: dict[int, int] = field(default_factory=dict)
    # The minimum over all partitions.
    replication_factor: int = 1


class Consumer(Protocol):
    """A `read_committed` consumer of one topic. Polls return no records while the broker is down."""

    def seek(self, offsets: Mapping[int, int], leader_epochs: Mapping[int, int] | None = None) -> None:
        """Assign exactly the partitions in `offsets`, and seek to those offsets.

        With `leader_epochs`, a poll raises OffsetOutOfRange if a log was truncated below its offset, even if the
        log has grown past that offset again.
        """

    def poll(self, limit: int, timeout_seconds: float) -> Sequence[Record]: ...

    def poll_packed(self, limit: int, timeout_seconds: float) -> PackedRecords:
        """Like `poll`, but without creating an object for each record."""

    def get_positions(self) -> dict[int, int]:
        """Return each partition's next offset, which also advances past transaction markers and aborted records."""

    def get_leader_epochs(self) -> dict[int, int]:
        """Return the leader epoch of each partition's position, omitting unknown ones."""

    def close(self) -> None: ...


class Broker(Protocol):
    """A client of one cluster. Methods raise Unavailable on failure, after which a write's outcome is unknown."""

    timeout_seconds: float

    def describe_topic(self, topic: str) -> TopicInfo | None: ...

    def get_epoch_end_offsets(self, topic: str, leader_epochs: Mapping[int, int]) -> dict[int, int]:
        """Return the end offset of each of `leader_epochs`, above which the current log may have diverged."""

    def get_offsets_for_timestamp(
        self, topic: str, end_offsets: Mapping[int, int], timestamp_ms: int
    ) -> dict[int, int]:
        """Return each partition's first offset at or after `timestamp_ms`, or else its entry in `end_offsets`."""

    def get_topic_config(self, topic: str) -> dict[str, str]:
        """Return the topic's configuration, or {} without the DescribeConfigs ACL or before Kafka 2.3."""

    def count_brokers(self) -> int: ...

    def create_topic(self, topic: str, partition_count: int, config: Mapping[str, str]) -> bool:
        """Create `topic`. Return False if it exists already."""

    def delete_topic(self, topic: str) -> None: ...

    def append(self, topic: str, partition: int, messages: Sequence[MessageTuple]) -> int:
        """Produce one atomic batch with acks=all, and return its base offset. May raise BatchTooLarge."""

    def create_consumer(self, topic: str) -> Consumer: ...

    def commit_group_offsets(self, group: str, topic: str, offsets: Mapping[int, int]) -> None: ...

    def get_group_offsets(self, group: str, topic: str) -> dict[int, int]: ...

    def close(self) -> None: ...


def is_same_topic(known_id: str | None, info: TopicInfo) -> bool:
    """Compare topic ids. A missing id matches, since in a rolling upgrade to Kafka 2.8 only some brokers report one."""
    return known_id is None or info.id is None or known_id == info.id


def get_min_insync_replicas(replication_factor: int) -> int:
    """Return the `min.insync.replicas` that keeps a write on two of three brokers, and lets any one restart."""
    return (replication_factor + 1) // 2


def ensure_topic(
    broker: Broker, topic: str, partition_count: int = 1, config: Mapping[str, str] | None = None
) -> TopicInfo:
    if (info := broker.describe_topic(topic)) is None:
        broker.create_topic(topic, partition_count, config or {})
        info = broker.describe_topic(topic)
    if info is None:
        raise Unavailable(f"topic {topic} was created but is not ready yet")
    return info


def get_dead_letter_config(input_config: Mapping[str, str]) -> dict[str, str]:
    """Return the dead-letter topic's configuration: the input topic's retention, and at least 30 days.

    Args:
        input_config: The input topic's configuration. Empty if it is unknown.
    """
    input_retention_ms = int(input_config.get("retention.ms") or 0)
    # A topic that is only compacted ignores its retention.ms.
    is_unlimited = input_retention_ms < 0 or "delete" not in input_config.get("cleanup.policy", "delete")
    retention_ms = -1 if is_unlimited else max(input_retention_ms, _MIN_DEAD_LETTER_RETENTION_MS)
    return {"retention.ms": str(retention_ms), "retention.bytes": "-1", "cleanup.policy": "delete"}


def create_dead_letter_topic(broker: Broker, topic: str, input_topic: str) -> bool:
    """Create `topic` with a retention that follows `input_topic`. Return False if it exists already."""
    if broker.describe_topic(topic):
        return False
    input_config = broker.get_topic_config(input_topic) if broker.describe_topic(input_topic) else {}
    return broker.create_topic(topic, 1, get_dead_letter_config(input_config))


def append_in_batches(
    broker: Broker, topic: str, partition: int, messages: Sequence[MessageTuple]
) -> Iterator[tuple[int, int]]:
    """Produce `messages` in order, with one batch in flight, so that a failure leaves no gap.

    Yields:
        Each batch's base offset and record count.

    Raises:
        BatchTooLarge: if a single message exceeds the topic's limit.
    """
    start = 0
    max_bytes = _MAX_BATCH_BYTES
    while start < len(messages):
        end = _find_batch_end(messages, start, max_bytes)
        try:
            offset = broker.append(topic, partition, messages[start:end])
        except BatchTooLarge:
            if end - start == 1:
                raise
            max_bytes //= 2
            continue
        yield offset, end - start
        start = end


def _find_batch_end(messages: Sequence[MessageTuple], start: int, max_bytes: int) -> int:
    size = header_bytes = 0
    headers = None
    for end in range(start, len(messages)):
        key, value, record_headers = messages[end]
        if record_headers is not headers:
            headers = record_headers
            header_bytes = _RECORD_OVERHEAD_BYTES + sum(len(k) + len(v or b"") + 4 for k, v in headers)
        size += len(key or b"") + len(value or b"") + header_bytes
        if size > max_bytes and end > start:
            return end
    return len(messages)


def read_range(
    broker: Broker, topic: str, start_offsets: Mapping[int, int], end_offsets: Mapping[int, int]
) -> Iterator[Record]:
    """Yield the records in `[start_offsets, end_offsets)`. Raises Unavailable if the consumer makes no progress."""
    positions = {
        partition: start for partition, start in start_offsets.items() if start < end_offsets.get(partition, 0)
    }
    if not positions:
        return
    with closing(broker.create_consumer(topic)) as consumer:
        consumer.seek(positions)
        deadline = time.monotonic() + broker.timeout_seconds
        while positions:
            yield from (record for record in consumer.poll(4000, 0.1) if record.offset < end_offsets[record.partition])
            new_positions = consumer.get_positions()
            if new_positions != positions:
                deadline = time.monotonic() + broker.timeout_seconds
            elif time.monotonic() > deadline:
                raise Unavailable(f"reading {topic} from Kafka made no progress for {broker.timeout_seconds:g} s")
            positions = {
                partition: offset for partition, offset in new_positions.items() if offset < end_offsets[partition]
            }
            if positions and len(positions) < len(new_positions):
                consumer.seek(positions)
