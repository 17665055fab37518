import math

import pytest
import torch

from certmark_core.bounds.linear.ball import Ball
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import lowest, margin_planes
from certmark_core.bounds.linear.tuning import tuned_planes
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.interpreter import logits


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
@pytest.mark.parametrize("norm", [2, math.inf])
def test_tuned_planes_are_higher_than_crowns_and_under_the_margin_on_a_grid(activation, norm):
    rng = torch.Generator().manual_seed(0)
    shapes = {"a": (12, 2), "b": (12, 12), "c": (3, 12)}
    weights = {
        name: 2 * torch.randn(shape, generator=rng).double() for name, shape in shapes.items()
    }
    nodes = (
        Node("%1", "linear", (INPUT, "a", None)),
        Node("%2", activation, ("%1",)),
        Node("%3", "linear", ("%2", "b", None)),
        Node("%4", activation, ("%3",)),
        Node("%5", "linear", ("%4", "c", None)),
    )
    graph, x = Graph(nodes, (2,), 3, weights), 0.3 + 0.4 * torch.rand(20, 2, generator=rng).double()
    network, ball, labels = Network(graph), Ball(norm, 0.3), logits(graph, x).argmax(1)
    with torch.no_grad():
        tuned = tuned_planes(network, x, labels, ball, 40, 2.0**-10)
        plain = margin_planes(network, x, labels, ball, "crown")
    assert lowest(tuned, ball).clamp_max(0).sum() > lowest(plain, ball).clamp_max(0).sum() < 0

    steps = torch.linspace(-0.3, 0.3, 25).double()
    for move in torch.cartesian_prod(steps, steps):
        if move.norm(norm) <= 0.3:
            scores = logits(graph, x + move)
            margins = scores.gather(1, labels[:, None]) - scores.gather(1, tuned.rivals)
            assert (tuned.at(x + move) <= margins).all()
