"""The Python client, the producer and live exports, on real servers."""

import json
import shutil
import threading
from collections import Counter

import numpy as np
import pytest
from kafka import TopicPartition

from sidstream import Client, Producer, Trie
from sidstream.client.bootstrap import scan_redis_snapshot
from sidstream.errors import InvalidInput, NoSuchIndex, NoSuchVersion, RetiredVersion
from sidstream.files.export.writers import WRITERS
from sidstream.files.sid_table import read_sids
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

VECTORS, _ = make_blobs(1000, group_count=4)


def open_explicit_client(index, **arguments):
    return index.enter_context(Client(index.environment["SIDSTREAM_REDIS__URL"], index.name, **arguments))


def read_sid_table(index, version=1):
    return {item: tuple(sid) for item, sid in index.read_sids(version).items()}


def test_lookups_take_ids_and_sids_in_any_form(index):
    with pytest.raises(NoSuchIndex):
        open_explicit_client(index).active()
    index.load([str(i) for i in range(300)], VECTORS[:300])
    index.start_daemon()
    sids = [read_sid_table(index)[item] for item in ("7", "8")]
    index.delete_items([8])
    client = open_explicit_client(index)
    version = client.version(np.int64(1))
    with pytest.raises(NoSuchVersion):
        client.version(2)

    for ids in (["7", "8", "007"], np.array([7, 8, 900]), (np.int64(n) for n in (7, 8, -1))):
        assert version.get_many(ids) == [sids[0], None, None]
    assert version.get_many([]) == version.resolve_many([]) == []
    assert version.get_many(["7", "8"] * 6000) == [sids[0], None] * 6000

    rows = [*sids, (255, 255, 255, 255)]
    expected = [("live", "7"), ("deleted", "8"), ("unknown", None)]
    sid_strings = ["-".join(map(str, sid)) for sid in rows]
    scalars = [list(sid) for sid in np.array(rows)]
    for sid_batch in (
        rows,
        sid_strings,
        list(map(str, rows)),
        scalars,
        [rows[0], *sid_strings[1:]],
        [sid_strings[0], *rows[1:]],
    ):
        for repeat_count in (1, 400):
            assert version.resolve_many(sid_batch * repeat_count) == expected * repeat_count
    assert version.resolve_many(np.array(rows * 4000)) == expected * 4000
    assert version.resolve((-1, 0, 0, 0)) == ("unknown", None)
    with pytest.raises(InvalidInput, match="is a prefix: it has 3 of an SID's 4 codes"):
        version.resolve(sids[0][:3])
    assert "'6-61' is a prefix" in index.run("resolve", "6-61", exit_code=1)

    for invalid_value in ("7", [7.0], [None], ["\udcff"]):
        with pytest.raises(InvalidInput):
            version.get_many(invalid_value)
    for invalid_value in (sid_strings[0], sids[0], [7], ["seven"], np.array(rows, float), [None]):
        with pytest.raises(InvalidInput, match="SID"):
            version.resolve_many(invalid_value)


def test_producer_matches_the_default_partitioner_and_rejects_invalid_batches(index):
    index.update_settings(kafka__input_partitions=3, index__model="mini")
    index.start_daemon()
    ids = [*make_item_ids(30), "é, 名"]
    reference_records = index.produce_records([{"key": item.encode(), "value": None} for item in ids])
    with Producer(index.bootstrap_servers, index.name, model="mini") as producer:
        for invalid_ids, vectors, message in (
            (["a", "b"], VECTORS[:1], "2 ids for 1"),
            (["a", "b"], VECTORS[:2] * [[1], [np.inf]], "id 'b'"),
            (["a", "b" * 513], VECTORS[:2], "512 bytes"),
            ("ab", VECTORS[:2], "sequence of ids"),
        ):
            with pytest.raises(InvalidInput, match=message):
                producer.send(invalid_ids, vectors)
        producer.send([], [])
        producer.send(ids, VECTORS[:31].astype(">f8"))
    with Producer(index.bootstrap_servers, index.name, model="large") as producer:
        producer.send(["other model"], VECTORS[:1].tolist())
    with pytest.raises(InvalidInput, match=r"index\.dimension is 32"):
        index.producer.send(["short"], VECTORS[:1, :8])
    index.wait_until_caught_up()

    partitions = {event["item_id"]: event["source"][0] for event in index.read_events("assigned")}
    assert partitions == {item: record.partition for item, record in zip(ids, reference_records, strict=True)}
    assert set(partitions.values()) == {0, 1, 2}
    assert index.run_json("dead-letters")["counts"] == {"wrong_model": 1}


def test_a_trie_from_redis_follows_adds_deletes_and_reissues(index):
    index.update_settings(index__reissue_on_split=True, index__split_threshold=8)
    index.load(make_item_ids(100), VECTORS[:100])
    index.start_daemon()
    index.admin.delete_records({TopicPartition(index.get_topic("remaps"), 0): -1})
    with open_explicit_client(index, bootstrap_servers=index.bootstrap_servers).subscribe(1) as replica:
        trie = replica.trie()
        mirrored_items = dict(replica.items)
        assert mirrored_items == read_sid_table(index)
        index.stream_items(make_item_ids(300, "new"), VECTORS[100:400])
        index.delete_items(make_item_ids(50))
        assert index.read_events("moved")
        while replica.seq < int(index.redis.get(index.get_key("seq"))):
            mirrored_items.update(replica.poll(0.1))
        expected = read_sid_table(index)
        assert {item: sid for item, sid in mirrored_items.items() if sid} == replica.items == expected
        assert {item: trie.item(sid) for item, sid in expected.items()} == {item: item for item in expected}
        assert len(trie) == 350
        assert set(np.flatnonzero(trie.allowed([[]])[0])) == {sid[0] for sid in expected.values()}
        with pytest.raises(InvalidInput, match="no checkpoint"):
            replica.save()


def test_export_during_writes_is_a_consistent_snapshot_and_loads_into_another_index(index):
    index.update_settings(index__model="mini", index__codebook_sizes="64,64,64")
    index.load(make_item_ids(200), VECTORS[:200])
    index.start_daemon()
    stop = threading.Event()

    def produce_events():
        for i in range(200, len(VECTORS)):
            index.producer.send([f"item{i}"], VECTORS[i : i + 1])
            index.producer.delete([f"item{i - 150}"])
            if stop.wait(0.005):
                return

    (writer := threading.Thread(target=produce_events)).start()
    try:
        wait_until(lambda: "item210" in index.read_sids())
        manifest = index.run_json("export", "-o", directory := index.directory / "export", "--pin", "ranker")
    finally:
        stop.set()
        writer.join()
    index.wait_until_caught_up()
    assert (manifest["model"], manifest["pin"], manifest["index"]) == ("mini", "ranker", index.name)

    live_counts = Counter(make_item_ids(200))
    for event in index.read_events("assigned", "deleted"):
        if event["seq"] <= manifest["seq"]:
            live_counts[event["item_id"]] += 1 if event["type"] == "assigned" else -1
    exported = read_sids(directory)
    sids_by_id = dict(zip(exported.item_ids, exported.sids.tolist(), strict=True))
    assert sids_by_id.keys() == (+live_counts).keys()
    assert all(sids_by_id.get(item, sid) == sid for item, sid in index.read_sids().items())
    static_ids = json.loads((directory / "static_ids.json").read_text())
    assert dict(zip(static_ids, np.load(directory / "static_sids.npy").tolist(), strict=True)) == sids_by_id
    for name in ("sids.jsonl", "sids.csv", "index.json"):
        other = read_sids(directory / name)
        assert dict(zip(other.item_ids, other.sids.tolist(), strict=True)) == sids_by_id
    assert len(Trie.from_export(directory)) == manifest["count"] == len(sids_by_id)

    file = index.write_embeddings(exported.item_ids, VECTORS[exported.rows])
    csv_path = shutil.copy(directory / "sids.csv", index.directory)
    for i, source in enumerate([directory, csv_path]):
        # The export directory states its codebook sizes.
        sizes = "64,64,64" if source == csv_path else None
        index.update_settings(index__name=f"{index.name}-{i}", index__codebook_sizes=sizes)
        index.run("load", file, "--sids", source)
        assert index.open_client().active().get_many(exported.item_ids) == list(map(tuple, sids_by_id.values()))
        assert index.open_client().codebook_sizes == (64, 64, 64)


def test_each_export_has_its_own_pin(index, monkeypatch):
    def get_pins():
        return set(index.run_json("versions")["versions"][0]["pins"])

    def fail_to_write(*_):
        raise InvalidInput("no space left")

    index.load(make_item_ids(50), VECTORS[:50])
    arguments = ("export", "-o", index.directory / "export", "--format", "parquet")
    first_pin, second_pin = (index.run_json(*arguments)["pin"] for _ in range(2))
    index.run("unpin", 1, "--name", first_pin)
    assert get_pins() == {second_pin}

    assert index.run_json(*arguments, "--no-pin")["pin"] is None
    assert "not both" in index.run(*arguments, "--no-pin", "--pin", "model", exit_code=2)
    monkeypatch.setitem(WRITERS, "parquet", fail_to_write)
    assert "no space left" in index.run(*arguments, exit_code=1)
    assert get_pins() == {second_pin}


def test_a_retired_version_translates_from_storage_and_is_not_exported(index):
    (sids_path := index.directory / "sids.csv").write_text(
        "id,sid\n" + "".join(f"item{n},{n}-9-9-9\n" for n in range(200))
    )
    index.load(make_item_ids(200), VECTORS[:200], "--sids", sids_path)
    index.run("compact", "--once", "--fresh")
    index.run("unpin", 1, "--all")
    old = (3, 9, 9, 9)
    new = read_sid_table(index, 2)["item3"]
    assert old != new
    retired_version = open_explicit_client(index).version(1)
    index.run("retire", 1)
    for lookup in (
        lambda: retired_version.resolve_many([old] * 2000),
        lambda: index.open_client().subscribe(1),
        lambda: scan_redis_snapshot(index.open_backends().store, 1),
    ):
        with pytest.raises(RetiredVersion):
            lookup()
    with pytest.raises(InvalidInput, match="storage_url"):
        open_explicit_client(index).translate(old, 1, 2)
    assert open_explicit_client(index, storage_url=index.directory / "storage").translate(old, 1, 2) == new
    assert "version 1 is retired" in index.run("export", "-o", index.directory / "out", "--version", 1, exit_code=1)
