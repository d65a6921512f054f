"""The conflict rule for attributes, and their recovery from any prefix of a commit's events."""

import json
from itertools import permutations

import numpy as np
import pytest

from sidstream.admin.submit import restore_index
from sidstream.serde.records import AS_OF_HEADER, BINARY_CONTENT_TYPE, OP_HEADER, Message
from sidstream.writer.attributes import AttributeStamps, StoredAttributes
from tests.simulation.attributes import create_header
from tests.simulation.process import Process

UPDATE = (OP_HEADER, b"update")
FIRST_VECTOR, SECOND_VECTOR = np.eye(6, dtype=np.float32)[:2]


def run_records(world, records_by_item):
    """Commit each item's records one at a time, and return the attributes and vectors of the live items.

    A record is (timestamp, partition, value, attributes or None, *headers).
    """
    topic = world.settings.get_topic("embeddings")
    world.start_daemons()
    for records in zip(*records_by_item.values(), strict=True):
        for item_id, (timestamp, partition, value, patch, *headers) in zip(records_by_item, records, strict=True):
            headers += [("content-type", BINARY_CONTENT_TYPE), *([] if patch is None else [create_header(patch)])]
            encoded = None if value is None else bytes(value)
            world.broker.append(topic, partition, [Message(item_id.encode(), encoded, headers)])
            log = world.broker.topics[topic][partition]
            log[-1] = log[-1]._replace(timestamp=timestamp)
        world.run_until_recovered()
    world.verify_index()
    snapshot = Process(world).backends.read_index()[0]
    rows = snapshot.items.get_live_rows()
    attributes = world.read_hash("attributes")
    return {
        item_id: (json.loads(attributes.get(item_id, "{}")), vector.tolist())
        for item_id, vector in zip(snapshot.items.get_item_ids(rows), snapshot.read_vectors(rows), strict=True)
    }


@pytest.mark.parametrize(
    ("first", "second", "expected_attributes", "expected_vector"),
    [
        # An attribute update and an embedding, each as the newer one.
        ((2, 0, SECOND_VECTOR, None), (3, 1, b"", {"price": 2}, UPDATE), {"price": 2}, SECOND_VECTOR),
        ((3, 0, SECOND_VECTOR, None), (2, 1, b"", {"price": 2}, UPDATE), {"price": 2}, SECOND_VECTOR),
        # An upsert whose embedding loses, and one whose attribute loses.
        ((2, 0, FIRST_VECTOR, {"price": 2}), (3, 1, SECOND_VECTOR, None), {"price": 2}, SECOND_VECTOR),
        ((2, 0, SECOND_VECTOR, {"price": 2}), (3, 1, b"", {"price": None}, UPDATE), {}, SECOND_VECTOR),
        # Two attributes.
        (
            (2, 0, b"", {"price": 2, "brand": "a"}, UPDATE),
            (3, 1, b"", {"brand": "b"}, UPDATE),
            {"price": 2, "brand": "b"},
            FIRST_VECTOR,
        ),
        # A dump from time 2 loses only for the attribute that has changed since.
        (
            (9, 0, SECOND_VECTOR, {"price": 2, "brand": "a"}, (AS_OF_HEADER, b"2")),
            (3, 1, b"", {"brand": "b"}, UPDATE),
            {"price": 2, "brand": "b"},
            SECOND_VECTOR,
        ),
        # A delete and a newer add.
        ((2, 0, None, None), (3, 1, SECOND_VECTOR, {"brand": "b"}), {"brand": "b"}, SECOND_VECTOR),
        # An update neither outranks a delete, nor revives the item.
        ((2, 0, None, None), (3, 1, b"", {"brand": "b"}, UPDATE), None, None),
    ],
)
def test_the_order_of_two_partitions_does_not_matter(make_world, first, second, expected_attributes, expected_vector):
    add = (1, 0, FIRST_VECTOR, {"price": 1})
    records_by_item = {f"item{index}": [add, *pair] for index, pair in enumerate(permutations([first, second]))}
    result = run_records(make_world(0, attributes=True), records_by_item)
    if expected_vector is None:
        assert not result
    else:
        assert result == dict.fromkeys(records_by_item, (expected_attributes, expected_vector.tolist()))


@pytest.mark.parametrize("seed", range(12))
def test_redis_is_lost_while_a_commit_is_partly_published(make_world, seed):
    world = make_world(seed, attributes=True, batch_size=1000, flush_seconds=10_000)
    world.start_daemons()
    world.produce_records(15)
    world.run_until_recovered()
    log = world.broker.topics[world.settings.get_topic("sids")][0]
    stored_count = len(log)
    world.produce_records(60)
    (leader,) = (daemon for daemon in world.daemons if daemon.is_leader)
    for thread in ("main", "main", "main", "publish"):
        leader.step_thread(thread)
    del log[world.rng.randrange(stored_count + 1, len(log)) :]
    world.restore_redis([])
    world.restart_daemons()
    restore_index(Process(world).backends)
    # The replay is interrupted too.
    for _ in range(seed):
        world.step_daemons()
    world.restart_daemons()
    world.run_until_recovered()
    world.check_invariants()


def test_the_stored_form_of_stamps_is_stable():
    stamps = AttributeStamps({"a": (1, 2, 0, 3)}, (4, 5, 1, 6), {7: 8})
    encoded = bytes.fromhex("93 81a161 9401020003 9404050106 810708")
    assert StoredAttributes.from_stamps("", stamps).encoded_stamps == encoded
    assert StoredAttributes("", encoded).decode_stamps() == stamps
