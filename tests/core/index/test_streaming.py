"""The assignment of streamed items, including degenerate inputs."""

from collections import Counter

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sidstream.core.arrays import normalize_rows
from sidstream.core.build import build
from sidstream.core.cluster.labels import encode_labels
from sidstream.core.in_memory import create_catalog, iter_upsert_batches, stream_into_layout
from sidstream.core.layout import BuildOptions
from tests.catalogs import make_blobs
from tests.core.checked_catalog import CheckedCatalog
from tests.deployment import make_item_ids

VECTORS, GROUPS = make_blobs(6000)


def add_in_batches(checked, item_ids, vectors, batch_size):
    for start in range(0, len(item_ids), batch_size):
        checked.upsert_items(item_ids[start : start + batch_size], vectors[start : start + batch_size])


def make_vectors_at_angles(*degrees):
    vectors = np.zeros((len(degrees), 32))
    vectors[:, 0] = np.cos(np.radians(degrees))
    vectors[:, 1] = np.sin(np.radians(degrees))
    return vectors


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize(("count", "distance"), [(3, 0), (4, 1e-6)])
def test_duplicates_and_near_duplicates_get_distinct_sids_under_one_prefix(count, distance, batch_size):
    layout = build(VECTORS[:300], BuildOptions())
    catalog = create_catalog(layout, make_item_ids(300), VECTORS[:300], 32)
    item_ids = make_item_ids(count, "copy")
    duplicates = VECTORS[300] + distance * np.eye(count, 32)
    for start in range(0, count, batch_size):
        for batch in iter_upsert_batches(item_ids[start : start + batch_size], duplicates[start : start + batch_size]):
            catalog.apply_batch(batch)
    sids = catalog.versions[1].get_sids(catalog.items.find_rows(item_ids))
    assert len(np.unique(sids, axis=0)) == count
    assert len(np.unique(sids[:, :-1], axis=0)) == 1


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize("reissue", [False, True])
def test_more_duplicates_than_a_prefix_has_codes(batch_size, reissue):
    checked = CheckedCatalog((8, 8, 8), reissue=reissue)
    add_in_batches(checked, make_item_ids(20), VECTORS[[0] * 20], batch_size)
    sids = checked.get_sids(make_item_ids(20))
    assert len(set(sids)) == 20
    assert len({sid[0] for sid in sids}) == 1


@pytest.mark.parametrize("built_count", [0, 1000])
def test_5000_duplicates_do_not_degrade_the_clusters_of_5000_distinct_items(built_count):
    def compute_purity(new_vectors, is_distinct):
        """Return the fraction of distinct items whose group is the majority in their cluster."""
        assignments = stream_into_layout(
            build(VECTORS[:built_count], BuildOptions()), VECTORS[:built_count], new_vectors, 32
        )
        assert ((assignments.sids >= 0) & (assignments.sids < 256)).all()
        assert len(np.unique(encode_labels(assignments.sids))) == built_count + len(new_vectors)
        clusters = encode_labels(assignments.clusters)
        assert np.bincount(clusters).max() <= 32
        table = np.zeros((clusters.max() + 1, 20))
        np.add.at(table, (clusters[built_count:][is_distinct], GROUPS[1000:]), 1)
        return table.max(axis=1).sum() / 5000

    is_distinct = np.random.default_rng(0).permutation(10_000) < 5000
    mixed = np.tile(make_blobs(1, seed=9)[0], (10_000, 1))
    mixed[is_distinct] = VECTORS[1000:]
    baseline_purity = compute_purity(VECTORS[1000:], slice(None))
    assert baseline_purity > 0.95
    assert compute_purity(mixed, is_distinct) > baseline_purity - 0.01


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize("spread", [0, 0.01])
def test_one_big_blob_leaves_no_cluster_past_the_threshold(batch_size, spread):
    vectors = np.concatenate([make_blobs(90, group_count=1, spread=spread)[0], VECTORS[:10]])
    checked = CheckedCatalog(threshold=10)
    add_in_batches(checked, make_item_ids(100), np.random.default_rng(0).permutation(vectors), batch_size)
    assert max(Counter(checked.get_clusters(make_item_ids(100))).values()) <= 10


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_tiny_build_accepts_inserts(count):
    assignments = stream_into_layout(build(VECTORS[:count], BuildOptions()), VECTORS[:count], VECTORS[100:400], 32)
    assert assignments.sids.shape == (count + 300, 4)
    assert len(np.unique(assignments.sids, axis=0)) == count + 300


@pytest.mark.parametrize("same_batch", [False, True])
@pytest.mark.parametrize("count", [10, 3000])
def test_an_insert_never_joins_a_deleted_neighbor(count, same_batch):
    checked = CheckedCatalog(threshold=3)
    item_ids = make_item_ids(count)
    checked.upsert_items(item_ids, VECTORS[:count])
    survivor = item_ids[(VECTORS[:count] @ VECTORS[0]).argmin()]
    assert checked.get_clusters([survivor]) != checked.get_clusters(item_ids[:1])
    deletes = [(item_id, None) for item_id in item_ids if item_id != survivor]
    if not same_batch:
        checked.apply_events(deletes)
    checked.apply_events([("late", VECTORS[0]), *(deletes if same_batch else [])])
    assert checked.get_clusters(["late"]) == checked.get_clusters([survivor])

    checked.delete_items([survivor, "late"])
    result = checked.upsert_items(["last"], VECTORS[:1])
    assert (len(result.assigned_indices), len(result.nearest_similarities)) == (1, 0)


def test_the_last_event_of_a_batch_wins():
    checked = CheckedCatalog()
    first, second = VECTORS[:2]
    events = [("twice", first), ("twice", first), ("reinserted", first), ("reinserted", None), ("reinserted", second)]
    result = checked.apply_events([*events, ("deleted", first), ("deleted", None)])
    assert result.batch[result.assigned_indices].item_ids == ["twice", "reinserted"]
    assert len(checked.models[1].item_of_sid) == 2
    assert checked.upsert_items(["reinserted"], [second]).change_count == 0
    assert checked.upsert_items(["reinserted"], [first]).re_embedded_count == 1


@pytest.mark.parametrize("deleted_first", [False, True])
@pytest.mark.parametrize("same_batch", [False, True])
def test_a_re_embedded_item_keeps_its_sid_but_joins_the_cluster_of_its_new_neighbors(deleted_first, same_batch):
    checked = CheckedCatalog(threshold=4)
    checked.upsert_items(list("abcxy"), make_vectors_at_angles(0, 1, 2, 60, 61))
    sid = checked.get_sids("a")
    events = list(zip("ae", make_vectors_at_angles(80, 81), strict=True))
    if deleted_first:
        checked.delete_items(["a"])
    for batch in [events] if same_batch else [events[:1], events[1:]]:
        checked.apply_events(batch)
    checked.reload_catalog()
    assert checked.get_sids("a") == sid
    assert (
        checked.get_clusters("e") == checked.get_clusters("a") == checked.get_clusters("x") != checked.get_clusters("b")
    )
    assert checked.get_sids("e")[0][:-1] == checked.get_clusters("x")[0]


@pytest.mark.parametrize(("neighbor_count", "expected_neighbor"), [(1, "a"), (2, "a"), (4, "x")])
def test_the_majority_cluster_wins_and_the_nearest_neighbor_breaks_a_tie(neighbor_count, expected_neighbor):
    checked = CheckedCatalog(threshold=5, neighbor_count=neighbor_count)
    checked.upsert_items(list("abcxyz"), make_vectors_at_angles(30, 10, 0, 70, 71, 72))
    assert len(set(checked.get_clusters("abc"))) == len(set(checked.get_clusters("xyz"))) == 1
    checked.upsert_items(["new"], make_vectors_at_angles(48))
    assert checked.get_clusters(["new"]) == checked.get_clusters(expected_neighbor)


@pytest.mark.parametrize("dimension", [32, 384])
def test_inserts_join_the_cluster_of_their_exact_nearest_neighbor(dimension):
    vectors, _ = make_blobs(3300, dimension, group_count=150)
    layout = build(vectors[:3000], BuildOptions())
    clusters = encode_labels(stream_into_layout(layout, vectors[:3000], vectors[3000:], 256).clusters)
    is_earlier = np.arange(3300) < np.arange(3000, 3300)[:, None]
    nearest = np.where(is_earlier, normalize_rows(vectors[3000:]) @ vectors.T, -1).argmax(axis=1)
    assert (clusters[3000:] == clusters[nearest]).mean() >= 0.9


@pytest.mark.parametrize("neighbor_count", [1, 12])
def test_the_result_lists_the_nearest_earlier_items_of_each_insert(neighbor_count):
    vectors = normalize_rows(make_blobs(1300, group_count=50)[0])
    catalog = create_catalog(
        build(vectors[:1000], BuildOptions()), make_item_ids(1000), vectors[:1000], 32, neighbor_count
    )
    [result] = map(catalog.apply_batch, iter_upsert_batches(make_item_ids(300, "new"), vectors[1000:]))
    exact = np.where(np.arange(1300) < np.arange(1000, 1300)[:, None], vectors[1000:] @ vectors.T, -2)
    assert np.allclose(result.similarities, np.take_along_axis(exact, result.neighbor_rows, 1), atol=0.02)
    assert np.isclose(result.similarities, -np.sort(-exact)[:, :8], atol=0.02).mean() > 0.95
    assert (np.diff(result.similarities) <= 0).all()


def test_neighbors_are_padded_while_there_are_few_items():
    result = CheckedCatalog().upsert_items(list("abc"), make_vectors_at_angles(0, 10, 60))
    assert result.neighbor_rows.tolist() == [[-1] * 8, [0] + [-1] * 7, [1, 0] + [-1] * 6]


@pytest.mark.parametrize("start", ["built", "empty", "one vector without outliers"])
@pytest.mark.parametrize("outliers", [[5], [-30], [10, -20, 40]], ids=str)
def test_outlier_dimensions_do_not_reduce_recall(outliers, start):
    base_vectors, _ = make_blobs(1500, 128, group_count=10, spread=1)
    base_vectors[:, : len(outliers)] = 0
    vectors = base_vectors.copy()
    vectors[:, : len(outliers)] = outliers
    built_count = 1000 if start == "built" else 0
    catalog = create_catalog(
        build(vectors[:built_count], BuildOptions()), make_item_ids(built_count), vectors[:built_count], 32
    )
    if start == "one vector without outliers":
        catalog.apply_batch(next(iter_upsert_batches(["first"], base_vectors[:1])))
    for rows in [slice(offset, offset + 100) for offset in range(built_count, 1500, 100)]:
        result = catalog.apply_batch(next(iter_upsert_batches(make_item_ids(1500)[rows], vectors[rows])))
    exact = normalize_rows(vectors).astype(np.float64)
    distances = np.where(np.arange(1500) < np.arange(1400, 1500)[:, None], cdist(exact[1400:], exact), np.inf)
    neighbor_rows = [
        int(item_id.removeprefix("item")) for item_id in catalog.items.get_item_ids(result.neighbor_rows[:, 0])
    ]
    assert (distances[np.arange(100), neighbor_rows] < 1.002 * distances.min(axis=1)).mean() >= 0.97
    np.testing.assert_allclose(1 - result.nearest_similarities, distances.min(axis=1) ** 2 / 2, rtol=0.05)

    assert catalog.apply_batch(next(iter_upsert_batches(["item0"], vectors[1:2]))).re_embedded_count == 1
    saved = catalog.vectors.to_matrix(len(catalog.items))[catalog.items.find_rows(make_item_ids(1500)[1400:])]
    np.testing.assert_allclose(
        normalize_rows(normalize_rows(saved)[:, 3:]), normalize_rows(base_vectors[1400:, 3:]), atol=0.01
    )


@pytest.mark.parametrize("built_count", [0, 5])
def test_inserts_into_an_almost_empty_index_spread_similar_items_over_the_first_codes(built_count):
    catalog = create_catalog(
        build(VECTORS[:built_count], BuildOptions()), make_item_ids(built_count), VECTORS[:built_count], 16
    )
    changes = [catalog.apply_batch(batch).versions[1] for batch in iter_upsert_batches(make_item_ids(6000), VECTORS)]
    first_codes = catalog.versions[1].get_sids(np.arange(6000))[:, 0]
    table = np.zeros((256, 20))
    np.add.at(table, (first_codes, GROUPS), 1)
    assert 200 < len(np.unique(first_codes)) <= 224
    assert table.sum(axis=1).max() < 0.05 * 6000
    assert table.max(axis=1).sum() > 0.95 * 6000
    assert not any(change.displaced_count for change in changes)


def test_splits_give_a_built_version_no_new_first_code():
    layout = build(VECTORS[:300], BuildOptions())
    assignments = stream_into_layout(layout, VECTORS[:300], VECTORS[300:], 16)
    assert set(assignments.sids[:, 0]) == set(layout.sids[:, 0])
