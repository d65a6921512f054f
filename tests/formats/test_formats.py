"""Every release opens the stored index of format 1, and rejects an unknown format."""

import json

import numpy as np
import pytest

from sidstream.errors import NeedsOperator
from sidstream.serde.records import STORAGE_FORMAT, Message
from tests.deployment import make_item_ids
from tests.formats.stored import FIXTURE_DIRECTORY, StoredIndex
from tests.subscriber import check_index

_FORMAT_ERROR = f"has format {STORAGE_FORMAT + 1}, but this sidstream reads up to {STORAGE_FORMAT}; upgrade it"


@pytest.fixture
def index(servers, tmp_path):
    with StoredIndex(servers.environment, tmp_path) as stored:
        stored.load_fixture(FIXTURE_DIRECTORY / "format-1")
        stored.update_settings(index__codebook_sizes="4,8,8")
        yield stored


def assert_has_the_vectors_sent(index):
    events = [json.loads(r.value) for r in index.read_records("embeddings") if (r.value or b"").startswith(b"{")]
    sent = {event["item_id"]: event["embedding"] for event in events}
    snapshot = index.open_backends().read_index()[0]
    vectors = np.array(list(sent.values()))
    stored = snapshot.read_vectors(snapshot.items.find_rows(list(sent)))
    np.testing.assert_allclose(stored, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), atol=2e-3)


def test_format_1_opens_intact_and_accepts_writes(index):
    before = {version_id: index.read_sids(version_id) for version_id in (1, 3)}
    assert len(before[1]) == len(before[3]) == 35
    index.assert_verified()
    versions = [(v["version"], v["state"], list(v["pins"])) for v in index.run_json("status")["versions"]]
    assert versions == [(1, "live", ["ranker"]), (2, "retired", []), (3, "active", [])]
    assert "unpublished0" not in {event["item_id"] for event in index.read_events("assigned")}

    index.producer.send([*make_item_ids(5, "new"), "item4"], np.random.default_rng(1).standard_normal((6, 4)))
    index.write_and_crash()
    assert_has_the_vectors_sent(index)
    index.run("pin", 3)
    index.run("compact", "--once", "--force")
    view = check_index(index, threshold=4)
    assert (view.live_versions, len(view.live_items)) == ([1, 3, 4], 41)
    assert all(before[version_id].items() < index.read_sids(version_id).items() for version_id in before)
    assert {record.key for record in index.read_records("dead-letters")} == {b"bad0", b"bad1"}
    index.assert_verified()


def test_format_1_is_restored_from_its_storage_and_topics(index):
    published = {item: sid for item, sid in index.read_sids(3).items() if not item.startswith("unpublished")}
    index.delete_redis_keys()
    index.run("restore")
    assert index.read_sids(3) == published
    index.write_and_crash()
    assert len(check_index(index, threshold=4).live_items) == 35
    assert_has_the_vectors_sent(index)
    index.assert_verified()


def bump_format(text):
    assert '"format":1' in text
    return text.replace('"format":1', f'"format":{STORAGE_FORMAT + 1}').replace('"dimension"', '"renamed"')


def test_a_newer_format_in_redis_is_rejected(index):
    state = index.get_key("state")
    index.redis.hset(state, "spec", bump_format(index.redis.hget(state, "spec")))
    for command in (["status"], ["pin", 1], ["restore"]):
        assert f"in Redis {_FORMAT_ERROR}" in index.run(*command, exit_code=1)


def test_a_newer_format_in_storage_is_rejected(index):
    manifest = max((index.storage_directory / "manifests").iterdir())
    manifest.write_text(bump_format(manifest.read_text()))
    for command in (["verify"], ["pin", 1], ["restore"]):
        assert f"{manifest} {_FORMAT_ERROR}" in index.run(*command, exit_code=1)


def test_a_newer_format_of_events_is_rejected(index):
    headers = dict(index.read_records("sids")[-1].headers) | {"format": b"%d" % (STORAGE_FORMAT + 1)}
    index.open_backends().broker.append(index.get_topic("sids"), 0, [Message(None, b"\x00", list(headers.items()))])
    for command in (["verify"], ["pin", 1], ["restore"]):
        assert f"of the SID topic {_FORMAT_ERROR}" in index.run(*command, exit_code=1)
    with pytest.raises(NeedsOperator, match=_FORMAT_ERROR):
        index.open_client().subscribe(3)
