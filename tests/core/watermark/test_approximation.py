import math

import numpy as np
import pytest
import torch

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.selection import Selection
from certmark_core.watermark import approximation


def trial_of(weights, nodes, x, y, patterns=None):
    graph = Graph(nodes, (x.shape[1],), len(next(iter(weights.values()))), weights)
    return Trial(graph, Selection.of(graph, patterns), x, torch.tensor(y))


def test_the_gradient_factor_is_the_unit_balls_volume_times_a_power_of_sigma():
    assert 10 ** approximation.log10_gradient_factor(2, 3) == pytest.approx(4 / 3 * math.pi * 4)
    assert round(approximation.log10_gradient_factor(1, 166_406)) == -331_874


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (2, 2), (3, 1.5), (math.inf, 1)])
def test_first_order_radius_is_the_true_distance_for_a_linear_model(norm, dual):
    weights = {"w": torch.tensor([[1.0, 2.0], [0.5, 0.0], [0.0, 1.5]])}
    x = torch.tensor([[3.0, 4.0], [3.0, 4.0]])
    trial = trial_of(weights, (Node("%out", "linear", (INPUT, "w", None)),), x, [0, 1])
    # The logits are 11, 1.5 and 6, and a margin's gradient is (x, −x).
    expected = [5 / np.linalg.norm([3, 4, 3, 4], dual), 0]
    assert approximation.first_order_radii(trial, norm) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("sigma", [1e-200, 0.01, 1e12])
def test_published_radius_follows_equation_22_without_overflow(sigma):
    # The logits are (z, 0), with z = w₁ + 2w₂ = 1, so a·∇f₀ = 3a·f₀(1 − f₀) and ω₂ = π.
    nodes = (
        Node("%z", "linear", (INPUT, "w", None)),
        Node("%out", "pad", ("%z",), {"pad": [0, 1]}),
    )
    trial = trial_of({"w": torch.tensor([[0.5, 0.25]])}, nodes, torch.tensor([[1.0, 2.0]]), [0])
    f = 1 / (1 + math.exp(-1))
    smoothed = min(1, f + math.pi * sigma * 2 * 3 * f * (1 - f))
    found = approximation.published_radii(trial, sigma, a=-2)
    assert found / sigma == pytest.approx([(2 * smoothed - 1) / 2], rel=1e-6)
