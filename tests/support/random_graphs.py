"""Graphs of random structure, so that the rules of linear bounds meet in unplanned orders."""

import math
import random

import torch

from certmark_core.graph.graph import INPUT
from support.small_networks import CLASSES, Builder


def _convolution(b, x, rng):
    channels, *space = b.shape(x)
    padding, dilation = [rng.randint(0, 2) for _ in space], [rng.choice([1, 1, 2]) for _ in space]
    kernel = [
        rng.randint(1, min(3, (size + 2 * pad - 1) // step + 1))
        for size, pad, step in zip(space, padding, dilation, strict=True)
    ]
    stride, groups = [rng.choice([1, 1, 2, 3]) for _ in space], rng.choice([1, 1, channels])
    width = rng.choice([2, 3, 5]) if groups == 1 else channels
    return b.conv(x, width, kernel, stride, padding, dilation, groups)


def _pad(b, x, rng):
    sizes = b.shape(x)[::-1][: rng.choice([1, 2, 2, 3])]
    pad = [rng.randint(-min(2, (size - 1) // 2), 2) for size in sizes for _ in range(2)]
    return b.op("pad", x, pad=pad, value=rng.choice([0.0, 0.75, -1.5]))


def _mirror(b, x, rng):
    """How the readers express padding that is not constant."""
    dim, name = rng.choice([2, 3]), f"index{len(b.nodes)}"
    size = b.shape(x)[dim - 1]
    b.weights[name] = torch.tensor([1 % size, *range(size), size - 1])
    return b.op("index_select", x, name, dim=dim)


def _scale(b, x, rng):
    shape = [rng.choice([1, size]) for size in b.shape(x)][rng.randint(0, 3) :]
    op = rng.choice(["add", "sub", "mul", "div"])
    operands = [x, b.tensor(*shape, positive=op == "div")]
    return b.op(op, *(operands if op == "div" else rng.sample(operands, 2)))


def _pool(b, x, rng):
    kernel = [rng.randint(1, min(3, size)) for size in b.shape(x)[1:]]
    return b.op(
        rng.choice(["max_pool2d", "avg_pool2d"]),
        x,
        kernel_size=kernel,
        stride=[rng.randint(1, 2) for _ in kernel],
        padding=[rng.randint(0, size // 2) for size in kernel],
        ceil_mode=rng.random() < 0.5,
    )


def _reduce(b, x, rng):
    dim = rng.choice([[1], [2], [3], [2, 3], [2, 3], [1, 3], [1, 2, 3]])
    reduced = b.op(rng.choice(["amax", "amax", "mean"]), x, dim=dim, keepdim=True)
    return reduced if rng.random() < 0.3 else b.op("sub", x, reduced)


def _activation(b, x, rng):
    others = {
        "sigmoid": {},
        "tanh": {},
        "leaky_relu": {"negative_slope": rng.choice([0.25, -0.5, 2.0])},
        "clamp": {"min": rng.choice([None, -0.25]), "max": 0.5},
    }
    op = "relu" if rng.random() < 0.6 else rng.choice(list(others))
    return b.op(op, x, **others.get(op, {}))


def _residual(b, x, rng):
    """The branch's map is shifted, so the two paths' windows do not line up."""
    shift = rng.randint(-1, 1) if min(b.shape(x)[1:]) > 1 else 0
    branch = b.op("pad", x, pad=[shift, -shift, -shift, shift], value=0.5)
    branch = b.conv(branch, b.shape(x)[0], [3, 1], padding=[1, 0])
    return b.op("add", x, _activation(b, branch, rng) if rng.random() < 0.5 else branch)


def _permute(b, x, rng):
    return b.op("permute", x, dims=[0, *rng.sample([1, 2, 3], 3)])


def _batch_norm(b, x, rng):
    return b.batch_norm(x)


def _cat(b, x, rng):
    return b.op("cat", _scale(b, x, rng), x, dim=rng.randint(1, 3))


_FRONT = [_scale, _permute, _batch_norm]
_BODY = [*_FRONT, *[_convolution, _pad] * 3, _mirror, _pool, _reduce, _residual, _cat]


def random_graph(seed):
    rng = random.Random(seed)
    b, x = Builder(seed, (rng.randint(1, 3), rng.randint(4, 8), rng.randint(4, 8))), INPUT
    for step in rng.choices(_FRONT, k=rng.randint(0, 3)):
        x = step(b, x, rng)
    for _ in range(3):
        for step in rng.choices(_BODY, k=rng.randint(0, 3)):
            x = step(b, x, rng)
        x = _activation(b, x, rng)
    if math.prod(b.shape(x)) < CLASSES or rng.random() < 0.8:
        return b.head(x)
    x = b.op("amax", b.conv(x, CLASSES, 1), dim=[2, 3], keepdim=True)
    b.flat(x)
    return b.graph()
