import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from sidstream.core.build.linear_assignment import solve_assignments


@pytest.mark.parametrize("seed", range(20))
def test_assignment_is_as_good_as_scipys(seed):
    rng = np.random.default_rng(seed)
    bounds = np.cumsum([0, 1, 2, 5, 12, 20, 20])
    # The rows prefer the same columns, and rounding makes ties.
    costs = (rng.standard_normal((60, 24)) + 3 * rng.standard_normal(24)).round(seed % 3).astype(np.float32)
    costs[:, rng.choice(24, 4, replace=False)] = np.inf
    columns = solve_assignments(costs, bounds)
    for rows in np.split(np.arange(60), bounds[1:-1]):
        assert len(set(columns[rows])) == len(rows)
        expected = costs[rows][linear_sum_assignment(costs[rows])].sum()
        assert costs[rows, columns[rows]].sum() == pytest.approx(expected, abs=1e-3)
