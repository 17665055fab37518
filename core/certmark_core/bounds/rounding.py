"""How far each operator's float32 result can lie from its exact one.

With u = 2⁻²⁴, a result that passes through at most k roundings is off by at most
((1 + u)^k − 1)·M, where M is the same expression over absolute values. That holds for every order
of summation, with or without fused multiply-add. Each count here has roundings to spare, which
cover the float64 arithmetic of the bound itself. docs/methods/intervals.md gives the assumptions.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.input_rules import deviations
from certmark_core.bounds.regions import Box, Enclosure, as_box, centre_of, magnitude
from certmark_core.graph.operators import RULES

_UNIT = 2.0**-24
_SPARE_ROUNDINGS = 4
# exp, tanh and their kin are good to a few units in the last place in every common library.
_LIBRARY_ROUNDINGS = 64
# An optimiser may multiply a layer's weights by the factors after it, and each product may then
# underflow by 2⁻¹²⁶. That is within the first of these while the layer's inputs sum to the second.
_UNDERFLOW, _MOST_SUMMED = 2.0**-60, 2.0**65
# Nothing is claimed of larger values, so that no step inside a kernel can overflow float32.
# That leaves room for a merged factor of 2³⁰, and for a sum whose size shows only in its error.
_LARGEST = 2.0**70
# Weights overflow at 2¹²⁸ if large factors are multiplied into them, even where the input is 0.
# With this share of the largest weight in its error, the layer's result is then too large as well.
_FOLDED_SHARE = 2.0**-56
# PyTorch takes the exponential of anything below a softplus's threshold, and e⁸⁹ overflows.
_LARGEST_EXPONENT = 80.0


def _error(size: Tensor, roundings: int) -> Tensor:
    growth = math.expm1((roundings + _SPARE_ROUNDINGS) * _UNIT)
    return torch.where(size < _LARGEST, growth * size + _UNDERFLOW, torch.nan)


def _selection(result: Enclosure, *operands: Enclosure, **attrs: Any) -> Tensor:
    """Exact in float32. Only our own passage between ends and centres rounds, in float64."""
    return magnitude(result) * 2.0**-48


def _one_step(result: Enclosure, *operands: Enclosure, **attrs: Any) -> Tensor:
    return _error(magnitude(result), 1)


def _product(result: Enclosure, left: Enclosure, right: Enclosure) -> Tensor:
    """A kernel may first multiply either operand by a factor of its own."""
    is_tame = (magnitude(left) < _LARGEST) & (magnitude(right) < _LARGEST)
    return _one_step(result).where(is_tame, torch.nan)


def _quotient(result: Enclosure, left: Enclosure, right: Enclosure) -> Tensor:
    """A kernel may multiply by the reciprocal instead."""
    divisor = as_box(right)
    least = divisor.centre.abs() - divisor.half_width
    return _product(result, left, right).where(least > 1 / _LARGEST, torch.nan)


def _addition(result: Enclosure, left: Enclosure, right: Enclosure, *, merged: int = 0) -> Tensor:
    return _error(magnitude(left) + magnitude(right), 1 + merged)


def _layer(
    op: str,
    result: Enclosure,
    x: Enclosure,
    weight: Enclosure,
    bias: Enclosure | None,
    *,
    merged: int = 0,
    **attrs: Any,
) -> Tensor:
    terms = math.prod(centre_of(weight).shape[1:]) + 1
    sizes = _below(x, _MOST_SUMMED / terms), _below(weight, _LARGEST)
    shift = None if bias is None else magnitude(bias)
    error = _error(RULES[op](*sizes, shift, **attrs), terms + merged)
    return error + _FOLDED_SHARE * sizes[1].amax()


def _matmul(result: Enclosure, left: Enclosure, right: Enclosure, *, merged: int = 0) -> Tensor:
    terms = centre_of(left).shape[-1]
    # Every error is at least _UNIT of its size, so this puts the same share of `right` in it.
    size = _below(left, _MOST_SUMMED / terms) + _FOLDED_SHARE / _UNIT
    return _error(size @ _below(right, _LARGEST), terms + merged)


def _below(x: Enclosure, limit: float) -> Tensor:
    """The magnitude, or NaN where it reaches the limit."""
    size = magnitude(x)
    return torch.where(size < limit, size, torch.nan)


def _average(op: str, result: Enclosure, x: Enclosure, **attrs: Any) -> Tensor:
    size = magnitude(x)
    if "dim" in attrs:
        terms = math.prod(size.shape[dim] for dim in attrs["dim"] or range(size.ndim))
    else:
        terms = math.prod(size.shape[-2:])
    # The sum before the division is the largest number on the way.
    mean = RULES[op](size, **attrs).abs()
    return _error(mean * terms, terms) / terms + _UNDERFLOW


def _batch_norm(
    result: Enclosure,
    x: Enclosure,
    weight: Enclosure | None,
    bias: Enclosure | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float,
    momentum: float,
    merged: int = 0,
) -> Tensor:
    """Kernels multiply x, γ and 1/σ in any order, so each factor counts as `floor` at least."""
    floor = 2.0**-20
    shape = (-1, *(1,) * (centre_of(x).ndim - 2))
    gain = (1.0 if weight is None else magnitude(weight) + floor) / (variance + eps).sqrt()
    # A negative variance cancels against eps, which magnifies the rounding of both.
    cancellation = (variance.abs() + abs(eps)) / (variance + eps)
    # A huge σ could hide that x·γ overflows.
    is_tame = (variance + eps > _UNDERFLOW) & (variance + eps < _LARGEST)
    gain = torch.where((cancellation < 2) & is_tame, gain, torch.nan)
    size = (magnitude(x) + mean.abs().view(shape) + floor) * gain.view(shape)
    return _error(size if bias is None else size + magnitude(bias).view(shape), 12 + merged)


def _library(result: Enclosure, x: Enclosure, *, alpha: float = 0.0) -> Tensor:
    return _error(1 + abs(alpha) + magnitude(result), _LIBRARY_ROUNDINGS)


def _gate(result: Enclosure, x: Enclosure, **attrs: Any) -> Tensor:
    """The input times a library function, whose error it magnifies."""
    return _error(1 + magnitude(x) + magnitude(result), _LIBRARY_ROUNDINGS)


def _softplus(
    result: Enclosure, x: Enclosure, *, beta: float = 1.0, threshold: float = 20.0
) -> Tensor:
    exponent = (beta * as_box(x).upper).clamp(max=threshold)
    jump = torch.zeros_like(exponent)
    if isinstance(x, Tensor):
        # Float32 may take the other side of the step. A box's own rule allows for that.
        is_at_step = (beta * x - threshold).abs() <= 1e-6 * abs(threshold) + _UNDERFLOW
        jump = (F.logsigmoid(beta * x) / beta).abs().where(is_at_step, 0)
    error = jump + _gate(magnitude(result) + jump, x)
    return error.where(exponent <= _LARGEST_EXPONENT, torch.nan)


def _pow(result: Enclosure, x: Enclosure, *, exponent: float) -> Tensor:
    """Rounding a fractional exponent, or its product with log x, costs |log result| roundings."""
    return _error(magnitude(result), _LIBRARY_ROUNDINGS * (4 if exponent % 1 else 1))


def _logsumexp(result: Enclosure, x: Enclosure, *, dim: int) -> Tensor:
    """Kernels subtract the largest term first. The sum's relative error is the result's own."""
    size, terms = magnitude(result), centre_of(x).shape[dim]
    return _error(torch.ones_like(size), 2 * (terms + _LIBRARY_ROUNDINGS)) + _error(size, 1)


def _log_softmax(result: Enclosure, x: Enclosure, *, dim: int) -> Tensor:
    return _logsumexp(result, x, dim=dim) + _addition(result, result, x)


def variance_error(x: Enclosure, terms: int) -> Tensor:
    """Each element's part in the error of a variance: their mean bounds it.

    A kernel may take the mean of x² less the squared mean, which cancel.
    """
    return _error(magnitude(x).square(), 4 * terms)


def _standardise(result: Enclosure, x: Box, *, dim: list[int], eps: float) -> Tensor:
    """If the variance is off by a share r ≤ ½, the inverse of its root is off by at most r."""
    size, terms = magnitude(x), math.prod(x.centre.shape[axis] for axis in dim)
    variance = deviations(x, dim)[1].mean(dim, keepdim=True) + eps
    share = variance_error(x, terms).mean(dim, keepdim=True) / variance
    shift = _error(size + size.mean(dim, keepdim=True), terms) * (2 / variance).sqrt()
    scale = magnitude(result) * share.where(share <= 0.5, torch.nan)
    return shift + scale + _error(magnitude(result), _LIBRARY_ROUNDINGS)


# Each takes an enclosure of the exact result, then the node's operands and attributes.
# Products and shifts also take `merged`, their count from `merged_roundings`.
# Operators that only move elements are exact, and have no entry.
ERRORS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("relu", "abs", "maximum", "minimum", "max_pool2d", "amax"), _selection),
    **dict.fromkeys(("sqrt", "clamp", "leaky_relu"), _one_step),
    **dict.fromkeys(("add", "sub"), _addition),
    **dict.fromkeys(("sigmoid", "tanh", "erf", "exp", "log", "elu"), _library),
    **dict.fromkeys(("gelu", "silu", "hardswish"), _gate),
    **{op: partial(_layer, op) for op in ("linear", "convolution")},
    **{op: partial(_average, op) for op in ("avg_pool2d", "adaptive_avg_pool2d", "mean", "sum")},
    "mul": _product,
    "div": _quotient,
    "matmul": _matmul,
    "softplus": _softplus,
    "batch_norm": _batch_norm,
    "pow": _pow,
    "logsumexp": _logsumexp,
    "log_softmax": _log_softmax,
    "standardise": _standardise,
}
