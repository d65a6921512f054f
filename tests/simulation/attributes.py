"""Input records with attributes, and a model of their result."""

import json
import zlib

from sidstream.serde.records import ATTRIBUTES_HEADER, OP_HEADER

SCHEMA = {"in_stock": "bool", "brand": "keyword", "countries": "keywords", "price": "number"}
# Few values, so that many records change nothing, and so have no event.
_VALUES = {"in_stock": [True, False], "brand": ["a", "b"], "countries": [[], ["DE", "FR"]], "price": [1.0, 2.5]}
_ITEM_COUNT = 4


def create_patch(rng):
    return {name: rng.choice([*_VALUES[name], None]) for name in rng.sample(sorted(SCHEMA), rng.randrange(3))}


def create_header(patch):
    return ATTRIBUTES_HEADER, json.dumps(patch).encode()


def apply_patch(values, patch):
    return {name: value for name, value in (values | patch).items() if value is not None}


class AttributeWorkload:
    """Sends only sequences whose result does not depend on the order in which partitions are read.

    `expected` has each live item's attributes, as if every record were applied in the order of its timestamp.
    """

    def __init__(self, world):
        self._world = world
        self.expected = {}

    def produce_record(self):
        world = self._world
        rng = world.rng
        # A keyed item's records share a partition. Another item's go anywhere, so they include no updates.
        is_keyed = rng.random() < 0.5
        item_id = f"{'keyed' if is_keyed else 'spread'}{rng.randrange(_ITEM_COUNT)}"
        partitioner = zlib.crc32 if is_keyed else lambda _: rng.randrange(2)
        patch = create_patch(rng)
        kind = rng.random()
        if kind < 0.15:
            world.send_event(partitioner, item_id, None)
            self.expected.pop(item_id, None)
        elif kind < 0.6 and is_keyed:
            world.send_record(partitioner, item_id, b"", (OP_HEADER, b"update"), create_header(patch))
            if item_id in self.expected:
                self.expected[item_id] = apply_patch(self.expected[item_id], patch)
        else:
            world.send_event(partitioner, item_id, world.create_vector(), *[create_header(patch)] * bool(patch))
            self.expected[item_id] = apply_patch(self.expected.get(item_id, {}), patch)
