"""The k-NN edges of the items that `SemanticIds` has streamed. A running index stores these in Redis."""

from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from sidstream.client.ranking.cold_start_index import NeighborList
from sidstream.core.arrays import Floats, Ints, Mask
from sidstream.core.groups import NONE
from sidstream.core.index.catalog import BatchResult
from sidstream.core.index.item_table import ItemTable
from sidstream.core.index.knn_edges import EDGES_PER_ITEM


class KnnEdges(NamedTuple):
    """Streamed items in insertion order, each with its nearest neighbors among earlier items.

    Attributes:
        rows: [items].
        neighbor_rows: [items, EDGES_PER_ITEM], padded with NONE.
        similarities: [items, EDGES_PER_ITEM]. Cosine similarities.
    """

    rows: Ints
    neighbor_rows: Ints
    similarities: Floats

    @classmethod
    def create_empty(cls) -> Self:
        shape = (0, EDGES_PER_ITEM)
        return cls(np.zeros(0, np.int32), np.zeros(shape, np.int32), np.zeros(shape, np.float32))

    @classmethod
    def from_batch_result(cls, result: BatchResult) -> Self:
        rows = result.rows[result.assigned_indices]
        return cls(rows.astype(np.int32), result.neighbor_rows.astype(np.int32), result.similarities.copy())

    @classmethod
    def merge_live(cls, chunks: list[Self], is_live: Mask) -> Self:
        """Concatenate `chunks`, dropping each edge with an endpoint that was deleted later, even if re-added."""
        rows, neighbor_rows, similarities = map(np.concatenate, zip(*chunks, strict=True))
        indices = np.arange(len(rows))
        last_insertion = np.full(len(is_live), -1)
        np.maximum.at(last_insertion, rows, indices)
        is_valid = (neighbor_rows != NONE) & is_live[neighbor_rows] & (last_insertion[neighbor_rows] < indices[:, None])
        is_current = is_live[rows] & (last_insertion[rows] == indices)
        return cls(rows[is_current], np.where(is_valid, neighbor_rows, NONE)[is_current], similarities[is_current])

    def to_neighbor_lists(self, items: ItemTable) -> dict[str, NeighborList]:
        is_edge = self.neighbor_rows != NONE
        edges = zip(items.get_item_ids(self.neighbor_rows[is_edge]), self.similarities[is_edge].tolist(), strict=True)
        edge_counts = zip(items.get_item_ids(self.rows), is_edge.sum(axis=1).tolist(), strict=True)
        return {item_id: list(islice(edges, edge_count)) for item_id, edge_count in edge_counts}
