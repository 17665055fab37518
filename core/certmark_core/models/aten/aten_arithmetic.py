"""ATen's elementwise operators and reductions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from certmark_core.graph import canonical, shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace, Value, fits_float32
from certmark_core.models.aten.aten_shapes import Lowerings, convert

TABLE = Lowerings()


def _unary(op: str, trace: Trace, x: Operand) -> Operand:
    return trace.add(op, x)


def _binary(op: str, trace: Trace, x: Operand, other: Any, alpha: float = 1) -> Operand:
    alpha = canonical.inner_factor(alpha)
    if isinstance(other, int | float):
        # PyTorch rounds each to float32 first, which changes a tiny or huge one by much.
        if alpha != 1 and not (fits_float32(other) and fits_float32(alpha)):
            raise UnsupportedVariantError("a factor, and a number outside float32's normal range")
        return canonical.binary(trace, op, x, other * alpha)
    other = other if alpha == 1 else canonical.scaled(trace, _promoted(other, x), alpha)
    return canonical.binary(trace, op, x, other)


def _promoted(operand: Operand, *beside: Operand) -> Operand:
    """Beside real numbers, PyTorch makes whole ones real before any product could wrap round."""
    is_promoted = not is_real(operand) and any(map(is_real, beside))
    return operand.float() if isinstance(operand, Tensor) and is_promoted else operand


def is_real(operand: Operand) -> bool:
    return isinstance(operand, Value) or operand.is_floating_point()


def _reduce(
    op: str,
    trace: Trace,
    x: Operand,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Operand:
    return canonical.reduce(trace, op, convert(trace, x, dtype), dim, keepdim)


def _softmax(
    op: str, trace: Trace, x: Operand, dim: int, dtype: Any = None, half_to_float: bool = False
) -> Operand:
    return trace.add(op, convert(trace, x, dtype), dim=shaping.axis(dim, x.ndim))


for _op in ("relu", "sigmoid", "tanh", "silu", "hardswish", "erf", "exp", "log", "sqrt", "abs"):
    TABLE.lowers(_op)(partial(_unary, _op))
for _op in ("add", "sub", "mul", "div"):
    TABLE.lowers(f"{_op}.Tensor", f"{_op}.Scalar")(partial(_binary, _op))
for _op in ("maximum", "minimum"):
    TABLE.lowers(_op)(partial(_binary, _op))
for _op in ("softmax", "log_softmax"):
    TABLE.lowers(f"{_op}.int", f"_{_op}")(partial(_softmax, _op))
TABLE.lowers("mean", "mean.dim")(partial(_reduce, "mean"))
TABLE.lowers("sum", "sum.dim_IntList")(partial(_reduce, "sum"))
TABLE.lowers("amax")(partial(_reduce, "amax"))
TABLE.lowers("mish")(canonical.mish)
TABLE.lowers("neg")(partial(canonical.scaled, factor=-1))
TABLE.lowers("hardsigmoid")(partial(canonical.hard_sigmoid, slope=1 / 6, offset=0.5))
TABLE.lowers("relu6")(partial(canonical.clamp, low=0.0, high=6.0))


@TABLE.lowers("max.dim")
def _max(trace: Trace, x: Operand, dim: int, keepdim: bool = False) -> Operand:
    return canonical.reduce(trace, "amax", x, [dim], keepdim)


@TABLE.lowers("rsub.Scalar")
def _rsub(trace: Trace, x: Operand, other: float, alpha: float = 1) -> Operand:
    return canonical.binary(trace, "sub", other, canonical.scaled(trace, x, alpha))


@TABLE.lowers("addcmul")
def _addcmul(
    trace: Trace, x: Operand, tensor1: Operand, tensor2: Operand, value: float = 1
) -> Operand:
    factors = (_promoted(each, x, tensor1, tensor2) for each in (tensor1, tensor2))
    return _binary("add", trace, x, trace.add("mul", *factors), value)


@TABLE.lowers("pow.Tensor_Scalar")
def _pow(trace: Trace, x: Operand, exponent: float) -> Operand:
    return trace.add("pow", x, exponent=exponent)


TABLE.lowers("square")(partial(_pow, exponent=2))
TABLE.lowers("rsqrt")(partial(_pow, exponent=-0.5))
TABLE.lowers("reciprocal")(partial(_pow, exponent=-1.0))


@TABLE.lowers("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(trace: Trace, x: Operand, min: float | None = None, max: float | None = None) -> Operand:
    return canonical.clamp(trace, x, min, max)


@TABLE.lowers("hardtanh")
def _hardtanh(trace: Trace, x: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Operand:
    return canonical.clamp(trace, x, min_val, max_val)


@TABLE.lowers("leaky_relu")
def _leaky_relu(trace: Trace, x: Operand, negative_slope: float = 0.01) -> Operand:
    return trace.add("leaky_relu", x, negative_slope=negative_slope)


@TABLE.lowers("prelu")
def _prelu(trace: Trace, x: Operand, weight: Operand) -> Operand:
    slope = (
        canonical.per_channel(trace, weight, x) if x.ndim else shaping.reshape(trace, weight, ())
    )
    return canonical.prelu(trace, x, slope)


@TABLE.lowers("gelu")
def _gelu(trace: Trace, x: Operand, approximate: str = "none") -> Operand:
    return trace.add("gelu", x, approximate=approximate)


@TABLE.lowers("glu")
def _glu(trace: Trace, x: Operand, dim: int = -1) -> Operand:
    values, gates = shaping.split(trace, x, dim, [x.shape[dim] // 2] * 2)
    return trace.add("mul", values, trace.add("sigmoid", gates))


@TABLE.lowers("elu")
def _elu(
    trace: Trace, x: Operand, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0
) -> Operand:
    if input_scale != 1:
        raise UnsupportedVariantError("a scaled input")
    return canonical.scaled(trace, trace.add("elu", x, alpha=alpha), scale)


@TABLE.lowers("selu")
def _selu(trace: Trace, x: Operand) -> Operand:
    return canonical.scaled(
        trace, trace.add("elu", x, alpha=1.6732632423543772), 1.0507009873554805
    )


@TABLE.lowers("softplus")
def _softplus(trace: Trace, x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Operand:
    return trace.add("softplus", x, beta=beta, threshold=threshold)


@TABLE.lowers("linalg_vector_norm")
def _vector_norm(
    trace: Trace,
    x: Operand,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Operand:
    if ord != 2:
        raise UnsupportedVariantError(f"the order {ord}")
    return canonical.l2_norm(trace, convert(trace, x, dtype), dim, keepdim)
