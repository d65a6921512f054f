"""The leader's gauges, and the checks of its topics that run beside the stream."""

from collections.abc import Callable
from queue import SimpleQueue

from sidstream.core.index.tree_snapshot import TreeSnapshot
from sidstream.observability.metrics import WriterGauges, WriterMetrics
from sidstream.runtime.memory import allow_read_ahead, release_freed_memory
from sidstream.writer.commit import CommitPipeline
from sidstream.writer.index_state import IndexState
from sidstream.writer.outbox import Outbox
from sidstream.writer.sid_topic import SidTopic
from sidstream.writer.stream.input_topic import InputTopic

_MIN_SNAPSHOT_INTERVAL_SECONDS = 15
# A snapshot pauses the stream for a time linear in the item count, so the interval grows with the index.
_SNAPSHOT_ITEMS_PER_SECOND = 100_000


class Monitor:
    """Threads other than the main thread read only the pipeline's immutable state and tree snapshots."""

    def __init__(
        self,
        index: IndexState,
        pipeline: CommitPipeline,
        outbox: Outbox,
        input_topic: InputTopic,
        sid_topic: SidTopic,
        metrics: WriterMetrics,
        clock: Callable[[], float],
    ) -> None:
        self._index = index
        self._pipeline = pipeline
        self._outbox = outbox
        self._input_topic = input_topic
        self._sid_topic = sid_topic
        self._metrics = metrics
        self._clock = clock
        self._snapshots: SimpleQueue[TreeSnapshot] = SimpleQueue()
        self._snapshot_time = 0.0
        self._snapshot_entry_id = -1

    def snapshot_tree(self) -> None:
        """On the main thread: copy the active version's tree for `poll`, if it has changed and a copy is due."""
        commit_state, lifecycle = self._pipeline.state
        now = self._clock()
        interval_seconds = max(_MIN_SNAPSHOT_INTERVAL_SECONDS, commit_state.live_items / _SNAPSHOT_ITEMS_PER_SECOND)
        is_due = commit_state.entry_id != self._snapshot_entry_id and now - self._snapshot_time >= interval_seconds
        if is_due and lifecycle.active and self._snapshots.empty():
            catalog = self._index.catalog
            self._snapshots.put(TreeSnapshot.from_version(catalog.versions[lifecycle.active]))
            # After many deletes, the vectors are in a new file.
            allow_read_ahead(catalog.vectors.values)
            allow_read_ahead(catalog.vectors.sketches.values)
            self._snapshot_time = now
            self._snapshot_entry_id = commit_state.entry_id

    def poll(self) -> None:
        """On the input thread: measure the latest snapshot, and check the topics."""
        if not self._snapshots.empty():
            self._metrics.record_tree(self._snapshots.get())
            release_freed_memory()
        self.check_topics()

    def check_topics(self) -> None:
        self._sid_topic.check_not_truncated()
        self._input_topic.poll(self._pipeline.commit_state.input)

    def get_gauges(self) -> WriterGauges:
        commit_state, lifecycle = self._pipeline.state
        return WriterGauges(
            commit_state,
            lifecycle,
            capacity=self._index.spec.capacity,
            lag_records=self._input_topic.get_lag(commit_state.input),
            unpublished_events=commit_state.seq - self._outbox.get_progress().cursor.seq,
            log_bytes=self._outbox.log_bytes,
            segment_files=sum(map(len, self._outbox.manifest.files.values())),
        )
