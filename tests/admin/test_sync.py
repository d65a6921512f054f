"""`sync` and `delete`."""

import json
import time
from datetime import UTC, datetime

import confluent_kafka
import numpy as np
import pytest

from sidstream import Producer
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

VECTORS = make_blobs(110)[0]


@pytest.fixture
def loaded_index(index):
    index.load(make_item_ids(100), VECTORS[:100])
    return index


def get_counts(result):
    return [result[name] for name in ("added", "changed", "deleted", "unchanged", "newer")]


def count_input_records(index):
    return sum(index.open_backends().broker.describe_topic(index.get_topic("embeddings")).end_offsets.values())


def read_stored_vector(index, item):
    snapshot = index.open_backends().read_index()[0]
    return snapshot.read_vectors(snapshot.items.find_rows([item]))[0]


def get_current_time():
    """Return a time for `--as-of` that is later than every earlier record, and not later than any that follows."""
    time.sleep(0.002)
    return datetime.now(UTC).isoformat()


def test_only_differences_are_sent_and_a_truncated_dump_is_rejected(loaded_index):
    vectors = 3 * VECTORS[4:].astype(np.float16).astype(np.float32)
    vectors[0] *= -1
    vectors[1, 0] += 0.01 * np.linalg.norm(vectors[1])
    dump = loaded_index.write_embeddings(make_item_ids(110)[4:][::-1], vectors[::-1])
    sync = ("sync", "--as-of", get_current_time())
    assert get_counts(loaded_index.run_json(*sync, dump, "--dry-run")) == [10, 2, 4, 94, 0]
    truncated_dump = loaded_index.write_embeddings(make_item_ids(89), VECTORS[:89])
    assert "--max-deletes 11" in loaded_index.run(*sync, truncated_dump, exit_code=1)
    assert "takes 32" in loaded_index.run(
        *sync, loaded_index.write_embeddings(make_item_ids(100), VECTORS[:100, :8]), exit_code=1
    )
    np.save(matrix := loaded_index.directory / "matrix.npy", VECTORS)
    assert "no item ids" in loaded_index.run(*sync, matrix, exit_code=1)
    assert "its zone" in loaded_index.run("sync", dump, "--as-of", "2020-01-01 02:00", exit_code=1)
    assert "--as-of" in loaded_index.run("sync", dump, exit_code=2)
    assert count_input_records(loaded_index) == 0

    assert get_counts(loaded_index.run_json(*sync, dump)) == [10, 2, 4, 94, 0]
    assert get_counts(loaded_index.run_json(*sync, dump)) == [0, 0, 0, 106, 0]
    assert count_input_records(loaded_index) == 16
    loaded_index.write_and_crash()
    assert set(loaded_index.read_sids()) == set(make_item_ids(110)[4:])
    assert get_counts(loaded_index.run_json(*sync, dump)) == [0, 0, 0, 106, 0]
    assert loaded_index.run_json(*sync, truncated_dump, "--max-deletes", 21)["deleted"] == 21


@pytest.mark.parametrize("applied", [True, False])
def test_a_dump_overrides_only_events_older_than_it(loaded_index, applied):
    loaded_index.producer.send(["item0", "stray"], -VECTORS[:2])
    dump = loaded_index.write_embeddings(make_item_ids(101), VECTORS[:101])
    as_of = get_current_time()
    loaded_index.producer.send(["item1", "late"], -VECTORS[1:3])
    loaded_index.producer.delete(["item2", "item100"])
    if applied:
        loaded_index.write_and_crash()
    assert get_counts(loaded_index.run_json("sync", dump, "--as-of", as_of)) == [0, 1, 1, 97, 4]
    loaded_index.write_and_crash()
    assert set(loaded_index.read_sids()) == {*make_item_ids(100), "late"} - {"item2"}
    assert (
        read_stored_vector(loaded_index, "item0") @ VECTORS[0]
        > 0
        > read_stored_vector(loaded_index, "item1") @ VECTORS[1]
    )


@pytest.mark.parametrize("loses_redis", [False, True])
def test_events_that_arrive_while_sync_sends_win_with_another_partitioner(index, monkeypatch, loses_redis):
    index.update_settings(kafka__input_partitions=8)
    index.load(make_item_ids(100), VECTORS[:100])
    send = Producer.send
    other_producer = confluent_kafka.Producer({"bootstrap.servers": index.bootstrap_servers})

    def send_after_other_producer(*arguments, **options):
        for item_id in [*make_item_ids(40), "item100"]:
            other_producer.produce(index.get_topic("embeddings"), None, item_id)
        event = json.dumps({"embedding": VECTORS[105].tolist()})
        other_producer.produce(index.get_topic("embeddings"), event, "item99")
        assert other_producer.flush(30) == 0
        send(*arguments, **options)

    monkeypatch.setattr(Producer, "send", send_after_other_producer)
    item_ids = [*make_item_ids(99), "item100"]
    result = index.run_json("sync", index.write_embeddings(item_ids, -VECTORS[:100]), "--as-of", get_current_time())
    assert get_counts(result) == [1, 99, 1, 0, 0]
    index.write_and_crash()
    if loses_redis:
        index.redis.delete(*index.redis.keys(index.get_key("*")))
        index.run("restore")
        index.write_and_crash()
    assert set(index.read_sids()) == set(make_item_ids(100)[40:])
    assert read_stored_vector(index, "item50") @ VECTORS[50] < 0
    np.testing.assert_allclose(
        read_stored_vector(index, "item99"), VECTORS[105] / np.linalg.norm(VECTORS[105]), atol=1e-3
    )


@pytest.mark.parametrize("applied", [True, False])
def test_an_earlier_dump_reverts_a_truncated_one_but_no_event(loaded_index, applied):
    good_as_of = get_current_time()
    loaded_index.producer.send(["item99"], -VECTORS[99:100])
    loaded_index.run(
        "sync", loaded_index.write_embeddings(make_item_ids(92), VECTORS[:92]), "--as-of", get_current_time()
    )
    if applied:
        loaded_index.write_and_crash()
    result = loaded_index.run_json(
        "sync", loaded_index.write_embeddings(make_item_ids(100), VECTORS[:100]), "--as-of", good_as_of
    )
    assert get_counts(result) == [7, 0, 0, 92, 1]
    loaded_index.write_and_crash()
    assert set(loaded_index.read_sids()) == set(make_item_ids(99))


def test_nothing_is_sent_for_a_dump_that_matches_unapplied_input(loaded_index):
    loaded_index.producer.delete(make_item_ids(100)[60:])
    loaded_index.producer.send(["item0", "new"], VECTORS[100:102])
    dump = loaded_index.write_embeddings([*make_item_ids(60), "new"], VECTORS[[100, *range(1, 60), 101]])
    assert get_counts(loaded_index.run_json("sync", dump, "--as-of", get_current_time())) == [0, 0, 0, 61, 0]
    assert count_input_records(loaded_index) == 42


def test_an_item_that_is_added_and_deleted_in_one_backlog_owns_an_sid(loaded_index):
    loaded_index.producer.send(["brief"], VECTORS[100:101])
    loaded_index.producer.delete(["brief"])
    loaded_index.write_and_crash()
    assigned, deleted = loaded_index.read_events("assigned", "deleted")
    assert (assigned["type"], deleted["type"]) == ("assigned", "deleted")
    version = loaded_index.open_client().version(1)
    assert version.get("brief") is None
    assert version.get("brief", include_deleted=True) == tuple(assigned["sids"]["1"])
    loaded_index.assert_verified()


def test_include_deleted_returns_the_sids_of_deleted_items(loaded_index):
    before = {item: tuple(sid) for item, sid in loaded_index.read_sids().items()}
    (id_file := loaded_index.directory / "gone.csv").write_text("title,sku\nSoap,item1\nComb,item2\n")
    loaded_index.run("delete", "--file", id_file)
    assert "either ITEMS or --file" in loaded_index.run("delete", exit_code=2)
    loaded_index.write_and_crash()
    version = loaded_index.open_client().version(1)
    queried_ids = ["item1", "item3", "never", "item2"]
    with loaded_index.open_client().subscribe(1) as replica:
        assert replica.get("item1") is None
        assert replica.get("item1", include_deleted=True) == before["item1"]
        loaded_index.run("delete", "item3")
        loaded_index.producer.send(["item2"], VECTORS[2:3])
        loaded_index.write_and_crash()
        replica.catch_up()
        assert [replica.get(item, include_deleted=True) for item in queried_ids] == list(map(before.get, queried_ids))
    assert version.get_many(queried_ids) == [None, None, None, before["item2"]]
    assert version.get_many(queried_ids, include_deleted=True) == list(map(before.get, queried_ids))
    assert loaded_index.run("get", "item1", "--include-deleted").endswith("\tdeleted\n")
    assert "Version 1 (the active one)" in loaded_index.run("get", "item1", exit_code=1)

    # Format 1 lacks this key.
    loaded_index.redis.delete(loaded_index.get_key("v1:deleted_items"))
    loaded_index.assert_verified()
    loaded_index.run("pin", 1)
    assert version.deleted_items() == {item: before[item] for item in ("item1", "item3")}
    loaded_index.redis.hset(loaded_index.get_key("v1:deleted_items"), "item1", "0-0-0-9")
    assert "deleted_items" in loaded_index.run("verify", exit_code=1)
