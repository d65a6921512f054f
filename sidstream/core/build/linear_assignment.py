"""Many small linear assignment problems per call. With SciPy's one per call, they took an eighth of a build."""

import numpy as np

from sidstream.core.arrays import Floats, Ints
from sidstream.core.cluster.distances import compute_pairwise_distances
from sidstream.core.cluster.labels import batch_rows_by_label
from sidstream.core.cluster.points import CHUNK_ROWS, Points, split_into_chunks
from sidstream.core.groups import NONE
from sidstream.core.kernels.jit import njit
from sidstream.core.threads import map_parallel

# Only very large codebooks reach this bound.
_MAX_COST_VALUES = 1 << 24


def assign_nearest_codes(nodes: Points, parents: Ints, fixed_codes: Ints, codebook: Floats) -> Ints:
    """Return the codes [nodes], distinct among siblings, with the least weighted squared error.

    Args:
        parents, fixed_codes: [nodes]. Only the nodes whose fixed code is NONE are assigned.
    """
    codes = fixed_codes.copy()

    def assign_batch(batch: Ints) -> None:
        # A sibling group that is too large for one matrix is assigned in chunks, each from the remaining codes.
        chunk_size = min(2 * CHUNK_ROWS, _MAX_COST_VALUES // len(codebook))
        for rows in split_into_chunks(batch[fixed_codes[batch] == NONE], chunk_size):
            costs = compute_pairwise_distances(nodes.take(rows), codebook)
            costs *= nodes.weights[rows, None]
            groups, starts = np.unique(parents[rows], return_index=True)
            assigned = batch[(codes[batch] != NONE) & np.isin(parents[batch], groups)]
            if len(assigned):
                is_taken = np.zeros((len(groups), len(codebook)), bool)
                is_taken[np.searchsorted(groups, parents[assigned]), codes[assigned]] = True
                costs[is_taken[np.searchsorted(groups, parents[rows])]] = np.inf
            codes[rows] = solve_assignments(costs, np.append(starts, len(rows)))

    map_parallel(assign_batch, batch_rows_by_label(parents, CHUNK_ROWS))
    return codes


def solve_assignments(costs: Floats, bounds: Ints) -> Ints:
    """Return the cheapest column for each row of `costs`, distinct within each range of rows between `bounds`.

    An infinite cost forbids a pair. Every range must have enough allowed columns.
    """
    columns = costs.argmin(axis=1)
    _resolve_conflicts(costs, bounds, columns, *np.empty((2, costs.shape[1])), *np.empty((4, costs.shape[1]), np.int64))
    return columns


@njit(cache=True, nogil=True)
def _resolve_conflicts(
    costs: Floats, bounds: Ints, columns: Ints,
    prices: Floats, distances: Floats, owners: Ints, predecessors: Ints, is_visited: Ints, path: Ints,
) -> None:  # fmt: skip
    """Run shortest augmenting paths. Each row always owns a column at which its cost plus the price is least."""
    for problem in range(len(bounds) - 1):
        prices[:] = 0
        owners[:] = NONE
        for new_row in range(bounds[problem], bounds[problem + 1]):
            if owners[columns[new_row]] == NONE:
                owners[columns[new_row]] = new_row
                continue
            distances[:] = np.inf
            is_visited[:] = 0
            row = new_row
            offset = 0.0
            path_length = 0
            while row != NONE:
                row_costs = costs[row]
                for other in range(len(prices)):
                    distance = offset + prices[other] + row_costs[other]
                    if distance < distances[other] and not is_visited[other]:
                        distances[other] = distance
                        predecessors[other] = row
                column = 0
                min_distance = np.inf
                for other in range(len(prices)):
                    if distances[other] < min_distance and not is_visited[other]:
                        column = other
                        min_distance = distances[other]
                is_visited[column] = 1
                path[path_length] = column
                path_length += 1
                row = owners[column]
                if row != NONE:
                    offset = min_distance - costs[row, column] - prices[column]
            for step in range(path_length):
                prices[path[step]] += min_distance - distances[path[step]]
            while row != new_row:
                row = predecessors[column]
                owners[column] = row
                columns[row], column = column, columns[row]
