"""The k-NN graph, against a dict."""

import numpy as np
import pytest

from sidstream.core.groups import NONE
from sidstream.core.index import knn_edges as module
from sidstream.core.index.knn_edges import EDGES_PER_ITEM, KnnEdges, KnnGraph
from sidstream.storage import tables


def to_dict(edges):
    edges = edges.drop_empty()
    return {
        row: [(target, value) for target, value in zip(targets, values, strict=True) if target != NONE]
        for row, targets, values in zip(
            *(array.tolist() for array in (edges.rows, edges.neighbor_rows, edges.similarities_permille)), strict=True
        )
    }


@pytest.mark.parametrize("seed", range(10))
def test_edges_track_inserts_deletes_and_expiry_in_memory_and_in_storage(seed, monkeypatch):
    monkeypatch.setattr(module, "_MIN_FREE_SLOTS", 4)
    rng = np.random.default_rng(seed)
    all_rows = np.arange(60)
    graph = KnnGraph(KnnEdges.create_empty(all_rows[:0]))
    segments = []
    live_rows = set(range(10))
    expected = {}
    inserted_at = {}
    for step in range(1, 80):
        expired_until = step - rng.integers(5, 40)
        deleted = rng.permutation(sorted(live_rows))[: rng.integers(3)]
        changed = np.union1d(graph.expire_until(expired_until, limit=1000), graph.remove(deleted))
        inserted = rng.permutation(sorted(set(range(60)) - live_rows))[: rng.integers(4)].astype(np.int64)
        live_rows -= set(deleted.tolist())
        neighbor_rows = np.full((len(inserted), EDGES_PER_ITEM), NONE)
        for adjacency_list in neighbor_rows:
            nearest = rng.permutation(sorted(live_rows))[:EDGES_PER_ITEM]
            adjacency_list[: len(nearest)] = nearest
        new_edges = KnnEdges.from_neighbors(inserted, neighbor_rows, rng.uniform(-1, 1, neighbor_rows.shape), step)
        graph.add(new_edges)
        segments.append(tables.from_knn_edges(graph.get_edges(np.concatenate([inserted, changed]))))

        remaining = {row: [pair for pair in pairs if pair[0] in live_rows] for row, pairs in expected.items()}
        expected = {
            row: pairs
            for row, pairs in remaining.items()
            if pairs and row in live_rows and inserted_at[row] > expired_until
        }
        expected |= to_dict(new_edges)
        inserted_at |= dict.fromkeys(inserted.tolist(), step)
        live_rows |= set(inserted.tolist())
        assert to_dict(graph.get_edges(all_rows)) == to_dict(tables.to_knn_edges(segments)) == expected
        if step % 25 == 0:
            graph = KnnGraph(tables.to_knn_edges(segments))


def test_memory_is_proportional_to_the_retained_edges():
    graph = KnnGraph(KnnEdges.create_empty(np.arange(0)))
    rows = np.arange(1000, 2000)
    neighbor_rows = np.tile(np.arange(EDGES_PER_ITEM), (1000, 1))
    for step in range(100):
        graph.add(KnnEdges.from_neighbors(rows, neighbor_rows, np.ones(neighbor_rows.shape), step))
        graph.remove(rows)
    assert len(graph._row_of_slot) < 10_000
