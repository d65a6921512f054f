"""What the compactor and the leader do unattended over weeks, with default settings."""

import numpy as np
import pytest

from benchmarks.turnover import simulate_days
from sidstream.admin.submit import take_published_snapshot
from sidstream.compactor import rebuild
from sidstream.compactor.worker import Compactor
from sidstream.errors import InvalidInput
from tests.catalogs import make_blobs
from tests.clocked import DAY_SECONDS, ClockedIndex
from tests.deployment import make_item_ids, wait_until
from tests.subscriber import check_index

# Groups of twelve, which a build clusters exactly, so that no rebuild gains anything.
VECTORS, _ = make_blobs(2400, group_count=100, spread=0.1)


@pytest.fixture
def index(servers, tmp_path):
    with ClockedIndex(servers.environment, tmp_path) as clocked:
        yield clocked


def poll_run_counts(index):
    index.poll_compactor()
    return {kind: count for kind, count in index.metrics.runs.items() if count}


def test_five_weeks_of_turnover_grow_only_the_pinned_version(index):
    days = list(
        simulate_days(index, make_blobs(3000, group_count=3, spread=1)[0], item_count=1000, day_count=36, steps_a_day=1)
    )
    assert [day.live_versions for day in days[7::7]] == [[1, 2], [1, 2, 3], [1, 3, 4], [1, 4, 5], [1, 5, 6]]
    # Both days end with a rebuild. On others, the last batch may or may not have reached storage.
    early, late = days[20], days[34]
    assert late.redis_pinned > 1.1 * early.redis_pinned
    assert late.redis_others < 1.1 * early.redis_others
    assert late.stored_vectors < 1.05 * early.stored_vectors


def test_a_weekly_rebuild_is_published_only_for_a_gain(index):
    index.load(make_item_ids(1200), VECTORS[:1200])
    index.start_writer()
    index.stream_items(make_item_ids(60, "new"), VECTORS[1200:1260])
    index.delete_items(make_item_ids(60))
    index.advance_clock(6.9 * DAY_SECONDS)
    assert poll_run_counts(index) == {}
    index.advance_clock(0.2 * DAY_SECONDS)
    assert poll_run_counts(index) == {"unchanged": 1}

    index.delete_items(make_item_ids(700))
    index.advance_clock(6.9 * DAY_SECONDS)
    assert poll_run_counts(index) == {"unchanged": 1}
    assert index.get_status()["problems"] == []
    index.advance_clock(1.2 * DAY_SECONDS)
    assert "overdue" in index.get_status()["problems"][0]
    # Reclaiming most of a version's SIDs also counts as a gain.
    assert poll_run_counts(index) == {"unchanged": 1, "published": 1}


def test_a_dropped_rebuild_is_not_repeated_until_its_trigger_has_doubled(index, monkeypatch):
    def raise_invalid_input(*_, **__):
        raise InvalidInput("the items do not fit")

    monkeypatch.setattr(rebuild, "rebuild", raise_invalid_input)
    index.start_writer()
    wait_until(lambda: index.read_hash("versions"))
    index.stream_items(make_item_ids(1000), VECTORS[:1000])
    assert poll_run_counts(index) == {"dropped": 1}
    for row in range(1000, 1006):
        index.stream_items([f"item{row}"], VECTORS[row : row + 1])
        index.advance_clock(DAY_SECONDS)
        assert poll_run_counts(index) == {"dropped": 1}
    index.stream_items(make_item_ids(2000), VECTORS[:2000])
    assert poll_run_counts(index) == {"dropped": 2}


def test_the_delete_of_an_unknown_id_is_remembered_for_a_week_and_through_any_backlog(index):
    def make_upsert(item, timestamp_ms):
        value = {"item_id": item, "embedding": VECTORS[0].tolist()}
        return {"value": value, "partition": 1, "timestamp_ms": timestamp_ms}

    def deliver_records(*records):
        index.produce_records(records)
        index.wait_until_caught_up()
        return set(index.read_sids()) - {"item0"}

    index.update_settings(kafka__input_partitions=2, writer__batch_size=1)
    index.load(["item0"], VECTORS[:1])
    index.start_writer()
    wrong_dimension = {"value": {"item_id": "rejected", "embedding": [1, 2]}, "timestamp_ms": 1000}
    deletes = ({"key": item, "partition": 0} for item in (b"late", b"backlog", b"too late", b"rejected"))
    deliver_records(wrong_dimension, *deletes)
    index.advance_clock(6.9 * DAY_SECONDS)
    assert deliver_records(make_upsert("late", 2000)) == set()

    index.stop_writer()
    index.produce_records([*[make_upsert("item0", 2000)] * 5, make_upsert("backlog", 2000)])
    index.advance_clock(2 * DAY_SECONDS)
    index.start_writer()
    assert deliver_records() == set()
    wait_until(
        lambda: (
            deliver_records(make_upsert("item0", 2000))
            or index.clocked_backends.store.get_header().commit_state.tombstones_since
        )
    )
    index.stop_writer()
    index.start_writer()
    assert deliver_records(make_upsert("too late", 2000)) == {"too late"}
    assert list(take_published_snapshot(index.clocked_backends).items.item_ids) == ["item0", "too late"]

    index.update_settings(index__name=f"{index.name}-2", index__dimension=2)
    index.load(["other"], np.ones((1, 2)))
    index.update_settings(index__name=index.name, index__dimension=32)
    assert index.run_json("dead-letters", "--resend", "--to-index", f"{index.name}-2")["superseded"] == 1


def test_another_models_vectors_are_noticed_and_hold_rebuilds_until_someone_decides(index):
    vectors, rng = VECTORS[:1200], np.random.default_rng(1)
    index.load(make_item_ids(1200), vectors)
    index.start_writer()
    index.stream_items(make_item_ids(1200), vectors + rng.normal(0, 0.03, vectors.shape))
    index.stream_items(make_item_ids(100), VECTORS[1200:1300])
    assert index.get_status()["problems"] == []

    index.stream_items(make_item_ids(1200), vectors @ np.linalg.qr(rng.standard_normal((32, 32)))[0])
    index.advance_clock(9 * DAY_SECONDS)
    assert poll_run_counts(index) == {}
    (problem,) = index.get_status()["problems"]
    assert "model mismatch" in problem
    Compactor(index.clocked_backends, index.metrics).compact(force=True)
    assert index.get_status()["problems"] == []
    check_index(index)
    index.assert_verified()


def test_a_fine_tuned_model_starts_from_the_present_sids(index):
    vectors, rng = VECTORS[:1200], np.random.default_rng(1)
    index.load(make_item_ids(1200), vectors)
    index.run("export", "-o", index.directory / "export")
    current_sids, index.name = index.read_sids(), f"{index.name}-tuned"
    index.update_settings(index__name=index.name)
    tuned = vectors @ (np.eye(32) + rng.normal(0, 0.1, (32, 32))) + rng.normal(0, 0.01, vectors.shape)
    index.load(make_item_ids(1200), tuned, "--sids", index.directory / "export")
    assert index.read_sids() == current_sids
    assert index.run_json("compact", "--once", "--force")["build"]["churn"][2] < 0.2
