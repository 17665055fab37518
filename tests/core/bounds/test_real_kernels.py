"""The float32 allowance of each function, held against both runtimes at numbers of every size.

A library has one routine for whole vectors and another for what is left over, so both are run.
"""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from certmark_core.bounds.input_rules import INPUT_RULES
from certmark_core.bounds.intervals import FLOAT32_RULES
from certmark_core.bounds.regions import Box, as_box
from certmark_core.bounds.rounding import ERRORS
from certmark_core.graph.operators import ELEMENTWISE, RULES

SLOPE, EDGE = float(np.float32(0.1)), float(np.float32(0.3))
# The operator, its attributes, and the same in ONNX. `k` is the exponent or the least value.
CURVES = [
    *[(op, {}, f"{op.title()}(x)") for op in ("relu", "sigmoid", "tanh", "erf", "exp", "log")],
    *[(op, {}, f"{op.title()}(x)") for op in ("sqrt", "abs", "softplus")],
    ("hardswish", {}, "HardSwish(x)"),
    ("silu", {}, "com.microsoft.QuickGelu<alpha=1.0>(x)"),
    ("gelu", {}, "com.microsoft.Gelu(x)"),
    ("gelu", {"approximate": "tanh"}, "com.microsoft.FastGelu(x)"),
    ("leaky_relu", {"negative_slope": SLOPE}, "LeakyRelu<alpha=0.1>(x)"),
    ("clamp", {"min": EDGE}, "Clip(x, k)"),
    *[("elu", {"alpha": alpha}, f"Elu<alpha={alpha}>(x)") for alpha in (1.0, -2.0, 4096.0)],
    *[("pow", {"exponent": k}, "Pow(x, k)") for k in (2, 3, 7, 300, -1, -2, 0.5, -0.5, SLOPE, 9.5)],
    *[("softplus", {"beta": b, "threshold": t}, None) for b in (1e-6, 9) for t in (-3, 0.5, 70)],
]
PAIRS = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "maximum": "Max", "minimum": "Min"}


def numbers(seed):
    """From denormal to nearly infinite, and most of them where the functions bend."""
    rng = np.random.default_rng(seed)
    sizes = [2 ** rng.uniform(-149, 127, 1000), 2 ** rng.normal(0, 3, 2000), np.arange(200) / 2]
    sizes = rng.permutation(np.concatenate(sizes))
    return torch.tensor(sizes * rng.choice([-1, 1], len(sizes)), dtype=torch.float32)


def in_runtime(call, operands, k=0):
    """What ONNX Runtime gives for operands named x and z."""
    names = "xz"[: len(operands)]
    signature = f"g ({', '.join(f'float[N] {name}' for name in names)}) => (float[N] y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> {signature} '
        f"{{ k = Constant<value_float={float(k)}>() y = {call} }}"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def kernel(*parts):
        given = {name: part.numpy() for name, part in zip(names, parts, strict=True)}
        return torch.tensor(session.run(None, given)[0])

    return at_each_length(kernel, operands)


def at_each_length(kernel, operands):
    parts = (zip(*(each.split(length) for each in operands), strict=True) for length in (1, 64))
    return [torch.cat([kernel(*part) for part in each]) for each in parts]


def assert_enclosed(op, operands, attrs, results, least_claimed=0.1):
    for as_operand in (torch.Tensor.double, lambda each: Box.around(each.double(), 0.0)):
        given = [as_operand(each) for each in operands]
        exact = as_box(INPUT_RULES[op](*given, **attrs))
        width = exact.half_width + ERRORS[op](exact, *given, **attrs)
        is_claimed = width.isfinite() & exact.centre.isfinite()
        assert is_claimed.float().mean() >= least_claimed
        for result in results:
            is_inside = (result.double() - exact.centre).abs() <= width
            assert torch.stack(operands, 1)[is_claimed & ~is_inside].tolist() == []


@pytest.mark.parametrize(("op", "attrs", "call"), CURVES)
def test_a_function_of_one_number(op, attrs, call):
    x = [numbers(0)]
    results = at_each_length(partial(RULES[op], **attrs), x)
    if call:
        results += in_runtime(call, x, attrs.get("exponent", attrs.get("min", 0)))

    assert_enclosed(op, x, attrs, results)


@pytest.mark.parametrize("op", PAIRS)
def test_a_function_of_two(op):
    pair = [numbers(0), numbers(1)]
    results = at_each_length(RULES[op], pair) + in_runtime(f"{PAIRS[op]}(x, z)", pair)

    assert_enclosed(op, pair, {}, results)


@pytest.mark.parametrize("beta", [1e-40, 1e-10, 1e-4, 0.1, 7.0])
@pytest.mark.parametrize("threshold", [0.0, 1e-3, 0.5])
def test_numbers_around_the_step_of_a_softplus(beta, threshold):
    attrs = {"beta": float(np.float32(beta)), "threshold": float(np.float32(threshold))}
    near = threshold / beta * (1 + torch.arange(-32, 32).double() * 2**-24)
    x = [torch.cat([near.float(), numbers(0)])]

    assert_enclosed("softplus", x, attrs, at_each_length(partial(RULES["softplus"], **attrs), x), 0)


def test_a_quotient_that_is_taken_as_a_product_with_the_reciprocal():
    """PyTorch does so on CUDA, for a single divisor."""
    x, z = numbers(0), numbers(1)

    assert_enclosed("div", [x, z], {}, [x * (1 / z)])


def test_a_batch_norm_in_each_order_of_its_factors():
    x, gain, mean, variance = map(numbers, range(4))
    variance = variance.abs()
    gain[::50], variance[::50] = 2.0**127, 2.0**126
    inverse = (variance + 0.125).rsqrt()
    scale = gain * inverse
    orders = gain * (x - mean) * inverse, (x - mean) * inverse * gain, x * scale - mean * scale
    given = x[None].double(), gain.double(), None, mean.double(), variance.double()

    out = FLOAT32_RULES["batch_norm"](*given, eps=0.125, momentum=0.1)

    is_claimed = out.half_width.isfinite()
    assert is_claimed.float().mean() > 0.1
    for result in orders:
        assert ((result - out.centre).abs() <= out.half_width)[is_claimed].all()


def test_every_function_with_an_allowance_is_tried():
    assert ELEMENTWISE & ERRORS.keys() == {op for op, *_ in CURVES} | PAIRS.keys()
