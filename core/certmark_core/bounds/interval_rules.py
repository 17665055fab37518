"""One interval rule for each operator, in real arithmetic.

A rule encloses its node's output for every point of its operands. Any operand may be a Box or a
plain tensor, so a weight that moves is widened wherever it is used. All rules are differentiable.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.regions import Box, Enclosure, as_box, centre_of, magnitude
from certmark_core.graph.operators import RULES

Rule = Callable[..., Enclosure]

# Where each function stops falling and starts to rise.
_GELU_LOWEST_AT = {"none": -0.7517915246935645, "tanh": -0.7524614220710163}
_SILU_LOWEST_AT = -1.2784645427610738


def add(left: Enclosure, right: Enclosure, combine: Callable[..., Tensor] = torch.add) -> Enclosure:
    centre = combine(centre_of(left), centre_of(right))
    widths = [each.half_width for each in (left, right) if isinstance(each, Box)]
    return Box.around(centre, sum(widths[1:], widths[0])) if widths else centre


sub = partial(add, combine=torch.sub)


def product(multiply: Callable[..., Tensor], left: Enclosure, right: Enclosure) -> Enclosure:
    """For any sum of products: |ab − a₀b₀| ≤ |a − a₀|·|b₀| + |a|·|b − b₀|."""
    centre = multiply(centre_of(left), centre_of(right))
    widths = []
    if isinstance(left, Box):
        widths.append(multiply(left.half_width, centre_of(right).abs()))
    if isinstance(right, Box):
        widths.append(multiply(magnitude(left), right.half_width))
    return Box.around(centre, sum(widths[1:], widths[0])) if widths else centre


mul = partial(product, torch.mul)


def _div(left: Enclosure, right: Enclosure) -> Enclosure:
    if not isinstance(right, Box):
        return product(torch.div, left, right)
    apart_from_zero = right.centre.abs() > right.half_width
    inverse = Box.between(1 / right.upper, torch.where(apart_from_zero, 1 / right.lower, torch.nan))
    return mul(left, inverse)


def _layer(
    multiply: Callable[[Tensor, Tensor], Tensor], x: Enclosure, weight: Enclosure, *, whole: bool
) -> Enclosure:
    """If each output channel reads the `whole` input, one radius gives them all one width."""
    if whole and isinstance(weight, Box) and weight.centre.ndim > 1:
        width = weight.half_width
        weight = Box(weight.centre, width[:1] if width.stride(0) == 0 else width)
    return product(multiply, x, weight)


def _linear(x: Enclosure, weight: Enclosure, bias: Enclosure | None) -> Enclosure:
    out = _layer(F.linear, x, weight, whole=True)
    return out if bias is None else add(out, bias)


def _convolution(
    x: Enclosure, weight: Enclosure, bias: Enclosure | None, **attrs: Any
) -> Enclosure:
    convolve = partial(RULES["convolution"], bias=None, **attrs)
    out = _layer(convolve, x, weight, whole=attrs["groups"] == 1)
    return out if bias is None else add(out, _per_channel(bias, out))


def _per_channel(vector: Enclosure, like: Enclosure) -> Enclosure:
    return INTERVAL_RULES["reshape"](vector, shape=(-1, *(1,) * (centre_of(like).ndim - 2)))


def _batch_norm(
    x: Enclosure,
    weight: Enclosure | None,
    bias: Enclosure | None,
    mean: Enclosure,
    variance: Enclosure,
    *,
    eps: float,
    momentum: float,
) -> Enclosure:
    deviation = INTERVAL_RULES["sqrt"](add(variance, centre_of(variance).new_tensor(eps)))
    out = _div(sub(x, _per_channel(mean, x)), _per_channel(deviation, x))
    out = out if weight is None else mul(out, _per_channel(weight, x))
    return out if bias is None else add(out, _per_channel(bias, x))


def _averaging(op: str, x: Box, *rest: Tensor, **attrs: Any) -> Box:
    """A linear map with no negative coefficient, which moving elements is too."""
    return Box(RULES[op](x.centre, *rest, **attrs), RULES[op](x.half_width, *rest, **attrs))


def _avg_pool2d(x: Box, **attrs: Any) -> Box:
    pooled = _averaging("avg_pool2d", x, **attrs)
    # `divisor_override` may be negative.
    return Box(pooled.centre, pooled.half_width.abs())


def _pad(x: Box, *, pad: list[int], value: float = 0.0) -> Box:
    # The model pads with the value as float32 holds it, whatever precision the bound has.
    stored = float(torch.tensor(value, dtype=torch.float32))
    return Box(F.pad(x.centre, pad, value=stored), F.pad(x.half_width, pad))


def _cat(*parts: Enclosure, dim: int) -> Box:
    boxes = [as_box(part) for part in parts]
    centres, widths = [box.centre for box in boxes], [box.half_width for box in boxes]
    return Box(torch.cat(centres, dim), torch.cat(widths, dim))


def _expand_batch(fixed: Enclosure, like: Enclosure) -> Enclosure:
    if isinstance(fixed, Box):
        return _averaging("expand_batch", fixed, centre_of(like))
    return RULES["expand_batch"](fixed, centre_of(like))


def _rising(op: str, *operands: Enclosure, **attrs: Any) -> Box:
    """The output never falls when an operand rises."""
    boxes = [as_box(operand) for operand in operands]
    return Box.between(
        RULES[op](*(box.lower for box in boxes), **attrs),
        RULES[op](*(box.upper for box in boxes), **attrs),
    )


def _turning(op: str, turn: float, x: Box, **attrs: Any) -> Box:
    """The function is monotonic on each side of `turn`, so its extremes are there or at an end."""
    lower, upper = x.lower, x.upper
    nearest = torch.minimum(lower.clamp(min=turn), upper)
    values = torch.stack([RULES[op](point, **attrs) for point in (lower, nearest, upper)])
    return Box.between(values.amin(0), values.amax(0))


def _gelu(x: Box, *, approximate: str = "none") -> Box:
    return _turning("gelu", _GELU_LOWEST_AT[approximate], x, approximate=approximate)


def softplus_step(beta: float, threshold: float) -> float:
    """Rounding may move the step a little, so assume that it comes early."""
    return (threshold - 1e-6 * abs(threshold)) / beta


def _softplus(x: Box, *, beta: float = 1.0, threshold: float = 20.0) -> Box:
    """Past its threshold, softplus steps down from the smooth curve to x itself."""
    if beta <= 0:
        return Box.around(x.centre, torch.nan)
    lower, upper = (-F.logsigmoid(-beta * end) / beta for end in (x.lower, x.upper))
    step = softplus_step(beta, threshold)
    return Box.between(torch.minimum(lower, x.lower.clamp(min=step)), upper)


def or_plain(op: str, rule: Rule) -> Rule:
    """`rule`, or the operator itself if no operand is a Box."""

    def apply(*operands: Enclosure | None, **attrs: Any) -> Enclosure:
        moves = any(isinstance(operand, Box) for operand in operands)
        return (rule if moves else RULES[op])(*operands, **attrs)

    return apply


_BOX_RULES: dict[str, Rule] = {
    **{op: partial(_averaging, op) for op in ("reshape", "permute", "slice", "index_select")},
    "expand": partial(_averaging, "expand"),
    "expand_batch": _expand_batch,
    "pad": _pad,
    "cat": _cat,
    **{op: partial(_rising, op) for op in ("relu", "clamp", "sigmoid", "tanh", "erf", "exp")},
    **{op: partial(_rising, op) for op in ("log", "sqrt", "maximum", "minimum")},
    **{op: partial(_rising, op) for op in ("max_pool2d", "amax")},
    **{op: partial(_turning, op, 0.0) for op in ("abs", "leaky_relu", "elu")},
    **{op: partial(_averaging, op) for op in ("adaptive_avg_pool2d", "mean", "sum")},
    "hardswish": partial(_turning, "hardswish", -1.5),
    "silu": partial(_turning, "silu", _SILU_LOWEST_AT),
    "gelu": _gelu,
    "softplus": _softplus,
    "add": add,
    "sub": sub,
    "mul": mul,
    "div": _div,
    "matmul": partial(product, torch.matmul),
    "linear": _linear,
    "convolution": _convolution,
    "batch_norm": _batch_norm,
    "avg_pool2d": _avg_pool2d,
}

INTERVAL_RULES: dict[str, Rule] = {op: or_plain(op, rule) for op, rule in _BOX_RULES.items()}
