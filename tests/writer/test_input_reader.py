"""Prefetching from the input topic."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from sidstream.serde.decoder import Decoder
from sidstream.serde.records import Message
from sidstream.settings import Settings
from sidstream.storage.model import ConsumerOffsets
from sidstream.writer.stream.input_reader import InputReader
from sidstream.writer.stream.input_topic import InputTopic
from tests.deployment import wait_until
from tests.simulation.fakes import FakeBroker, FakeConsumer

_POLL_RECORDS = 600


def test_prefetch_puts_one_poll_of_dead_letters_in_a_batch(monkeypatch):
    """Dead letters are committed verbatim, so more of them would block Redis for too long."""
    poll = FakeConsumer.poll
    monkeypatch.setattr(
        FakeConsumer, "poll", lambda self, limit, timeout: poll(self, min(limit, _POLL_RECORDS), timeout)
    )
    broker = FakeBroker()
    settings = Settings()
    broker.create_topic(topic := settings.get_topic("embeddings"), 1, {})
    for _ in range(4000):
        broker.append(topic, 0, [Message(b"id", b"x" * 5000)])

    with (
        ThreadPoolExecutor(1) as executor,
        closing(
            InputReader(broker, InputTopic(broker, settings, time.time), Decoder(4, None).decode, executor)
        ) as reader,
    ):
        consumer_offsets = reader.topic.validate_offsets(ConsumerOffsets())
        offsets = []
        while (batch := reader.read_batch(consumer_offsets, 4000, 0)).record_count:
            assert len(batch.rejections) <= _POLL_RECORDS
            offsets += [rejection.record.offset for rejection in batch.rejections]
            consumer_offsets = batch.end
            # Simulates a stalled writer, which lets the prefetch run to completion.
            wait_until(lambda: reader._prefetch is None or reader._prefetch.done())
    assert offsets == list(range(4000))
