"""An exact local copy of one version, kept current from the SID topic."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import MappingProxyType
from typing import Self

import msgspec

from sidstream.client import bootstrap
from sidstream.client.bootstrap import ReplicaSnapshot
from sidstream.client.replica_consumer import ReplicaConsumer
from sidstream.client.replica_table import Change, ReplicaTable
from sidstream.client.staleness import StalenessTracker
from sidstream.client.version import Version
from sidstream.errors import InvalidInput, NeedsOperator, NoSuchIndex, SidstreamError, Unavailable
from sidstream.kafka.broker import Broker
from sidstream.serde.attributes import AttributeSchema, AttributeValues
from sidstream.serde.sid import Sid
from sidstream.settings import Settings
from sidstream.storage.redis_store import RedisStore
lazy from sidstream.client.ranking.ranker import Ranker
lazy from sidstream.client.ranking.validation import TrainedOn
lazy from sidstream.client.trie.trie import Trie
lazy from sidstream.files.atomic import replace_atomically

_HISTORY_CHECK_INTERVAL_SECONDS = 5
# The interval between requests for the topic's end offset, and so the resolution of `staleness_seconds`.
_SAMPLE_INTERVAL_SECONDS = 1
_FETCH_TIMEOUT_SECONDS = 0.25
_RETRY_BACKOFF_SECONDS = 1

# Not structlog, which writes to standard output in an application that has not configured it.
_logger = logging.getLogger(__name__)


class Replica:
    """A local copy of one version, created by `Client.subscribe`.

    One thread polls: the replica's own if `follow` is set, or else the caller's. Any thread may use the other
    methods. After a fatal error, such as RetiredVersion, every read of the replica, its trie and its rankers
    raises that error, because they would otherwise serve deleted items indefinitely.
    """

    def __init__(
        self,
        store: RedisStore,
        broker: Broker,
        settings: Settings,
        version: Version,
        checkpoint: Path | None,
        follow: bool = False,
    ) -> None:
        self._store = store
        self._checkpoint = checkpoint
        self._topic = settings.get_topic("sids")
        self._bound_version = version
        self.version = version.number
        header = store.get_header()
        self._uuid = header.spec.uuid
        self._history_start = header.progress.starts_at
        self._checked_epoch = header.progress.cursor.epoch
        self._table = ReplicaTable(header.spec.codebook_sizes)
        self._is_in_outage = False
        self._staleness = StalenessTracker()
        self._sampled_at = self._history_checked_at = time.monotonic()
        self._follower_thread: threading.Thread | None = None
        self._stop_requested = threading.Event()
        with ExitStack() as resources:
            resources.callback(broker.close)
            self._consumer = ReplicaConsumer(store, broker, self._topic, self.version, self._table, self._set_failed)
            resources.callback(self._consumer.close)
            self._consumer.load_snapshot(self._read_initial_snapshot(broker, settings.get_topic("remaps")))
            self.catch_up()
            if follow:
                self._follower_thread = threading.Thread(
                    target=self._run_follower, name=f"sidstream-replica-v{self.version}", daemon=True
                )
                self._follower_thread.start()
            self._resources = resources.pop_all()

    @property
    def items(self) -> Mapping[str, Sid]:
        """The SID of every live item, as of `seq`. With `follow` it is a copy, which is safe to iterate."""
        self._table.raise_if_failed()
        if self._follower_thread is None:
            return MappingProxyType(self._table.items)
        with self._table.lock:
            return MappingProxyType(self._table.items.copy())

    @property
    def attribute_schema(self) -> AttributeSchema:
        """The type of each attribute that the index declares, as of `seq`."""
        self._table.raise_if_failed()
        return MappingProxyType(self._table.attribute_schema)

    @property
    def staleness_seconds(self) -> float:
        """Every event that was published more than this many seconds ago has been applied."""
        self._table.raise_if_failed()
        return self._staleness.staleness_seconds

    @property
    def seq(self) -> int:
        return self._consumer.sequencer.seq

    def get(self, item_id: str, include_deleted: bool = False) -> Sid | None:
        """Return the item's SID, or None. `include_deleted` is as in `Version.get_many`."""
        table = self._table
        table.raise_if_failed()
        sid = table.items.get(item_id)
        if sid is not None or not include_deleted:
            return sid
        if not table.has_earlier_deletes:
            # Redis may be ahead of this replica, which is safe because an SID is never reassigned.
            table.deleted_items.update(self._bound_version.deleted_items())
            table.has_earlier_deletes = True
        return table.deleted_items.get(item_id) or self._bound_version.get_stand_in(item_id)

    def get_attributes(self, item_id: str) -> AttributeValues | None:
        """Return a copy of the attributes that the item has set, or None if it is unknown or deleted."""
        self._table.raise_if_failed()
        return self._table.get_attributes(item_id)

    def trie(self) -> Trie:
        """Return a trie for constrained decoding, which every later poll keeps current."""
        return self._table.get_trie()

    def ranker(self, trained_on: TrainedOn) -> Ranker:
        """Create a ranker that every later poll keeps current. `trained_on` is an export directory or item ids."""
        with self._table.lock:
            self._table.raise_if_failed()
            # Redis may be ahead of this replica, which is safe because the events apply the same data again.
            deleted_owners = bootstrap.scan_deleted_owners(self._store, self.version, self.seq)
            neighbors = bootstrap.scan_neighbors(self._store, self.version, self.seq)
            ranker = Ranker(self._table.items, trained_on, neighbors, deleted_owners)
            if self._table.attribute_schema:
                ranker.set_attribute_source(self._table.get_trie())
            self._table.rankers.add(ranker)
        return ranker

    @contextmanager
    def pause_updates(self, timeout_seconds: float = 1) -> Iterator[int]:
        """Apply no event within the block, and yield the `seq` that all reads in it reflect. Keep it short.

        Raises:
            Unavailable: if the table is being reloaded, or an update outlasts `timeout_seconds`.
        """
        if not self._table.lock.acquire(timeout=timeout_seconds):
            raise Unavailable(f"version {self.version} is applying an update that takes over {timeout_seconds} s")
        try:
            self._table.raise_if_failed()
            if self._consumer.needs_reload:
                raise Unavailable(f"version {self.version} is being reloaded from Redis")
            yield self.seq
        finally:
            self._table.lock.release()

    def poll(self, timeout_seconds: float = 1) -> list[Change]:
        """Apply the events that have arrived, waiting up to `timeout_seconds` for the first.

        Changes of attributes are applied, and advance `seq`, but are not returned.

        An outage of Kafka or Redis is logged, returns no changes, and is retried by the next call. A request
        to a server that does not respond can outlast `timeout_seconds`.

        Raises:
            RetiredVersion, NeedsOperator: fatal for this replica.
            InvalidInput: if the replica was created with `follow=True`.
        """
        self._check_caller_polls("poll")
        return self._poll_through_outage(timeout_seconds)

    def catch_up(self) -> None:
        """Apply everything that has been published so far. Unlike `poll`, raise Unavailable in an outage."""
        self._check_caller_polls("catch_up")
        end_offset = self._sample_end_offset()
        while self._consumer.next_offset < end_offset or self._consumer.needs_reload:
            self._poll_once(0.1)
        self._table.raise_if_failed()
        self._update_staleness()

    def save(self) -> None:
        """Write the checkpoint, from which a later `subscribe` resumes."""
        if self._checkpoint is None:
            raise InvalidInput("this replica has no checkpoint file; pass `checkpoint` to `subscribe`")
        with self._table.lock:
            self._table.raise_if_failed()
            if self._consumer.needs_reload:
                # The cursor is past the load, but the table lacks its items. The previous checkpoint remains valid.
                return
            snapshot = ReplicaSnapshot(self._uuid, self.version, self._consumer.sequencer.cursor, self._table.items)
            snapshot.attributes = self._table.attributes
            snapshot.attribute_schema = dict(self._table.attribute_schema)
            encoded = msgspec.msgpack.encode(snapshot)
        with replace_atomically(self._checkpoint) as temporary_path:
            temporary_path.write_bytes(encoded)

    def close(self) -> None:
        """Stop the follower thread, write the checkpoint unless the replica has failed, and disconnect."""
        with self._resources:
            self._stop_requested.set()
            if self._follower_thread is not None:
                self._follower_thread.join()
            if self._checkpoint is not None and self._table.fatal_error is None:
                self.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_initial_snapshot(self, broker: Broker, remaps_topic: str) -> ReplicaSnapshot:
        if self._checkpoint is not None and self._checkpoint.exists():
            return bootstrap.read_checkpoint(self._checkpoint, self._uuid, self.version)
        start_offset = self._consumer.describe_topic().start_offsets[0]
        snapshot = bootstrap.read_remap_snapshot(
            broker, remaps_topic, start_offset, self._store.get_header(), self.version
        )
        return snapshot or bootstrap.scan_redis_snapshot(self._store, self.version)

    def _check_caller_polls(self, method_name: str) -> None:
        if self._follower_thread is not None:
            raise InvalidInput(f"cannot call {method_name}() with follow=True: the replica's own thread polls")

    def _run_follower(self) -> None:
        # `_set_failed` has logged the error, and every later read raises it.
        with suppress(SidstreamError):
            while not self._stop_requested.is_set():
                self._poll_through_outage(_RETRY_BACKOFF_SECONDS)

    def _poll_through_outage(self, timeout_seconds: float) -> list[Change]:
        deadline = time.monotonic() + timeout_seconds
        initial_seq = self.seq
        while True:
            remaining_seconds = max(deadline - time.monotonic(), 0)
            try:
                changes = self._poll_once(min(remaining_seconds, _FETCH_TIMEOUT_SECONDS))
            except (Unavailable, NoSuchIndex) as error:
                if not self._is_in_outage:
                    _logger.warning("replica of %s version %d is stale, retrying: %s", self._topic, self.version, error)
                self._is_in_outage = True
                # The outage may be what delays the missing event.
                self._consumer.gap_started_at = None
                self._stop_requested.wait(min(deadline - time.monotonic(), _RETRY_BACKOFF_SECONDS))
                return []
            if changes or self.seq != initial_seq or time.monotonic() >= deadline or self._stop_requested.is_set():
                return changes

    def _poll_once(self, timeout_seconds: float) -> list[Change]:
        """Fetch and apply one batch. Any error but Unavailable and NoSuchIndex fails the replica."""
        self._table.raise_if_failed()
        try:
            # Before the fetch, so that an outage cannot discard changes that the caller has not seen.
            if time.monotonic() - self._sampled_at >= _SAMPLE_INTERVAL_SECONDS:
                self._sample_end_offset()
            changes = self._consumer.poll(timeout_seconds)
            self._check_history()
            with suppress(Unavailable):
                self._update_staleness()
        except Unavailable, NoSuchIndex:
            raise
        except SidstreamError as error:
            self._set_failed(error)
            raise
        except Exception as error:
            # Fetched events may not have been applied, so a retry would skip them.
            fatal_error = NeedsOperator(f"the replica failed with {error!r}; subscribe afresh")
            self._set_failed(fatal_error)
            raise fatal_error from error
        if not changes:
            self._table.raise_if_failed()
        return changes

    def _sample_end_offset(self) -> int:
        requested_at = time.monotonic()
        try:
            end_offset = self._consumer.describe_topic().end_offsets[0]
        finally:
            # Also after a failure, so that fetching continues while only this request fails.
            self._sampled_at = time.monotonic()
        self._staleness.record_end_offset(end_offset, requested_at)
        return end_offset

    def _update_staleness(self) -> None:
        if self._consumer.sequencer.out_of_order_seq is None and not self._consumer.needs_reload:
            self._staleness.record_applied_offset(self._consumer.next_offset)
        if self._is_in_outage and self._staleness.staleness_seconds < _SAMPLE_INTERVAL_SECONDS:
            self._is_in_outage = False
            _logger.warning("replica of %s version %d has caught up", self._topic, self.version)

    def _check_history(self) -> None:
        """Raise NeedsOperator if the event history has restarted: its events would be skipped as duplicates."""
        sequencer = self._consumer.sequencer
        if sequencer.epoch == self._checked_epoch and not sequencer.foreign_record_count:
            return
        if time.monotonic() - self._history_checked_at < _HISTORY_CHECK_INTERVAL_SECONDS:
            return
        # The replica keeps running without Redis, and repeats the check later.
        with suppress(Unavailable, NoSuchIndex):
            header = self._store.get_header()
            if (header.spec.uuid, header.progress.starts_at) != (self._uuid, self._history_start):
                raise NeedsOperator(f"topic {self._topic} has begun afresh after a loss; subscribe afresh")
            self._checked_epoch = header.progress.cursor.epoch
            sequencer.foreign_record_count = 0
        self._history_checked_at = time.monotonic()

    def _set_failed(self, error: SidstreamError) -> None:
        with self._table.lock:
            if self._table.fatal_error is None:
                _logger.error("replica of %s version %d has stopped: %s", self._topic, self.version, error)
                self._table.set_fatal_error(error)
