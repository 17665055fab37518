"""`bound` with any rows C, d, over boxes and balls that differ from input to input."""

import math
from dataclasses import replace
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from certmark_core.bounds.linear import backward
from certmark_core.bounds.linear.forward import METHODS, ROUNDING
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import bound, margin_planes
from certmark_core.bounds.regions import Ball, Region
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.input_attacks import pgd
from support.random_graphs import random_graph
from support.small_networks import CLASSES, Builder, dense

REAL = ROUNDING["real"]


def drawn(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).double() for shape in shapes]


def question(graph, seed, scale=1.0):
    """Three lopsided boxes, each with one pinned feature, and five rows C, d for each."""
    shape = (3, *graph.input_shape)
    lower, width, C, d = drawn(seed, shape, shape, (3, 5, graph.classes), (3, 5))
    width.view(3, -1)[:, -1] = 0
    return graph.to("cpu", torch.float64), lower, lower + scale * width.abs(), C, d


def answers(graph, points, C, d):
    """C·f(x) + d at points (P, N, ...), as (P, N, R)."""
    outputs = logits(graph, points.flatten(0, 1)).view(*points.shape[:2], -1)
    return torch.einsum("nrk,pnk->pnr", C, outputs) + d


def grid(lower, upper, steps):
    shares = torch.cartesian_prod(*[torch.linspace(0, 1, steps).double()] * lower.shape[1])
    return lower.lerp(upper, shares[:, None])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_linear_model_gets_the_least_of_its_corners(method, outputs):
    b = Builder(0, (6,))
    b.linear(INPUT, outputs)
    graph, lower, upper, C, d = question(replace(b.graph(), classes=outputs), seed=1)
    least = answers(graph, grid(lower, upper, 2), C, d).amin(0)

    found = bound(Network(graph), Region.box(lower, upper), C, d, method, REAL).lowest()

    assert (found < least).all()
    # The allowance is eleven roundings of 2⁻³⁴, on sums below 100.
    torch.testing.assert_close(found, least, atol=1e-7, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (1.5, 3), (2, 2), (math.inf, 1)])
def test_a_linear_model_falls_by_each_radius_times_the_dual_norm(method, norm, dual):
    graph, x, _, C, d = question(dense(0, widths=()), seed=2)
    radii = torch.tensor([0.0, 0.1, 2.0]).double()
    steepness = (C @ graph.weights["w0"]).norm(dual, dim=2)
    region = Region(x, replace(Ball.within("none", norm, 0), epsilon=radii))

    found = bound(Network(graph), region, C, d, method).lowest()

    torch.testing.assert_close(found, answers(graph, x[None], C, d)[0] - radii[:, None] * steepness)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_halving_a_box_stays_under_a_grid_and_closes_in_on_it(method, activation):
    graph, lower, upper, C, d = question(dense(1, activation, inputs=3), seed=3, scale=0.5)
    gaps = []
    for share in (1, 2.0**-6):
        top = lower.lerp(upper, share)
        least = answers(graph, grid(lower, top, 15), C, d).amin(0)
        found = bound(Network(graph), Region.box(lower, top), C, d, method, REAL).lowest()
        assert (found <= least).all()
        gaps.append((least - found).max())
    # Intervals err in proportion to the box, until they saturate, and planes by far less.
    assert gaps[1] < gaps[0] / (16 if METHODS[method].style == "flat" else 64)


@pytest.mark.parametrize("seed", range(12))
def test_no_corner_or_attacked_point_of_a_random_graph_lies_under_a_plane(seed):
    graph, lower, upper, C, d = question(random_graph(seed), seed, scale=0.02)
    region = Region.box(lower, upper)
    corners = lower.where(drawn(seed, (20, *lower.shape))[0] > 0, upper)

    def first_row_falls(outputs, labels):
        return -(C[:, 0] * outputs).sum(1)

    attacked = pgd(graph, region.x, None, region.ball, steps=5, loss=first_row_falls)
    assert ((lower <= attacked) & (attacked <= upper)).all()
    points = torch.cat([corners, attacked[None]])
    true = answers(graph, points, C, d)

    for method in METHODS:
        planes = bound(Network(graph), region, C, d, method, REAL)
        assert (torch.stack([planes.at(point) for point in points]) <= true).all()
        assert (planes.lowest() <= true).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("norm", [2, math.inf])
def test_a_row_of_the_batch_is_bounded_as_it_is_alone(method, norm, monkeypatch):
    graph, lower, upper, C, d = question(dense(2), seed=4, scale=0.3)
    x, radii = lower.lerp(upper, 0.25), torch.tensor([0.05, 0.1, 0.2]).double()
    region = Region(x, Ball(norm, radii, lower, upper))
    monkeypatch.setattr(backward, "_CPU_ELEMENTS", 32)  # Batches of rows straddle the inputs.

    together = bound(Network(graph), region, C, d, method).lowest()

    for at in range(3):
        ball = Ball(norm, radii[at].item(), tuple(lower[at].tolist()), tuple(upper[at].tolist()))
        for alone in (Region(x[at, None], ball), region.of(slice(at, at + 1))):
            found = bound(Network(graph), alone, C[at], d[at], method).lowest()
            torch.testing.assert_close(found[0], together[at])


def test_shared_and_sparse_rows_equal_the_same_rows_written_out():
    graph, lower, upper, C, d = question(dense(3), seed=5, scale=0.2)
    columns = torch.randint(CLASSES, (3, 5, 3), generator=torch.Generator().manual_seed(0))
    assert (columns[..., 0] == columns[..., 1]).any()
    written = (C[..., :3, None] * F.one_hot(columns, CLASSES)).sum(2)

    def lowest(C, d, columns=None):
        region = Region.box(lower, upper)
        return bound(Network(graph), region, C, d, "crown", REAL, columns).lowest()

    torch.testing.assert_close(lowest(C[..., :3], d, columns), lowest(written, d))
    torch.testing.assert_close(lowest(C[0], 0.5), lowest(C[0].repeat(3, 1, 1), 0 * d + 0.5))


def test_gradients_in_the_rows_and_the_box_equal_finite_differences():
    graph, lower, upper, C, d = question(dense(4, inputs=2), seed=6, scale=0.3)

    def lowest(lower, upper, C, d):
        return bound(Network(graph), Region.box(lower, upper), C, d, "fastlin").lowest()

    # A box's radius is that of its widest feature, which ties with that feature's own room.
    arguments = [each.requires_grad_() for each in (lower, upper + 0.1, C, d)]
    assert torch.autograd.gradcheck(lowest, arguments, fast_mode=True)


@pytest.mark.parametrize("width", [3, 4000])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e15), (1e-320, 0)])
def test_the_allowance_covers_the_rows_own_sums(width, scale, offset):
    """The model only moves its input, so it brings no allowance of its own."""
    b = Builder(0, (width,))
    b.flat(INPUT)
    x, C = drawn(7, (1, width), (8, width))
    x, C = x.abs(), C.abs() * scale
    network = Network(replace(b.graph(), classes=width, weights={"type": x}))

    found = bound(network, Region.box(x, x), C, offset, "crown", REAL).lowest()[0]

    for row, low in zip(C.tolist(), found.tolist(), strict=True):
        products = (Fraction(c) * Fraction(y) for c, y in zip(row, x[0].tolist(), strict=True))
        exact = sum(products) + Fraction(offset)
        assert exact * Fraction(1 - 1e-10) - Fraction(1e-200) < Fraction(low) < exact


@pytest.mark.parametrize("wrong", [math.nan, math.inf, 1e308])
def test_a_row_that_is_not_finite_proves_nothing_and_spoils_no_other(wrong):
    graph, lower, upper, C, d = question(dense(0), seed=8)
    graph.weights["w7"].fill_(10)
    C[0, 0] = wrong

    found = bound(Network(graph), Region.box(lower, upper), C, d, "crown", REAL).lowest()

    assert not found[0, 0] > -math.inf
    assert found.flatten()[1:].isfinite().all()


@pytest.mark.parametrize("upper", [[[-1.0, 1]], [[math.inf, 1]], [[math.nan, 1]], [[1.0]]])
def test_an_empty_unbounded_or_misshapen_box_is_refused(upper):
    with pytest.raises(ValueError, match="a box needs"):
        Region.box(torch.zeros(1, 2), torch.tensor(upper))


def test_rows_of_another_width_and_rounding_in_float32_are_refused():
    network, region = Network(dense(0)), Region.box(torch.zeros(1, 5), torch.ones(1, 5))
    for C in (torch.ones(2, 1), torch.ones(CLASSES)):
        with pytest.raises(ValueError, match="rows of 4 outputs"):
            bound(network, region, C, 0.0, "crown")
    with pytest.raises(ValueError, match="float64"):
        bound(network, region, torch.eye(CLASSES), 0.0, "crown", REAL)


def test_the_margins_of_many_classes_are_never_written_out_at_once():
    b, sizes = Builder(0, (4,)), []
    b.linear(b.op("relu", b.linear(INPUT, 4)), 1000)
    network = Network(replace(b.graph(), classes=1000))

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        margin_planes(network, Region(torch.ones(8, 4), Ball(2, 0.1)), torch.arange(8), "crown")

    assert max(sizes) < 8 * 999 * 1000 / 10
