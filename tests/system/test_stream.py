"""The daemon on real Kafka and real Redis, seen through plain clients."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
from kafka.admin import ConfigResource

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until
from tests.subscriber import check_index

BINARY_HEADERS = [("content-type", b"application/x-float32")]


def make_event(item_id, vector, **fields):
    return {
        "key": str(item_id).encode(),
        "value": {"item_id": item_id, "embedding": list(map(float, vector)), **fields},
    }


def test_a_loaded_catalog_takes_a_stream(index):
    vectors, groups = make_blobs(3000, group_count=12)
    index.update_settings(index__split_threshold=8, kafka__input_partitions=3)
    index.load(make_item_ids(1000), vectors[:1000])
    loaded = index.read_sids()
    daemon = index.start_daemon()
    index.run("send", index.write_embeddings(make_item_ids(2000, "new"), vectors[1000:]))
    index.wait_until_caught_up()

    view = check_index(index, threshold=8)
    sids = index.read_sids()
    assert len(sids) == 3000
    assert all(sids[item] == sid for item, sid in loaded.items())
    assert any(event["type"] == "split" for event in view.events)
    group_by_item = dict(zip(make_item_ids(1000) + make_item_ids(2000, "new"), groups, strict=True))
    groups_by_prefix = {}
    for item, sid in sids.items():
        groups_by_prefix.setdefault(tuple(sid[:-1]), set()).add(group_by_item[item])
    assert np.mean([len(prefix_groups) == 1 for prefix_groups in groups_by_prefix.values()]) > 0.98
    index.assert_verified()
    assert daemon.get_metric("sidstream_events_total", outcome="assigned") == 2000

    assert daemon.stop() == 0
    assert index.redis.hlen(index.get_key("log")) == 0
    assert not index.redis.exists(index.get_key("lease"))
    committed = index.admin.list_group_offsets(f"sidstream.{index.name}")[f"sidstream.{index.name}"]
    assert sum(committed_offset.offset for committed_offset in committed.values()) == 2000


def test_an_empty_index_grows_and_survives_restarts(index):
    vectors, _ = make_blobs(1500)
    index.update_settings(writer__lease_seconds=3)
    daemon = index.start_daemon()
    assert index.redis.get(index.get_key("active")) == "1"
    index.stream_items(make_item_ids(500, "a"), vectors[:500])
    assert daemon.stop() == 0
    daemon = index.start_daemon(index__dimension=None)
    index.stream_items(make_item_ids(500, "b"), vectors[500:1000])
    daemon.kill()
    index.start_daemon()
    index.stream_items(make_item_ids(500, "c"), vectors[1000:])

    view = check_index(index)
    assert len(view.live_items) == 1500
    assert len(index.read_events("assigned")) == 1500
    headers = dict(index.read_records("sids")[-1].headers)
    assert headers["format"] == b"1"
    assert headers["uuid"].decode() == index.run_json("status")["uuid"]
    index.assert_verified()


def test_every_input_form_and_id(index):
    vectors, _ = make_blobs(12)
    index.start_daemon(index__model="mini")
    raw = [vector.astype("<f4").tobytes() for vector in vectors]
    unusual_ids = ["10", "2", "007", "商品", 'a,"b"', "x y\n{z}"]
    index.produce_records(
        [
            *(make_event(item_id, vector) for item_id, vector in zip(unusual_ids, vectors, strict=False)),
            make_event(7, vectors[6], model="mini"),
            {"value": {"item_id": "base64", "embedding": base64.b64encode(raw[7]).decode()}},
            {"key": b"binary", "value": raw[8], "headers": [*BINARY_HEADERS, ("model", b"mini")]},
            make_event("by op", vectors[9]),
            make_event("by null", vectors[10]),
        ]
    )
    index.wait_until_caught_up()
    index.produce_records([{"value": {"item_id": "by op", "op": "delete"}}, {"key": b"by null", "value": None}])
    index.wait_until_caught_up()

    assert set(index.read_sids()) == {*unusual_ids, "7", "base64", "binary"}
    assert [event["item_id"] for event in index.read_events("deleted")] == ["by op", "by null"]
    assert not index.read_records("dead-letters")
    check_index(index)


def test_invalid_events_are_dead_lettered_without_stopping_the_stream(index):
    vectors, _ = make_blobs(2)
    index.update_settings(index__model="mini")
    daemon = index.start_daemon()
    bad = [
        make_event("nan", [float("nan")] * 32),
        make_event("infinite", [float("inf")] * 32),
        make_event("zero", [0] * 32),
        make_event("short", [1, 2, 3]),
        {"key": b"text", "value": b"not json"},
        make_event("other", vectors[0], model="large"),
        {"key": b"huge", "value": b"x" * 1_000_000},
    ]
    index.produce_records([make_event("first", vectors[0]), *bad, make_event("last", vectors[1])])
    index.wait_until_caught_up()

    assert set(index.read_sids()) == {"first", "last"}
    dead_letters = index.read_records("dead-letters")
    metadata = [{name: value.decode() for name, value in dead_letter.headers} for dead_letter in dead_letters]
    reasons = ["nan_value", "infinite_value", "zero_vector", "wrong_dimension", "invalid_json", "wrong_model"]
    assert [headers["reason"] for headers in metadata] == [*reasons, "invalid_json"]
    assert [(headers["topic"], headers["partition"], headers["offset"]) for headers in metadata] == [
        (index.get_topic("embeddings"), "0", str(offset)) for offset in range(1, 8)
    ]
    assert (dead_letters[4].key, dead_letters[4].value) == (b"text", b"not json")
    assert ["truncated" in headers for headers in metadata] == [False] * 6 + [True]
    assert daemon.get_metric("sidstream_dead_letters_total", reason="invalid_json") == 2
    configs = index.admin.describe_configs([ConfigResource("TOPIC", index.get_topic("dead-letters"))])
    assert configs["topic"][index.get_topic("dead-letters")]["retention.ms"]["value"] == "2592000000"

    listed = index.run_json("dead-letters")
    assert listed["counts"] == {**dict.fromkeys(reasons, 1), "invalid_json": 2}
    assert "model is 'large'" in index.run("dead-letters", "--reason", "wrong_model")


def test_updates_duplicates_deletes_and_reinserts(index):
    vectors, _ = make_blobs(20)
    index.start_daemon()
    index.stream_items(make_item_ids(10), vectors[:10])
    first = index.read_sids()
    seq = index.redis.get(index.get_key("seq"))

    index.stream_items(make_item_ids(10), vectors[:10])
    index.stream_items(make_item_ids(10), vectors[10:])
    index.delete_items(["never seen"])
    assert (index.read_sids(), index.redis.get(index.get_key("seq"))) == (first, seq)

    index.delete_items(["item3"])
    deleted, live = ("-".join(map(str, first[item])) for item in ("item3", "item4"))
    resolutions = index.run_json("resolve", live, deleted, "255-255-255-255", exit_code=1)["sids"]
    assert [(a["status"], a["item_id"]) for a in resolutions] == [
        ("live", "item4"),
        ("deleted", "item3"),
        ("unknown", None),
    ]
    printed = index.run("get", "item4", "item3", exit_code=1)
    assert printed == f"Version 1 (the active one):\nitem4\t{live}\nitem3\tnot found\n"

    index.stream_items(["item3"], vectors[19:])
    assert index.read_sids() == first
    assert index.open_client().active().resolve(deleted) == ("live", "item3")
    check_index(index)
    index.assert_verified()


def test_across_partitions_the_newer_timestamp_wins(index):
    vectors, _ = make_blobs(2)
    index.start_daemon(kafka__input_partitions=2)
    index.produce_records([{"key": b"late add", "value": None, "partition": 0, "timestamp_ms": 2000}])
    index.produce_records([make_event("late delete", vectors[0]) | {"partition": 0, "timestamp_ms": 2000}])
    index.wait_until_caught_up()
    index.produce_records([make_event("late add", vectors[1]) | {"partition": 1, "timestamp_ms": 1000}])
    index.produce_records([{"key": b"late delete", "value": None, "partition": 1, "timestamp_ms": 1000}])
    index.wait_until_caught_up()
    assert set(index.read_sids()) == {"late delete"}


def test_reissue_moves_the_second_half_except_in_a_pinned_version(index):
    vectors, _ = make_blobs(400, group_count=2)
    index.start_daemon(index__reissue_on_split=True, index__split_threshold=10)
    index.stream_items(make_item_ids(200), vectors[:200])
    moves = index.read_events("moved")
    version = index.open_client().active()
    assert moves
    assert [resolution.item_id for resolution in version.resolve_many(move["from"] for move in moves)] == [
        m["item_id"] for m in moves
    ]

    index.delete_items([moves[0]["item_id"]])
    assert version.resolve(moves[0]["from"]).status == "deleted"
    index.run("pin", 1)
    pinned = index.read_sids()
    index.stream_items(make_item_ids(200, "later"), vectors[200:])
    assert index.read_events("moved") == moves
    assert all(index.read_sids()[item] == sid for item, sid in list(pinned.items())[:20])
    check_index(index, threshold=10, reissue=True)
    index.assert_verified()


def test_a_lower_threshold_splits_clusters_at_start(index):
    vectors, _ = make_blobs(300, group_count=2)
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(300), vectors)
    before = index.read_sids()
    daemon.stop()
    index.start_daemon(index__split_threshold=5)
    wait_until(lambda: max(map(int, index.read_hash("v1:clusters").values())) <= 5)
    index.wait_until_caught_up()
    assert index.read_sids() == before
    index.assert_verified()


def test_a_full_version_stops_the_stream_until_it_is_retired(index):
    vectors, _ = make_blobs(20)
    index.update_settings(index__codebook_sizes="2,2,4")
    daemon = index.start_daemon()
    index.stream_items(make_item_ids(12), vectors[:12])
    index.delete_items(make_item_ids(8))
    index.producer.send(make_item_ids(8, "more"), vectors[12:])

    assert "retire" in daemon.wait_for_stall("version 1 has issued all 16")
    assert len(index.read_sids()) == 8
    assert not index.read_records("dead-letters")
    assert index.run_json("compact", "--once", "--force")["version"] == 2
    index.run("retire", 1)
    index.wait_until_caught_up()
    assert len(index.read_sids(2)) == 12
    daemon.wait_until_ready()
    check_index(index)


@pytest.mark.parametrize(
    ("damage", "expected_text"),
    [
        (("HSET", "v1:items", "item5", "1-2-3-4"), "item5"),
        (("HDEL", "v1:items", "item6"), "item6"),
        (("HSET", "v1:sids", "9-9-9-9", "ghost"), "ghost"),
        (("HSET", "v1:clusters", "9-9-9", "1"), "9-9-9"),
        (("HSET", "versions", "1", "retired"), "retired"),
        (("SET", "active", "7"), "active"),
        (("SET", "v1:sids", "text"), "not a hash"),
    ],
)
def test_verify_fails_on_a_damaged_key(index, damage, expected_text):
    index.load(make_item_ids(50), make_blobs(50)[0])
    index.assert_verified()
    index.redis.execute_command(damage[0], index.get_key(damage[1]), *damage[2:])
    assert expected_text in index.run("verify", exit_code=1)
    index.run("restore")
    index.assert_verified()


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"index__codebook_sizes": "8,8,8,8"}, "index.codebook_sizes is (8, 8, 8, 8)"),
        ({"index__dimension": 64}, "index.dimension is 64"),
        ({"index__model": "other"}, "index.model"),
        ({"index__reissue_on_split": "true"}, "index.reissue_on_split"),
        ({"index__name": "absent", "index__dimension": None}, "SIDSTREAM_INDEX__DIMENSION"),
        ({"index__treshold": 3}, "unknown setting index.treshold"),
        ({"storage__url": None}, "SIDSTREAM_STORAGE__URL"),
        ({"storage__url": "elsewhere"}, "holds no index"),
        ({"redis__url": "redis://user:hunter2@127.0.0.1:1/0"}, "cannot use Redis at 127.0.0.1:1"),
        (
            {"kafka__bootstrap_servers": "127.0.0.1:1", "kafka__timeout_seconds": 1},
            "cannot use Kafka at 127.0.0.1:1",
        ),
    ],
)
def test_a_wrong_setting_is_one_line(index, settings, expected_text):
    index.load(make_item_ids(5), make_blobs(5)[0])
    environment = index.build_process_environment(metrics__port=0, **settings)
    command = [sys.executable, "-m", "sidstream", "run"]
    result = subprocess.run(command, env=environment, cwd=index.directory, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    # Errors found during recovery follow the startup log line.
    (line,) = (line for line in result.stderr.splitlines() if "starting; compiling kernels" not in line)
    assert expected_text in line
    assert "hunter2" not in result.stderr


def test_status_and_json_logs(index):
    index.load(make_item_ids(40), make_blobs(40)[0])
    index.producer.send(["late"], make_blobs(1)[0])
    status = index.run_json("status")
    assert (status["items"], status["lag"], status["problems"]) == (
        40,
        1,
        ["no leader: no writer is running, or its lease expired"],
    )
    daemon = index.start_daemon(log__format="json")
    index.wait_until_caught_up()
    assert index.run("status").startswith(f"Index {index.name}: OK")
    assert daemon.http_get("/healthz")[0] == 200
    daemon.stop()
    events = [json.loads(line)["event"].partition(";")[0] for line in daemon.log.splitlines()]
    assert events == ["starting", "acquired leadership", "released leadership", "shutdown complete"]


_PRINT_ON_FINALIZE = """
import weakref
from sidstream.cli import main
from sidstream.core.index.catalog import Catalog

def init_with_finalizer(catalog, *arguments, start=Catalog.__init__, **options):
    weakref.finalize(catalog, print, "catalog freed", flush=True)
    start(catalog, *arguments, **options)

Catalog.__init__ = init_with_finalizer
main()
"""


def test_a_writer_that_loses_the_lease_frees_its_catalog(index):
    daemon = index.start("run", program=("-c", _PRINT_ON_FINALIZE)).wait_until_ready("writer")
    lease = index.get_key("lease")
    index.redis.pipeline().hset(lease, "token", "another writer's").persist(lease).execute()
    daemon.wait_until_ready("standby")
    wait_until(lambda: "running as standby" in daemon.log)
    assert "catalog freed" in daemon.log.partition("lost leadership")[2]
