"""ONNX's elementwise operators and reductions."""

import math
from functools import partial, reduce

import torch

from certmark_core.graph import canonical, shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.onnx_shapes import (
    Context,
    Translations,
    Wholes,
    fold,
    is_whole,
    number,
    wholes,
)

TABLE = Translations()


def in_operands_type(first: Operand | None, result: Operand) -> Operand:
    """Each of these operators gives its first operand's type, where PyTorch may widen a whole one.

    The type decides where a later product wraps round.
    """
    if not isinstance(first, torch.Tensor) or first.is_floating_point():
        return result
    if not isinstance(result, torch.Tensor):
        if first.dtype == torch.int64:
            return result
        raise UnsupportedVariantError("whole numbers of fewer than 64 bits")
    if not torch.equal(kept := result.to(first.dtype), result):
        raise UnsupportedVariantError("whole numbers whose result does not fit their type")
    return kept


def _unary(op: str, c: Context, x: Operand) -> Operand:
    return c.trace.add(op, x)


def _variadic(op: str, c: Context, *operands: Operand) -> Operand:
    return reduce(partial(canonical.binary, c.trace, op), operands)


def _softmax(op: str, c: Context, x: Operand, axis: int | None = None) -> Operand:
    if c.opset >= 13:
        return c.trace.add(op, x, dim=shaping.axis(-1 if axis is None else axis, x.ndim))
    # Before opset 13, all axes from `axis` on count as one.
    dim = shaping.axis(1 if axis is None else axis, x.ndim)
    flat = shaping.reshape(c.trace, x, (*x.shape[:dim], math.prod(x.shape[dim:])))
    return shaping.reshape(c.trace, c.trace.add(op, flat, dim=dim), x.shape)


def _reduce(
    op: str,
    c: Context,
    x: Operand,
    axes: Wholes | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Operand:
    dims = [] if axes is None else wholes(axes)
    if c.integers[0] and op in ("mean", "l2"):
        raise UnsupportedVariantError("whole numbers")
    # ONNX Runtime adds whole numbers up in float64.
    if op == "sum" and is_whole(x) and torch.as_tensor(x).double().abs().sum() >= 2**53:
        raise UnsupportedVariantError("whole numbers too large to add up exactly")
    if not dims and noop_with_empty_axes:
        return c.trace.add("abs", x) if op == "l2" else x
    if op == "l2":
        return canonical.l2_norm(c.trace, x, dims, bool(keepdims))
    return canonical.reduce(c.trace, op, x, dims, bool(keepdims))


for _name in ("Abs", "Cos", "Erf", "Exp", "Log", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh"):
    TABLE[_name] = partial(_unary, _name.lower())
TABLE.update(
    HardSwish=partial(_unary, "hardswish"),
    Add=partial(_variadic, "add"),
    Sum=partial(_variadic, "add"),
    Sub=partial(_variadic, "sub"),
    Mul=partial(_variadic, "mul"),
    Max=partial(_variadic, "maximum"),
    Min=partial(_variadic, "minimum"),
    Softmax=partial(_softmax, "softmax"),
    LogSoftmax=partial(_softmax, "log_softmax"),
    ReduceMean=partial(_reduce, "mean"),
    ReduceSum=partial(_reduce, "sum"),
    ReduceMax=partial(_reduce, "amax"),
    ReduceL2=partial(_reduce, "l2"),
    Neg=lambda c, x: canonical.scaled(c.trace, x, -1),
    Reciprocal=lambda c, x: c.trace.add("pow", x, exponent=-1.0),
    Mish=lambda c, x: canonical.mish(c.trace, x),
    PRelu=lambda c, x, slope: canonical.prelu(c.trace, x, slope),
    LeakyRelu=lambda c, x, alpha=0.01: c.trace.add("leaky_relu", x, negative_slope=alpha),
    Elu=lambda c, x, alpha=1.0: c.trace.add("elu", x, alpha=alpha),
    Gelu=lambda c, x, approximate="none": c.trace.add("gelu", x, approximate=approximate),
    HardSigmoid=lambda c, x, alpha=0.2, beta=0.5: canonical.hard_sigmoid(c.trace, x, alpha, beta),
)


@TABLE.translates("Div")
def _div(c: Context, left: Operand, right: Operand) -> Operand:
    if is_whole(left):
        return fold(_truncated_quotient, c, left, right)
    if c.integers[0]:
        raise UnsupportedVariantError("token ids or masks")
    return c.trace.add("div", left, right)


def _truncated_quotient(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # The least integer divided by -1 traps in the processor; by any positive number it cannot.
    negative = right < 0
    quotient = torch.div(left, right.abs(), rounding_mode="trunc")
    return torch.where(negative, -quotient, quotient)


@TABLE.translates("Pow")
def _pow(c: Context, x: Operand, exponent: Operand) -> Operand:
    if c.integers[0] or math.prod(exponent.shape) != 1:
        raise UnsupportedVariantError("whole numbers, or several exponents")
    power = c.trace.add("pow", x, exponent=number(exponent, "an exponent"))
    return shaping.expand(c.trace, power, exponent.shape)


@TABLE.translates("Clip")
def _clip(
    c: Context, x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> Operand:
    low, high = (None if end is None else number(end, "a bound") for end in (min, max))
    return canonical.clamp(c.trace, x, low, high)


@TABLE.translates("Selu")
def _selu(c: Context, x: Operand, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Operand:
    return canonical.scaled(c.trace, c.trace.add("elu", x, alpha=alpha), gamma)


@TABLE.translates("Swish")
def _swish(c: Context, x: Operand, alpha: float = 1.0) -> Operand:
    return c.trace.add("mul", x, c.trace.add("sigmoid", canonical.scaled(c.trace, x, alpha)))
