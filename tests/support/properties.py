"""Small VNN-LIB files, and networks whose ranges are known."""

import numpy as np

from support.onnx_text import save_onnx


def vnnlib(inputs, outputs, *asserted):
    names = [f"X_{at}" for at in range(inputs)] + [f"Y_{at}" for at in range(outputs)]
    lines = [f"(declare-const {name} Real)" for name in names]
    return "\n".join([*lines, *(f"(assert {each})" for each in asserted), ""])


def box(*ranges):
    ends = (f"(>= X_{at} {low}) (<= X_{at} {high})" for at, (low, high) in enumerate(ranges))
    return f"(and {' '.join(ends)})"


def save_property(path, ranges, outputs, *asserted):
    path.write_text(vnnlib(len(ranges), outputs, box(*ranges), *asserted))
    return path


def save_distance(path):
    """y = |x₀| + |x₁|. It ends in a ReLU, so nothing tells a logit from a probability."""
    body = "a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, v)  y = Relu(c)"
    return save_onnx(path, body, 2, 1, w=[[1, -1, 0, 0], [0, 0, 1, -1]], v=np.ones((4, 1)))


def save_twins(path, features=3, width=12):
    """y = g(x) − g(x) = 0 for a random g, which bounds prove only in small pieces."""
    rng = np.random.default_rng(0)
    w, b, v = (rng.normal(size=shape) for shape in ((features, width), width, (width, 1)))
    body = "z = MatMul(x, w)  a = Add(z, b)  h = Relu(a)  y = MatMul(h, v)"
    tensors = {"w": np.hstack([w, 2 * w]), "b": np.hstack([b, 2 * b]), "v": np.vstack([v, -v / 2])}
    return save_onnx(path, body, features, 1, **tensors)
