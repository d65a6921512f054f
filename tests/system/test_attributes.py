"""Attributes on real servers: declaring them, dead letters, restores and `verify`."""

import json

import pytest
from kafka import TopicPartition

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids
from tests.faults.test_restore import restore_redis, restore_storage
from tests.subscriber import check_index

VECTORS, _ = make_blobs(60)


@pytest.fixture
def loaded(index):
    """An existing index, for whose next writer two attributes are declared."""
    index.load(make_item_ids(50), VECTORS[:50])
    index.update_settings(index__attributes="price=number,brand=keyword")
    return index


def send_events(index, *events):
    index.produce_records({"key": event["item_id"].encode(), "value": event} for event in events)
    index.write_and_crash()


def create_upsert(item_id, row, **attributes):
    return {"item_id": item_id, "embedding": VECTORS[row].tolist()} | ({"attributes": attributes} if attributes else {})


def create_update(item_id, **attributes):
    return {"item_id": item_id, "op": "update", "attributes": attributes}


def read_attributes(index):
    return {item_id: json.loads(text) for item_id, text in index.read_hash("attributes").items()}


def test_records_change_only_the_attributes_that_they_name(loaded):
    send_events(
        loaded,
        create_upsert("new", 50, price=1, brand="a"),
        create_upsert("new", 51),
        create_update("new", price=2),
        create_update("new", price=2),
        create_update("item0", brand="b"),
        create_update("item0", brand=None),
        create_update("unknown", price=3),
        create_update("item1", price=4),
        {"item_id": "item1", "op": "delete"},
        create_update("item1", price=5),
        create_upsert("item1", 1, brand="c"),
    )
    expected = {"new": {"brand": "a", "price": 2}, "item1": {"brand": "c"}}
    assert read_attributes(loaded) == expected
    events = loaded.read_events("assigned", "attributes")
    assert [(event["type"], event["attributes"]) for event in events if event["item_id"] == "new"] == [
        ("assigned", {"brand": "a", "price": 1}),
        ("attributes", {"brand": "a", "price": 2}),
    ]
    assert len(check_index(loaded).live_items) == 51
    snapshot = loaded.open_backends().read_index()[0]
    assert snapshot.read_attributes(snapshot.items.find_rows(["item0", "new"])).to_pydict() == {
        "price": [None, 2],
        "brand": [None, "a"],
    }
    loaded.assert_verified()
    loaded.redis.hset(loaded.get_key("attributes"), "new", "{}")
    assert "field 'new' is '{}'" in loaded.run("verify", exit_code=1)


def test_attributes_can_be_added_but_not_changed(loaded):
    send_events(loaded, create_update("item0", price=1))
    message = loaded.run("pin", 1, exit_code=1, index__attributes="price=keyword")
    assert "declares 'price' as keyword, but the index has it as number" in message
    assert "does not declare" in loaded.run("pin", 1, exit_code=1, input__attribute_fields="size=a.b")
    loaded.update_settings(index__attributes="in_stock=bool")
    send_events(loaded, create_update("item0", in_stock=True, brand="a"))
    assert read_attributes(loaded) == {"item0": {"brand": "a", "in_stock": True, "price": 1}}
    assert check_index(loaded).schema == {"price": "number", "brand": "keyword", "in_stock": "bool"}
    assert "price (number), brand (keyword), in_stock (bool)" in loaded.run("status")


def test_a_resent_dead_letter_changes_only_what_has_no_newer_event(loaded):
    send_events(
        loaded,
        create_upsert("new", 50, size=1),
        create_upsert("item0", 51, size=1, price=1),
        create_update("item1", size=1),
        create_update("item2", size=1),
        create_update("item3", size="large"),
    )
    send_events(loaded, create_update("item0", price=2), create_upsert("item1", 52))
    loaded.update_settings(index__attributes="size=number")
    send_events(loaded, create_update("item2", size=2))
    counts = loaded.run_json("dead-letters", "--resend")
    assert counts.items() >= {"sent": 3, "superseded": 1, "still_invalid": 1}.items()
    loaded.write_and_crash()
    assert read_attributes(loaded) == {
        "new": {"size": 1},
        "item0": {"price": 2, "size": 1},
        "item1": {"size": 1},
        "item2": {"size": 2},
    }
    snapshot = loaded.open_backends().read_index()[0]
    stored_vectors = snapshot.read_vectors(snapshot.items.find_rows(["item0", "item1"]))
    assert (stored_vectors @ VECTORS.T / (VECTORS**2).sum(axis=1) ** 0.5).argmax(axis=1).tolist() == [51, 52]


@pytest.mark.parametrize("lost_source", ["redis", "sid_topic"])
def test_a_backup_is_restored_with_all_later_attributes(loaded, tmp_path, lost_source):
    send_events(loaded, *(create_update(item_id, price=1) for item_id in make_item_ids(4)))
    loaded.run("backup", tmp_path / "backup")
    loaded.update_settings(index__attributes="in_stock=bool")
    send_events(
        loaded,
        create_update("new", brand="skipped"),
        create_upsert("new", 50, in_stock=True),
        create_update("item0", price=None),
        create_update("item1", brand="a"),
        {"item_id": "item2", "op": "delete"},
    )
    loaded.run("pin", 1)
    expected = {"new": {"in_stock": True}, "item1": {"brand": "a", "price": 1}, "item3": {"price": 1}}
    seq = loaded.redis.get(loaded.get_key("seq"))
    loaded.update_settings(index__attributes=None)
    restore_storage(loaded, tmp_path / "backup" / loaded.name)
    if lost_source == "redis":
        restore_redis(loaded, {})
    else:
        loaded.admin.delete_records({TopicPartition(loaded.get_topic("sids"), 0): -1})
    loaded.run("restore")
    assert read_attributes(loaded) == expected
    loaded.write_and_crash()
    assert (read_attributes(loaded), loaded.redis.get(loaded.get_key("seq"))) == (expected, seq)
    send_events(loaded, create_update("item3", in_stock=False))
    assert read_attributes(loaded)["item3"] == {"in_stock": False, "price": 1}
    loaded.assert_verified()
