"""Apply the input topic to the index, one batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from sidstream.core.index.catalog import BatchResult
from sidstream.core.index.conflict_resolver import Step, split_into_steps
from sidstream.errors import Unavailable, VersionFull
from sidstream.kafka.broker import OffsetOutOfRange
from sidstream.observability.metrics import WriterMetrics
from sidstream.serde.dead_letters import build_dead_letter
from sidstream.serde.decoder import Rejection
from sidstream.settings import WriterSettings
from sidstream.storage.keys import RedisKeys
from sidstream.storage.model import ConsumerOffsets
from sidstream.writer.attributes import AttributeUpdates, resolve_attributes
from sidstream.writer.commit import CommitPipeline
from sidstream.writer.index_state import IndexState
from sidstream.writer.stream.attribute_replay import ReplayCommit, resolve_attribute_replay
from sidstream.writer.stream.batch_limit import BatchLimit, OversizedBatch
from sidstream.writer.stream.expiry import TombstoneExpiry
from sidstream.writer.stream.input_reader import InputReader
from sidstream.writer.stream.replay import DecodedBatch, resolve_replay
from sidstream.writer.transaction import (
    build_attribute_events,
    build_batch_transaction,
    merge_transactions,
    store_attributes,
)


class StreamProcessor:
    """Turns batches of input records into transactions. It runs on the main thread."""

    def __init__(
        self,
        settings: WriterSettings,
        keys: RedisKeys,
        index: IndexState,
        pipeline: CommitPipeline,
        reader: InputReader,
        tombstone_expiry: TombstoneExpiry,
        metrics: WriterMetrics,
        clock: Callable[[], float],
    ) -> None:
        self._settings = settings
        self._keys = keys
        self._index = index
        self._pipeline = pipeline
        self._reader = reader
        self._tombstone_expiry = tombstone_expiry
        self._metrics = metrics
        self._clock = clock
        self._replay: tuple[ConsumerOffsets, Iterator[ReplayCommit | None]] | None = None
        self._batch_limit = BatchLimit(settings.batch_size, index.spec.dimension)
        self._checked_load_count = 0

    def process_batch(self, timeout_seconds: float) -> None:
        """Process at most one batch, waiting up to `timeout_seconds` for its first record.

        Raises:
            Unavailable: during an outage. The next call repeats the work.
            OffsetOutOfRange: if Kafka no longer has the next records.
            VersionFull: if a live version has no SID for the next record.
        """
        pipeline = self._pipeline
        # Only in a backlog is a batch applied before the earlier ones are committed.
        if self._reader.has_backlog:
            pipeline.retry_failed_write()
        else:
            pipeline.flush()
        if pipeline.log_bytes >= self._settings.max_log_bytes:
            raise Unavailable(
                "the log in Redis is full (writer.max_log_bytes); waiting for Kafka and storage to drain it"
            )
        items = self._index.catalog.items
        if self._checked_load_count != self._index.load_count:
            self._batch_limit.observe_id_length(items.item_ids.compute_max_id_bytes())
            self._split_oversized_clusters()
            self._checked_load_count = self._index.load_count
        offsets = self._reader.topic.validate_offsets(pipeline.commit_state.input)
        if offsets.loss:
            if offsets != pipeline.commit_state.input:
                self._commit_without_records(offsets)
            raise OffsetOutOfRange(offsets.loss.cause)
        with suppress(OversizedBatch):
            if offsets.replay_until:
                self._replay_batch(offsets)
            else:
                self._consume_batch(offsets, timeout_seconds)

    def _get_record_limit(self) -> int:
        return self._batch_limit.get_record_limit(len(self._pipeline.lifecycle.live))

    def _consume_batch(self, offsets: ConsumerOffsets, timeout_seconds: float) -> None:
        pipeline = self._pipeline
        has_pending_edges = self._index.edges.has_pending_writes(pipeline.lifecycle)
        batch = self._reader.read_batch(offsets, self._get_record_limit(), 0 if has_pending_edges else timeout_seconds)
        if batch.end != pipeline.commit_state.input or has_pending_edges:
            steps = split_into_steps(self._index.catalog.items, batch.events)
            self._batch_limit.check_step_count(len(steps), batch.record_count)
            attributes = AttributeUpdates()
            if pipeline.commit_state.attribute_schema:
                attributes = resolve_attributes(self._index.catalog.items, self._index.attributes, batch.events)
                self._batch_limit.check_attribute_bytes(attributes.byte_count, batch.record_count)
            try:
                self._commit_batch(steps, attributes, len(batch.events), batch.rejections, batch.end)
            except VersionFull as error:
                if batch.record_count <= 1:
                    raise VersionFull(f"{error}; promote a newer version and `sidstream retire` this one") from None
                # Smaller batches stop the stream at exactly the record that does not fit.
                self._batch_limit.halve_limit(batch.record_count)
        self._tombstone_expiry.expire_tombstones(
            self._index.catalog.items.tombstones, pipeline.commit_state.input.offsets
        )

    def _replay_batch(self, offsets: ConsumerOffsets) -> None:
        """Run one step of replaying the input whose commits Redis has lost. A failed step restarts the replay."""

        def read_batches() -> Iterator[DecodedBatch]:
            records = self._reader.replay_records(offsets)
            while chunk := list(islice(records, self._get_record_limit())):
                yield self._reader.decode_records(chunk)

        items = self._index.catalog.items
        replay = self._replay
        self._replay = None
        if replay and replay[0].offsets == offsets.offsets and replay[0].replay_until == offsets.replay_until:
            steps = replay[1]
        elif self._pipeline.commit_state.attribute_schema:
            steps = resolve_attribute_replay(read_batches, items, self._index.attributes, offsets)
        else:
            resolved_steps = resolve_replay(read_batches, items, offsets.applied_until)
            steps = (resolved and (*resolved, AttributeUpdates()) for resolved in resolved_steps)
        for resolved in islice(steps, 1):
            if resolved is not None and any(resolved):
                step, rejections, attributes = resolved
                self._commit_batch([step], attributes, len(step), rejections, offsets)
            self._replay = (offsets, steps)
            return
        end_offsets = {
            partition: max(offset, offsets.replay_until.get(partition, 0))
            for partition, offset in offsets.offsets.items()
        }
        # The leader epochs belong to the old offsets. The next step looks up new ones.
        self._commit_without_records(
            replace(offsets, offsets=end_offsets, replay_until={}, applied_until={}, leader_epochs={})
        )

    def _split_oversized_clusters(self) -> None:
        """Split the clusters that exceed a lowered threshold, in commits of bounded size."""
        pipeline = self._pipeline
        versions = self._index.catalog.versions
        pinned_versions = pipeline.lifecycle.pinned
        while (
            any(version.split_oversized(version_id in pinned_versions) for version_id, version in versions.items())
            or pipeline.commit_state.split_threshold != self._index.split_threshold
        ):
            self._commit_without_records(pipeline.commit_state.input)

    def _commit_without_records(self, consumer_offsets: ConsumerOffsets) -> None:
        steps = split_into_steps(self._index.catalog.items, self._reader.decode_records([])[0])
        self._commit_batch(steps, AttributeUpdates(), 0, [], consumer_offsets)

    def _commit_batch(
        self,
        steps: Sequence[Step],
        attributes: AttributeUpdates,
        record_count: int,
        rejections: Sequence[Rejection],
        consumer_offsets: ConsumerOffsets,
    ) -> None:
        """Apply a batch's `steps` and `attributes` in memory, and submit one transaction with `consumer_offsets`.

        `record_count` is the number of valid records that the steps came from.

        Raises:
            OversizedBatch: if the commit would be too large. The batch then has no effect.
        """
        pipeline = self._pipeline
        lifecycle = pipeline.lifecycle
        catalog = self._index.catalog
        now = self._clock()
        commit_state = replace(
            pipeline.commit_state,
            split_threshold=self._index.split_threshold,
            input=consumer_offsets,
            tombstones_since=self._tombstone_expiry.cutoff_time,
        )
        self._batch_limit.check_ids([item_id for step in steps for item_id in step.item_ids], len(lifecycle.live))
        if len(steps) > 1:
            catalog.check_capacity(steps)
        max_rewrites = max(self._get_record_limit() // len(steps), 1)
        results: list[BatchResult] = []
        transactions = []
        try:
            for step_index, step in enumerate(steps):
                if changes := attributes.changes.get(step_index):
                    transactions.append(build_attribute_events(commit_state, changes))
                    commit_state = transactions[-1].commit_state
                with self._metrics.time_stage("assign"):
                    result = catalog.apply_step(step, commit_state.change_count, now, lifecycle.pinned)
                results.append(result)
                if len(results) == 1:
                    # Assignment uses every core and encoding only one, so the last batch goes to Redis now.
                    pipeline.start_background_write()
                with self._metrics.time_stage("commit"):
                    change_count = commit_state.change_count + result.change_count
                    edges = self._index.edges.update(result, change_count, lifecycle, max_rewrites)
                    texts = attributes.initial_texts.get(step_index, {})
                    transactions.append(
                        build_batch_transaction(self._keys, commit_state, catalog, result, now, edges, texts)
                    )
                commit_state = transactions[-1].commit_state
            self._batch_limit.check_results(results, record_count, self._index.split_threshold)
        except OversizedBatch, Unavailable, VersionFull:
            if results:
                self._index.invalidate_cache()
            raise
        self._metrics.record_batch(
            record_count, results, [rejection.reason for rejection in rejections], attributes.change_count
        )
        with self._metrics.time_stage("commit"):
            if changes := attributes.changes.get(len(steps)):
                transactions.append(build_attribute_events(commit_state, changes))
            transaction = merge_transactions(transactions)
            if attributes.records:
                store_attributes(self._keys, transaction, catalog.items, self._index.attributes, attributes.records)
            transaction.dead_letters = [
                build_dead_letter(self._reader.topic.name, *rejection) for rejection in rejections
            ]
            pipeline.submit_batch(transaction)
            if not ((record_count or rejections) and self._reader.has_backlog):
                pipeline.flush()
