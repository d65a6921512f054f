"""The input that the writer has yet to apply, which `sync` and `dead-letters --resend` take into account."""

from collections.abc import Iterator

from sidstream.kafka.broker import Broker, read_range
from sidstream.runtime.input_format import create_input_format
from sidstream.serde.decoder import Decoder
from sidstream.serde.records import Record
from sidstream.settings import Settings
from sidstream.storage.snapshot import Snapshot


def create_decoder(settings: Settings, snapshot: Snapshot) -> Decoder:
    """Return a decoder that reads the input topic as the writer does."""
    spec = snapshot.spec
    return Decoder(spec.dimension, spec.model, create_input_format(settings, spec.dimension), snapshot.attribute_schema)


def read_unapplied_records(broker: Broker, settings: Settings, snapshot: Snapshot) -> Iterator[Record] | None:
    """Return the input records from `snapshot` to the topic's current end, or None if there is no topic."""
    topic = settings.get_topic("embeddings")
    if (info := broker.describe_topic(topic)) is None:
        return None
    offsets = snapshot.commit_state.input.offsets
    start_offsets = {
        partition: max(start, offsets.get(partition, 0)) for partition, start in info.start_offsets.items()
    }
    return read_range(broker, topic, start_offsets, info.end_offsets)
