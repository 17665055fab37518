"""Bounds in float32, held against runtimes that merge or reorder the steps of a product."""

import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from certmark_core.bounds.intervals import FLOAT32_RULES, interval_radii, margin_bounds
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import margin_planes
from certmark_core.bounds.regions import Ball, Box, Region
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.interpreter import logits
from certmark_core.schemas.files import NamedFile
from certmark_core.smoothing.selection import Selection
from support.model_files import Files, read, refusal
from support.onnx_text import save_onnx

FIRST = torch.tensor([0])


def bounds(graph, x):
    """On the first logit less the second, by intervals and by planes."""
    graph, x = graph.to("cpu", torch.float64), x.double()
    planes = margin_planes(Network(graph), Region(x, Ball(math.inf, 0.0)), FIRST, "crown", 1.0)
    return margin_bounds(graph, x, FIRST, rounding=True)[0, 1].item(), planes.lowest().item()


@pytest.mark.parametrize(
    "body",
    [
        "z = MatMul(x, zero) k = Relu(z) r = Add(k, big) m = MatMul(x, w) h = Add(m, r)",
        "h = Gemm<alpha=0.5>(x, double, big)",
        "m = MatMul(x, w) h = BatchNormalization<epsilon=0.0>(m, one, big, nought, one)",
    ],
)
def test_a_sum_that_starts_from_a_later_addend(tmp_path, body):
    """The terms add up to 76, in blocks that are each too small to change 2²⁴."""
    w = np.zeros((256 * 80, 2))
    w[:, 0] = 0.95 / 256
    numbers = {"zero": 0 * w, "double": 2 * w, "big": [2**24, 0], "one": [1, 1], "nought": [0, 0]}
    body += " g = Sub(h, big) y = MatMul(g, eye)"
    file = save_onnx(tmp_path / "m.onnx", body, len(w), 2, w=w, eye=np.eye(2), **numbers)
    x = torch.ones(1, len(w))
    (scores,) = onnxruntime.InferenceSession(file).run(None, {"x": np.ones((2, len(w)), "f")})

    graph, margin = read(NamedFile("m.onnx", file)).graph, scores[0, 0] - scores[0, 1]
    assert max(bounds(graph, x)) <= margin
    assert margin > 0 or interval_radii(graph, Selection.of(graph, ["eye"]), x, FIRST) == [0]


def test_factors_that_are_folded_into_the_weights_one_by_one():
    """Two terms nearly cancel. Every fold rounds one weight down, and the other by nothing."""
    weight = folded = torch.tensor([[1.5, -1.0], [0.0, 0.0]])
    nodes, factors = [Node("%0", "linear", (INPUT, "w", None))], {}
    for at in range(200):
        options = 1 + torch.arange(-40, 40) * 2.0**-23
        exact = options[:, None].double() * folded[0].double()
        factor = options[(exact.float() - exact).sum(1).argmin()]
        folded, factors[f"%k{at}"] = folded * factor, factor
        nodes.append(Node(f"%{at + 1}", "mul", (f"%{at}", f"%k{at}")))
    graph = Graph(tuple(nodes), (2,), 2, {"w": weight}, constants=factors)
    x = torch.tensor([[0.5, 0.75]])
    assert logits(graph, x)[0, 0] == 0

    assert max(bounds(graph, x)) <= (x @ folded.T)[0, 0] < 0


def test_factors_on_both_sides_of_a_product_that_cancels(tmp_path):
    """The runtime applies both at the end, to terms of 2¹²⁸."""
    body = """s = MatMul(x, spread) a = Relu(s) l = Mul(a, small) m = MatMul(l, w)
        h = Mul(m, large) k = Relu(h) y = MatMul(k, head)"""
    numbers = {"spread": [[2.0**60] * 2], "w": [[2.0**68], [-(2.0**68)]], "head": [[1, 0]]}
    file = save_onnx(tmp_path / "m.onnx", body, 1, 2, small=2.0**-60, large=2.0**30, **numbers)
    (scores,) = onnxruntime.InferenceSession(file).run(None, {"x": np.ones((1, 1), "f")})
    assert not np.isfinite(scores).all()

    graph = read(NamedFile("m.onnx", file)).graph
    assert np.isnan(bounds(graph, torch.ones(1, 1))).all()


def test_no_radius_reaches_weights_that_overflow_when_factors_are_folded_in(tmp_path):
    """The convolution sees only zeros, and an infinite weight times 0 is NaN."""
    body = """n = Neg(x) r = Relu(n) c = Conv(r, w) a = Mul(c, large) b = Mul(a, large)
        d = Mul(b, small) s = Add(d, x) f = Flatten(s) y = MatMul(f, head)"""
    numbers = {"large": 2.0**64, "small": 2.0**-100, "head": [[1000, 0]]}
    x = torch.ones(1, 1, 1, 1)

    def file(weight):
        return save_onnx(tmp_path / "m.onnx", body, "1,1,1", 2, w=[[[[weight]]]], **numbers)

    assert np.isnan(onnxruntime.InferenceSession(file(1.01)).run(None, {"x": x.numpy()})).all()

    graph = read(NamedFile("m.onnx", file(0.01))).graph
    assert interval_radii(graph, Selection.of(graph, ["w"]), x, FIRST) < 1


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "kernel"),
    [
        ("softplus", [95.0], {"threshold": 100}, partial(nn.functional.softplus, threshold=100)),
        ("softplus", [95.0], {}, nn.functional.softplus),
        ("mul", [2.0**100, 2.0**-90], {}, lambda a, b: torch.addcmul(b, a, b, value=2**30)),
        ("mul", [2.0**60, 2.0**-90], {}, lambda a, b: torch.addcmul(b, a, b, value=2**30)),
    ],
)
def test_nothing_is_known_just_where_a_kernel_overflows_on_the_way(op, operands, attrs, kernel):
    operands = [torch.tensor([each]) for each in operands]
    assert kernel(*(each.double() for each in operands)) < 1e20

    out = FLOAT32_RULES[op](*(Box.around(each.double(), 0.0) for each in operands), **attrs)

    assert out.upper.isfinite() == kernel(*operands).isfinite()


def test_a_fixed_value_at_the_step_of_a_softplus_may_fall_on_either_side():
    x, attrs = torch.tensor([5.0]), {"beta": float(np.float32(0.1)), "threshold": 0.5}
    narrow, wide = (nn.functional.softplus(each, **attrs) for each in (x, x.double()))
    assert narrow - wide > 4

    out = FLOAT32_RULES["softplus"](x.double(), **attrs)

    assert out.lower <= wide < narrow <= out.upper


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.head = scale, nn.Linear(4, 2)

    def forward(self, x):
        x = x.view(-1, 1, 2, 2)
        mixed = nn.functional.scaled_dot_product_attention(x, x, x, scale=self.scale)
        return self.head(mixed.flatten(1))


def test_a_factor_that_a_kernel_applies_too_late_to_prevent_overflow_is_refused(tmp_path):
    network, x = Attention(2.0**-126), torch.full((2, 4), 2.0**65)
    assert network(x).isnan().all()
    assert network.double()(x.double()).isfinite().all()

    file = Files(tmp_path).pt2(network.float(), (4,))
    assert "a factor as far from 1" in refusal(file, "unsupported_operator")
    assert "a scale of 0" in refusal(
        Files(tmp_path).pt2(Attention(0.0), (4,)), "unsupported_operator"
    )
    assert read(Files(tmp_path).pt2(Attention(8.0), (4,))).graph.classes == 2
