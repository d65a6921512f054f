"""`export --where` and `export --follow`, on real servers."""

import json
from collections import defaultdict

from sidstream.admin.export import ExportFollower
from sidstream.files.export.options import ExportOptions
from sidstream.files.export.series import ExportSeries
from sidstream.files.sid_table import read_sids
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids, wait_until

VECTORS, _ = make_blobs(61, group_count=4)
ITEM_IDS = make_item_ids(60)
WHERE = '{"price": {"$lt": 20}}'


def load_priced_items(index):
    """Load 60 items, each with its index as the price."""
    index.update_settings(index__attributes="price=number")
    index.load(ITEM_IDS, VECTORS[:60])
    index.producer.update(ITEM_IDS, attributes={"price": range(60)})
    index.write_and_crash()


def read_flashrec(directory):
    return {key: set(item_ids) for key, item_ids in json.loads((directory / "flashrec.json").read_bytes()).items()}


def build_expected_catalog(index, item_ids):
    catalog = defaultdict(set)
    for item_id, sid in zip(item_ids, index.open_client().version(1).get_many(item_ids), strict=True):
        catalog[",".join(map(str, sid[:3]))].add(item_id)
    return catalog


def test_follow_republishes_as_items_and_attributes_change(index):
    load_priced_items(index)
    arguments = ("export", "--version", 1, "--format", "flashrec", "--where", WHERE)
    output_directory = index.directory / "catalog"
    current = output_directory / "current"
    follower = index.start(*arguments, "--follow", "--interval", 0.1, "-o", output_directory)
    wait_until(lambda: current.exists() or follower.process.poll() is not None)
    assert read_flashrec(current) == build_expected_catalog(index, ITEM_IDS[:20]), follower.log

    # An empty catalog is not published, and the follower survives it.
    index.producer.update(ITEM_IDS[:20], attributes={"price": [99] * 20})
    index.write_and_crash()
    wait_until(lambda: "no item" in follower.log)
    assert read_flashrec(current)

    index.producer.send(["new"], VECTORS[60:], attributes={"price": [1]})
    index.producer.update(["item3", "item4", "item50"], attributes={"price": [3, 4, 5]})
    index.producer.delete(["item4"])
    index.write_and_crash()
    expected = build_expected_catalog(index, ["new", "item3", "item50"])
    wait_until(lambda: read_flashrec(current) == expected)
    assert follower.stop() == 0, follower.log
    assert sorted(read_sids(current).item_ids) == ["item3", "item50", "new"]

    index.run(*arguments, "--no-pin", "-o", index.directory / "once")
    assert read_flashrec(index.directory / "once") == expected
    table = read_sids(index.directory / "once")
    prices = dict(zip(table.item_ids, table.attributes["price"].to_pylist(), strict=True))
    assert prices == {"item3": 3, "item50": 5, "new": 1}

    manifest = json.loads((current / "manifest.json").read_bytes())
    (current / "manifest.json").write_text(json.dumps(manifest | {"version": 2}))
    assert "exports of version 2" in index.run(*arguments, "--follow", "-o", output_directory, exit_code=1)


def test_a_change_that_leaves_the_catalog_equal_is_not_published(index):
    load_priced_items(index)
    replica = index.enter_context(index.open_client().subscribe(1))
    series = index.enter_context(ExportSeries(index.directory / "catalog", 2))
    spec = index.open_backends().store.get_header().spec
    follower = ExportFollower(replica, spec, series, ["flashrec"], ExportOptions(), [json.loads(WHERE)])
    assert follower.publish_changes()
    for price, is_published in ((8, False), (80, True)):
        index.producer.update(["item7"], attributes={"price": [price]})
        index.write_and_crash()
        assert follower.publish_changes() == is_published
