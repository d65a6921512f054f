"""The consumer that applies the SID topic's events for one version to a replica's table."""

import time
from collections.abc import Callable

from sidstream.client import bootstrap
from sidstream.client.bootstrap import ReplicaSnapshot
from sidstream.client.replica_table import Change, ReplicaTable
from sidstream.errors import NeedsOperator, RetiredVersion, SidstreamError, Unavailable
from sidstream.kafka.broker import Broker, TopicInfo, is_same_topic
from sidstream.serde import events
from sidstream.serde.attributes import encode_attributes
from sidstream.serde.events import Event, EventSequencer
from sidstream.storage.redis_store import RedisStore

# How long a missing event is awaited.
_GAP_TIMEOUT_SECONDS = 60


class ReplicaConsumer:
    """Used by one thread. `load_snapshot` must be called first.

    Args:
        error_callback: Called with a fatal error that must not discard the rest of the fetched batch.
    """

    def __init__(
        self,
        store: RedisStore,
        broker: Broker,
        topic: str,
        version_id: int,
        table: ReplicaTable,
        error_callback: Callable[[SidstreamError], None],
    ) -> None:
        self._store = store
        self._broker = broker
        self._topic = topic
        self._version_id = version_id
        self._table = table
        self._error_callback = error_callback
        # The monotonic time at which the current gap in `seq` was first seen.
        self.gap_started_at: float | None = None
        # Set when `sidstream load` has filled the version, which publishes no item events.
        self.needs_reload = False
        self._topic_id: str | None = None
        self._topic_id = self.describe_topic().id
        self._consumer = broker.create_consumer(topic)

    @property
    def next_offset(self) -> int:
        """The consumer's position. Unlike the last record's offset, it advances past transaction markers."""
        return self._consumer.get_positions()[0]

    def describe_topic(self) -> TopicInfo:
        if (info := self._broker.describe_topic(self._topic)) is None:
            raise NeedsOperator(f"there is no topic {self._topic}")
        if not is_same_topic(self._topic_id, info):
            raise NeedsOperator(f"topic {self._topic} has been re-created; subscribe afresh")
        return info

    def load_snapshot(self, snapshot: ReplicaSnapshot) -> None:
        """Replace the table with `snapshot`, and apply events until the table is consistent."""
        deadline = None
        while True:
            if snapshot.attributes is None:
                snapshot.attributes = bootstrap.scan_attributes(self._store, snapshot)
            self._table.items = snapshot.items
            self._table.attributes = snapshot.attributes
            self._table.declare_attributes(snapshot.attribute_schema)
            self.sequencer = EventSequencer(snapshot.uuid, snapshot.cursor)
            self.needs_reload = False
            deadline = deadline or time.monotonic() + _GAP_TIMEOUT_SECONDS
            self._consumer.seek({0: snapshot.cursor.offset})
            while self.sequencer.seq < snapshot.consistent_seq and self.sequencer.epoch <= snapshot.scan_epoch:
                previous_seq = self.sequencer.seq
                self._consume_batch(0.1)
                if self.sequencer.seq != previous_seq:
                    deadline = time.monotonic() + _GAP_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    raise Unavailable("Redis has SIDs that no writer is publishing; is `sidstream run` up?")
            if not snapshot.consistent_seq or self.sequencer.epoch <= snapshot.scan_epoch:
                return
            # A new leader may have rolled back unpublished SIDs that the scan read.
            if time.monotonic() > deadline:
                raise Unavailable("Redis is behind the SID topic; is `sidstream run` up?")
            time.sleep(0.1)
            snapshot = bootstrap.scan_redis_snapshot(self._store, self._version_id)

    def poll(self, timeout_seconds: float) -> list[Change]:
        """Apply one batch of events, or reload the table if `needs_reload` is set."""
        changes = [] if self.needs_reload else self._consume_batch(timeout_seconds)
        with self._table.lock:
            return self._reload_table() if self.needs_reload else changes

    def close(self) -> None:
        self._consumer.close()

    def _reload_table(self) -> list[Change]:
        table = self._table
        # Items that were added just after the load may have been deleted by the time that Redis is scanned.
        for item_id in list(table.items):
            table.apply_change(Change(item_id, None))
        has_rankers = bool(table.rankers)
        neighbors = {}
        with table.detach_views():
            try:
                self.load_snapshot(bootstrap.scan_redis_snapshot(self._store, self._version_id))
                if has_rankers:
                    neighbors = bootstrap.scan_neighbors(self._store, self._version_id, self.sequencer.seq)
            except BaseException:
                table.items = {}
                table.attributes = {}
                self.needs_reload = True
                raise
        table.has_earlier_deletes = False
        table.declare_attributes(table.attribute_schema)
        changes = [Change(*pair) for pair in table.items.items()]
        for change in changes:
            table.apply_change(change)
        # A second pass, because a k-NN edge needs both of its endpoints.
        for item_id in neighbors.keys() & table.items.keys():
            table.apply_change(Change(item_id, table.items[item_id]), neighbors[item_id])
        return changes

    def _consume_batch(self, timeout_seconds: float) -> list[Change]:
        self._table.raise_if_failed()
        records = self._consumer.poll(5000, timeout_seconds)
        changes = []
        with self._table.lock:
            for record in records:
                event = self.sequencer.accept(record)
                if event is not None and (change := self._handle_event(event)):
                    self._table.apply_change(change, event.neighbours if isinstance(event, events.Assigned) else ())
                    changes.append(change)
        now = time.monotonic()
        self.gap_started_at = (self.gap_started_at or now) if self.sequencer.out_of_order_seq else None
        if self.gap_started_at and now - self.gap_started_at > _GAP_TIMEOUT_SECONDS:
            raise NeedsOperator(f"topic {self._topic} has no event with seq {self.sequencer.seq + 1}; subscribe afresh")
        return changes

    def _handle_event(self, event: Event) -> Change | None:
        """Apply a change of attributes. Return the change that `event` makes to this version's SIDs, if any."""
        match event:
            case events.Assigned() if self._version_id in event.sids:
                if event.attributes:
                    self._table.attributes[event.item_id] = encode_attributes(event.attributes)
                else:
                    self._table.attributes.pop(event.item_id, None)
                return Change(event.item_id, event.sids[self._version_id])
            case events.Deleted() if self._version_id in event.sids:
                self._table.deleted_items[event.item_id] = event.sids[self._version_id]
                return Change(event.item_id, None)
            case events.AttributesChanged():
                self._table.set_attributes(event.item_id, event.attributes)
            case events.SchemaChanged():
                self._table.declare_attributes(event.attributes)
            case events.Moved() if event.version == self._version_id:
                return Change(event.item_id, event.new)
            case events.VersionChanged() if event.version == self._version_id:
                if event.state == "retired":
                    self._error_callback(RetiredVersion(f"version {self._version_id} has been retired"))
                # `load` into a running empty index announces version 1 again.
                self.needs_reload |= event.state == "active" and not self._table.items
        return None
