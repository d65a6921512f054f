"""Attributes from a producer to replicas, their tries and their rankers, on real servers."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from sidstream.client import bootstrap
from sidstream.client.attribute_rows import encode_attribute_rows
from sidstream.errors import InvalidInput
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

VECTORS, _ = make_blobs(120, group_count=4)
ITEM_IDS = make_item_ids(120)


def select_items(replica, where):
    return set(replica.trie().filtered(1, where=where).items_under((), 0))


def assert_replica_has(replica, expected):
    assert {item_id: replica.get_attributes(item_id) for item_id in replica.items} == expected
    assert select_items(replica, {"price": {"$lt": 50}}) == {
        item_id for item_id, values in expected.items() if values.get("price", 50) < 50
    }


def test_attributes_reach_running_resumed_and_late_replicas(index, monkeypatch):
    index.load(ITEM_IDS[:100], VECTORS[:100])
    client = index.open_client()
    running = index.enter_context(client.subscribe(1))
    ranker = running.ranker(ITEM_IDS[:100])
    checkpoint = index.directory / "checkpoint"
    old_checkpoint = index.directory / "old-checkpoint"

    index.update_settings(index__attributes="price=number,countries=keywords")
    index.producer.update(ITEM_IDS[:100], attributes={"price": np.arange(100)})
    index.write_and_crash()
    client.subscribe(1, checkpoint).close()
    fields = msgspec.msgpack.decode(checkpoint.read_bytes())
    released_names = ("uuid", "version", "cursor", "items", "exact_at", "format")
    old_checkpoint.write_bytes(msgspec.msgpack.encode({name: fields[name] for name in released_names}))
    index.run("compact", "--once", "--force")

    index.producer.send(ITEM_IDS[100:102], VECTORS[100:102], attributes=[{"price": 1, "countries": ["DE"]}, {}])
    index.producer.update(["item1", "item2", "unknown"], attributes={"price": [None, 70, 1]})
    index.producer.update(["item3"], VECTORS[4:5], attributes={"countries": [["FR"]]})
    index.producer.delete(["item5", "item6"])
    index.producer.send(["item6"], VECTORS[6:7])
    index.write_and_crash()
    expected = {item_id: {"price": row} for row, item_id in enumerate(ITEM_IDS[:100]) if item_id != "item5"}
    expected |= {"item100": {"price": 1, "countries": ["DE"]}, "item101": {}, "item1": {}, "item2": {"price": 70}}
    expected |= {"item3": {"price": 3, "countries": ["FR"]}, "item6": {}}

    running.catch_up()
    assert_replica_has(running, expected)
    assert running.attribute_schema == {"price": "number", "countries": "keywords"}
    assert running.get_attributes("item5") is running.get_attributes("unknown") is None
    beams = [("item3", -1.0), ("item4", -2.0)]
    for tested_ranker in (ranker, running.ranker(ITEM_IDS[:100])):
        assert [item_id for item_id, _ in tested_ranker.rank([], beams, where={"countries": "FR"})] == ["item3"]
    with client.subscribe(1) as replica:
        assert_replica_has(replica, expected)
    # Version 2 starts from its remap, which has no attributes.
    monkeypatch.delattr(bootstrap, "scan_redis_snapshot")
    for version, path in ((1, checkpoint), (1, old_checkpoint), (2, None)):
        with client.subscribe(version, path) as replica:
            assert_replica_has(replica, expected)
            assert replica.seq == running.seq


def test_a_producer_accepts_columns_tables_and_rows():
    expected = [b'{"price":19.99}', b'{"price":null}']
    prices = np.array([19.99, np.nan], np.float32)
    for attributes in ({"price": prices}, pa.table({"price": prices}), [{"price": 19.99}, {"price": None}]):
        assert encode_attribute_rows(attributes, ["a", "b"], {}) == expected


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"price": [1]}, "1 values for 2 items"),
        ({"price": [1, "2"]}, r"row 1 \(id 'b'\).*'price'"),
        ({"in_stock": [1, 0]}, "takes true or false"),
        ({"brand": "ab"}, "scalar"),
        ({"brand": ["a", "b" * 300]}, "limit"),
        ([{"price": 1}], "one for each item"),
    ],
)
def test_a_producer_rejects_invalid_attributes(attributes, message):
    with pytest.raises(InvalidInput, match=message):
        encode_attribute_rows(attributes, ["a", "b"], {"in_stock": "bool"})
