"""A replica's rankers, on real servers."""

from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

VECTORS, _ = make_blobs(300, group_count=4)
COPIES = VECTORS[:100] + 0.01 * VECTORS[200:]


def catch_up(index, replica):
    while replica.seq < int(index.redis.get(index.get_key("seq"))):
        replica.poll(0.1)


def rank_each_item(ranker):
    return [ranker.rank([item], [(item, 0)], exclude=[item]) for item in make_item_ids(200)]


def test_rankers_made_before_during_and_after_a_stream_agree(index, tmp_path):
    index.update_settings(index__reissue_on_split=True, index__split_threshold=8)
    index.load(make_item_ids(200), VECTORS[:200])
    index.start_daemon()
    index.run("export", "-o", export := tmp_path / "export")
    index.run("unpin", 1, "--all")
    with index.open_client().subscribe(1) as replica:
        early_ranker = replica.ranker(trained_on=export)
        index.stream_items(make_item_ids(60, "new"), COPIES[:60])
        index.stream_items(make_item_ids(40, "crowd"), VECTORS[[150, 151] * 20] + 0.02 * VECTORS[200:240])
        catch_up(index, replica)
        index.stream_items(make_item_ids(100, "new")[60:], COPIES[60:])
        index.delete_items([*make_item_ids(20), *make_item_ids(30, "new")[20:]])
        lagging_ranker = replica.ranker(make_item_ids(200))
        catch_up(index, replica)
    with index.open_client().subscribe(1) as late_replica:
        results = rank_each_item(late_replica.ranker(trained_on=export))
    assert {event["item_id"] for event in index.read_events("moved")} & set(make_item_ids(200))
    assert rank_each_item(early_ranker) == rank_each_item(lagging_ranker) == results
    assert [ranked[0][0] for ranked in results[30:100]] == make_item_ids(100, "new")[30:]
    assert all(results[:20])
    assert {item for ranked in results for item, _ in ranked} <= late_replica.items.keys()


def test_a_ranker_of_the_next_version_accepts_the_previous_export(index, tmp_path):
    index.load(make_item_ids(200), VECTORS[:200])
    index.run("export", "-o", export := tmp_path / "export")
    index.add_and_crash("new", COPIES)
    index.run("compact", "--once", "--force")
    old_sids = index.read_sids(1)
    new_sids = index.read_sids(2)
    assert any(old_sids[item_id] != new_sids[item_id] for item_id in make_item_ids(200))
    with index.open_client().subscribe(2) as replica:
        results = rank_each_item(replica.ranker(trained_on=export))
    assert [ranked[0][0] for ranked in results[:100]] == make_item_ids(100, "new")


def test_a_ranker_follows_a_load_into_an_empty_index(index):
    index.start_daemon()
    with index.open_client().subscribe(1) as replica:
        ranker = replica.ranker(make_item_ids(200))
        index.load(make_item_ids(200), VECTORS[:200])
        index.stream_items(make_item_ids(100, "new"), COPIES)
        catch_up(index, replica)
        assert rank_each_item(ranker) == rank_each_item(replica.ranker(make_item_ids(200)))
        assert [ranked[0][0] for ranked in rank_each_item(ranker)[:100]] == make_item_ids(100, "new")
