"""Step 3: send committed entries' dead letters and events to Kafka."""

from collections.abc import Callable, Sequence

import numpy as np

from sidstream.errors import Unavailable
from sidstream.kafka.broker import BatchTooLarge, Broker, append_in_batches, create_dead_letter_topic
from sidstream.observability.metrics import WriterMetrics
from sidstream.serde.dead_letters import truncate_dead_letter
from sidstream.serde.records import Message
from sidstream.settings import Settings
from sidstream.storage.keys import RedisKeys
from sidstream.storage.leader_commands import write_progress
from sidstream.storage.lease import Lease
from sidstream.storage.model import OutboxProgress
from sidstream.writer.dead_letter_log import DeadLetterLog
from sidstream.writer.outbox import Outbox, OutboxEntry
from sidstream.writer.sid_topic import SidTopic

# A progress report after every small batch would double the load on Redis.
REPORT_INTERVAL_SECONDS = 0.025


class Publisher:
    """Drains the outbox into Kafka, and reports the outbox's progress in Redis for waiting commands."""

    def __init__(
        self,
        broker: Broker,
        settings: Settings,
        keys: RedisKeys,
        lease: Lease,
        metrics: WriterMetrics,
        outbox: Outbox,
        sid_topic: SidTopic,
        last_dead_letter_entry_id: int,
        clock: Callable[[], float],
    ) -> None:
        self._broker = broker
        self._dead_letter_topic = settings.get_topic("dead-letters")
        self._input_topic = settings.get_topic("embeddings")
        self._keys = keys
        self._lease = lease
        self._metrics = metrics
        self._outbox = outbox
        self._sid_topic = sid_topic
        self._last_dead_letter_entry_id = last_dead_letter_entry_id
        self._clock = clock
        self.dead_letter_log = DeadLetterLog(self._dead_letter_topic, outbox.manifest.writer_epoch)
        self._reported_progress = OutboxProgress()
        self._reported_at = 0.0

    def publish_entries(self) -> None:
        if entries := self._outbox.get_publishable_entries():
            with self._metrics.time_stage("publish"):
                self._send_entries(entries)
            self._outbox.mark_published(entries, self._sid_topic.cursor)
        now = self._clock()
        self.dead_letter_log.log_summary(now)
        if abs(now - self._reported_at) >= REPORT_INTERVAL_SECONDS:
            self.report_progress()

    def report_progress(self) -> None:
        if (progress := self._outbox.get_progress()) != self._reported_progress:
            self._lease.execute_fenced([write_progress(self._keys, progress)])
            self._reported_progress = progress
            self._reported_at = self._clock()

    def _send_entries(self, entries: list[OutboxEntry]) -> None:
        for outbox_entry in entries:
            if outbox_entry.entry.dead_letters and outbox_entry.entry_id > self._last_dead_letter_entry_id:
                self._send_dead_letters(outbox_entry.entry.dead_letters)
                self._last_dead_letter_entry_id = outbox_entry.entry_id
                self.dead_letter_log.add_letters(outbox_entry.entry.dead_letters)
        events = [event for outbox_entry in entries for event in outbox_entry.entry.events]
        self._sid_topic.send(events, last_seq=entries[-1].entry.commit_state.seq)
        timestamps = np.concatenate([outbox_entry.timestamps for outbox_entry in entries])
        self._metrics.latency.observe_batch(np.maximum(self._clock() - timestamps[timestamps > 0] / 1000, 0))

    def _send_dead_letters(self, letters: Sequence[Message]) -> None:
        """Send `letters` in order. One that Kafka rejects as too large is truncated until it fits."""
        broker = self._broker
        topic = self._dead_letter_topic
        remaining = list(letters)
        while remaining:
            try:
                for _, sent_count in append_in_batches(broker, topic, 0, remaining.copy()):
                    del remaining[:sent_count]
            except BatchTooLarge:
                truncated = truncate_dead_letter(
                    remaining[0], max(len(remaining[0].value or b""), len(remaining[0].key or b"")) // 2
                )
                if truncated == remaining[0]:
                    raise
                remaining[0] = truncated
            except Unavailable:
                create_dead_letter_topic(broker, topic, self._input_topic)
                raise
