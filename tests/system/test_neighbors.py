"""Each inserted item's nearest neighbors, in its event and in Redis."""

import json

import numpy as np

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids
from tests.neighbors import check_neighbors
from tests.subscriber import check_index

VECTORS, _ = make_blobs(400)
IDS = [*make_item_ids(300), *make_item_ids(100, "new")]


def test_neighbors_are_published_kept_restored_and_dropped(index):
    def read_stored_neighbors():
        check_neighbors(check_index(index), stored := index.read_hash("neighbours"))
        return {item: json.loads(text) for item, text in stored.items()}

    index.load(IDS[:300], VECTORS[:300])
    index.producer.send(IDS[300:], VECTORS[300:])
    index.write_and_crash()
    published = {event["item_id"]: event["neighbours"] for event in index.read_events("assigned")}
    assert read_stored_neighbors() == published
    assert {len(pairs) for pairs in published.values()} == {8}
    unit = VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True)
    for row in range(300, 400):
        neighbor_ids, similarities = zip(*published[IDS[row]], strict=True)
        exact = unit[:row] @ unit[row]
        np.testing.assert_allclose(similarities, exact[list(map(IDS.index, neighbor_ids))], atol=0.01)
        assert similarities[0] > exact.max() - 0.01

    deleted = ["new0", published["new1"][0][0]]
    index.producer.delete(deleted)
    index.write_and_crash()
    assert not any(json.dumps(item) in json.dumps(read_stored_neighbors()) for item in deleted)
    before = read_stored_neighbors()
    index.redis.delete(*index.redis.scan_iter(index.get_key("*")))
    index.run("restore")
    assert read_stored_neighbors() == before

    index.write_and_crash()
    index.run("compact", "--once", "--force")
    index.start_daemon()
    index.stream_items(["later"], VECTORS[:1])
    assert read_stored_neighbors().keys() == {*before, "later"}, "a model of version 1 may still need them"
    index.run("retire", 1)
    index.stream_items(["last"], VECTORS[1:2])
    assert read_stored_neighbors().keys() == {"later", "last"}
    index.assert_verified()


def test_neighbors_can_be_left_out(index):
    index.update_settings(writer__publish_neighbours=False)
    index.load(IDS[:300], VECTORS[:300])
    index.producer.send(IDS[300:], VECTORS[300:])
    index.write_and_crash()
    assert not index.read_hash("neighbours")
    assert [event.get("neighbours") for event in index.read_events("assigned")] == [None] * 100
