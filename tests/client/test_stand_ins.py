"""Fallback SIDs (`StandIn`) for items that were deleted before a version was built."""

import json

import pyarrow.parquet as pq
import pytest

from sidstream import Client, StandIn, Trie
from sidstream.errors import InvalidInput
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids


def test_lookups_exports_and_translation_give_the_same_marked_stand_ins(index):
    # Clusters of 5 items, and 4 clusters under each first code.
    old_sids = {f"item{row}": (row // 20, row // 5 % 4, row % 5) for row in range(100)}
    (sids_file := index.directory / "sids.json").write_text(json.dumps(old_sids))
    index.update_settings(index__codebook_sizes="8,4,64")
    index.load(make_item_ids(100), make_blobs(100, group_count=4)[0], "--sids", sids_file)
    # One item of a cluster, a whole cluster, and a whole first code.
    index.producer.delete([f"item{row}" for row in (5, *range(25, 30), *range(80, 100))])
    index.write_and_crash()
    index.run("compact", "--once", "--force", "--fresh")
    index.producer.delete(["item41"])
    index.write_and_crash()
    index.run("compact", "--once", "--force", "--fresh")
    new_sids = {item: tuple(sid) for item, sid in index.read_sids(3).items()}
    index.producer.delete(["item6"])
    index.write_and_crash()
    for version_id in (1, 2):
        index.run("unpin", version_id, "--all")
    index.run("retire", 1)

    client = index.open_client()
    items = ["item6", "item5", "item27", "item90"]
    expected = [new_sids["item6"], new_sids["item6"], new_sids["item20"], None]
    sids = [old_sids[item] for item in items]
    for result in (
        client.version(3).get_many(items, include_deleted=True),
        client.translate_many(sids, 1, 3, stand_ins=True),
    ):
        assert result == expected
        assert [isinstance(sid, StandIn) for sid in result] == [False, True, True, False]
    assert client.version(3).get_many(items) == client.translate_many(sids, 1, 3) == [None] * 4
    assert client.translate_many(sids, 1, 3, include_deleted=True) == [expected[0], None, None, None]
    assert client.version(3).get("never sent", include_deleted=True) is None
    assert index.run("get", "item5", "--include-deleted").endswith("\tdeleted\tstand_in\n")

    with Client(index.environment["SIDSTREAM_REDIS__URL"], index.name) as redis_only:
        assert redis_only.version(3).get("item5", include_deleted=True) is None
        with pytest.raises(InvalidInput, match="storage_url"):
            redis_only.translate(index.open_client().version(2).get("item41", True), 2, 3, stand_ins=True)

    manifest = index.run_json("export", "-o", directory := index.directory / "export", "--include-deleted")
    tokens = json.loads((directory / "index.json").read_text())
    stand_ins = pq.read_table(directory / "stand_ins.parquet").to_pydict()
    assert tokens.keys() == set(make_item_ids(80))
    assert tokens["item27"] == tokens["item20"]
    assert stand_ins["item_id"] == [f"item{row}" for row in (5, *range(25, 30), 41)]
    assert list(map(tuple, stand_ins["sid"])) == client.version(3).get_many(stand_ins["item_id"], True)
    assert (manifest["stand_in_count"], len(Trie.from_export(directory))) == (7, 72)
    index.run("export", "-o", directory)
    assert not (directory / "stand_ins.parquet").exists()
