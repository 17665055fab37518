"""ONNX Runtime runs the nodes that no output needs, so they can spoil the scores."""

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.claims.departures import departures_of
from certmark_core.graph.interpreter import logits
from support.model_files import codes, read

SCORES = "y = MatMul(x, w)"


def departures(main):
    return codes(departures_of(read(main).info.model_dump()))


@pytest.mark.parametrize("unused", ["u = Relu(x)", "u = MatMul(x, v) t = ArgMax(u)"])
def test_one_that_the_scores_could_have_used_changes_nothing(upload, unused):
    main, _ = upload(f"{unused} {SCORES}", w=(4, 2), v=(4, 3))

    assert departures(main) == set()
    assert list(read(main).graph.weights) == ["w"]


def test_one_that_fails_at_some_inputs_is_a_departure(upload, runtime):
    main, _ = upload(f"i = Cast<to=7>(x) u = Gather(v, i) {SCORES}", w=(4, 2), v=(2,))
    assert runtime(main.path, torch.ones(1, 4)).shape == (1, 2)
    with pytest.raises(Exception, match="out of data bounds"):
        runtime(main.path, torch.full((1, 4), 2.0))

    assert departures(main) == {"unused_nodes"}


def test_one_that_rewrites_a_weight_is_a_departure(upload):
    body = """u, m, s = BatchNormalization<training_mode=1, momentum=0.0>(x, g, g, b, v)
        t = Relu(u) h = Add(x, b) y = MatMul(h, w)"""
    main, _ = upload(body, w=(4, 2), g=(4,), b=(4,), v=(4,))
    session, x = onnxruntime.InferenceSession(main.path), torch.full((2, 4), 50.0)
    *_, (later,) = (session.run(None, {"x": x.numpy()}) for _ in range(2))
    assert not np.allclose(later, logits(read(main).graph, x), rtol=0.1)

    assert departures(main) == {"unused_nodes"}


def test_one_that_fits_only_some_batches_is_a_departure(upload, runtime):
    def add_domain(model):
        model.opset_import.add(domain="ai.onnx.ml", version=1)

    body = f"{SCORES} r = Reshape(y, row) u = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(r)"
    main, _ = upload(body, edit=add_domain, w=(4, 2), row=np.array([1, -1]))
    assert runtime(main.path, torch.ones(2, 4)).shape == (2, 2)
    with pytest.raises(Exception, match="ZipMap"):
        runtime(main.path, torch.ones(1, 4))

    assert departures(main) == {"no_runtime"}
