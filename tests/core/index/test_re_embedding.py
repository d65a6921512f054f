"""What a new vector does to an item that is in the index already."""

import numpy as np
import pytest

from sidstream.core.build import PreviousVersion, build, rebuild
from sidstream.core.in_memory import create_catalog, iter_upsert_batches
from sidstream.core.index.assignments import Assignments
from sidstream.core.index.catch_up import VersionCatchUp
from sidstream.core.index.knn_edges import KnnEdges, KnnGraph
from sidstream.core.index.sid_assigner import SidAssigner, SplitPolicy
from sidstream.core.layout import BuildOptions
from tests.catalogs import make_blobs
from tests.deployment import make_item_ids

ALL_VECTORS, GROUPS = make_blobs(2200, dimension=64, group_count=40, spread=0.8)
VECTORS = ALL_VECTORS[:2000]
NEW_VECTORS = ALL_VECTORS[2000:]
ITEM_IDS = make_item_ids(2000)


@pytest.fixture(scope="module")
def layout():
    return build(VECTORS, BuildOptions())


@pytest.fixture
def catalog(layout):
    return create_catalog(layout, list(ITEM_IDS), VECTORS, 32)


def upsert_items(catalog, item_ids, vectors):
    (batch,) = iter_upsert_batches(item_ids, vectors)
    return catalog.apply_batch(batch)


def get_unchanged_after_rebuild(catalog, layout):
    rows = np.arange(len(ITEM_IDS))
    current = catalog.versions[1].get_assignments(rows)
    previous = PreviousVersion(current.sids, current.clusters, catalog.items.changed_at[rows] > 0, layout.codebooks)
    return (rebuild(catalog.vectors[rows], previous, BuildOptions()).sids == layout.sids).all(axis=1)


def load_version(catalog, layout):
    assignments = Assignments.from_sids(np.arange(len(ITEM_IDS)), layout.sids)
    return SidAssigner(layout.codebooks, assignments, catalog.items.is_live, catalog.vectors, SplitPolicy(32))


def test_vectors_resent_in_bfloat16_count_as_unchanged(catalog, layout):
    rounded = ((VECTORS.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    assert upsert_items(catalog, ITEM_IDS, rounded).change_count == 0
    assert get_unchanged_after_rebuild(catalog, layout).mean() > 0.99


def test_many_tiny_steps_add_up_to_a_change(catalog):
    change_counts = [
        upsert_items(catalog, ITEM_IDS[:1], VECTORS[:1] + 0.01 * step * VECTORS[1]).change_count
        for step in range(1, 21)
    ]
    assert change_counts[0] == 0
    assert 2 <= sum(change_counts) <= 8


def test_the_further_an_item_moves_the_likelier_it_loses_its_sid(layout):
    unchanged_fractions = []
    for fraction in (0.1, 0.3, 0.6, 1):
        catalog = create_catalog(layout, list(ITEM_IDS), VECTORS, 32)
        assert (
            upsert_items(
                catalog, ITEM_IDS[:200], (1 - fraction) * VECTORS[:200] + fraction * NEW_VECTORS
            ).re_embedded_count
            == 200
        )
        unchanged_fractions.append(get_unchanged_after_rebuild(catalog, layout)[:200].mean())
    assert unchanged_fractions == sorted(unchanged_fractions, reverse=True)
    assert unchanged_fractions[0] > 0.98
    assert unchanged_fractions[-1] < 0.05


def test_catch_up_applies_a_new_vector(catalog, layout):
    version = load_version(catalog, layout)
    distant_row = (GROUPS[0] != GROUPS).argmax()
    upsert_items(catalog, ITEM_IDS[:1], VECTORS[[distant_row]])
    assert VersionCatchUp(catalog, version, 0).apply_changes(10)
    assignments = version.get_assignments(np.array([0, distant_row]))
    assert assignments.clusters[0].tolist() == assignments.clusters[1].tolist()
    assert assignments.sids[0].tolist() == layout.sids[0].tolist()


def catch_up_after_inserts(catalog, layout, before_catch_up):
    """Return the new version's cluster for each row, and the result of the inserts."""
    version = load_version(catalog, layout)
    result = upsert_items(catalog, make_item_ids(200, "new"), NEW_VECTORS)
    graph = KnnGraph(
        KnnEdges.from_neighbors(result.rows, result.neighbor_rows, result.similarities, result.change_count)
    )
    before_catch_up(result)
    catch_up = VersionCatchUp(catalog, version, 0, graph.get_edges)
    while not catch_up.apply_changes(30):
        pass
    return version.clusters.group, result


def test_catch_up_uses_the_knn_edges_without_a_search(catalog, layout):
    def forbid_searches(_):
        catalog._ivf_index = None

    clusters, result = catch_up_after_inserts(catalog, layout, forbid_searches)
    assert (clusters[result.rows] == catalog.versions[1].clusters.group[result.rows]).all()


@pytest.mark.parametrize("moved_item", ["inserted", "neighbor"])
def test_catch_up_ignores_an_edge_whose_endpoint_has_moved(catalog, layout, moved_item):
    distant_row = (GROUPS[2000] != GROUPS).argmax()

    def move_item(result):
        row = result.rows[0] if moved_item == "inserted" else result.neighbor_rows[0, 0]
        catalog.apply_batch(
            *iter_upsert_batches([catalog.items.item_ids[row]], VECTORS[[distant_row]]), result.change_count
        )

    clusters, result = catch_up_after_inserts(catalog, layout, move_item)
    assert (clusters[result.rows[0]] == clusters[distant_row]) == (moved_item == "inserted")
    assert clusters[result.rows[0]] != clusters[result.neighbor_rows[0, 0]]
