"""A project with small models and data, whose jobs take a moment on any device."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from certmark_core.graph.hits import scores
from support.fingerprinting import Project
from support.local_jobs import run_request
from support.model_files import Files, mlp
from support.properties import save_property

_SIGNATURE = '<ir_version: 10, opset_import: ["": 18]> g (float[N,3,8,8] x) => (float[N,4] y)'
_STEM = """a = Conv <pads = [1,1,1,1]> (x, w0)
    b = BatchNormalization(a, gain, shift, mean, variance)  c = Relu(b)"""
_RESIDUAL = """d = Conv <pads = [1,1,1,1]> (c, w1)  e = Add(c, d)
    f = MaxPool <kernel_shape = [2,2], strides = [2,2]> (e)  g = Flatten(f)
    h = Gemm <transB = 1> (g, w2)  i = Relu(h)  y = Gemm <transB = 1> (i, w3)"""
_POOLED = "d = GlobalAveragePool(c)  e = Flatten(d)  y = Gemm <transB = 1> (e, w1)"


def _convolutional(files, body, channels, **shapes):
    """For colour images, with BatchNorm."""
    model = onnx.parser.parse_model(f"{_SIGNATURE} {{ {_STEM} {body} }}")
    rng = np.random.default_rng(0)
    tensors = {name: rng.uniform(0.5, 1.5, channels) for name in ("gain", "variance")}
    tensors |= {name: rng.normal(0, 0.1, channels) for name in ("shift", "mean")}
    for name, shape in {"w0": (channels, 3, 3, 3), **shapes}.items():
        drawn = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        tensors[name] = drawn - drawn.mean(1, keepdims=True)
    for name, values in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype("f"), name))
    return files.raw(model.SerializeToString(), "model.onnx"), {"architecture": None}


def _dense(files, activation):
    weights = {
        name: 3 * (each - each.mean(1, keepdim=True)) if each.ndim > 1 else each / 10
        for name, each in mlp(6, 10, 8, 4).state_dict().items()
    }
    return files.safetensors(weights), {"architecture": "mlp", "activation": activation}


def _half(files):
    """Its runtime's probabilities differ from ours, so the second opinion has more to do."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]> g (float16[N,6] x) => (float16[N,4] y) {
        z = MatMul(x, w)  y = Softmax(z) }"""
    )
    weight = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float16)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return files.raw(model.SerializeToString(), "model.onnx"), {"architecture": None}


_MODELS = {
    "half": _half,
    "residual": lambda f: _convolutional(f, _RESIDUAL, 4, w1=(4, 4, 3, 3), w2=(48, 64), w3=(4, 48)),
    # Its activations take far more memory than its weights and its inputs.
    "wide": lambda files: _convolutional(files, _POOLED, 64, w1=(4, 64)),
    "relu": lambda files: _dense(files, "relu"),
    "tanh": lambda files: _dense(files, "tanh"),
    # Layers whose weights have no quick way to their gradients' norms.
    "pt2": lambda files: (
        files.pt2(nn.Sequential(*mlp(6, 8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 4)), (6,)),
        {"architecture": None},
    ),
}


def small_project(folder, network="residual", rows=16):
    """Each data set holds `rows` random inputs, labelled as the model labels them."""
    folder = Path(mkdtemp(dir=folder))
    file, options = _MODELS[network](Files(folder))
    project = Project(folder).use(file, **options)
    graph = project.model("model").graph
    for seed, field in enumerate(("triggers", "dataset", "control", "probes", "source")):
        x = torch.rand(rows, *graph.input_shape, generator=torch.Generator().manual_seed(seed))
        np.savez(path := folder / f"{field}.npz", x=x, y=scores(graph, x).argmax(1))
        project.add_dataset(field, path)
    ranges = [(0.49, 0.51)] * int(np.prod(graph.input_shape))
    return project.add_property(save_property(folder / "p", ranges, 4, "(>= Y_0 1000)"))


def run_on(device, project, kind, **fields):
    project.device = torch.device(device)
    return run_request({"kind": kind, "model": "m"} | fields, project)


def _leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, each in members for k, v in _leaves(each, f"{path}/{key}").items()}


def assert_alike(found, expected):
    """Two results, apart from devices and times, up to float32 sums taken in another order."""
    found, expected = (
        _leaves(each.model_dump(mode="json", exclude={"device", "seconds"}))
        for each in (found, expected)
    )
    assert found == {
        path: pytest.approx(value, rel=1e-3, abs=1e-6) if isinstance(value, float) else value
        for path, value in expected.items()
    }
