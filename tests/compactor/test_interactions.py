"""Loads and compactions with interactions, on real servers."""

import json
from dataclasses import replace

import pytest

from sidstream.compactor.worker import Compactor
from sidstream.errors import NeedsOperator
from sidstream.files.sid_table import read_sids
from sidstream.runtime.backends import open_backends
from tests.catalogs import compute_pairwise_purity, make_blobs, make_user_histories
from tests.clocked import DAY_SECONDS, ClockedIndex
from tests.deployment import make_item_ids
from tests.subscriber import check_index

VECTORS, _ = make_blobs(1300, group_count=6, spread=0.8)
SEQUENCES, TASTES = make_user_histories(1200)


@pytest.fixture
def log_path(tmp_path):
    rows = [f"shopper-{user},item{row}\n" for user, rows in enumerate(SEQUENCES) for row in rows]
    (tmp_path / "log.csv").write_text("user_id,item_id\nshopper-0,gone\n" + "".join(rows))
    return tmp_path / "log.csv"


def export_version(index, version):
    index.run("export", "-o", index.directory / f"v{version}", "--version", version)
    return read_sids(index.directory / f"v{version}")


def test_collaborative_clustering_outlasts_the_stream_and_a_rebuild_without_it(index, log_path):
    loaded = index.run_json(
        "load", index.write_embeddings(make_item_ids(1200), VECTORS[:1200]), "--interactions", log_path
    )
    assert (loaded["interactions"]["matched"], loaded["interactions"]["unknown"]) == (9000, 1)
    index.start_daemon()
    index.stream_items(make_item_ids(100, "new"), VECTORS[:100] + 0.01)
    assert index.run_json("compact", "--once", "--force")["build"]["behavioural"]
    first, second = export_version(index, 1), export_version(index, 2)
    assert (first.sids[1200:, :-1] == first.sids[:100, :-1]).all(axis=1).mean() > 0.97
    assert second.behavioural
    assert compute_pairwise_purity(second.sids[:1200], TASTES) > 0.5
    assert (first.sids == second.sids)[:1200].all(axis=1).mean() > 0.9
    check_index(index)


def test_a_schedule_reads_the_file_again_and_publishes_nothing_without_it(servers, tmp_path, log_path):
    configured_path = tmp_path / "latest.csv"
    with ClockedIndex(servers.environment, tmp_path / "index") as index:
        index.directory.mkdir(exist_ok=True)
        index.load(make_item_ids(1200), VECTORS[:1200])
        index.update_settings(build__interactions=configured_path)
        with open_backends(index.settings) as backends:
            run_due_tasks = Compactor(replace(backends, now=index.clocked_backends.now), index.metrics).run_due_tasks
            index.advance_clock(8 * DAY_SECONDS)
            with pytest.raises(NeedsOperator, match=r"latest\.csv: cannot be read"):
                run_due_tasks()
            assert list(index.read_hash("versions")) == ["1"]
            log_path.rename(configured_path)
            # No item has changed, and by content alone the candidate is worse.
            run_due_tasks()
        assert (index.metrics.runs["failed"], index.metrics.runs["published"]) == (1, 1)
        assert compute_pairwise_purity(export_version(index, 2).sids, TASTES) > 0.2
        commit = json.loads(index.read_records("remaps")[-1].value)
        assert 0 < commit["traffic_churn"][-1] < commit["churn"][-1]
        stored = [path.read_bytes() for path in (tmp_path / "index").rglob("*") if path.is_file()]
        assert not any(b"shopper" in data for data in stored)


def test_much_churn_for_little_gain_is_dropped(index, log_path):
    index.load(make_item_ids(1200), VECTORS[:1200])
    index.start_daemon()
    index.stream_items(["new"], VECTORS[1200:1201])
    strict_settings = {"compaction__min_silhouette_gain": 1, "compaction__max_churn_without_gain": 0.05}
    result = index.run_json("compact", "--once", "--interactions", log_path, **strict_settings)
    assert result["outcome"] == "dropped"
    assert "of the traffic" in result["detail"]
    assert index.run_json("compact", "--once", "--fresh", "--interactions", log_path, **strict_settings)["version"] == 2


def test_load_and_compact_take_the_format_options(index, log_path):
    log_path.write_text(log_path.read_text().partition("\n")[2])
    options = ("--interactions", log_path, "--interactions-format", "buyer,item", "--user-column", "buyer")
    loaded = index.run_json("load", index.write_embeddings(make_item_ids(1200), VECTORS[:1200]), *options)
    compacted = index.run_json("compact", "--once", "--force", *options)
    assert loaded["interactions"]["matched"] == compacted["build"]["interactions"]["matched"] == 9000
