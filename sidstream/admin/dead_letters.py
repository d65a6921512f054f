"""`sidstream dead-letters`: read the dead-letter topic, and resend its records."""

from collections.abc import Iterable, Iterator
from itertools import batched
from typing import NamedTuple

from sidstream.admin.unapplied_input import create_decoder, read_unapplied_records
from sidstream.client.producer import Producer
from sidstream.core.index.conflict_resolver import ConflictResolver
from sidstream.core.index.stamps import NO_SOURCE, NOT_SYNC, RecordKind
from sidstream.kafka.broker import Broker, read_range
from sidstream.runtime.backends import Backends, open_backends
from sidstream.serde.dead_letters import extract_input_message
from sidstream.serde.records import AS_OF_HEADER, Message, Record
from sidstream.settings import IndexSettings, Settings
from sidstream.writer.attributes import AttributeResolver, AttributeTable


class DeadLetter(NamedTuple):
    """A record of the dead-letter topic."""

    record: Record
    # The record's headers, decoded.
    metadata: dict[str, str]


def read_dead_letters(broker: Broker, settings: Settings, reason: str | None, since: int) -> Iterator[DeadLetter]:
    """Yield the dead letters from offset `since`, deduplicated by source record and optionally filtered by `reason`."""
    topic = settings.get_topic("dead-letters")
    if (info := broker.describe_topic(topic)) is None:
        return
    seen = set()
    for record in read_range(broker, topic, {0: max(since, info.start_offsets[0])}, info.end_offsets):
        metadata = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
        source_hash = hash(tuple(metadata.get(name) for name in ("topic", "partition", "offset", "timestamp")))
        if reason in (None, metadata.get("reason")) and source_hash not in seen:
            seen.add(source_hash)
            yield DeadLetter(record, metadata)


def resend_dead_letters(backends: Backends, dead_letters: Iterable[DeadLetter], to_index: str | None) -> dict[str, int]:
    """Resend the records that are now valid, except those superseded by a newer event for the same item.

    Args:
        to_index: the index to send to. None means the index of `backends`.

    Returns:
        The number of dead letters with each outcome.
    """
    settings = backends.settings
    histories = [_EventHistory(backends)]
    if to_index is not None and to_index != settings.index.name:
        kafka = settings.kafka.model_copy(update={"embeddings_topic": None})
        settings = settings.model_copy(update={"index": IndexSettings.from_name(to_index), "kafka": kafka})
        with open_backends(settings) as target:
            histories.append(_EventHistory(target))
    decoder = histories[-1].decoder
    counts = {"sent": 0, "still_invalid": 0, "superseded": 0, "truncated": 0}

    def classify_dead_letter(dead_letter: DeadLetter) -> tuple[str, Message]:
        """Return the outcome, and the message to send if that is `sent`."""
        message = extract_input_message(dead_letter.record)
        if "truncated" in dead_letter.metadata:
            return "truncated", message
        # Resending an invalid record would only create another dead letter.
        if not len(batch := decoder.decode([dead_letter.record])[0]):
            return "still_invalid", message
        as_of = batch.as_of.item()
        timestamp = int(dead_letter.metadata.get("timestamp", 0)) if as_of == NOT_SYNC else as_of
        item_id = batch.item_ids[0]
        # The embedding and each attribute are superseded separately.
        newest_timestamps = [
            max(history.get_attribute_timestamp(item_id, name) for history in histories)
            for name in batch.attributes[0] or ()
        ]
        if newest_timestamps and as_of == NOT_SYNC:
            # With its original time, the record changes only what has had no event since.
            message = message._replace(headers=[*message.headers, (AS_OF_HEADER, b"%d" % max(timestamp, 0))])
        if not batch.is_attribute_only.item():
            is_delete = batch.is_delete.item()
            newest_timestamps.append(max(history.get_timestamp(item_id, is_delete) for history in histories))
        return "superseded" if min(newest_timestamps, default=timestamp) >= timestamp else "sent", message

    def iter_resendable() -> Iterator[Message]:
        for dead_letter in dead_letters:
            outcome_name, message = classify_dead_letter(dead_letter)
            counts[outcome_name] += 1
            if outcome_name == "sent":
                yield message

    with Producer.from_settings(settings) as producer:
        for chunk in batched(iter_resendable(), 200, strict=False):
            producer.send_records(list(chunk))
    return counts


class _EventHistory:
    """The timestamp of each item's last event in one index, including unapplied input."""

    def __init__(self, backends: Backends) -> None:
        snapshot = backends.read_index()[0]
        self.decoder = create_decoder(backends.settings, snapshot)
        # Read all tombstones, including those that the leader has evicted, because a dead letter may be of any age.
        snapshot.items.tombstones = snapshot.read_tombstones(since=0)
        self._resolver = ConflictResolver(snapshot.items)
        self._attribute_resolver = AttributeResolver(snapshot.items, AttributeTable(snapshot))
        # An unapplied record that this index rejects may be valid for the target index.
        self._rejected_timestamps: dict[str | None, int] = {}
        for records in batched(
            read_unapplied_records(backends.broker, backends.settings, snapshot) or (), 4000, strict=False
        ):
            batch, rejections = self.decoder.decode(records)
            list(self._resolver.resolve_batch(batch))
            if snapshot.attribute_schema:
                list(self._attribute_resolver.resolve_batch(batch))
            for record, _, _ in rejections:
                item_id = self.decoder.find_item_id(record)
                previous = self._rejected_timestamps.get(item_id, NO_SOURCE)
                self._rejected_timestamps[item_id] = max(record.timestamp, previous)

    def get_timestamp(self, item_id: str, is_delete: bool) -> int:
        """Return the timestamp that a dead letter for `item_id` must exceed. An update never supersedes a delete."""
        self._resolver.load_states([item_id])
        _, (timestamp, _, kind, event_timestamp) = self._resolver.states[item_id]
        if is_delete and kind == RecordKind.UPDATE:
            timestamp = NO_SOURCE
        return max(timestamp, event_timestamp, self._rejected_timestamps.get(item_id, NO_SOURCE))

    def get_attribute_timestamp(self, item_id: str, name: str) -> int:
        """Return the timestamp that a dead letter must exceed to change the attribute `name` of `item_id`."""
        self._resolver.load_states([item_id])
        if not self._resolver.states[item_id][0]:
            return self.get_timestamp(item_id, is_delete=False)
        self._attribute_resolver.load_states([item_id])
        stamps = self._attribute_resolver.states[item_id].stamps
        timestamp, _, _, event_timestamp = stamps.by_name.get(name, stamps.default)
        return max(timestamp, event_timestamp, self._rejected_timestamps.get(item_id, NO_SOURCE))
