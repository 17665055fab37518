"""The search against a mixed-integer program and against dense grids.

Where a test is of proofs, no counterexample replays, so that only the bounds can end the search.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds, LinearConstraint, milp

from certmark_core.graph.interpreter import logits
from certmark_core.search import engine
from certmark_core.search.problem import Problem, Subproblems
from certmark_core.search.reduced import Reduced
from support.curved_networks import CURVED_NETWORKS
from support.random_graphs import random_graph
from support.small_networks import NETWORKS, dense

GRAPHS = {
    **NETWORKS,
    **CURVED_NETWORKS,
    **{op: partial(dense, activation=op) for op in ("abs", "silu", "hardswish", "elu")},
    "softplus": partial(dense, activation="softplus"),  # With no jump, which no box would resolve.
    **{f"random{seed}": lambda _, seed=seed: random_graph(seed) for seed in range(6)},
}
MARGINS = torch.tensor([[1.0, -1, 0, 0], [0, 0, 1, -1]], dtype=torch.float64)


@pytest.fixture(params=["inputs", "neurons"])
def splitting(request, monkeypatch):
    monkeypatch.setattr(engine, "FEW_FEATURES", 10 if request.param == "inputs" else -1)
    return request.param


def posed(graph, lower, upper, d, case=(0,), *, replays=False):
    C, d = MARGINS[: len(case)], torch.tensor(d, dtype=torch.float64)
    return Problem(graph, lower, upper, C, d, torch.tensor(case), lambda x: x if replays else None)


def settled(problem, steps=400):
    """Each stretch of no length is one step, so the outcome does not depend on the machine."""
    standing, net = engine.begin(problem, 1e6, 0)
    for _ in range(steps):
        if standing.status == "open":
            standing = engine.resume(problem, net, standing.open, 0)
    return standing


def least_margin(graph, lower, upper, rows):
    """Of the greatest of the first `rows` margins of a `dense` ReLU network, by big-M."""
    tensors = [each.double().numpy() for each in graph.weights.values()]
    *hidden, (last, last_bias) = zip(tensors[::2], tensors[1::2], strict=True)
    size = len(lower) + 2 * sum(len(bias) for _, bias in hidden) + 1
    unit, is_whole, big = np.eye(size), np.zeros(size), 30
    low, high = np.zeros(size), np.full(size, np.inf)
    low[: (at := len(lower))], high[:at], low[-1] = lower, upper, -np.inf
    x, constraints = unit[:at], []
    for weight, bias in hidden:
        h, on = np.split(unit[at : at + 2 * len(bias)], 2)
        at, z = at + 2 * len(bias), weight @ x
        is_whole[at - len(bias) : at] = high[at - len(bias) : at] = 1
        constraints.append(LinearConstraint(h - z, lb=bias))
        constraints.append(LinearConstraint(h - z + big * on, ub=bias + big))
        constraints.append(LinearConstraint(h - big * on, ub=0))
        x = h
    C = MARGINS[:rows].numpy()
    constraints.append(LinearConstraint(unit[-1] - C @ last @ x, lb=C @ last_bias))
    settings = {"constraints": constraints, "options": {"mip_rel_gap": 0}}
    best = milp(unit[-1], integrality=is_whole, bounds=Bounds(low, high), **settings).x
    # The solver's own value is only as exact as its tolerances.
    point = torch.from_numpy(best[None, : len(lower)]).clamp(lower, upper)
    return float((logits(graph.to("cpu", torch.float64), point) @ MARGINS[:rows].T).max())


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_mixed_integer_program(splitting, seed, rows):
    graph, ones = dense(seed, inputs=4, widths=(7, 6)), torch.ones(4, dtype=torch.float64)
    least = least_margin(graph, -ones, ones, rows)

    def asked(gap, **settings):
        return posed(graph, -ones, ones, [least + gap] * rows, [0] * rows, **settings)

    assert settled(asked(1e-6), 60).status != "holds"
    assert settled(asked(-1e-6, replays=True), 20).status != "violated"
    assert settled(asked(-0.01)).status == "holds"
    x = settled(asked(0.03, replays=True)).counterexample
    assert x.abs().max() <= 1
    assert (logits(graph, x[None]).double() @ MARGINS[:rows].T).max() <= least + 0.03


def plane_of(graph):
    """A box in which two features move, and the margins on a grid over it."""
    generator = torch.Generator().manual_seed(0)
    lower = torch.rand(graph.input_shape, generator=generator).double()
    upper, free = lower.clone(), [lower.numel() // 2, lower.numel() // 2 + 1]
    lower.view(-1)[free], upper.view(-1)[free] = -1, 1.5
    grid = lower.flatten().repeat(81**2, 1)
    grid[:, free] = torch.cartesian_prod(*[torch.linspace(-1, 1.5, 81).double()] * 2)
    scores = logits(graph.to("cpu", torch.float64), grid.view(-1, *lower.shape))
    return lower, upper, scores @ MARGINS.T


@pytest.mark.parametrize("name", GRAPHS)
def test_it_agrees_with_a_grid_for_every_operator(splitting, name):
    lower, upper, margins = plane_of(graph := GRAPHS[name](0))
    least, most = margins.aminmax(dim=0)
    clear = least - 0.05 * (most - least) - 0.01

    def asked(first, second, **settings):
        return posed(graph, lower, upper, [first, second], (0, 1), **settings)

    assert settled(asked(clear[0], least[1] + 1e-6), 12).status != "holds"
    assert settled(asked(*margins.median(0).values + 1e-3, replays=True)).status == "violated"
    is_complete = splitting == "inputs"
    status = settled(asked(*clear, replays=True), 400 if is_complete else 5).status
    assert status == "holds" or (not is_complete and status != "violated")


@pytest.mark.parametrize("name", ["relu", "tanh", "pooled"])
def test_the_shares_of_what_is_open_cover_it_after_being_stored(tmp_path, splitting, name):
    lower, upper, margins = plane_of(graph := GRAPHS[name](0))
    problem = posed(graph, lower, upper, [margins[:, 0].min() + 1e-6])
    standing, net = engine.begin(problem, 1e6, 0)
    standing = engine.resume(problem, net, standing.open, 0)
    net.save(tmp_path / "net")
    standing.open.save(tmp_path / "open")

    cpu = torch.device("cpu")
    again, left = Reduced.load(tmp_path / "net", cpu), Subproblems.load(tmp_path / "open", cpu)
    shares = left.dealt(2)
    assert sum(map(len, shares)) == len(standing.open)
    assert {engine.resume(problem, again, each, 0).status for each in shares} != {"holds"}
    stored, kept = (engine.resume(problem, n, left, 0) for n in (again, net))
    assert stored.status == kept.status != "holds"
    assert stored.open is None or torch.equal(stored.open.lower, kept.open.lower)


def test_running_out_of_room_proves_nothing(splitting, monkeypatch):
    graph, ones = dense(0, inputs=4, widths=(7, 6)), torch.ones(4, dtype=torch.float64)
    problem = posed(graph, -ones, ones, [least_margin(graph, -ones, ones, 1) - 0.03])
    monkeypatch.setattr(engine, "MAX_OPEN_BYTES", 0)
    assert settled(problem).status == "stuck"


@pytest.mark.parametrize("gap", [0, 1e-12])
def test_a_box_of_one_point_on_the_boundary_stays_open(splitting, gap):
    x, graph = torch.full((5,), 0.5, dtype=torch.float64), dense(0)
    margin = logits(graph.to("cpu", torch.float64), x[None])[0] @ MARGINS[0]
    assert settled(posed(graph, x, x, [margin - gap])).status == "stuck"
    assert settled(posed(graph, x, x, [margin - 1e-3])).status == "holds"


def test_multipliers_that_are_nonsense_close_nothing(monkeypatch):
    monkeypatch.setattr(engine, "FEW_FEATURES", -1)
    lower, upper, margins = plane_of(graph := dense(0))
    problem = posed(graph, lower, upper, [margins[:, 0].min() + 1e-6])
    standing, net = engine.begin(problem, 1e6, 0)
    for value in (torch.nan, torch.inf, -1e30, 1e30):
        given = replace(standing.open, tuned=torch.full_like(standing.open.tuned, value))
        assert engine.resume(problem, net, given, 0).status != "holds"
