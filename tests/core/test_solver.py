import threading
import time

import numpy as np
from scipy.optimize import Bounds, LinearConstraint

from certmark_core import solver
from certmark_core.solver import Budget, solve
from support.servers import until


def market_split(rows):
    """Cornuéjols and Dawande's problem. Three rows take about a second, and six take days."""
    weights = np.random.default_rng(0).integers(100, size=(rows, 10 * (rows - 1)))
    halves, ones = weights.sum(1) // 2, np.ones(weights.shape[1])
    constraint = LinearConstraint(weights, halves, halves)
    return {"c": 0 * ones, "constraints": constraint, "integrality": ones, "bounds": Bounds(0, 1)}


KNAPSACK = {
    "c": [-3, -4, -5],
    "constraints": LinearConstraint([2, 3, 4], ub=5),
    "integrality": [1, 1, 1],
    "bounds": Bounds(0, 1),
}


def test_a_solve_ends_with_its_budget_and_the_next_one_works():
    budget = Budget(0.3)
    assert solve(market_split(6), budget) is None
    assert budget.left <= 0
    assert solve(KNAPSACK, Budget(60)).x.round().tolist() == [1, 1, 0]


def test_time_without_a_core_does_not_count():
    solve(KNAPSACK, Budget(60))
    (child,), answers = solver.processes(), []
    spent = sum(child.cpu_times()[:2])
    solving = threading.Thread(target=lambda: answers.append(solve(market_split(6), Budget(1))))
    solving.start()
    until(lambda: sum(child.cpu_times()[:2]) > spent + 0.1)
    child.suspend()
    time.sleep(1.5)
    child.resume()
    until(lambda: sum(child.cpu_times()[:2]) > spent + 0.7)
    solving.join()
    assert answers == [None]
