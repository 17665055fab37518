import math
import subprocess
import sys

import pytest
import torch

from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import margin_columns
from certmark_core.bounds.regions import Ball, Region
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.robustness import mixed_integer
from certmark_core.robustness.certify import Prover
from certmark_core.robustness.exact import settle
from certmark_core.robustness.input_attacks import lost_margin
from certmark_core.solver import Budget
from support.small_networks import Builder, dense, examples


def with_shortcut(seed):
    """Two features, spread over a map, so that a grid can still cover the ball."""
    b = Builder(seed, (2,))
    x = b.op("relu", b.op("reshape", b.linear(INPUT, 16), shape=[-1, 1, 4, 4]))
    return b.head(b.op("relu", b.op("add", b.batch_norm(b.conv(x, 1, 3, padding=1)), x)))


def boundary(graph, x, label):
    """The l∞ distance to the nearest lost point on a grid of step 0.01, over [−2, 2]²."""
    moves = torch.cartesian_prod(*[torch.linspace(-2, 2, 401)] * 2)
    scores = torch.cat([logits(graph, x + part) for part in moves.split(20_000)])
    lost = lost_margin(scores, label.expand(len(moves))) > 0
    return moves[lost].abs().amax(1).min().item() if lost.any() else None


@pytest.fixture(scope="module")
def cases():
    graphs = [dense(seed, inputs=2, widths=(10, 10)) for seed in range(5)]
    graphs += [with_shortcut(seed) for seed in range(3)]
    problems = [(graph, *examples(graph, 1)) for graph in graphs]
    found = [(*problem, boundary(*problem)) for problem in problems]
    return [case for case in found if case[-1] and case[-1] > 0.05]


def ball(epsilon):
    return Ball.within("none", math.inf, epsilon)


def is_open(graph, x, label, epsilon):
    prover = Prover(Network(graph.to("cpu", torch.float64)), x.double(), label, ball(epsilon))
    return not prover.at_epsilon(["crown"]).certified.item()


def test_the_solver_agrees_with_a_grid_on_both_sides_of_the_boundary(cases):
    assert sum(is_open(*case[:3], case[3] - 0.03) for case in cases) >= 3
    for graph, x, label, distance in cases:
        assert settle(graph, x, label, ball(distance - 0.03), 60) == ("certified", None)
        status, point = settle(graph, x, label, ball(distance + 0.005), 60)
        assert status == "falsified"
        assert (point - x).abs().max() <= distance + 0.005 + 1e-7
        assert logits(graph, point).argmax() != label


def test_the_program_alone_reaches_a_lost_point(cases):
    for graph, x, label, distance in cases:
        network = Network(graph.to("cpu", torch.float64))
        encoded = mixed_integer.MixedIntegerProgram(
            ForwardPass(network, Region(x.double(), ball(distance + 0.005)), "crown")
        )
        rivals = margin_columns(label, graph.classes)[0, :, 1].split(1)
        solutions = [encoded.reach(label, rival, 0, Budget(60)).x for rival in rivals]
        points = [encoded.point(each).float() for each in solutions if each is not None]
        assert points
        assert all(lost_margin(logits(graph, point), label) > -1e-4 for point in points)


def test_no_time_or_too_large_a_program_leaves_an_input_unknown(cases, monkeypatch):
    graph, x, label, distance = next(case for case in cases if is_open(*case[:3], case[3] - 0.03))
    assert settle(graph, x, label, ball(distance - 0.03), 0) == ("unknown", None)
    monkeypatch.setattr(mixed_integer, "MAX_BINARIES", 0)
    assert settle(graph, x, label, ball(distance - 0.03), 60) == ("unknown", None)


@pytest.mark.parametrize(("floor", "status"), [(1e-7, "unknown"), (1e-2, "certified")])
def test_a_margin_within_the_tolerance_is_not_certified(floor, status):
    # The margin is relu(x) − relu(x) + floor everywhere, which no plane can show.
    b = Builder(0, (1,))
    b.weights |= {"up": torch.ones(2, 1), "down": torch.zeros(4, 2), "bias": torch.zeros(4)}
    b.weights["down"][0], b.weights["bias"][0] = torch.tensor([1.0, -1.0]), floor
    b.op("linear", b.op("relu", b.op("linear", INPUT, "up", None)), "down", "bias")
    assert settle(b.graph(), torch.zeros(1, 1), torch.tensor([0]), ball(1), 60) == (status, None)


@pytest.mark.slow
def test_the_solver_is_not_imported_until_it_runs():
    code = (
        "import sys, certmark_core.robustness.exact, certmark_core.robustness.probe;"
        "sys.exit('scipy.optimize' in sys.modules or 'scipy.sparse' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_neuron_with_no_axis_of_its_own_is_encoded():
    # The label leads by 0.25 + relu(s) − s for s = x₀ + x₁ − 1. CROWN's lower line loses that.
    b = Builder(0, (2,))
    b.weights |= {"one": torch.ones(()), "last": torch.eye(4)[:, :1], "bias": torch.eye(4)[0] / 4}
    s = b.op("sub", b.op("reshape", b.op("sum", INPUT, dim=[1], keepdim=True), shape=[-1]), "one")
    lead = b.op("reshape", b.op("sub", b.op("relu", s), s), shape=[-1, 1])
    b.op("linear", lead, "last", "bias")
    problem = b.graph(), torch.tensor([[0.5, 0.4]]), torch.tensor([0])

    assert is_open(*problem, 0.3)
    assert settle(*problem, ball(0.3), 60) == ("certified", None)


@pytest.mark.parametrize("offset", [2.0**60, 2.0**52])
def test_a_sum_that_float64_loses_is_not_certified(offset):
    # The margin is ½ − (relu(x + offset) − offset), and so −0.4 at x = 0.9 in real arithmetic.
    b = Builder(0, (1,))
    b.weights |= {
        "one": torch.ones(1, 1),
        "up": torch.tensor([offset]),
        "last": -torch.eye(4)[:, :1],
    }
    b.weights |= {"down": -b.weights["up"], "bias": torch.eye(4)[0] / 2}
    lost = b.op("linear", b.op("relu", b.op("linear", INPUT, "one", "up")), "one", "down")
    b.op("linear", lost, "last", "bias")

    status, _ = settle(b.graph(), torch.tensor([[0.9]]), torch.tensor([0]), ball(0.05), 60)

    assert status == "unknown"
