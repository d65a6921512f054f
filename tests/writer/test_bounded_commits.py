"""No input makes one commit of the stream arbitrarily large."""

import json

import numpy as np
import pytest

from sidstream.storage.lease import Lease
from sidstream.storage.redis_store import pack_commands
from sidstream.writer.stream import batch_limit
from sidstream.writer.stream.edges import PublishedEdges
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until
from tests.neighbors import check_neighbors
from tests.subscriber import check_index


@pytest.fixture
def commits(monkeypatch):
    """The commands of each commit that this process makes."""
    recorded = []
    commit = Lease.commit

    def record_commit(lease, commands, log_entry=None):
        recorded.append(commands)
        commit(lease, commands, log_entry)

    monkeypatch.setattr(Lease, "commit", record_commit)
    return recorded


def count_fields(commands, key):
    """Return how many fields of hash `key` the commands set or delete."""
    return sum(
        len(command.arguments) // (2 if command.name == "HSET" else 1) for command in commands if command.key == key
    )


@pytest.mark.parametrize("reinsert", [False, True])
def test_the_delete_of_a_hub_is_spread_over_commits_and_survives_a_crash(index, commits, monkeypatch, reinsert):
    # A writer in this process then rewrites entries only together with a batch, so it crashes with some left.
    monkeypatch.setattr(PublishedEdges, "has_pending_writes", lambda *_: False)
    index.update_settings(writer__batch_size=50)
    vectors = make_blobs(41)[0]
    index.load(["hub", *make_item_ids(40)], vectors)
    # Random offsets are nearly orthogonal, so most items are nearer to the hub than to each other.
    offsets = np.random.default_rng(0).standard_normal((600, vectors.shape[1]))
    index.producer.send(make_item_ids(600, "new"), vectors[0] + 0.03 * np.linalg.norm(vectors[0]) * offsets)
    index.write_and_crash()

    def count_hub_edges():
        entries = index.read_hash("neighbours")
        return sum('"hub"' in text for text in entries.values())

    assert count_hub_edges() > 500
    commits.clear()
    index.producer.delete(["hub"])
    index.write_and_crash()
    assert "hub" not in index.read_hash("v1:items")
    if reinsert:
        index.producer.send(["hub"], vectors[1:2])
        index.write_and_crash()
    assert max(count_fields(commands, index.get_key("neighbours")) for commands in commits) <= 51
    assert count_hub_edges() > 0, "the crash came before the last rewrite"

    index.start_daemon()
    wait_until(lambda: count_hub_edges() == 0)
    index.wait_until_caught_up()
    check_neighbors(check_index(index), index.read_hash("neighbours"))
    index.assert_verified()


@pytest.mark.parametrize("long_ids", ["streamed", "loaded"])
def test_long_ids_make_batches_smaller(index, commits, long_ids):
    vectors = make_blobs(4000)[0]
    long_prefix = "x" * 500
    index.load(make_item_ids(1500, long_prefix if long_ids == "loaded" else "old"), vectors[:1500])
    new_ids = make_item_ids(2500, long_prefix + "n" if long_ids == "streamed" else "new")
    index.producer.send(new_ids, vectors[1500:])
    commits.clear()
    index.write_and_crash()
    assert max(len(pack_commands(commands, [])) for commands in commits) < 4 << 20
    assert index.read_hash("v1:items").keys() >= set(new_ids)


def test_a_batch_that_splits_many_full_clusters_is_committed_in_parts(index, commits, monkeypatch):
    monkeypatch.setattr(batch_limit, "_MAX_ASSIGNMENTS", 100)
    centroids = np.random.default_rng(0).standard_normal((60, 32))
    sids = [[cluster, 0, 0, member] for cluster in range(60) for member in range(32)]
    sid_file = index.directory / "sids.json"
    sid_file.write_text(json.dumps(dict(zip(make_item_ids(len(sids)), sids, strict=True))))
    index.load(make_item_ids(len(sids)), centroids.repeat(32, axis=0), "--sids", sid_file)
    index.producer.send(make_item_ids(60, "new"), centroids)
    commits.clear()
    index.write_and_crash()
    assert len(index.read_events("split")) == 60
    assert max(count_fields(commands, index.get_key("v1:items")) for commands in commits) <= 300
    assert sorted(event["item_id"] for event in index.read_events("assigned")) == sorted(make_item_ids(60, "new"))
    check_index(index)
    index.assert_verified()


def test_small_updates_of_large_attribute_sets_make_batches_smaller(index, commits):
    """Each event and each Redis write has the item's whole set, whatever the size of the input record."""
    item_ids = make_item_ids(400)
    index.load(item_ids, make_blobs(400)[0])
    large_values = {f"tags{number}": ["x" * 200] * 10 for number in range(10)}
    index.update_settings(index__attributes=json.dumps(dict.fromkeys(large_values, "keywords") | {"price": "number"}))
    for attributes in (large_values, {"price": 1}):
        value = {"op": "update", "attributes": attributes}
        index.produce_records({"key": item_id.encode(), "value": value} for item_id in item_ids)
        commits.clear()
        index.write_and_crash()
        assert max(len(pack_commands(commands, [])) for commands in commits) < 2 << 20
    assert len(index.read_events("attributes")) == 800
    check_index(index)
