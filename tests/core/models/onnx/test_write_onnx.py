from dataclasses import replace

import numpy as np
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.models.onnx.onnx_model import read_onnx, write_onnx
from certmark_core.schemas.errors import InputError

X = torch.rand(2, 4, generator=torch.Generator().manual_seed(0))
BODY = """
    h = MatMul(x, w)
    n = BatchNormalization(h, scale, shift, mean, variance)
    k = Constant <value_floats = [1.0, 2.0, 3.0]> ()
    m = Mul(n, k)
    y = Concat <axis = 1> (m, token)
"""
TENSORS = {"w": (4, 3), "token": np.ones((2, 2), "f")} | dict.fromkeys(
    ("scale", "shift", "mean", "variance"), (3,)
)


def trained(graph):
    weights = {name: each.clone().requires_grad_() for name, each in graph.weights.items()}
    (logits(graph, X, weights, training=True) - 2).square().mean().backward()
    return replace(graph, weights={name: each - each.grad for name, each in weights.items()})


@pytest.mark.parametrize("external", [None, "weights.data"])
def test_onnx_runtime_gives_the_trained_logits_from_the_written_files(
    upload, runtime, tmp_path, external
):
    main, others = upload(BODY, "float[2,4]", external=external, **TENSORS)
    before = runtime(main.path, X)
    graph = trained(read_onnx(main, others, None).graph)

    written = write_onnx(main, others, graph, tmp_path)

    assert [file.name for file in written] == [file.name for file in (main, *others)]
    again = read_onnx(written[0], written[1:], None).graph
    assert torch.equal(logits(again, X), logits(graph, X))
    for file in written:
        file.path.rename(tmp_path / file.name)
    after = runtime(tmp_path / main.name, X)
    np.testing.assert_allclose(after, logits(graph, X).detach(), rtol=1e-5, atol=1e-6)
    assert (np.abs(after - before) > 1e-3).all()
    assert np.array_equal(runtime(main.path, X), before)


def test_weights_that_the_file_cannot_hold_are_refused(upload, tmp_path):
    files = upload("y = MatMul(x, w)", "float16[N,4]", w=np.ones((4, 3), np.float16))
    graph = read_onnx(*files, None).graph

    with pytest.raises(InputError, match="tensor w"):
        write_onnx(*files, replace(graph, weights={"w": torch.full((4, 3), 1e6)}), tmp_path)
    with pytest.raises(ValueError, match="not those of this ONNX file"):
        write_onnx(*files, replace(graph, weights={"w": torch.ones(3, 4)}), tmp_path)
