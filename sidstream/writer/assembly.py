"""The one function that constructs a writer's components."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial

import msgspec

from sidstream.core.index.item_table import EventBatch
from sidstream.observability.metrics import WriterMetrics
from sidstream.runtime.backends import Backends
from sidstream.runtime.input_format import create_input_format
from sidstream.serde.decoder import Decoder, Rejection
from sidstream.serde.records import Record
from sidstream.storage.lease import Lease
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.archiver import Archiver
from sidstream.writer.commit import CommitPipeline, SubmittedState
from sidstream.writer.index_state import IndexState
from sidstream.writer.monitor import Monitor
from sidstream.writer.outbox import Outbox, OutboxEntry
from sidstream.writer.publisher import Publisher
from sidstream.writer.requests import RequestHandler
from sidstream.writer.sid_topic import check_epoch
from sidstream.writer.stream.expiry import TombstoneExpiry
from sidstream.writer.stream.input_reader import InputReader
from sidstream.writer.stream.input_topic import InputTopic
from sidstream.writer.stream.processor import StreamProcessor
from sidstream.writer.takeover import RecoveryOptions, take_over_index


@dataclass(frozen=True)
class Writer:
    """The components that serve an index during one leadership term."""

    index: IndexState
    reader: InputReader
    stream: StreamProcessor
    requests: RequestHandler
    pipeline: CommitPipeline
    outbox: Outbox
    publisher: Publisher
    archiver: Archiver
    monitor: Monitor

    def drain_outbox(self) -> None:
        """Run steps 2 to 5 for every submitted transaction, on the caller's thread."""
        self.pipeline.flush()
        while not self.outbox.is_empty:
            self.publisher.publish_entries()
            self.archiver.archive_entries(force=True)
        # Deletes replaced files whose retention has ended.
        self.archiver.archive_entries()
        self.publisher.report_progress()
        self.publisher.dead_letter_log.log_summary()


def create_writer(
    backends: Backends,
    lease: Lease,
    metrics: WriterMetrics,
    recovery_options: RecoveryOptions,
    executor: Executor,
    split_threshold: int | None = None,
) -> Writer:
    """Take over the index, and construct its writer. The caller holds `lease`.

    Args:
        executor: Has two threads, for reading ahead and for background commits.
        split_threshold: Replaces the index's stored threshold.
    """
    settings = backends.settings
    keys = backends.store.keys
    storage = backends.storage
    broker = backends.broker
    clock = backends.now
    takeover = take_over_index(backends, lease, metrics, recovery_options)
    log_tail = [OutboxEntry(entry, len(msgspec.msgpack.encode(entry)), clock()) for entry in takeover.log_tail]
    outbox = Outbox(takeover.manifest, log_tail)
    snapshot = Snapshot(storage, *outbox.get_manifest_and_tail())
    spec = snapshot.spec
    commit_state = snapshot.commit_state
    pipeline = CommitPipeline(SubmittedState(commit_state, snapshot.lifecycle), keys, lease, outbox, executor, clock)

    def read_snapshot() -> Snapshot:
        pipeline.flush()
        return Snapshot(storage, *outbox.get_manifest_and_tail())

    get_input_format = cache(partial(create_input_format, settings, spec.dimension))

    def decode_records(records: Sequence[Record]) -> tuple[EventBatch, list[Rejection]]:
        # The main thread and the executor both decode, and a decoder is not thread-safe.
        with metrics.time_stage("decode"):
            schema = pipeline.commit_state.attribute_schema
            return Decoder(spec.dimension, spec.model, get_input_format(), schema).decode(records)

    index = IndexState(spec, settings, split_threshold or commit_state.split_threshold, read_snapshot, executor)
    input_topic = InputTopic(broker, settings, clock)
    reader = InputReader(broker, input_topic, decode_records, executor)
    tombstone_expiry = TombstoneExpiry(broker, input_topic.name, commit_state.tombstones_since, clock)
    sid_topic = takeover.sid_topic
    check_sid_topic_epoch = partial(check_epoch, broker, settings.get_topic("sids"))
    return Writer(
        index,
        reader,
        StreamProcessor(settings.writer, keys, index, pipeline, reader, tombstone_expiry, metrics, clock),
        RequestHandler(backends.store, storage, index, pipeline, outbox, reader, metrics, clock),
        pipeline,
        outbox,
        Publisher(broker, settings, keys, lease, metrics, outbox, sid_topic, takeover.last_dead_letter_entry_id, clock),
        Archiver(storage, settings, keys, lease, metrics, outbox, check_sid_topic_epoch, clock),
        Monitor(index, pipeline, outbox, input_topic, sid_topic, metrics, clock),
    )
