"""`sidstream explain`, on real servers."""

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids


def test_explain_returns_sids_neighbors_and_siblings(index):
    vectors, _ = make_blobs(101, group_count=4)
    index.load(make_item_ids(100), vectors[:100])
    index.producer.send(["new\x1b"], vectors[:1] + 0.01 * vectors[100:])
    index.producer.delete(["item50"])
    index.write_and_crash()
    index.run("compact", "--once", "--force")
    old = index.read_sids(1)
    new = index.read_sids(2)

    result = index.run_json("explain", "new\x1b", "--version", "1")
    assert (result["present"], result["sids"]) == (True, {"1": old["new\x1b"], "2": new["new\x1b"]})
    assert result["neighbours"][0] == {"item_id": "item0", "sid": old["item0"], "similarity": 1}
    siblings = {item: sid for item, sid in old.items() if sid[:-1] == old["item0"][:-1] and item != "new\x1b"}
    assert {sibling["item_id"]: sibling["sid"] for sibling in result["mates"]} == siblings

    deleted_result = index.run_json("explain", "item50")
    assert (
        deleted_result["present"],
        deleted_result["version"],
        deleted_result["sids"]["2"],
        deleted_result["mates"],
    ) == (False, 2, None, [])
    assert deleted_result["sids"]["1"]

    text = index.run("explain", "new\x1b")
    assert text.startswith("new\\x1b is present.")
    assert "-".join(map(str, new["item0"])) in text
    assert "no live version has an item 'nobody'" in index.run("explain", "nobody", exit_code=1)
