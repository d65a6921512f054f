"""The leader's access to the SID topic: ordered appends, and fencing by leader epoch."""

from collections.abc import Iterator, Sequence

from sidstream.errors import Fenced, Unavailable
from sidstream.kafka.broker import Broker, TopicInfo, append_in_batches, is_same_topic, read_range
from sidstream.observability.logging import log
from sidstream.serde import events
from sidstream.serde.event_encoder import EncodedEvent
from sidstream.serde.events import Cursor, Event, EventSequencer
from sidstream.serde.records import Message, build_index_headers
from sidstream.storage.model import Manifest

# Must exceed the number of records that a leader sends before it learns their offsets.
_LOOKBACK_RECORDS = 20_000


def begin_epoch(broker: Broker, topic: str, uuid: str) -> int:
    """Append an epoch record and return its offset, the new epoch. Subscribers then ignore previous leaders."""
    return broker.append(topic, 0, [Message(None, events.encode_event(events.Epoch()), build_index_headers(uuid))])


def check_epoch(broker: Broker, topic: str, manifest: Manifest, cursor: Cursor) -> None:
    """Raise Fenced if a newer leader has begun an epoch after `cursor`."""
    SidTopic(broker, topic, manifest, cursor).check_epoch()


def has_events_before(broker: Broker, topic: str, info: TopicInfo, uuid: str, cursor: Cursor) -> bool:
    """Return whether the events before `cursor` are intact or have merely expired.

    A truncated log may have grown past `cursor` again, with later events at the offsets of earlier ones.
    """

    def scan_preceding(record_count: int) -> tuple[bool, bool]:
        """Return whether the last `record_count` records hold event `cursor.seq`, and whether they hold a later one."""
        sequencer = EventSequencer(uuid, Cursor(cursor.seq - 1))
        start = max(cursor.offset - record_count, info.start_offsets[0])
        accepted_events = [
            sequencer.accept(record) for record in read_range(broker, topic, {0: start}, {0: cursor.offset})
        ]
        return any(accepted_events), sequencer.out_of_order_seq is not None

    return info.end_offsets[0] >= cursor.offset and (not scan_preceding(1)[1] or scan_preceding(_LOOKBACK_RECORDS)[0])


class PublishedEvents:
    """The events that subscribers accept from cursor `start` to `end_offset`. Each iteration reads them from Kafka."""

    def __init__(self, broker: Broker, topic: str, uuid: str, info: TopicInfo, start: Cursor, end_offset: int) -> None:
        self._broker = broker
        self._topic = topic
        self._uuid = uuid
        self._start = start
        self._offsets = (max(start.offset, info.start_offsets[0]), end_offset)
        # Whether retention has removed records after the cursor.
        self.has_expired_records = info.start_offsets[0] > start.offset
        # Both are set by an iteration.
        self.first_seq: int | None = None
        self.cursor = start

    def __iter__(self) -> Iterator[Event]:
        sequencer = EventSequencer(self._uuid, self._start)
        self.first_seq = None
        for record in read_range(self._broker, self._topic, *({0: offset} for offset in self._offsets)):
            accepts_any_seq = self.has_expired_records and self.first_seq is None
            if event := sequencer.accept_first(record) if accepts_any_seq else sequencer.accept(record):
                self.first_seq = self.first_seq or event.seq
                yield event
        self.cursor = sequencer.cursor


class SidTopic:
    """Appends events in order. After a send with an unknown outcome, it reads the topic to resolve it."""

    def __init__(self, broker: Broker, topic: str, manifest: Manifest, cursor: Cursor) -> None:
        self._broker = broker
        self._topic = topic
        self._topic_id = manifest.sids_topic_id
        self._uuid = manifest.spec.uuid
        self._headers = build_index_headers(self._uuid, cursor.epoch)
        self._is_outcome_unknown = False
        self._sent_end_offset = 0
        self.cursor = cursor

    def send(self, encoded_events: Sequence[EncodedEvent], last_seq: int) -> None:
        """Publish the `encoded_events` that are not in the topic yet. The last one has seq `last_seq`."""
        while self.cursor.seq < last_seq:
            if self._is_outcome_unknown:
                self._advance_cursor(check_preceding=True)
                continue
            unsent = encoded_events[len(encoded_events) - (last_seq - self.cursor.seq) :]
            self._is_outcome_unknown = True
            messages = [(key, value, self._headers) for key, value in unsent]
            for offset, count in append_in_batches(self._broker, self._topic, 0, messages):
                if offset < self.cursor.offset:
                    raise self._create_loss_error()
                self._sent_end_offset = offset + count
                if offset > self.cursor.offset:
                    # Another producer has appended, possibly a new epoch that invalidates this batch.
                    break
                self.cursor = Cursor(self.cursor.seq + count, offset + count, self.cursor.epoch)
            else:
                self._is_outcome_unknown = False

    def check_epoch(self) -> None:
        """Raise Fenced if a newer leader has begun an epoch."""
        self._advance_cursor(check_preceding=False)

    def check_not_truncated(self) -> TopicInfo:
        """Raise Fenced if the topic has lost records. Thread-safe."""
        cursor_offset = self.cursor.offset
        info = self._broker.describe_topic(self._topic)
        if info is None or not is_same_topic(self._topic_id, info) or info.end_offsets[0] < cursor_offset:
            raise self._create_loss_error()
        return info

    def _advance_cursor(self, check_preceding: bool) -> None:
        """Advance `cursor` to the end of the topic, as a subscriber would."""
        info = self.check_not_truncated()
        if info.start_offsets[0] > self.cursor.offset or (
            check_preceding and not has_events_before(self._broker, self._topic, info, self._uuid, self.cursor)
        ):
            raise self._create_loss_error()
        if info.end_offsets[0] < self._sent_end_offset:
            raise Unavailable(f"another producer has an open transaction on topic {self._topic}")
        sequencer = EventSequencer(self._uuid, self.cursor)
        for record in read_range(self._broker, self._topic, {0: self.cursor.offset}, info.end_offsets):
            sequencer.accept(record)
        if sequencer.epoch != self.cursor.epoch:
            raise Fenced("fenced by a newer leader epoch on the SID topic")
        if sequencer.foreign_record_count:
            log.warning(
                "skipped records that another producer wrote", topic=self._topic, count=sequencer.foreign_record_count
            )
        self.cursor = sequencer.cursor
        self._is_outcome_unknown = False

    def _create_loss_error(self) -> Fenced:
        """Fenced ends the term. The next takeover detects the loss again, and stalls."""
        return Fenced(f"topic {self._topic} has been deleted or has lost records")
