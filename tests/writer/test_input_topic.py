"""Detection of lost input. tests/system covers the same on real brokers."""

from dataclasses import replace

import pytest

from sidstream.errors import InvalidInput
from sidstream.runtime.backends import Backends
from sidstream.serde.records import Message
from sidstream.settings import Settings, load_settings
from sidstream.storage.model import ConsumerOffsets
from sidstream.writer.stream.input_topic import InputTopic, check_start_from
from tests.simulation.fakes import FakeBroker

TOPIC = Settings().get_topic("embeddings")


class World:
    def __init__(self, **config):
        self.now = 1e9
        self.broker = FakeBroker()
        self.backends = Backends(Settings(), None, self.broker, None, lambda: self.now)
        self.broker.create_topic(TOPIC, 1, config)

    def send(self, count):
        self.broker.append(TOPIC, 0, [Message(b"id", None)] * count)

    def create_input_topic(self):
        return InputTopic(self.broker, self.backends.settings, self.backends.now)


def make_legacy_offsets(offset, topic_id=None):
    return ConsumerOffsets(topic_id, {0: offset})


def test_legacy_offsets_gain_a_topic_id_and_leader_epochs():
    world = World()
    world.send(10)
    state = world.create_input_topic().validate_offsets(make_legacy_offsets(10))
    assert state == ConsumerOffsets(world.broker.describe_topic(TOPIC).id, {0: 10}, {}, {0: 0}, world.now)
    world.broker.truncate_partition(TOPIC, 0, 4)
    world.send(20)
    lost = world.create_input_topic().validate_offsets(state)
    assert "cut short" in lost.loss.cause
    assert world.create_input_topic().skip_lost_input(lost).offsets == {0: 4}


def test_an_election_that_truncates_only_unread_records_is_no_loss():
    world = World()
    world.send(10)
    state = world.create_input_topic().validate_offsets(make_legacy_offsets(6))
    world.broker.truncate_partition(TOPIC, 0, 6)
    assert world.create_input_topic().validate_offsets(state) == state


def test_without_epochs_a_loss_persists_and_the_partition_is_reread():
    world = World()
    describe_topic = world.broker.describe_topic
    world.broker.describe_topic = lambda topic: replace(describe_topic(topic), leader_epochs={})
    world.send(4)
    lost = world.create_input_topic().validate_offsets(make_legacy_offsets(10))
    world.send(20)
    assert world.create_input_topic().validate_offsets(lost).loss
    state = world.create_input_topic().skip_lost_input(lost)
    assert (state.offsets, world.create_input_topic().validate_offsets(state).loss) == ({0: 0}, None)


@pytest.mark.parametrize(
    ("policy", "hours_behind", "has_gaps", "is_lost"),
    [
        ("compact", 20, True, False),
        ("compact", 26, True, True),
        ("compact,delete", 26, True, True),
        ("compact", 26, False, False),
        ("delete", 26, True, False),
    ],
)
def test_a_writer_that_stays_behind_for_days(policy, hours_behind, has_gaps, is_lost):
    world = World(**{"cleanup.policy": policy, "delete.retention.ms": "86400000"})
    topic = world.create_input_topic()
    state = topic.validate_offsets(ConsumerOffsets())
    for hour in range(100):
        world.now += 3600
        world.send(2)
        topic.poll(state)
        if hour >= hours_behind and not state.loss:
            after = ConsumerOffsets(state.topic_id, {0: state.offsets[0] + 2}, {}, {0: 0}, state.caught_up_at)
            state = topic.advance_offsets(state, after, 1 if has_gaps else 2)
    assert bool(state.loss) == is_lost


@pytest.mark.parametrize(
    ("config", "hours_behind", "is_lost"),
    [
        ({"delete.retention.ms": "-1"}, 0, False),
        ({"delete.retention.ms": "-1"}, 1000, False),
        ({"delete.retention.ms": "0"}, 1, True),
        ({}, 1, False),
        ({}, 25, True),
    ],
)
def test_a_transaction_marker_is_a_loss_only_after_tombstones_expire(config, hours_behind, is_lost):
    world = World(**{"cleanup.policy": "compact"}, **config)
    topic = world.create_input_topic()
    before = topic.validate_offsets(ConsumerOffsets())
    world.now += hours_behind * 3600
    after = ConsumerOffsets(before.topic_id, {0: 4}, {}, {0: 0}, before.caught_up_at)
    assert bool(topic.advance_offsets(before, after, 3).loss) == is_lost


def test_an_idle_compacted_topic_keeps_the_writer_caught_up():
    world = World(**{"cleanup.policy": "compact", "delete.retention.ms": "86400000"})
    topic = world.create_input_topic()
    state = topic.validate_offsets(ConsumerOffsets())
    world.now += 10 * 86_400
    topic.poll(state)
    assert topic.advance_offsets(state, state, 0).caught_up_at == world.now


@pytest.mark.parametrize("sign", ["group", "remaps"])
def test_group_offsets_or_remaps_of_an_earlier_index_block_a_new_one(sign):
    world = World()
    world.send(1)
    check_start_from(world.backends)
    if sign == "group":
        topic = world.create_input_topic()
        topic.poll(topic.validate_offsets(ConsumerOffsets()))
    else:
        world.broker.create_topic(remaps := Settings().get_topic("remaps"), 1, {})
        world.broker.append(remaps, 0, [Message(None, b"begin")])
    with pytest.raises(InvalidInput, match="start_from"):
        check_start_from(world.backends)


@pytest.mark.parametrize("start", ["newest", "2026", "2026-03-01T02:00:00"])
def test_an_ambiguous_start_from_is_rejected(start, monkeypatch):
    monkeypatch.setenv("SIDSTREAM_KAFKA__START_FROM", start)
    with pytest.raises(InvalidInput, match=r"kafka\.start_from: expected earliest, latest, or a time with its zone"):
        load_settings()
