"""Interval rules for a moving input: those for moving weights, and more.

Powers, softmax and LayerNorm get a rule, and a product of two boxes gets a tighter one. All are in
real arithmetic and differentiable. Two operators exist only inside bounds: `logsumexp`, which keeps
its axis, and `standardise`, which is LayerNorm over the axes `dim` without a gain or a bias.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.interval_rules import INTERVAL_RULES, Rule, add, or_plain, product
from certmark_core.bounds.regions import Box, Enclosure, as_box, magnitude

# Float32 could turn a much larger odd exponent into an even one.
_LARGEST_EXPONENT = 1024
# Far below any value that a bound speaks of. Unlike −∞, it leaves gradients finite.
_ABSENT = -1e30


def power_domain(lower: Tensor, upper: Tensor, exponent: float) -> Tensor:
    """`lower`, or NaN where the power has a pole in the range. Elsewhere it is NaN by itself."""
    if abs(exponent) > _LARGEST_EXPONENT:
        return lower * math.nan
    return lower.masked_fill((lower <= 0) & (upper >= 0), math.nan) if exponent < 0 else lower


def _pow(x: Box, *, exponent: float) -> Box:
    """A power is monotonic on each side of 0."""
    lower, upper = power_domain(x.lower, x.upper, exponent), x.upper
    values = torch.stack([lower, lower.relu().minimum(upper), upper]) ** exponent
    return Box.between(values.amin(0), values.amax(0))


def _product(multiply: Callable[..., Tensor], left: Enclosure, right: Enclosure) -> Enclosure:
    """`product`, less the part that no corner reaches (Nguyen and Revol).

    Each term is then exact, unless both of its factors can be 0.
    """
    loose = product(multiply, left, right)
    if not (isinstance(left, Box) and isinstance(right, Box) and isinstance(loose, Box)):
        return loose
    a, b = (each.centre.clamp(-each.half_width, each.half_width) for each in (left, right))
    return Box(loose.centre + multiply(a, b), loose.half_width - multiply(a.abs(), b.abs()))


def _logsumexp(x: Box, *, dim: int) -> Box:
    return Box.between(*(end.logsumexp(dim, keepdim=True) for end in (x.lower, x.upper)))


def _log_sum_of_others(x: Tensor, dim: int) -> Tensor:
    """For each i, log Σ exp xⱼ over j ≠ i. Only the largest term could cancel the whole sum."""
    largest = torch.zeros_like(x, dtype=torch.bool).scatter(dim, x.argmax(dim, keepdim=True), True)
    total = x.logsumexp(dim, keepdim=True)
    rest = x.masked_fill(largest, _ABSENT).logsumexp(dim, keepdim=True)
    return rest.where(largest, total + torch.log1p(-(x - total).exp().clamp_max(0.5)))


def _log_softmax(x: Box, *, dim: int) -> Box:
    """Exact: a share is least when its own score is lowest and all the others are highest."""
    return Box.between(
        F.logsigmoid(x.lower - _log_sum_of_others(x.upper, dim)),
        F.logsigmoid(x.upper - _log_sum_of_others(x.lower, dim)),
    )


def _softmax(x: Box, *, dim: int) -> Enclosure:
    return INTERVAL_RULES["exp"](_log_softmax(x, dim=dim))


def deviations(x: Box, dim: list[int]) -> tuple[Box, Tensor]:
    """The exact box of x less its mean over `dim`, and the least square of each element."""
    count = math.prod(x.centre.shape[axis] for axis in dim)
    box = Box(
        x.centre - x.centre.mean(dim, keepdim=True),
        x.half_width * (1 - 2 / count) + x.half_width.mean(dim, keepdim=True),
    )
    return box, (box.centre.abs() - box.half_width).relu().square()


def _standardise(x: Enclosure, *, dim: list[int], eps: float) -> Box:
    """d / √(d²/n + rest) rises with the deviation d, and nears 0 as the rest grows."""
    box, least = deviations(as_box(x), dim)
    count = math.prod(least.shape[axis] for axis in dim)
    small, large = (
        (squares.mean(dim, keepdim=True) - squares / count).relu() + (eps if eps >= 0 else math.nan)
        for squares in (least, magnitude(box).square())
    )

    def highest(d: Tensor) -> Tensor:
        return d * (d.square() / count + small.where(d > 0, large)).rsqrt()

    return Box.between(-highest(-box.lower), highest(box.upper))


def _layer_norm(
    x: Enclosure,
    weight: Enclosure | None,
    bias: Enclosure | None,
    *,
    shape: Sequence[int],
    eps: float,
) -> Enclosure:
    out: Enclosure = _standardise(x, dim=list(range(-len(shape), 0)), eps=eps)
    out = out if weight is None else _product(torch.mul, out, weight)
    return out if bias is None else add(out, bias)


_FURTHER_RULES: dict[str, Rule] = {
    "pow": _pow,
    "mul": partial(_product, torch.mul),
    "matmul": partial(_product, torch.matmul),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "layer_norm": _layer_norm,
}

INPUT_RULES: dict[str, Rule] = {
    **INTERVAL_RULES,
    **{op: or_plain(op, rule) for op, rule in _FURTHER_RULES.items()},
    "logsumexp": _logsumexp,
    "standardise": _standardise,
}
