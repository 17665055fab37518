import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from certmark_core.bounds.intervals import margin_bounds
from certmark_core.bounds.linear import backward, forward, transposes
from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import Planes, margin_planes
from certmark_core.bounds.regions import Ball, Box, Region
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.input_attacks import confined, lost_margin, pgd
from certmark_core.schemas.errors import InputError
from support.small_networks import CLASSES, NETWORKS, Builder, dense_rows, examples, margins_at

NORMS = [1, 1.5, 2, 3, math.inf]


def setting(name, seed, count=3):
    graph = NETWORKS[name](seed).to("cpu", torch.float64)
    x, labels = examples(graph, count, seed)
    return graph, x.double(), labels


def test_the_random_networks_use_every_affine_rule():
    used = {node.op for make in NETWORKS.values() for node in make(0).nodes}
    assert used >= transposes.RULES.keys()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_no_sampled_or_attacked_point_lies_under_a_plane(name, norm):
    graph, x, labels = setting(name, seed=NORMS.index(norm))
    generator = torch.Generator().manual_seed(0)
    ball = Ball(norm, torch.tensor([0.004, 0.04, 0.3]).double() * x[0].numel() ** (0.7 / norm))
    copies = torch.arange(3).repeat_interleave(60)
    wide, many, their = ball.of(copies), x[copies], labels[copies]
    noise = torch.randn(many.shape, generator=generator).double()
    targets = (their + 1 + torch.arange(180) % (CLASSES - 1)) % CLASSES
    loss = partial(lost_margin, targets=targets)
    points = [
        many,
        confined(many + noise.sign(), many, wide),
        confined(many + noise**5 / 100, many, wide),
        pgd(graph, many, their, wide, steps=8, generator=generator, loss=loss),
    ]

    for bounds in METHODS:
        planes = margin_planes(Network(graph), Region(x, ball), labels, bounds, rounding=2.0**-10)
        spread = Planes(planes.region.of(copies), planes.slope[copies], planes.value[copies])
        for point in points:
            assert (spread.at(point) <= margins_at(graph, point, their)).all()
            assert (planes.lowest()[copies] <= spread.at(point) + 1e-12).all()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("norm", [2, math.inf])
def test_no_point_leaves_the_bounds_of_a_hidden_value(name, norm):
    graph, x, _ = setting(name, seed=7, count=1)
    ball, network = Ball(norm, 0.03), Network(graph)
    many = x.expand(24, *x.shape[1:])
    passes = [forward.ForwardPass(network, Region(x, ball), method) for method in METHODS]
    for node in network.activations:
        source = node.inputs[0]
        head = replace(graph, nodes=graph.nodes[: [n.name for n in graph.nodes].index(source) + 1])
        neurons = torch.linspace(0, network.size(source) - 1, 12).long().repeat(2)
        signs = torch.tensor([1.0, -1.0]).repeat_interleave(12)

        def pushed(value, chosen, signs=signs):
            return signs * value.flatten(1).gather(1, chosen[:, None])[:, 0]

        reached = logits(head, pgd(head, many, neurons, ball, steps=4, loss=pushed))
        for each in passes:
            box = each.boxes[source]
            assert ((reached - box.centre).abs() <= box.half_width + 1e-12).all()


@pytest.mark.parametrize("bounds", ["fastlin", "crown", "ibp_linear", "crown_ibp"])
@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "pooled"])
def test_planes_of_a_tiny_ball_are_the_tangent_planes(name, bounds):
    graph, x, labels = setting(name, seed=1, count=2)
    planes = margin_planes(Network(graph), Region(x, Ball(math.inf, 1e-8)), labels, bounds)

    point = x.clone().requires_grad_()
    true = margins_at(graph, point, labels)
    torch.testing.assert_close(planes.value, true, atol=1e-6, rtol=0)
    for j in range(CLASSES - 1):
        gradient = torch.autograd.grad(true[:, j].sum(), point, retain_graph=True)[0]
        torch.testing.assert_close(planes.slope[:, j], gradient.flatten(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("bounds", ["fastlin", "crown"])
@pytest.mark.parametrize("name", ["convolutional", "residual", "pooled"])
def test_windows_in_small_batches_equal_dense_rows(name, bounds, norm, monkeypatch):
    graph, x, labels = setting(name, seed=2, count=2)
    ball = Ball(norm, 0.02)
    with monkeypatch.context() as patch:
        patch.setattr(backward, "_CPU_ELEMENTS", 20_000)
        windowed = margin_planes(Network(graph), Region(x, ball), labels, bounds)

    monkeypatch.setattr(forward, "unit_rows", dense_rows)
    whole = margin_planes(Network(graph), Region(x, ball), labels, bounds)
    torch.testing.assert_close(windowed.value, whole.value, atol=1e-10, rtol=0)
    torch.testing.assert_close(windowed.slope, whole.slope, atol=1e-10, rtol=0)


def test_ibp_equals_intervals_with_the_margin_folded():
    graph, x, labels = setting("convolutional", seed=3)
    ball = Ball(math.inf, 0.01)
    planes = margin_planes(Network(graph), Region(x, ball), labels, "ibp")
    box = Box.between((x - 0.01).clamp(0, 1), (x + 0.01).clamp(0, 1))
    expected = margin_bounds(graph, box, labels)[~F.one_hot(labels, CLASSES).bool()].view(3, -1)
    torch.testing.assert_close(planes.lowest(), expected)


def test_ibp_linear_equals_a_forward_pass_of_slopes_and_offsets():
    graph, x, labels = setting("relu", seed=4, count=1)
    ball = Ball.within("none", math.inf, 0.1)
    *hidden, (weight, bias) = zip(*[iter(graph.weights.values())] * 2, strict=True)
    slope, low, high = torch.eye(5).double(), x[0], x[0]
    for w, b in hidden:
        slope, middle, half = w @ slope, w @ (low + high) / 2 + b, w.abs() @ (high - low) / 2
        reach = half + 0.1 * slope.abs().sum(1)
        below, above = (reach - middle).relu(), (middle + reach).relu()
        d = above / (above + below)
        slope, low, high = d[:, None] * slope, d * (middle - half), d * (middle + half + below)

    planes = margin_planes(Network(graph), Region(x, ball), labels, "ibp_linear")

    rows, shift = (each[labels] - each[torch.arange(CLASSES) != labels] for each in (weight, bias))
    torch.testing.assert_close(planes.slope[0], rows @ slope)
    torch.testing.assert_close(planes.value[0], rows.relu() @ low - (-rows).relu() @ high + shift)


@pytest.mark.parametrize("bounds", METHODS)
@pytest.mark.parametrize(("name", "norm"), [("residual", math.inf), ("exported", 2), ("relu", 3)])
def test_gradients_in_the_weights_equal_finite_differences(name, norm, bounds):
    if name == "exported" and METHODS[bounds].style == "adaptive":
        name = "convolutional"  # The slopes that CROWN picks for a sigmoid count as constants.
    graph, x, labels = setting(name, seed=5, count=2)
    ball, generator = Ball(norm, 0.02), torch.Generator().manual_seed(0)
    real = {key: w for key, w in graph.weights.items() if w.is_floating_point()}
    fixed = {node.inputs[at] for node in graph.nodes if node.op == "batch_norm" for at in (3, 4)}
    ways = {key: torch.randn(w.shape, generator=generator).double() for key, w in real.items()}

    def bound(step):
        tensors = {key: real[key] + step * ways[key] for key in real.keys() - fixed}
        return (
            margin_planes(Network(graph, tensors), Region(x, ball), labels, bounds).lowest().sum()
        )

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    gradient = torch.autograd.grad(bound(step), step)[0]
    assert gradient == pytest.approx((bound(1e-8) - bound(-1e-8)).item() / 2e-8, rel=1e-4)


@pytest.mark.parametrize("bounds", METHODS)
def test_the_full_allowance_covers_a_margin_that_float32_loses(bounds):
    # (x + 2²⁴) − 2²⁴ is x in real arithmetic, and 0 in float32.
    b = Builder(0, (CLASSES,))
    b.weights["large"] = torch.tensor(2.0**24)
    b.op("relu", b.op("sub", b.op("add", INPUT, "large"), "large"))
    x, labels, ball = torch.tensor([[0.9, 0.1, 0.1, 0.1]]), torch.tensor([0]), Ball(math.inf, 0.01)
    assert logits(b.graph(), x).count_nonzero() == 0

    network = Network(b.graph().to("cpu", torch.float64))
    real, rounded = (
        margin_planes(network, Region(x.double(), ball), labels, bounds, share)
        for share in (2.0**-10, 1)
    )
    assert (real.lowest() > 0.7).all()
    assert (rounded.value < 0).all()


def test_operators_without_a_rule_are_named():
    b = Builder(0, (3,))
    with pytest.raises(InputError, match=r"no rule for: maximum\..*ReLU"):
        Network(b.head(b.op("maximum", INPUT, b.linear(INPUT, 3))))


def test_a_layer_whose_weights_move_is_refused():
    b = Builder(0, (3,))
    graph = b.head(b.op("linear", INPUT, b.tensor(3, 3), INPUT))
    with pytest.raises(InputError, match="linear by a value that depends on the input"):
        Network(graph)
