"""Bounds through smooth activations, products, LayerNorm, softmax and attention."""

import math
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.bounds.fusing import fused
from certmark_core.bounds.intervals import margin_bounds
from certmark_core.bounds.linear import forward, lines
from certmark_core.bounds.linear.forward import METHODS, ROUNDING, ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import Planes, bound, margin_planes
from certmark_core.bounds.regions import Ball, Box, Region
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.certify import tuned_planes
from certmark_core.robustness.exact import require_relu
from certmark_core.robustness.input_attacks import confined, lost_margin, pgd
from certmark_core.schemas.errors import InputError
from support import curved_networks
from support.curved_networks import CURVED_NETWORKS, FUSED, Speller, layered
from support.fake_cuda import fake_cuda
from support.local_jobs import LocalInputs
from support.onnx_text import save_onnx
from support.small_networks import CLASSES, NETWORKS, dense_rows, examples, margins_at

REAL = ROUNDING["real"]


def setting(name, seed, count):
    graph = CURVED_NETWORKS[name](seed).to("cpu", torch.float64)
    x, labels = examples(graph, count, seed)
    return graph, x.double(), labels


def test_the_random_networks_use_every_relaxation():
    makers = [*NETWORKS.values(), *CURVED_NETWORKS.values()]
    used = {node.op for make in makers for node in Network(make(0)).activations}
    assert used >= {*lines.RULES, "mul", "matmul"}


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("name", CURVED_NETWORKS)
def test_no_sampled_or_attacked_point_lies_under_a_plane(name, norm):
    graph, x, labels = setting(name, seed=int(norm == 2), count=5)
    ball, generator = Ball(norm, torch.tensor([0, 1e-3, 0.01, 0.1, 1]).double()), torch.Generator()
    copies = torch.arange(5).repeat_interleave(30)
    wide, many, their = ball.of(copies), x[copies], labels[copies]
    noise = torch.randn(many.shape, generator=generator.manual_seed(0)).double()
    loss = partial(lost_margin, targets=(their + 1 + torch.arange(150) % (CLASSES - 1)) % CLASSES)
    points = [
        confined(many + noise.sign(), many, wide),
        confined(many + noise**5 / 100, many, wide),
        pgd(graph, many, their, wide, steps=8, generator=generator, loss=loss),
    ]
    network, margins = Network(graph), [margins_at(graph, each, their) for each in points]

    for method in METHODS:
        planes = margin_planes(network, Region(x, ball), labels, method, REAL)
        spread = Planes(planes.region.of(copies), planes.slope[copies], planes.value[copies])
        assert planes.value[:2].isfinite().all()
        for point, margin in zip(points, margins, strict=True):
            assert not (spread.at(point) > margin).any()


@pytest.mark.parametrize("name", CURVED_NETWORKS)
def test_intervals_for_training_hold_and_close_in_on_a_point(name):
    graph, x, labels = setting(name, seed=2, count=40)
    radii = torch.tensor([0, 1e-3, 0.03, 1]).double().repeat(10).view(-1, *(1,) * (x.ndim - 1))
    floor = margin_bounds(graph, Box.around(x, radii), labels)
    for _ in range(10):
        scores = logits(graph, x + radii * torch.randn_like(x).sign())
        margins = scores.gather(1, labels[:, None]) - scores
        assert not (floor > margins + 1e-6 * (name == "softplus") + 1e-12).any()
    if name != "softplus":  # Its interval takes in the step at the threshold.
        torch.testing.assert_close(floor[::4], margins[::4])


@pytest.mark.parametrize("name", [name for name in CURVED_NETWORKS if name != "softplus"])
def test_planes_of_a_tiny_ball_are_the_tangent_planes(name):
    graph, x, labels = setting(name, seed=1, count=2)
    point = x.clone().requires_grad_()
    true = margins_at(graph, point, labels)
    gradient = torch.autograd.grad(true.sum(), point)[0].flatten(1)

    for method in ("fastlin", "crown"):
        planes = margin_planes(Network(graph), Region(x, Ball(math.inf, 1e-7)), labels, method)
        torch.testing.assert_close(planes.value, true, atol=1e-8, rtol=0)
        torch.testing.assert_close(planes.slope.sum(1), gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["excited", "shared_heads"])
def test_windows_equal_dense_rows(name, monkeypatch):
    graph, x, labels = setting(name, seed=2, count=2)
    question = Region(x, Ball(math.inf, 0.02)), labels, "crown"
    windowed = margin_planes(Network(graph), *question)

    monkeypatch.setattr(forward, "unit_rows", dense_rows)
    torch.testing.assert_close(windowed.value, margin_planes(Network(graph), *question).value)


@pytest.mark.parametrize("method", ["ibp", "fastlin", "ibp_linear"])
@pytest.mark.parametrize("name", ["transformer", "excited", "arithmetic"])
def test_gradients_in_the_weights_equal_finite_differences(name, method):
    graph, x, labels = setting(name, seed=5, count=2)
    generator, region = torch.Generator().manual_seed(0), Region(x, Ball(math.inf, 0.003))
    ways = {key: torch.randn(w.shape, generator=generator) for key, w in graph.weights.items()}

    def floor(step):
        tensors = {key: w + step * ways[key].double() for key, w in graph.weights.items()}
        return margin_planes(Network(graph, tensors), region, labels, method).lowest().sum()

    step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    gradient = torch.autograd.grad(floor(step), step)[0]
    assert gradient == pytest.approx((floor(1e-7) - floor(-1e-7)).item() / 2e-7, rel=1e-3)


@pytest.mark.parametrize("epsilon", [0, 1])
@pytest.mark.parametrize("method", METHODS)
def test_a_transformer_has_finite_gradients_in_float32_however_wide_its_boxes(method, epsilon):
    graph = CURVED_NETWORKS["transformer"](0)
    x, labels = examples(graph, 4)
    tensors = {key: (4 * w).requires_grad_() for key, w in graph.weights.items()}

    region = Region(x, Ball(math.inf, epsilon))
    floor = margin_planes(Network(graph, tensors), region, labels, method).lowest()

    gradients = torch.autograd.grad(floor.sum(), list(tensors.values()))
    assert all(each.isfinite().all() for each in (floor, *gradients))


@pytest.mark.parametrize("name", ["transformer", "excited", "quick_gelu"])
def test_a_gpu_gives_the_same_planes(name):
    graph, x, labels = setting(name, seed=0, count=2)

    def floor(device):
        network, region = Network(graph.to(device, x.dtype)), Region(x.to(device), Ball(2, 0.01))
        return margin_planes(network, region, labels.to(device), "crown", REAL).lowest().cpu()

    with fake_cuda():
        found = floor("cuda")
    torch.testing.assert_close(found, floor("cpu"))


def test_tuned_planes_hold_through_products():
    graph, x, labels = setting("products", seed=3, count=8)
    region = Region(x, Ball(math.inf, 0.3))
    planes = tuned_planes(Network(graph), region, labels, 3, REAL)
    point = pgd(graph, x, labels, region.ball, steps=10)
    assert (planes.lowest() < 0).any()
    assert (planes.at(point) <= margins_at(graph, point, labels)).all()


@pytest.mark.parametrize("spell", FUSED)
def test_a_function_that_is_spelt_out_is_bounded_as_one(spell):
    whole = {node.op for node in fused(layered(spell, 0)).nodes} - {
        "linear",
        "reshape",
        "mul",
        "div",
    }
    assert len(whole) == 1
    assert whole < {"gelu", "silu", "hardswish", "standardise"}


@pytest.mark.parametrize("rounding", [0, REAL])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("op", "scale", "fine"), [("div", 1, 1), ("log", 1, 1), ("exp", 1e4, -1)])
def test_there_is_no_bound_near_a_pole_or_past_an_overflow(op, scale, fine, method, rounding):
    b = Speller(0, (CLASSES,))
    scaled = b.by("mul", INPUT, scale)
    risky = b.op(op, *([INPUT, scaled] if op == "div" else [scaled]))
    # Nothing that follows may hide the failure, though it would confine any number.
    b.op("softmax", b.op("tanh", risky), dim=1)
    network = Network(b.graph().to("cpu", torch.float64))
    x = torch.tensor([[0.05], [fine]]).double().expand(2, CLASSES)
    region, C = Region.box(x - 0.1, x + 0.1), torch.eye(CLASSES)

    floor = bound(network, region, C, 0.0, method, rounding).lowest()

    assert floor[0].isnan().all()
    assert floor[1].isfinite().all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("op", ["log", "sqrt"])
def test_an_end_that_float64_cannot_tell_from_zero_is_not_trusted(op, method):
    b = Speller(0, (CLASSES,))
    b.op(op, INPUT)
    lower = 10 ** torch.linspace(-18, -9, 200).double()[:, None].expand(-1, CLASSES)
    region, C = Region.box(lower, torch.ones_like(lower)), torch.eye(CLASSES)

    floor = bound(Network(b.graph().to("cpu", lower.dtype)), region, C, 0.0, method, REAL).lowest()

    assert not (floor > getattr(lower, op)()).any()
    assert floor[-1].isfinite().all()


_SPELT_NORM = """m = ReduceMean<keepdims = 1>(x, last) d = Sub(x, m) q = Pow(d, two)
    v = ReduceMean<keepdims = 1>(q, last) w = Add(v, eps) s = Sqrt(w) n = Div(d, s)
    g = Mul(n, gain) y = Add(g, shift)"""
_SPELT_GELU = """a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) h = Mul(p, half)
    y = Mul(h, gain)"""
_KERNELS = {
    "layer_norm": "y = LayerNormalization(x, gain, shift)",
    "skip_layer_norm": "s = Add(x, x) y = LayerNormalization(s, gain, shift)",
    "spelt_layer_norm": _SPELT_NORM,
    "softmax": "s = Softmax(x) y = Mul(s, gain)",
    "log_softmax": "s = LogSoftmax(x) y = Mul(s, gain)",
    "gelu": _SPELT_GELU,
    "silu": "s = Sigmoid(x) p = Mul(x, s) y = Mul(p, gain)",
    "hardswish": "h = HardSwish(x) y = Mul(h, gain)",
    "elu": "e = Elu(x) y = Mul(e, gain)",
    "softplus": "s = Softplus(x) y = Mul(s, gain)",
    "powers": "a = Abs(x) p = Pow(a, root) r = Reciprocal(p) q = Div(r, x) y = Mul(q, gain)",
}


@pytest.mark.parametrize("kernel", _KERNELS)
def test_the_full_allowance_covers_what_onnx_runtime_and_pytorch_compute(kernel, tmp_path):
    rng, width = np.random.default_rng(0), 24
    numbers = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "eps": 1e-5}
    tensors = numbers | {name: rng.normal(size=width) for name in ("gain", "shift")}
    body = "last = Constant<value_ints = [-1]>() " + _KERNELS[kernel]
    path = save_onnx(tmp_path / "model.onnx", body, width, width, **tensors)
    graph = LocalInputs(tmp_path).add_model(path).model("model").graph
    # A mean far from 0 is what makes a variance cancel.
    rows = [(mean, std) for mean in (0, -3, 30, 1e4) for std in (1e-3, 1, 10)]
    x = torch.from_numpy(np.float32([rng.normal(*row, size=width) for row in rows * 4]))
    network, region = Network(graph.to("cpu", torch.float64)), Region.box(x.double(), x.double())
    (theirs,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    C = torch.cat([torch.eye(width), -torch.eye(width)])

    for method in ("ibp", "crown"):
        floor = bound(network, region, C, 0.0, method, ROUNDING["float32"]).lowest()
        for outputs in (torch.from_numpy(theirs), logits(graph, x)):
            gap = torch.cat([outputs, -outputs], 1) - floor
            assert not (gap < 0).any()
            assert (gap[1] < 1e-3 * (1 + outputs[1].abs().max())).all()


@pytest.mark.parametrize("detour", [False, True])
def test_the_full_allowance_covers_a_variance_that_is_taken_in_one_pass(detour):
    b = Speller(0, (CLASSES,))
    curved_networks.layer_norm(b, INPUT, detour)
    x = 200 + torch.randn(50, CLASSES, generator=torch.Generator().manual_seed(0))
    mean = x.mean(1, keepdim=True)
    computed = (x - mean) / (x.square().mean(1, keepdim=True) - mean.square() + 1e-5).sqrt()

    network, region = Network(b.graph().to("cpu", torch.float64)), Region.box(*[x.double()] * 2)
    box = ForwardPass(network, region, "crown", ROUNDING["float32"]).boxes[network.output]

    assert box.centre.isfinite().any()
    assert not ((computed - box.centre).abs() > box.half_width).any()


@pytest.mark.parametrize("name", CURVED_NETWORKS)
def test_the_solver_refuses_every_one(name):
    with pytest.raises(InputError, match="`exact` handles ReLU networks"):
        require_relu(Network(CURVED_NETWORKS[name](0)))


def test_the_solver_refuses_a_product_between_relus():
    b = Speller(0, (3,))
    graph = b.head(b.op("relu", b.op("mul", INPUT, b.op("relu", b.linear(INPUT, 3)))))
    with pytest.raises(InputError, match=r"this model has: mul\."):
        require_relu(Network(graph))


@pytest.mark.parametrize(
    ("name", "operators"),
    [
        ("transformer", {"layer_norm", "matmul", "softmax", "gelu"}),
        ("layer_norm", {"layer_norm"}),
        ("softmax", {"exp", "div"}),
    ],
)
def test_relaxed_steps_are_named_as_the_model_has_them(name, operators):
    assert Network(CURVED_NETWORKS[name](0)).relaxed_operators == operators
