import math
from dataclasses import replace

import pytest
import torch

from certmark_core.bounds.linear import forward, lines
from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import (
    MARGIN,
    Planes,
    margin_columns,
    margin_planes,
    planes_of,
)
from certmark_core.bounds.regions import Ball, Region, dual_exponent
from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.certify import is_tunable, tuned_planes
from certmark_core.robustness.input_attacks import confined
from support.random_graphs import random_graph
from support.small_networks import Builder, dense_rows, examples, margins_at

SEEDS = range(32)
NORMS = [math.inf, 2, 1, 3]


def setting(seed):
    graph = random_graph(seed).to("cpu", torch.float64)
    x, labels = examples(graph, 2, seed)
    norm = NORMS[seed % len(NORMS)]
    epsilon = torch.tensor([0.003, 0.05]).double() * x[0].numel() ** (0.7 / norm)
    return graph, x.double(), labels, Ball(norm, epsilon)


def up_to(graph, name):
    return replace(graph, nodes=graph.nodes[: [node.name for node in graph.nodes].index(name) + 1])


def test_the_graphs_hold_what_they_are_for():
    nodes = [node for seed in SEEDS for node in random_graph(seed).nodes]
    pads = [node.attrs for node in nodes if node.op == "pad"]
    assert any(min(each["pad"]) < 0 < max(each["pad"]) and each["value"] for each in pads)
    assert {"amax", "max_pool2d", "sigmoid", "tanh", "cat"} <= {node.op for node in nodes}


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_no_point_lies_under_a_plane_or_outside_a_box(seed):
    graph, x, labels, ball = setting(seed)
    network, generator = Network(graph), torch.Generator().manual_seed(seed)
    network.spent.clear()  # So that every box is kept.
    passes = [forward.ForwardPass(network, Region(x, ball), method, 2.0**-10) for method in METHODS]
    planes = [
        planes_of(each, MARGIN, 0.0, margin_columns(labels, graph.classes)) for each in passes
    ]
    if is_tunable(network):
        planes.append(tuned_planes(network, Region(x, ball), labels, 3, 2.0**-10))

    noise = torch.randn(40, *x.shape, generator=generator).double()
    slopes = planes[-1].slope.transpose(0, 1).reshape(-1, *x.shape)
    moves = torch.cat([noise[:20].sign(), noise[20:] ** 5, -1e3 * slopes, 1e3 * slopes])
    copies = torch.arange(len(x)).repeat(len(moves))
    points = confined((x + moves).flatten(0, 1), x[copies], ball.of(copies))

    margins = margins_at(graph, points, labels[copies])
    for each in planes:
        spread = Planes(each.region.of(copies), each.slope[copies], each.value[copies])
        assert (spread.at(points) <= margins).all()
    for node in graph.nodes:
        reached = logits(up_to(graph, node.name), points)
        for box in (each.boxes[node.name] for each in passes):
            assert ((reached - box.centre[copies]).abs() <= box.half_width[copies] + 1e-12).all()


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_windows_equal_dense_rows(seed, monkeypatch):
    graph, x, labels, ball = setting(seed)
    windowed = margin_planes(Network(graph), Region(x, ball), labels, "fastlin")

    monkeypatch.setattr(forward, "unit_rows", dense_rows)
    whole = margin_planes(Network(graph), Region(x, ball), labels, "fastlin")
    torch.testing.assert_close(windowed.value, whole.value, atol=1e-8, rtol=1e-8)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_first_layer_moves_by_the_dual_norm_of_its_jacobian(seed):
    graph, x, _, _ = setting(seed)
    ball = Ball.within("none", [1, 2, 3][seed % 3], 0.25)
    first = next(at for at, node in enumerate(graph.nodes) if node.op in (*lines.RULES, "amax"))
    source = graph.nodes[first].inputs[0]
    same = Node("%same", "add", (source, "%zero"))
    head = replace(graph, nodes=(*graph.nodes[:first], same), constants={"%zero": x.new_zeros(())})
    network = Network(replace(head, nodes=(*head.nodes, Node("%last", "relu", ("%same",)))))
    units = torch.eye(x[0].numel()).double().view(-1, *x.shape[1:])
    jacobian = logits(head, x[:1] + units) - logits(head, x[:1])

    box = forward.ForwardPass(network, Region(x[:1], ball), "crown").boxes["%same"]

    expected = 0.25 * torch.linalg.vector_norm(jacobian, dual_exponent(ball.norm), dim=0)
    torch.testing.assert_close(box.half_width[0], expected, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("dim", [[1], [2], [3], [1, 2], [1, 3], [2, 3], [1, 2, 3]])
@pytest.mark.parametrize("bounds", ["fastlin", "crown"])
def test_a_maximum_in_a_tiny_ball_has_its_tangent_planes(dim, bounds):
    b = Builder(0, (2, 4, 5))
    graph = b.head(b.op("amax", b.conv(INPUT, 3, 2), dim=dim, keepdim=True))
    x, labels = examples(graph, 2)
    graph, point = graph.to("cpu", torch.float64), x.double().requires_grad_()

    planes = margin_planes(
        Network(graph), Region(point.detach(), Ball(math.inf, 1e-9)), labels, bounds
    )

    margins = margins_at(graph, point, labels)
    torch.testing.assert_close(planes.value, margins, atol=1e-7, rtol=0)
    gradient = torch.autograd.grad(margins.sum(), point)[0]
    torch.testing.assert_close(planes.slope.sum(1), gradient.flatten(1))
