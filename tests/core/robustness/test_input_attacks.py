import math

import pytest
import torch

from certmark_core.bounds.regions import Ball
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.robustness.counterexamples import refutes
from certmark_core.robustness.input_attacks import pgd
from support.small_networks import dense, examples

WEIGHT = torch.tensor([[0.0, 0.0, 0.0, 0.0], [3.0, -2.0, 1.0, 0.5]])
LINEAR = Graph((Node("%0", "linear", (INPUT, "w", None)),), (4,), 2, {"w": WEIGHT})
FIRST = torch.tensor([0])


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (1.5, 3), (2, 2), (math.inf, 1)])
def test_on_a_linear_model_attacks_gain_epsilon_times_the_dual_norm(norm, dual):
    x, ball = torch.full((1, 4), 0.5), Ball(norm, 0.1)
    generator = torch.Generator().manual_seed(0)
    best = 0.1 * WEIGHT[1].norm(dual).item()
    fgsm = pgd(LINEAR, x, FIRST, ball, steps=1)
    assert float((fgsm - x) @ WEIGHT[1]) == pytest.approx(best, rel=1e-4)
    point = pgd(LINEAR, x, FIRST, ball, steps=30, generator=generator)
    assert float((point - x) @ WEIGHT[1]) == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize("norm", [1, 1.5, 2, 7, math.inf])
def test_float32_points_lie_in_the_ball_and_the_range_exactly(norm):
    graph = dense(0)
    x, labels = examples(graph, 200)
    generator = torch.Generator().manual_seed(0)
    points = pgd(graph, x, labels, Ball(norm, 0.1), steps=5, generator=generator)
    distances = (points.double() - x.double()).norm(norm, dim=1)
    assert points.dtype == torch.float32
    assert 0.0999 < distances.max() <= 0.1
    assert 0 <= points.min() <= points.max() <= 1


def test_a_counterexample_needs_a_clear_loss_inside_the_ball_and_the_range():
    x = torch.tensor([[0.25, 0.5, 0, 0]]).expand(4, 4)
    inside, tied, far, outside = [0, 0, 0.3, 0], [0, 0, 0.25, 0], [0, 0, 0.5, 0], [0.3, 0, 0, -0.1]
    points = x + torch.tensor([inside, tied, far, outside])
    found = refutes(LINEAR, points, x, FIRST.expand(4), Ball(math.inf, 0.4))
    assert found.tolist() == [True, False, False, False]
