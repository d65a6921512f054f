"""The writer gives the same result for every batch size."""

import random
from collections import defaultdict

import numpy as np
import pytest

from sidstream.serde.records import AS_OF_HEADER, BINARY_CONTENT_TYPE, OP_HEADER, Message
from tests.simulation.attributes import create_header, create_patch
from tests.simulation.process import Process
from tests.simulation.world import World
from tests.subscriber import SubscriberView


def create_messages(seed, item_count, count):
    rng = random.Random(seed)
    for offset in range(count):
        vector = np.float32([rng.gauss(0, 1) for _ in range(6)]).tobytes()
        as_of = (AS_OF_HEADER, b"%d" % rng.randint(offset // 2, offset + 1))
        value, headers = rng.choice(
            [(vector, []), (None, [])] * 3
            + [(vector, [(OP_HEADER, b"update")]), (vector, [as_of]), (None, [as_of]), (b"bad", [])]
            + [(b"", [(OP_HEADER, b"update")])] * 3
        )
        headers = [*headers, create_header(create_patch(rng))]
        yield Message(b"item%d" % rng.randrange(item_count), value, [("content-type", BINARY_CONTENT_TYPE), *headers])


def run_writer(port, messages, batch_size):
    """Return everything about the items that must not depend on `batch_size`."""
    world = World(0, port, faults=set(), batch_size=batch_size, attributes=True)
    try:
        world.broker.append(world.settings.get_topic("embeddings"), 0, messages)
        world.start_daemons()
        world.run_until_recovered()
        world.verify_index()
        sids, remaps, dead_letters = (
            world.broker.topics[world.settings.get_topic(kind)][0] for kind in ("sids", "remaps", "dead-letters")
        )
        view = SubscriberView(sids, remaps, world.settings.index.codebook_sizes, world.reissue)
        view.check_redis(world.read_hash, world.settings.index.split_threshold)
        events = defaultdict(list)
        for event in view.events:
            if event["type"] in ("assigned", "deleted", "attributes"):
                events[event["item_id"]].append((event["type"], event["source"], event.get("attributes")))
        snapshot = Process(world).backends.read_index()[0]
        items = snapshot.items
        rows = items.get_live_rows()
        item_ids = sorted({message.key.decode() for message in messages})
        tombstones = snapshot.read_tombstones(0).get_stamps(item_ids)
        stamps = {
            item_id: (tombstones[index] if row < 0 else items.stamps[row]).tolist()
            for index, (item_id, row) in enumerate(zip(item_ids, items.find_rows(item_ids), strict=True))
        }
        return {
            "vectors": dict(zip(items.get_item_ids(rows), snapshot.read_vectors(rows).tolist(), strict=True)),
            "sid_owners": set(view.owners[1].values()),
            "events": events,
            "attribute_stamps": dict(
                zip(items.get_item_ids(rows), snapshot.read_attribute_column("stamps")[rows], strict=True)
            ),
            "dead_letters": sorted(dict(letter.headers)["offset"] for letter in dead_letters),
            "stamps": stamps,
        }
    finally:
        world.close()


# One item that is added and deleted this often takes several commits.
@pytest.mark.parametrize(("seed", "item_count", "count"), [(0, 30, 80), (1, 10, 80), (2, 4, 80), (3, 1, 200)])
def test_the_result_does_not_depend_on_the_batch_size(port, seed, item_count, count):
    messages = list(create_messages(seed, item_count, count))
    expected = run_writer(port, messages, batch_size=1)
    for batch_size in (7, 1000):
        assert run_writer(port, messages, batch_size) == expected
