"""Expiry of the tombstones that deletes of unknown ids leave."""

from collections.abc import Callable

from sidstream.core.index.tombstones import Tombstones
from sidstream.kafka.broker import Broker

_DAY_SECONDS = 86_400
# How long a tombstone can suppress an older upsert that arrives late.
_TOMBSTONE_TTL_SECONDS = 7 * _DAY_SECONDS


class TombstoneExpiry:
    """Evicts, once a day, the tombstones that are over a week old."""

    def __init__(self, broker: Broker, topic: str, cutoff_time: float, clock: Callable[[], float]) -> None:
        self._broker = broker
        self._topic = topic
        self._clock = clock
        # Tombstones that were read before this time have been evicted.
        self.cutoff_time = cutoff_time
        # The next cutoff time, and the input's end offsets a week after it.
        self._pending_cutoff: tuple[float, dict[int, int]] | None = None

    def expire_tombstones(self, tombstones: Tombstones, offsets: dict[int, int]) -> None:
        """Evict tombstones only once `offsets` pass all input of their week, as a backlog may hold their upserts."""
        cutoff_time = self._clock() - _TOMBSTONE_TTL_SECONDS
        if self._pending_cutoff is None and tombstones.has_any_before(cutoff_time - _DAY_SECONDS):
            info = self._broker.describe_topic(self._topic)
            self._pending_cutoff = (cutoff_time, info.end_offsets) if info else None
        if self._pending_cutoff is not None:
            cutoff_time, end_offsets = self._pending_cutoff
            if all(offsets.get(partition, 0) >= end for partition, end in end_offsets.items()):
                tombstones.expire_before(cutoff_time)
                self.cutoff_time = cutoff_time
                self._pending_cutoff = None
