"""Graphs that nearly are what ONNX Runtime's optimiser fuses, and whole numbers that wrap round.

Each is refused, or is read as the runtime runs it. A shut ReLU would hide either from a job.
"""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from certmark_core.claims.departures import departures_of
from certmark_core.graph.interpreter import logits
from certmark_core.schemas.errors import InputError
from support.model_files import assert_computes, codes, read, refusal
from support.near_patterns import SIDE, Near

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "files"), [("norm", 1500), ("gelu", 200), ("whole_numbers", 600), ("moved", 1000)]
)
def test_each_is_refused_or_agrees_with_the_optimised_runtime(upload, runtime, kind, files):
    onnxruntime.set_default_logger_severity(4)
    seen = Counter()
    for seed in range(files):
        text = Near(seed)
        body = text.body(kind)
        declared = f"float[{text.rng.choice(['1', 'N']) if kind == 'moved' else 1},{SIDE},{SIDE}]"
        main, _ = upload(body, declared, opset=19, **text.tensors)
        x = torch.randn(1, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
        try:
            ours = logits(read(main).graph, x).numpy()
        except InputError:
            seen["refused"] += 1
            continue
        try:
            theirs = runtime(main.path, x)
        except Exception:  # A job on such a file says `no_runtime`.
            continue
        seen["run"] += 1
        assert ours.shape == theirs.shape, (seed, body)
        # A quotient by nearly nothing magnifies rounding.
        assert np.allclose(ours, theirs, rtol=1e-2, atol=1e-3 * np.abs(ours).max()), (seed, body)
    assert seen["run"] > files / 4, seen


@pytest.mark.parametrize(
    ("noted", "is_asked_for", "is_read"),
    [
        (["N", 8], True, True),
        ([5, "L"], False, True),
        ([1, 8], True, False),
        (["N", 0], True, False),
        (["N", 4], False, False),
        (["N", 8, 1], False, False),
    ],
)
def test_a_shape_that_the_file_notes_is_true_or_harmless(
    upload, runtime, noted, is_asked_for, is_read
):
    def note(model):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, noted))

    between = "s = Shape(h) q = Reshape(h, s)" if is_asked_for else "q = Relu(h)"
    main, _ = upload(f"h = Abs(x) {between} y = MatMul(q, w)", "float[N,L]", edit=note, w=(8, 2))

    if is_read:
        graph = read(main, input_shape=(8,)).graph
        assert_computes(graph, lambda x: torch.from_numpy(runtime(main.path, x)))
    else:
        assert "value_info" in refusal(main, "unsupported_operator", input_shape=(8,))


@pytest.mark.parametrize("power", [1, 3])
def test_a_layer_norm_may_follow_a_mean(upload, runtime, power):
    pooled = "q = Pow(x, p) a = ReduceMean<keepdims=0>(q, one) h = Pow(a, r)"
    pooled = pooled if power > 1 else "h = ReduceMean<keepdims=0>(x, one)"
    body = f"""{pooled} m = ReduceMean(h, one) c = Sub(h, m) s = Pow(c, two) v = ReduceMean(s, one)
        e = Add(v, two) d = Sqrt(e) n = Div(c, d) y = MatMul(n, w)"""
    numbers = {name: np.float32(n) for name, n in {"p": power, "r": 1 / power, "two": 2}.items()}
    main, _ = upload(body, "float[N,5,4]", one=np.array([1]), w=(4, 2), **numbers)

    assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))


@pytest.mark.parametrize("root", [2**0.5, 1.41421])
def test_a_gelus_rounded_root_is_a_departure(upload, root):
    body = "a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) h = Mul(p, half)"
    numbers = {"root": np.float32(root), "one": np.float32(1), "half": np.float32(0.5)}
    main, _ = upload(f"{body} y = MatMul(h, w)", w=(4, 2), **numbers)

    departures = departures_of(read(main).info.model_dump())

    assert codes(departures) == ({"nearly_gelu"} if root != 2**0.5 else set())


def test_a_scaler_is_not_broadcast(upload):
    def add_domain(model):
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))

    scaler = "h = ai.onnx.ml.Scaler<offset=[0.0,0.0,0.0], scale=[1.0,-1.0,0.0]>(x)"
    body = f"{scaler} s = ReduceSum<keepdims=0>(h, last) y = MatMul(s, w)"
    main, _ = upload(body, "float[N,3,1]", edit=add_domain, last=np.array([2]), w=(3, 2))

    assert "Scaler" in refusal(main, "unsupported_operator")


def test_a_lone_weight_hides_no_turned_layer_norm(upload):
    """The optimiser drops a product with a stored 1, which a slope makes a weight of ours."""
    body = """r = PRelu(x, one) m = ReduceMean(r, last) c = Sub(m, r) i = Mul(c, one)
        s = Pow(i, two) v = ReduceMean(s, last) e = Add(v, two) d = Sqrt(e) n = Div(i, d)
        y = MatMul(n, w)"""
    numbers = {"one": np.ones(1, "f"), "two": np.float32(2), "last": np.array([-1])}
    main, _ = upload(body, w=(4, 2), **numbers)

    assert "turned around" in refusal(main, "unsupported_operator")


def test_a_lone_weight_hides_no_rounded_constant_of_a_gelu(upload):
    body = """r = PRelu(x, root) a = Div(r, root) e = Erf(a) g = Add(e, one) p = Mul(r, g)
        h = Mul(p, half) y = MatMul(h, w)"""
    numbers = {"root": np.float32([1.41421]), "one": np.float32(1), "half": np.float32(0.5)}
    info = read(upload(body, w=(4, 2), **numbers)[0]).info

    assert "root" in info.weights
    assert codes(departures_of(info.model_dump())) == {"nearly_gelu"}


@pytest.mark.parametrize(("factor", "is_read"), [(1e-3, True), (1e-25, False), (1e25, False)])
def test_factors_that_the_optimiser_would_merge_out_of_range_are_refused(
    upload, runtime, factor, is_read
):
    body = "a = Mul(x, k) m = MatMul(a, w) y = Mul(m, k)"
    main, _ = upload(body, k=np.float32(factor), w=np.eye(4, 2, dtype="f"))

    if is_read:
        assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))
    else:
        x = torch.full((1, 4), 1 / factor)
        assert not np.allclose(runtime(main.path, x), factor, rtol=0.1, atol=0)
        assert "constant factors" in refusal(main, "unsupported_operator")
