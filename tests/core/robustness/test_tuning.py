import math

import pytest
import torch

from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import margin_planes
from certmark_core.bounds.regions import Ball, Region
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.certify import tuned_planes
from certmark_core.robustness.plane_distance import signed_distance
from support.small_networks import dense, examples, margins_at


@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
@pytest.mark.parametrize("norm", [2, math.inf])
def test_tuned_planes_are_farther_than_crowns_and_under_the_margin_on_a_grid(activation, norm):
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
        tuned = tuned_planes(network, Region(x, ball), labels, 40, 2.0**-10)
        plain = margin_planes(network, Region(x, ball), labels, "crown", 2.0**-10)
    far, near = (signed_distance(each) for each in (tuned, plain))
    assert (far >= near).all()
    assert (far > near + 1e-3).any()

    steps = torch.linspace(-0.3, 0.3, 25).double()
    for move in torch.cartesian_prod(steps, steps):
        if move.norm(norm) <= 0.3:
            assert (tuned.at(x + move) <= margins_at(graph, x + move, labels)).all()


def test_what_the_gradient_keeps_grows_with_the_width_and_not_with_its_square():
    def kept(width):
        graph = dense(0, "tanh", inputs=width, widths=(width,) * 3).to("cpu", torch.float64)
        (x, labels), sizes = examples(graph, 2), []
        weights = {weight.data_ptr() for weight in graph.weights.values()}

        def keep(tensor):
            sizes.append(0 if tensor.data_ptr() in weights else tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            tuned_planes(Network(graph), Region(x.double(), Ball(math.inf, 1)), labels, 1, 2.0**-10)
        # The magnitudes of each weight matrix are kept too, once for the whole batch.
        return sum(size for size in sizes if size != width**2)

    assert 0 < kept(160) < 4.1 * kept(40)
