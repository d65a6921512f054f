"""The events of the SID topic, and their deduplication and ordering in every consumer."""

from typing import Literal

import msgspec

from sidstream.serde.attributes import AttributeType, AttributeValues
from sidstream.serde.records import Record, check_format
from sidstream.serde.sid import Sid

VersionState = Literal["live", "active", "retired"]
# An item's id, and its cosine similarity.
Neighbor = tuple[str, float]


class _Event(msgspec.Struct, tag_field="type", tag=str.lower, gc=False, omit_defaults=True):
    pass


class Assigned(_Event):
    seq: int
    item_id: str
    sids: dict[int, Sid]
    source: tuple[int, int]
    neighbours: list[Neighbor] = []
    attributes: AttributeValues = {}


class Deleted(_Event):
    seq: int
    item_id: str
    sids: dict[int, Sid]
    source: tuple[int, int]


class AttributesChanged(_Event, tag="attributes"):
    seq: int
    item_id: str
    # The item's whole new set.
    attributes: AttributeValues
    source: tuple[int, int]


class SchemaChanged(_Event, tag="schema"):
    seq: int
    # All declared attributes. It precedes every event that has a value of a new one.
    attributes: dict[str, AttributeType]


class Split(_Event, rename={"old": "from", "new": "to"}):
    seq: int
    version: int
    old: Sid
    new: Sid
    items: list[str]


class Moved(_Event, rename={"old": "from", "new": "to"}):
    seq: int
    version: int
    item_id: str
    old: Sid
    new: Sid


class VersionChanged(_Event, tag="version"):
    seq: int
    version: int
    state: VersionState
    # The build id, only in a version's first event.
    build: str | None = None


class Epoch(_Event):
    pass


Event = Assigned | Deleted | AttributesChanged | SchemaChanged | Split | Moved | VersionChanged

encode_event = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event | Epoch).decode


def get_event_key(value: bytes) -> bytes | None:
    """Return the Kafka record key for the encoded event `value`."""
    event = _decode_event(value)
    return event.item_id.encode() if isinstance(event, Assigned | Deleted | AttributesChanged | Moved) else None


class Cursor(msgspec.Struct, frozen=True):
    """A position in the SID topic: the last accepted `seq`, the next offset to read, and the current writer epoch."""

    seq: int = 0
    offset: int = 0
    epoch: int = -1


class EventSequencer:
    """Accepts each event exactly once in `seq` order, skipping duplicates and the records of fenced writers."""

    def __init__(self, uuid: str, cursor: Cursor) -> None:
        self._uuid = uuid.encode()
        self.seq = cursor.seq
        self.offset = cursor.offset
        self.epoch = cursor.epoch
        # The first `seq` seen after a gap. Reset by the next accepted event or epoch.
        self.out_of_order_seq: int | None = None
        # Records that are not events of this index. Skipping is safe: a corrupt event leaves a gap in `seq`.
        self.foreign_record_count = 0

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.seq, self.offset, self.epoch)

    def accept(self, record: Record) -> Event | None:
        """Return the record's event if it is next in order, else None. Raises NeedsOperator for a newer format."""
        headers = dict(record.headers)
        try:
            if headers.get("uuid") != self._uuid:
                raise ValueError
            check_format(int(headers.get("format") or 0), f"offset {record.offset} of the SID topic")
            event = _decode_event(record.value or b"")
            epoch = int(headers.get("epoch") or -1)
        except ValueError, RecursionError:
            self.offset = record.offset + 1
            self.foreign_record_count += 1
            return None
        self.offset = record.offset + 1
        if isinstance(event, Epoch):
            self.epoch = record.offset
            self.out_of_order_seq = None
            return None
        if epoch < self.epoch or event.seq <= self.seq:
            return None
        if event.seq > self.seq + 1:
            self.out_of_order_seq = self.out_of_order_seq or event.seq
            return None
        self.seq = event.seq
        self.out_of_order_seq = None
        return event

    def accept_first(self, record: Record) -> Event | None:
        """Like `accept`, but at any `seq`, for a consumer that starts after retention has deleted earlier events."""
        event = self.accept(record)
        if self.out_of_order_seq:
            self.seq = self.out_of_order_seq - 1
            return self.accept(record)
        return event
