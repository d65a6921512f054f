"""Read the input topic from the offsets that Redis holds."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from msgspec.structs import replace

from sidstream.core.index.item_table import EventBatch
from sidstream.kafka.broker import Broker, Consumer, OffsetOutOfRange, read_range
from sidstream.serde.decoder import Rejection
from sidstream.serde.packed import PackedRecords
from sidstream.serde.records import Record
from sidstream.storage.model import ConsumerOffsets
from sidstream.writer.stream.input_topic import InputTopic

# A batch of this size indicates a backlog, so the next batch is prefetched.
_BACKLOG_RECORDS = 500
# Each poll is bounded in bytes, so this bounds the size of a batch.
_POLLS_PER_BATCH = 6
# Rejected records are committed verbatim, so a batch stops growing at this many bytes of them.
_MAX_REJECTED_BYTES = 1 << 20
_PREFETCH_TIMEOUT_SECONDS = 0.02


@dataclass(frozen=True)
class InputBatch:
    """Decoded input records, and the consumer offsets before and after them."""

    # The records themselves are not kept: as JSON they take ten times the memory of `events`.
    record_count: int
    events: EventBatch
    rejections: list[Rejection]
    start: ConsumerOffsets
    end: ConsumerOffsets


class InputReader:
    """Returns one decoded batch at a time. During a backlog it prefetches the next batch on `executor`."""

    def __init__(
        self,
        broker: Broker,
        topic: InputTopic,
        decode_records: Callable[[Sequence[Record]], tuple[EventBatch, list[Rejection]]],
        executor: Executor,
    ) -> None:
        self.decode_records = decode_records
        self._executor = executor
        self._prefetch: Future[InputBatch] | None = None
        self._last_batch: InputBatch | None = None
        self._stop_prefetch = threading.Event()
        self._broker = broker
        self.topic = topic
        self._consumer: Consumer | None = None
        self._consumer_offsets: ConsumerOffsets | None = None

    @property
    def has_backlog(self) -> bool:
        return self._prefetch is not None

    @property
    def last_batch_size(self) -> int:
        return self._last_batch.record_count if self._last_batch else 0

    def read_batch(self, offsets: ConsumerOffsets, limit: int, timeout_seconds: float) -> InputBatch:
        """Return up to `limit` decoded records starting at `offsets`."""
        last_batch = self._last_batch
        if last_batch and last_batch.start == offsets and 0 < last_batch.record_count <= limit:
            # Retry after a failed commit. A new poll may be empty at first, which would look like a recovery.
            return last_batch
        prefetch = self._await_prefetch()
        batch = prefetch.result() if prefetch else None
        if batch is None or batch.start != offsets or batch.record_count > limit:
            batch = self._fetch_batch(offsets, limit, timeout_seconds)
        if batch.record_count >= min(_BACKLOG_RECORDS, limit) and not batch.end.loss:
            self._stop_prefetch.clear()
            self._prefetch = self._executor.submit(
                self._fetch_batch, batch.end, limit, _PREFETCH_TIMEOUT_SECONDS, _POLLS_PER_BATCH
            )
        self._last_batch = batch
        return batch

    def _await_prefetch(self) -> Future[InputBatch] | None:
        prefetch = self._prefetch
        self._prefetch = None
        if prefetch is not None:
            self._stop_prefetch.set()
            # Waits for completion without raising the error.
            prefetch.exception()
        return prefetch

    def _fetch_batch(
        self, offsets: ConsumerOffsets, limit: int, timeout_seconds: float, max_polls: int = 1
    ) -> InputBatch:
        rejections: list[Rejection] = []
        record_count = 0
        batches = []
        end = offsets
        for _ in range(max_polls):
            records, end = self._poll_records(end, limit - record_count, timeout_seconds)
            record_count += len(records)
            batch, rejected = self.decode_records(records)
            batches.append(batch)
            rejections += rejected
            rejected_bytes = sum(
                len(rejection.record.key or b"") + len(rejection.record.value or b"") for rejection in rejections
            )
            is_full = record_count == limit or rejected_bytes >= _MAX_REJECTED_BYTES
            if is_full or end.loss or self._stop_prefetch.is_set():
                break
        batch = EventBatch.from_batches(batches) if len(batches) > 1 else batches[0]
        return InputBatch(record_count, batch, rejections, offsets, end)

    def _poll_records(
        self, offsets: ConsumerOffsets, limit: int, timeout_seconds: float
    ) -> tuple[PackedRecords, ConsumerOffsets]:
        """Return the next records, and the offsets after them."""
        consumer = self._consumer = self._consumer or self._broker.create_consumer(self.topic.name)
        if offsets != self._consumer_offsets:
            consumer.seek(offsets.offsets, offsets.leader_epochs)
        self._consumer_offsets = None
        try:
            records = consumer.poll_packed(limit, timeout_seconds)
            fetched_offsets = replace(
                offsets,
                offsets=consumer.get_positions(),
                leader_epochs=offsets.leader_epochs | consumer.get_leader_epochs(),
            )
        except OffsetOutOfRange as error:
            return PackedRecords([]), self.topic.handle_out_of_range(offsets, error)
        if (end := self.topic.advance_offsets(offsets, fetched_offsets, len(records))).loss:
            return PackedRecords([]), end
        self._consumer_offsets = end
        return records, end

    def replay_records(self, offsets: ConsumerOffsets) -> Iterator[Record]:
        self._await_prefetch()
        try:
            yield from read_range(self._broker, self.topic.name, offsets.offsets, offsets.replay_until)
        except OffsetOutOfRange as error:
            # The next step detects the loss again, and commits it.
            self.topic.handle_out_of_range(offsets, error)
            raise

    def skip_lost_input(self, offsets: ConsumerOffsets) -> ConsumerOffsets:
        self.close()
        return self.topic.skip_lost_input(offsets)

    def close(self) -> None:
        self._await_prefetch()
        if self._consumer is not None:
            self._consumer.close()
        self._consumer = None
        self._consumer_offsets = None
        self._last_batch = None
