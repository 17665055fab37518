"""Small random graphs with smooth activations, products, LayerNorm, softmax and attention."""

import math
from dataclasses import replace
from functools import partial

import torch

from certmark_core.graph.graph import INPUT
from support.small_networks import Builder, dense


class Speller(Builder):
    """A builder with the single constants that exporters write."""

    def __init__(self, seed, input_shape):
        super().__init__(seed, input_shape)
        self.constants = {}

    def by(self, op, x, number):
        self.constants[name := f"%constant{len(self.constants)}"] = torch.tensor(float(number))
        return self.op(op, x, name)

    def shape(self, name):
        weights, self.weights = self.weights, self.weights | self.constants
        found, self.weights = super().shape(name), weights
        return found

    def graph(self):
        return replace(super().graph(), constants=self.constants)


def erf_gelu(b, x, one=1):
    gate = b.by("add", b.op("erf", b.by("div", x, math.sqrt(2))), one)
    return b.by("mul", b.op("mul", x, gate), 0.5)


def tanh_gelu(b, x):
    inner = b.op("add", x, b.by("mul", b.op("pow", x, exponent=3), 0.044715))
    gate = b.by("add", b.op("tanh", b.by("mul", inner, math.sqrt(2 / math.pi))), 1)
    return b.op("mul", b.by("mul", x, 0.5), gate)


def quick_gelu(b, x):
    return b.op("mul", b.op("sigmoid", b.by("mul", x, 1.702)), x)


def hard_swish(b, x):
    gate = b.op("clamp", b.by("add", b.by("mul", x, 0.3), 0.5), min=0.0, max=1.0)
    return b.op("mul", x, gate)


def relu6_swish(b, x):
    return b.by("div", b.op("mul", x, b.op("clamp", b.by("add", x, 3), min=0.0, max=6.0)), 6)


def layer_norm(b, x, detour=False):
    """A `detour` hides the pattern from us, and not from an optimiser that drops it."""
    over = {"dim": [len(b.shape(x))], "keepdim": True}
    centred = b.op("sub", x, b.op("mean", x, **over))
    squares = b.op("pow", b.by("mul", centred, 1) if detour else centred, exponent=2.0)
    return b.op("div", centred, b.op("sqrt", b.by("add", b.op("mean", squares, **over), 1e-5)))


def rms_norm(b, x):
    mean = b.op("mean", b.op("mul", x, x), dim=[1], keepdim=True)
    return b.op("mul", x, b.op("pow", b.by("add", mean, 0.1), exponent=-0.5))


def softmax(b, x):
    powers = b.op("exp", x)
    return b.op("div", powers, b.op("sum", powers, dim=[1], keepdim=True))


def mish(b, x):
    return b.op("mul", x, b.op("tanh", b.op("softplus", x)))


def arithmetic(b, x):
    size = b.op("log", b.by("add", b.op("abs", x), 1.5))
    return b.op("add", b.op("div", b.tensor(6), size), b.op("div", x, b.by("mul", size, -1)))


def products(b, x):
    return b.op("sigmoid", b.op("mul", b.op("mul", x, b.linear(x, 6)), b.linear(x, 1)))


def layered(spell, seed):
    b = Speller(seed, (5,))
    return b.head(spell(b, b.linear(spell(b, b.linear(INPUT, 6)), 6)))


def transformer(seed):
    """One block with two heads and a mask, over three tokens."""
    b = Speller(seed, (3, 2))
    x = b.op("add", b.linear(INPUT, 4), b.tensor(3, 4))
    normal = b.op("layer_norm", x, b.tensor(4), b.tensor(4), shape=[4], eps=1e-5)
    q, k, v = (
        b.op("permute", b.op("reshape", b.linear(normal, 4), shape=[-1, 3, 2, 2]), dims=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    b.constants["%mask"] = torch.full((3, 3), -1e9).triu(1)
    scores = b.op("add", b.by("mul", b.op("matmul", q, k), 0.5), "%mask")
    mixed = b.op("permute", b.op("matmul", b.op("softmax", scores, dim=3), v), dims=[0, 2, 1, 3])
    x = b.op("add", x, b.linear(b.op("reshape", mixed, shape=[-1, 3, 4]), 4))
    normal = b.op("layer_norm", x, None, None, shape=[3, 4], eps=1e-5)
    return b.head(b.op("add", x, b.op("gelu", b.linear(normal, 4))))


def shared_heads(seed):
    """Matrix products whose operands are broadcast, or are one value."""
    b = Speller(seed, (1, 3, 3))
    x = b.op("matmul", b.op("matmul", INPUT, INPUT), b.conv(INPUT, 2, [1, 2]))
    return b.head(b.op("log_softmax", b.op("tanh", x), dim=2))


def excited(seed):
    """Convolutions with a gate for each place, and then one for each channel."""
    b = Speller(seed, (1, 8, 8))
    x = b.op("silu", b.conv(INPUT, 2, 3))
    x = b.op("hardswish", b.conv(b.op("mul", x, b.op("tanh", b.conv(x, 2, 1))), 3, 3, stride=2))
    gate = b.op("sigmoid", b.conv(b.op("mean", x, dim=[2, 3], keepdim=True), 3, 1))
    return b.head(b.op("elu", b.conv(b.op("softmax", b.op("mul", gate, x), dim=1), 2, 1)))


FUSED = [erf_gelu, quick_gelu, hard_swish, relu6_swish, layer_norm]
CURVED_NETWORKS = {
    "gelu": partial(dense, activation="gelu", approximate="tanh"),
    "softplus": partial(dense, activation="softplus", beta=2.0, threshold=1.0),
    **{
        spell.__name__: partial(layered, spell)
        for spell in (*FUSED, tanh_gelu, rms_norm, softmax, mish, arithmetic, products)
    },
    "near_gelu": partial(layered, partial(erf_gelu, one=1.001)),
    "hidden_layer_norm": partial(layered, partial(layer_norm, detour=True)),
    **{make.__name__: make for make in (transformer, shared_heads, excited)},
}
