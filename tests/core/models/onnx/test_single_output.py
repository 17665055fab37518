from contextlib import suppress

import numpy as np
import pytest
import torch

from certmark_core.claims.ownership.reading_price import prices
from certmark_core.graph.interpreter import logits
from certmark_core.models.single_output import cut_of
from certmark_core.schemas.errors import InputError
from support.model_files import codes, read, refusal

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
TENSORS = {"w": np.float32([[1], [-1], [2], [-2]]), "low": np.float32(0.01), "one": np.float32(1)}
TENSORS |= {"last": [1], "zero": np.float32([[0]]), "pair": np.float32([[0, 1]])}
TENSORS |= {"votes": np.float32([[1], [1]]), "half": np.float32([0.5])}
TENSORS |= {"stretched": np.float32([[0.505]]), "large": np.float32([[2000]])}
TENSORS |= {"pick": np.float32([[0], [1], [0], [0]]), "unit": np.float32([[1]])}
TENSORS |= {"some": np.float32([[1], [1], [0], [0]]), "all": np.ones((4, 1), "f")}


def file_of(upload, ending):
    return upload(f"z = MatMul(x, w) {ending}", **TENSORS)[0]


@pytest.mark.parametrize(
    ("ending", "cut", "stated"),
    [
        ("y = Identity(z)", 0, None),
        ("y = Tanh(z)", 0, None),
        ("y = Sigmoid(z)", 0.5, None),
        ("y = Sigmoid(z)", 0.5, "probability"),
        ("p = Sigmoid(z) y = Clip(p, low, one)", 0.5, None),
        ("y = HardSigmoid(z)", 0.5, None),
        ("p = Sigmoid(z) y = Sub(one, p)", 0.5, "Probability"),
        ("b = MatMul(z, pair) p = Softmax(b) y = Gather <axis = 1> (p, last)", 0.5, "probability"),
    ],
)
def test_a_single_output_is_cut_where_its_maker_means(upload, runtime, ending, cut, stated):
    file = file_of(upload, ending)

    model = read(file, output=stated)

    expected = runtime(file.path, X)[:, 0] > cut
    assert 10 < expected.sum() < 40
    assert logits(model.graph, X).argmax(1).tolist() == expected.tolist()
    is_told = "Sub" not in ending and "Gather" not in ending
    assert ("output_stated" not in codes(model.info.repairs)) == is_told


@pytest.mark.parametrize(
    "ending",
    [
        "p = Sigmoid(z) y = Sub(one, p)",
        "p = Sigmoid(z) y = Log(p)",
        "p = Sigmoid(z) q = Add(p, low) y = Log(q)",
        "p = Sigmoid(z) q = Add(p, low) r = Log(q) y = MatMul(r, stretched)",
        "s = Softplus(z) r = Sub(z, s) y = Add(r, low)",
        "m = Neg(z) s = Softplus(m) r = Neg(s) y = MatMul(r, stretched)",
        "p = Sigmoid(z) m = Neg(one) y = Clip(p, m, one)",
        "p = Sigmoid(z) y = Tanh(p)",
        "b = MatMul(z, pair) p = Sigmoid(b) q = Mul(p, one) y = MatMul(q, votes)",
        "t = Tanh(z) y = Gemm(t, stretched, half)",
        "p = Sigmoid(z) y = MatMul(p, large)",
        "y = Exp(z)",
        "y = Relu(z)",
        "b = MatMul(z, pair) p = Softmax(b) y = Gather <axis = 1> (p, last)",
    ],
)
def test_an_output_that_the_graph_does_not_explain_is_asked_about(upload, ending):
    assert "`output`" in refusal(file_of(upload, ending), "output_needed")


@pytest.mark.parametrize("ending", ["y = Sigmoid(z)", "y = HardSigmoid(z)", "y = Softplus(z)"])
def test_an_output_that_is_never_negative_is_no_logit(upload, ending):
    refusal(file_of(upload, ending), "wrong_output", output="logit")


@pytest.mark.parametrize(
    "ending",
    [
        "p = Sigmoid(z) y = Mul(p, f)",
        "p = Sigmoid(z) t = Tanh(f) y = Mul(p, t)",
        "p = Sigmoid(z) s = Add(p, f) y = Mul(s, half)",
        "p = Sigmoid(z) c = MatMul(x, pick) y = Mul(p, c)",
        "p = Sigmoid(z) s = Mul(p, f) y = MatMul(s, unit)",
        "e = Erf(z) s = Add(e, one) p = Mul(s, half) y = Mul(p, f)",
        "e = Tanh(z) s = Add(e, one) p = Mul(s, half) y = Mul(p, f)",
        "a = MatMul(x, some) t = MatMul(x, all) y = Div(a, t)",
        "a = MatMul(x, some) t = MatMul(x, all) r = Reciprocal(t) y = Mul(a, r)",
        "a = Relu(z) p = Min(a, one) y = Mul(p, f)",
        "a = Relu(z) s = Sub(z, one) b = Relu(s) p = Sub(a, b) t = Tanh(f) y = Mul(p, t)",
        "s = Softplus(z) r = Mul(s, f) m = Neg(r) e = Exp(m) y = Sub(one, e)",
    ],
)
def test_a_probability_that_a_feature_weighs_is_asked_about(upload, runtime, ending):
    file = file_of(upload, f"f = Gather <axis = 1> (x, last) {ending}")
    seen = runtime(file.path, (3 * X).sigmoid())
    assert 0 <= seen.min() < 0.5 < seen.max() <= 1

    refusal(file, "output_needed")
    assert "output_stated" in codes(read(file, output="probability").info.repairs)


def test_the_logarithm_of_a_weighed_probability_is_asked_about(upload):
    ending = "f = MatMul(x, pick) p = Sigmoid(z) q = Mul(p, f) y = Log(q)"
    refusal(file_of(upload, ending), "output_needed")


@pytest.mark.parametrize(
    "ending",
    [
        "g = MatMul(x, some) p = Sigmoid(g) y = Mul(p, z)",
        "g = MatMul(x, some) y = Mul(g, z)",
        "f = MatMul(x, pick) y = Add(f, z)",
        "g = MatMul(x, some) a = Relu(g) b = Relu(z) y = Sub(a, b)",
        "t = Tanh(x) s = Mul(x, t) q = Add(s, x) y = MatMul(q, w)",
    ],
)
def test_a_layers_output_stays_a_logit_when_it_is_gated_or_added_to(upload, ending):
    assert "single_logit" in codes(read(file_of(upload, ending)).info.repairs)


@pytest.mark.parametrize("ending", ["y = Identity(z)", "y = Sigmoid(z)", "y = Relu(z)"])
@pytest.mark.parametrize("committed", ["logit", "probability"])
def test_at_most_one_reading_of_a_suspects_output_is_free(upload, ending, committed):
    file, free = file_of(upload, ending), set()
    for stated in (None, "logit", "probability"):
        with suppress(InputError):
            model = read(file, output=stated)
            read_as = model.info.model_dump() | {"output": stated}
            if "output" not in prices(read_as, {"output": committed}, (4,)):
                free.add(cut_of(model.graph))

    assert len(free) == (ending != "y = Relu(z)" or committed == "probability")


@pytest.mark.parametrize("size", [50, 1e12])
def test_rounding_does_not_turn_a_mean_of_votes_into_a_logit(upload, size):
    """Each vote is relu(z + ½) − relu(z − ½), so the output lies between 0 and 1."""
    w = np.random.default_rng(0).normal(size=(4, 32)).astype("f") * size
    sides = np.float32([1, -1]).repeat(32)
    tensors = {"w": np.c_[w, w], "b": sides / 2, "v": sides[:, None] / 32}
    file = upload("z = Gemm(x, w, b) h = Relu(z) y = MatMul(h, v)", **tensors)[0]

    refusal(file, "output_needed")


@pytest.mark.parametrize(
    ("head", "is_logit"),
    [
        ("t = Tanh(z) y = Gemm(t, stretched)", True),
        ("t = Tanh(z) y = Gemm(t, stretched, half)", False),
        ("t = Tanh(z) r = Relu(t) s = Sub(one, r) y = MatMul(s, stretched)", False),
        ("p = Sigmoid(z) r = Log(p) y = MatMul(r, stretched)", False),
        ("a = Gemm(z, both, ends) r = Relu(a) y = MatMul(r, difference)", False),
    ],
)
def test_a_text_models_output_is_a_logit_only_if_it_goes_negative(upload, head, is_logit):
    tensors = {"table": X.numpy(), "both": np.float32([[1, 1]]), "ends": np.float32([0.5, -0.5])}
    tensors |= TENSORS | {"difference": np.float32([[1], [-1]])}
    body = f"""computed = Mul(table, one) e = Gather(computed, x)
        m = ReduceMean<keepdims=0>(e, last) z = MatMul(m, w) {head}"""
    main, _ = upload(body, "int64[N,6]", **tensors)

    if is_logit:
        assert "single_logit" in codes(read(main).info.repairs)
    else:
        refusal(main, "output_needed")
