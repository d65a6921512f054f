"""The initial offsets on the input topic, and the detection of lost input records."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from sidstream.errors import InvalidInput
from sidstream.kafka.broker import Broker, OffsetOutOfRange, TopicInfo, ensure_topic, is_same_topic
from sidstream.observability.logging import log
from sidstream.runtime.backends import Backends
from sidstream.settings import Settings
from sidstream.storage.model import ConsumerOffsets, InputLoss

_REMEDY = "run `sidstream accept-loss` to go on with the records that Kafka has"
_CONFIG_TTL_SECONDS = 60
# Kafka expires a group's offsets after a week without a commit.
_GROUP_COMMIT_INTERVAL_SECONDS = 3600
# Kafka's default for `delete.retention.ms`.
_DEFAULT_TOMBSTONE_RETENTION_SECONDS = 86_400
# How often per retention period the topic's end offsets are sampled.
_SAMPLES_PER_RETENTION = 20


def check_start_from(backends: Backends) -> None:
    """Raise InvalidInput if a new index would consume an earlier index's records and `kafka.start_from` is unset."""
    settings = backends.settings
    broker = backends.broker
    topic = settings.get_topic("embeddings")
    if (
        settings.kafka.start_from
        or not (info := broker.describe_topic(topic))
        or info.start_offsets == info.end_offsets
    ):
        return
    remaps = broker.describe_topic(settings.get_topic("remaps"))
    if (remaps and any(remaps.end_offsets.values())) or broker.get_group_offsets(settings.consumer_group, topic):
        raise InvalidInput(
            f"index {settings.index.name!r} is new, but input topic {topic} holds records from the time of an "
            "earlier one; set kafka.start_from to `latest` to skip them, or to `earliest` to read them"
        )


def get_initial_offsets(broker: Broker, settings: Settings, info: TopicInfo, now: float) -> ConsumerOffsets:
    start = settings.kafka.start_from
    topic = settings.get_topic("embeddings")
    if isinstance(start, datetime):
        offsets = broker.get_offsets_for_timestamp(topic, info.end_offsets, int(start.timestamp() * 1000))
    else:
        offsets = info.end_offsets if start == "latest" else info.start_offsets
    return ConsumerOffsets(info.id, offsets, leader_epochs=info.leader_epochs, caught_up_at=now)


class InputTopic:
    """Monitors the input topic for lost records.

    A loss is committed to Redis with the consumer offsets, since the evidence may disappear before the next check.
    """

    def __init__(self, broker: Broker, settings: Settings, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self._broker = broker
        self.name = settings.get_topic("embeddings")
        self._info: TopicInfo | None = None
        self._is_verified = False
        self._group_offsets: tuple[float, dict[int, int]] = (0, {})
        self._config: tuple[float, dict[str, str]] | None = None
        # (time, end offsets) samples, oldest first.
        self._end_offset_samples: tuple[tuple[float, dict[int, int]], ...] = ()

    def poll(self, state: ConsumerOffsets) -> None:
        """Refresh the topic's metadata. A consumer alone cannot distinguish a broker outage from an idle topic."""
        info = self._refresh_metadata()
        now = self._clock()
        (committed_at, offsets) = self._group_offsets
        is_due = state.offsets != offsets or now - committed_at > _GROUP_COMMIT_INTERVAL_SECONDS
        if is_due and state.offsets and is_same_topic(state.topic_id, info):
            # For lag monitors and `check_start_from`. No leader resumes from the group's offsets.
            self._broker.commit_group_offsets(self._settings.consumer_group, self.name, state.offsets)
            self._group_offsets = (now, state.offsets)

    def get_lag(self, state: ConsumerOffsets) -> int:
        end_offsets = info.end_offsets if (info := self._info) else {}
        return sum(max(end - state.offsets.get(partition, 0), 0) for partition, end in end_offsets.items())

    def validate_offsets(self, state: ConsumerOffsets) -> ConsumerOffsets:
        """Return `state` extended to every partition of the topic, or with `loss` set if records are lost."""
        info = self._info or self._refresh_metadata()
        if not state.offsets:
            state = get_initial_offsets(self._broker, self._settings, info, self._clock())
        self._check_topic_id(state, info)
        if state.loss:
            return state
        has_all_partitions = (
            info.end_offsets.keys() <= state.offsets.keys() and info.leader_epochs.keys() <= state.leader_epochs.keys()
        )
        if self._is_verified and has_all_partitions and state.caught_up_at:
            # From now on the consumer detects truncation, since it has the leader epochs.
            return state if state.topic_id else replace(state, topic_id=info.id)
        self._check_topic_id(state, info := self._refresh_metadata())
        state = replace(state, offsets=dict.fromkeys(info.end_offsets, 0) | state.offsets)
        clamped = self._clamp_offsets(state, info)
        if (clamped.offsets, clamped.replay_until) != (state.offsets, state.replay_until):
            return self._mark_loss(state, clamped)
        self._is_verified = True
        return replace(
            state,
            topic_id=state.topic_id or info.id,
            leader_epochs=info.leader_epochs | state.leader_epochs,
            caught_up_at=state.caught_up_at or self._clock(),
        )

    def handle_out_of_range(self, state: ConsumerOffsets, error: OffsetOutOfRange) -> ConsumerOffsets:
        """Return `state` with `loss` set, after a fetch raised `error`. Raise if no loss explains the error."""
        self._is_verified = False
        if not (state := self.validate_offsets(state)).loss:
            raise OffsetOutOfRange(f"{error}; {_REMEDY}")
        return state

    def advance_offsets(self, before: ConsumerOffsets, after: ConsumerOffsets, record_count: int) -> ConsumerOffsets:
        """Return the offsets to commit: `after`, unless log compaction may have removed tombstones in the range."""
        retention_seconds = self._get_tombstone_retention()
        now = self._clock()
        offset_delta = sum(after.offsets.values()) - sum(before.offsets.values())
        if (
            retention_seconds is not None
            and offset_delta > record_count
            and now - (caught_up_at := self._get_caught_up_time(before)) > retention_seconds
        ):
            cause = (
                f"input topic {self.name} is compacted, and the writer was {now - caught_up_at:,.0f} s behind, "
                f"which is more than its delete.retention.ms of {retention_seconds * 1000:.0f}, "
                "so deletes may be missing"
            )
            return replace(before, loss=InputLoss(f"{cause}; {_REMEDY}", before.offsets))
        # On an uncompacted topic, a newer `caught_up_at` alone does not justify a commit.
        updates_time = offset_delta or retention_seconds is not None
        return replace(after, caught_up_at=self._get_caught_up_time(after)) if updates_time else after

    def skip_lost_input(self, state: ConsumerOffsets) -> ConsumerOffsets:
        """Return the nearest valid offsets that skip no unconsumed record which Kafka still has."""
        ensure_topic(self._broker, self.name, self._settings.kafka.input_partitions)
        self._config = None
        self._end_offset_samples = ()
        self._is_verified = False
        info = self._refresh_metadata()
        now = self._clock()
        if not is_same_topic(state.topic_id, info):
            return ConsumerOffsets(info.id, info.start_offsets, leader_epochs=info.leader_epochs, caught_up_at=now)
        clamped = self._clamp_offsets(state, info)
        loss_offsets = state.loss.offsets if state.loss else {}
        offsets = {
            partition: max(min(offset, loss_offsets.get(partition, offset)), info.start_offsets[partition])
            for partition, offset in clamped.offsets.items()
        }
        return replace(clamped, offsets=offsets, leader_epochs=info.leader_epochs, caught_up_at=now, loss=None)

    def _refresh_metadata(self) -> TopicInfo:
        now = self._clock()
        info = self._broker.describe_topic(self.name)
        self._info = info
        if info is None:
            raise OffsetOutOfRange(f"input topic {self.name} is gone; {_REMEDY}")
        if self._config is None or now - self._config[0] > _CONFIG_TTL_SECONDS:
            config = self._broker.get_topic_config(self.name)
            if not config and self._config is None:
                log.warning("cannot see whether the input topic is compacted; allow DescribeConfigs on it")
            self._config = (now, config)
        retention_seconds = self._get_tombstone_retention() or _DEFAULT_TOMBSTONE_RETENTION_SECONDS
        if (
            not self._end_offset_samples
            or now - self._end_offset_samples[-1][0] >= retention_seconds / _SAMPLES_PER_RETENTION
        ):
            self._end_offset_samples = (*self._end_offset_samples[-_SAMPLES_PER_RETENTION:], (now, info.end_offsets))
        return info

    def _check_topic_id(self, state: ConsumerOffsets, info: TopicInfo) -> None:
        # Not committed as a loss, since the cause may be a wrong bootstrap address.
        if not is_same_topic(state.topic_id, info):
            raise OffsetOutOfRange(f"input topic {self.name} has been re-created or replaced; {_REMEDY}")

    def _clamp_offsets(self, state: ConsumerOffsets, info: TopicInfo) -> ConsumerOffsets:
        epoch_end_offsets = (
            self._broker.get_epoch_end_offsets(self.name, state.leader_epochs) if info.leader_epochs else {}
        )
        offsets = dict(info.start_offsets)
        replay_until = {}
        for partition, end in info.end_offsets.items():
            start = info.start_offsets[partition]
            offset = state.offsets.get(partition, 0)
            # Without a leader epoch to locate the truncation, any record in the log may be new.
            truncation_offset = epoch_end_offsets.get(partition, offset if offset <= end else start)
            offsets[partition] = max(min(offset, truncation_offset, end), start)
            if partition in state.replay_until:
                replay_until[partition] = max(min(state.replay_until[partition], end), start)
        return replace(state, offsets=offsets, replay_until=replay_until)

    def _mark_loss(self, state: ConsumerOffsets, clamped: ConsumerOffsets) -> ConsumerOffsets:
        causes = []
        for partition, offset in state.offsets.items():
            if (clamped_offset := clamped.offsets.get(partition, 0)) > offset:
                causes.append(f"offsets {offset} to {clamped_offset - 1} of partition {partition} expired unread")
            elif clamped_offset < offset or clamped.replay_until.get(partition) != state.replay_until.get(partition):
                causes.append(f"partition {partition} was cut short after it had been read")
        cause = f"Kafka no longer has the next offset of {self.name}: {', '.join(causes[:3])}; {_REMEDY}"
        return replace(state, loss=InputLoss(cause, clamped.offsets))

    def _get_tombstone_retention(self) -> float | None:
        """Return how long the topic retains tombstones, or None if log compaction never removes them."""
        config = cached[1] if (cached := self._config) else {}
        if "compact" not in config.get("cleanup.policy", ""):
            return None
        retention_ms = int(config.get("delete.retention.ms") or _DEFAULT_TOMBSTONE_RETENTION_SECONDS * 1000)
        # Redpanda reports -1 when tombstone removal is disabled.
        return retention_ms / 1000 if retention_ms >= 0 else None

    def _get_caught_up_time(self, state: ConsumerOffsets) -> float:
        consumed_sample_times = (
            sampled_at
            for sampled_at, end_offsets in self._end_offset_samples
            if all(state.offsets.get(partition, 0) >= end for partition, end in end_offsets.items())
        )
        return max([state.caught_up_at, *consumed_sample_times])
