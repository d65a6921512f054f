"""Attributes through `load`, `send`, `sync` and `export`, on real servers."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq

from sidstream import Trie
from tests.catalogs import make_blobs
from tests.deployment import Deployment, make_item_ids

VECTORS, _ = make_blobs(101, group_count=4)
ITEM_IDS = make_item_ids(101)


def write_dump(path, prices):
    count = len(prices)
    columns = {"item_id": ITEM_IDS[:count], "embedding": VECTORS[:count].tolist(), "price": prices}
    pq.write_table(pa.table(columns), path)
    return path


def read_attributes(index):
    return {item_id: json.loads(text) for item_id, text in index.read_hash("attributes").items()}


def test_attributes_from_files_reach_a_replica_an_export_and_another_index(index, servers, tmp_path):
    index.update_settings(index__attributes="price=number,in_stock=bool")
    prices = [None, *range(1, 100)]
    index.run("load", write_dump(tmp_path / "items.parquet", prices))
    expected = {item_id: {"price": row} for row, item_id in enumerate(ITEM_IDS[:100]) if row}
    assert read_attributes(index) == expected

    # The later commands take the schema from the index.
    index.update_settings(index__attributes=None)
    (updates := tmp_path / "updates.csv").write_text(
        "item_id,in_stock,price\nitem1,TRUE,500\nitem2,no,\nunknown,no,1\n"
    )
    assert "no vectors" in index.run("send", updates, exit_code=1)
    index.run("send", updates, "--update-only")
    as_of = datetime.now(UTC).isoformat()
    index.producer.update(["item3"], attributes={"price": [333]})

    # The dump undoes the unapplied prices of the first two items, loses to the third's, and changes the fourth's.
    prices[4] = None
    dump = write_dump(tmp_path / "dump.parquet", [*prices, 100])
    counts = index.run_json("sync", dump, "--as-of", as_of)
    assert [counts[name] for name in ("added", "attributes_changed", "newer", "unchanged")] == [1, 3, 1, 96]
    index.write_and_crash()
    expected |= {"item1": {"price": 1, "in_stock": True}, "item2": {"price": 2, "in_stock": False}}
    expected |= {"item3": {"price": 333}, "item100": {"price": 100}}
    del expected["item4"]
    assert read_attributes(index) == expected
    assert index.run_json("sync", dump, "--as-of", as_of)["attributes_changed"] == 0
    with index.open_client().subscribe(1) as replica:
        assert replica.get_attributes("item1") == expected["item1"]

    manifest = index.run_json("export", "-o", tmp_path / "export", "--no-pin")
    assert manifest["attribute_schema"] == {"price": "number", "in_stock": "bool"}
    trie = Trie.from_export(tmp_path / "export")
    assert set(trie.filtered(1, where={"price": {"$gte": 100}}).items_under((), 0)) == {"item3", "item100"}
    with Deployment(servers.environment, tmp_path) as other:
        other.load(ITEM_IDS[::-1], VECTORS[::-1], "--sids", tmp_path / "export")
        assert read_attributes(other) == expected
        other.assert_verified()
