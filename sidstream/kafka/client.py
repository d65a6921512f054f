"""The `Broker` implementation on kafka-python: admin client and producer."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType, OffsetSpec

from sidstream.errors import NeedsOperator, Unavailable
from sidstream.kafka import compat
from sidstream.kafka.broker import DEFAULT_REPLICATION_FACTOR, BatchTooLarge, TopicInfo, get_min_insync_replicas
from sidstream.kafka.config import build_client_config
from sidstream.kafka.consumer import TopicConsumer
from sidstream.kafka.errors import raise_for_error_code, translate_errors
from sidstream.kafka.record_batch import encode_batch
from sidstream.serde.records import MessageTuple
from sidstream.settings import KafkaSettings

_NO_TOPIC_ID = "00000000-0000-0000-0000-000000000000"
# Older brokers serve OffsetForLeaderEpoch only to other brokers, and the demo's broker lacks DescribeConfigs.
_MIN_EPOCH_API_VERSION = (2, 3)
# A broker waits 30 s for an unresponsive controller before it forwards CreateTopics to the next one.
_CONTROLLER_TIMEOUT_SECONDS = 45


class KafkaBroker:
    """Thread-safe. Connects on first use, and reconnects after any failure."""

    def __init__(self, settings: KafkaSettings) -> None:
        self.timeout_seconds = settings.timeout_seconds
        self._replication_factor = settings.replication_factor
        self._config = build_client_config(settings)
        self._address = ",".join(settings.bootstrap_servers)
        self._producer: compat.ProduceClient | None = None
        self._admin: Any = None
        self._append_lock = threading.Lock()
        self._admin_lock = threading.RLock()

    def describe_topic(self, topic: str) -> TopicInfo | None:
        with self._use_admin_client(f"describe {topic}") as admin:
            (metadata,) = admin.describe_topics([topic])
            if errors.for_code(metadata["error_code"]) is errors.UnknownTopicOrPartitionError:
                return None
            raise_for_error_code(metadata["error_code"])
            partitions = [TopicPartition(topic, entry["partition_index"]) for entry in metadata["partitions"]]
            start_offsets, end_offsets = (
                admin.list_partition_offsets(dict.fromkeys(partitions, spec), "read_committed")
                for spec in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
            )
            has_epochs = compat.get_broker_version(admin) >= _MIN_EPOCH_API_VERSION
        topic_id = metadata.get("topic_id")
        return TopicInfo(
            None if topic_id == _NO_TOPIC_ID else topic_id,
            {entry.partition: start_offsets[entry].offset for entry in sorted(partitions)},
            {entry.partition: end_offsets[entry].offset for entry in sorted(partitions)},
            {
                p.partition: end.leader_epoch
                for p, end in end_offsets.items()
                if has_epochs and end.leader_epoch is not None
            },
            min(len(entry["replica_nodes"]) for entry in metadata["partitions"]),
        )

    def get_epoch_end_offsets(self, topic: str, leader_epochs: Mapping[int, int]) -> dict[int, int]:
        end_offsets = {}
        with self._use_admin_client(f"check the leader epochs of {topic}") as admin:
            (metadata,) = admin.describe_topics([topic])
            raise_for_error_code(metadata["error_code"])
            for entry in metadata["partitions"]:
                if (partition := entry["partition_index"]) in leader_epochs:
                    end_offsets[partition] = compat.fetch_epoch_end_offset(
                        admin, entry["leader_id"], TopicPartition(topic, partition), leader_epochs[partition]
                    )
        return end_offsets

    def get_offsets_for_timestamp(
        self, topic: str, end_offsets: Mapping[int, int], timestamp_ms: int
    ) -> dict[int, int]:
        with self._use_admin_client(f"look up offsets by timestamp in {topic}") as admin:
            timestamps = {TopicPartition(topic, partition): timestamp_ms for partition in end_offsets}
            response = admin.list_partition_offsets(timestamps, "read_committed")
        return dict(end_offsets) | {
            entry.partition: result.offset for entry, result in response.items() if result.offset >= 0
        }

    def get_topic_config(self, topic: str) -> dict[str, str]:
        with self._use_admin_client(f"read the configuration of {topic}") as admin:
            if compat.get_broker_version(admin) < _MIN_EPOCH_API_VERSION:
                return {}
            response = admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)], config_filter="all")
        return {name: entry["value"] for name, entry in response["topic"][topic].items()}

    def count_brokers(self) -> int:
        with self._use_admin_client("count the brokers") as admin:
            return len(compat.get_broker_ids(admin))

    def create_topic(self, topic: str, partition_count: int, config: Mapping[str, str]) -> bool:
        deadline = time.monotonic() + _CONTROLLER_TIMEOUT_SECONDS
        created = None
        while created is None:
            with self._use_admin_client(f"create {topic}") as admin:
                try:
                    self._send_create_request(admin, topic, partition_count, config)
                    created = True
                except errors.TopicAlreadyExistsError:
                    created = False
                except errors.RequestTimedOutError:
                    if time.monotonic() > deadline:
                        raise
                except errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError:
                    raise NeedsOperator(f"topic {topic} is missing, and this user may not create it") from None
        with suppress(Unavailable):
            self._retry_until_timeout(lambda: self._check_metadata_propagated(topic))
        return created

    def delete_topic(self, topic: str) -> None:
        with self._use_admin_client(f"delete {topic}") as admin, suppress(errors.UnknownTopicOrPartitionError):
            admin.delete_topics([topic])

    def append(self, topic: str, partition: int, messages: Sequence[MessageTuple]) -> int:
        batch = encode_batch(messages)
        with self._append_lock, translate_errors(self._address, f"write to {topic}"):
            if self._producer is None:
                self._producer = compat.ProduceClient(self._config)
            try:
                return self._producer.send_batch(TopicPartition(topic, partition), batch)
            except errors.MessageSizeTooLargeError, errors.RecordListTooLargeError:
                raise BatchTooLarge(
                    f"topic {topic} refuses {len(batch):,} bytes; raise its max.message.bytes"
                ) from None
            except BaseException:
                self._producer.close()
                self._producer = None
                raise

    def create_consumer(self, topic: str) -> TopicConsumer:
        return TopicConsumer(self._config, self._address, topic)

    def commit_group_offsets(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        group_offsets = {TopicPartition(topic, p): OffsetAndMetadata(offset, "", -1) for p, offset in offsets.items()}

        def commit_offsets() -> None:
            with self._use_admin_client(f"commit offsets of group {group}") as admin:
                for error_type in admin.alter_group_offsets(group, group_offsets).values():
                    if issubclass(error_type, errors.RetriableError):
                        raise error_type()

        # The group coordinator may still be loading, especially on a new cluster.
        self._retry_until_timeout(commit_offsets)

    def get_group_offsets(self, group: str, topic: str) -> dict[int, int]:
        def fetch_offsets() -> dict[int, int]:
            with self._use_admin_client(f"read the offsets of group {group}") as admin:
                group_offsets = admin.list_group_offsets(group)[group]
            return {
                entry.partition: committed.offset for entry, committed in group_offsets.items() if entry.topic == topic
            }

        return self._retry_until_timeout(fetch_offsets)

    def close(self) -> None:
        with self._append_lock, self._admin_lock:
            for client in filter(None, (self._producer, self._admin)):
                client.close()
            self._producer = self._admin = None

    def _send_create_request(self, admin: Any, topic: str, partition_count: int, config: Mapping[str, str]) -> None:
        # Try each factor instead of counting brokers, because the controller also counts those that are down.
        candidates = (
            [self._replication_factor] if self._replication_factor else range(DEFAULT_REPLICATION_FACTOR, 0, -1)
        )
        for replication_factor in candidates:
            options: dict[str, Any] = {"num_partitions": partition_count, "replication_factor": replication_factor}
            configs = {"min.insync.replicas": str(get_min_insync_replicas(replication_factor)), **config}
            with suppress(errors.InvalidReplicationFactorError):
                admin.create_topics({topic: options | {"configs": configs}})
                return
        raise NeedsOperator(
            f"Kafka has too few brokers to give {topic} {candidates[-1]} replicas; check kafka.replication_factor"
        )

    def _check_metadata_propagated(self, topic: str) -> None:
        """Raise Unavailable unless every broker has metadata for `topic`, since a later request may go to any."""
        with self._use_admin_client(f"describe {topic}") as admin:
            for broker_id in compat.get_broker_ids(admin):
                if not compat.has_topic_metadata(admin, broker_id, topic):
                    raise Unavailable(f"broker {broker_id} has no metadata for {topic} yet")
        self.describe_topic(topic)

    def _retry_until_timeout[Result](self, operation: Callable[[], Result]) -> Result:
        deadline = time.monotonic() + self.timeout_seconds
        while True:
            try:
                return operation()
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.02)

    @contextmanager
    def _use_admin_client(self, action: str) -> Iterator[Any]:
        with self._admin_lock, translate_errors(self._address, action):
            if self._admin is None:
                self._admin = KafkaAdminClient(**self._config)
            try:
                yield self._admin
            except errors.KafkaError:
                self._admin.close()
                self._admin = None
                raise
