"""Topics that other programs write, on real servers."""

import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids
from tests.servers import resolve_kafka_classpath

BINARY_HEADERS = [("content-type", b"application/x-float32")]
VECTORS = make_blobs(20)[0].astype("<f4")


@pytest.fixture(scope="module")
def from_java(java):
    source = Path(__file__).with_name("JavaRecords.java")
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", resolve_kafka_classpath(), source]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return {name: bytes.fromhex(digits) for name, digits in map(str.split, lines)}


def make_row(**fields):
    return {"embedding": VECTORS[0].tolist(), **fields}


def read_dead_letter_details(index):
    return [dict(letter.headers)["detail"].decode() for letter in index.read_records("dead-letters")]


def test_ambiguous_records_are_dead_lettered_until_configured(index, from_java):
    daemon = index.start_daemon()
    index.produce_records([{"key": b"8", "value": make_row(item_id=8)}])
    own_ids = ['{"id": 6}', '"quoted"', "a\0b", "gone\n"]
    index.stream_items(own_ids, VECTORS[:4])
    ambiguous = [
        ("input.key_format to integer", from_java["long123"], make_row(item_id=123), []),
        ("input.key_format to integer", from_java["long123"], None, []),
        ("input.key_format to json", b'{"item_id":123}', make_row(item_id=123), []),
        ("input.key_format to json", b'{"item_id":123}', None, []),
        ("input.id_field", b"DE", make_row(product_id="a2"), []),
        ("input.id_field", b"DE", make_row(product_id="a3"), []),
        ("input.key_format to json", b'{"id": 6}', make_row(id=6), []),
        ("input.key_format to integer", from_java["long77"], from_java["vector"], BINARY_HEADERS),
        *(("input.byte_order to big", b"big", vector.astype(">f4").tobytes(), BINARY_HEADERS) for vector in VECTORS),
        ("input.envelope to debezium", from_java["key77"], from_java["create77"], []),
    ]
    index.produce_records([{"key": key, "value": value, "headers": headers} for _, key, value, headers in ambiguous])
    index.produce_records([{"key": b"8", "value": make_row(item_id=8, __deleted="true")}])
    index.delete_items(["gone\n"])
    assert set(index.read_sids()) == set(own_ids[:3])
    for (setting, *_), detail in zip(ambiguous, read_dead_letter_details(index), strict=True):
        assert setting in detail

    assert daemon.stop() == 0
    index.update_settings(input__key_format="integer", input__byte_order="big")
    assert index.run_json("dead-letters", "--resend")["sent"] == 3
    index.start_daemon()
    index.stream_items(["ours"], VECTORS[1:2])
    assert set(index.read_sids()) == {*own_ids[:3], "77", "ours"}
    snapshot = index.open_backends().read_index()[0]
    for item, sent in [("77", np.sin(np.arange(1, 33))), ("ours", VECTORS[1])]:
        (stored,) = snapshot.read_vectors(snapshot.items.find_rows([item]))
        assert stored @ sent == pytest.approx(np.linalg.norm(sent), rel=1e-2)


def test_a_debezium_topic_in_json(index, from_java):
    index.load(make_item_ids(5), VECTORS[:5])
    index.update_settings(
        input__envelope="debezium",
        input__key_format="json",
        input__id_field="id",
        input__vector_field="vector",
    )

    def apply_changes(*changes):
        index.produce_records(
            [{"key": from_java[f"key{n}"], "value": op and from_java[f"{op}{n}"]} for op, n in changes]
        )
        index.write_and_crash()
        return set(index.read_sids()) - set(make_item_ids(5))

    assert apply_changes(("create", 77), ("create", 123)) == {"77", "123"}
    assert apply_changes(("delete", 77)) == {"123"}
    assert apply_changes((None, 77), (None, 123)) == set()
    assert not read_dead_letter_details(index)
    assert "other consumers" in index.run("send", index.write_embeddings(["a"], VECTORS[:1]), exit_code=1)


def test_send_checks_the_index_first(index):
    index.update_settings(index__dimension=None)
    index.run("load", index.write_embeddings(make_item_ids(5), VECTORS[:5]), index__model="mini")
    good = index.write_embeddings(["a"], VECTORS[:1])
    narrow = index.write_embeddings(["a"], VECTORS[:1, :16])
    assert "have 16 values" in index.run("send", narrow, exit_code=1)
    assert "uses 'mini'" in index.run("send", good, exit_code=1, index__model="large")
    assert not index.read_records("embeddings")
    typo = f"{index.name}x"
    assert "check index.name" in index.run("send", good, exit_code=1, index__name=typo)
    assert f"sidstream.{typo}.embeddings" not in index.admin.list_topics()

    # Bound but not listening: a producer that has no way to Redis.
    closed = index.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    index.run("send", good, redis__url=f"redis://127.0.0.1:{closed.getsockname()[1]}")
    index.run("send", good, index__model="mini")
    assert len(index.read_records("embeddings")) == 2
    index.run("send", good, "--no-check", index__name=typo)
    index.run("send", good, index__name=typo)
