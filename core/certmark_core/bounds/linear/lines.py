"""Two lines that enclose an activation between the bounds of its operand.

Each rule takes the `style`, the bounds `lower` and `upper`, and the node's attributes. Every
formula passes NaN on, so that a broken bound can never look like a stable neuron.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.input_rules import power_domain
from certmark_core.bounds.interval_rules import softplus_step
from certmark_core.bounds.linear import curves
from certmark_core.bounds.linear.curves import OVER, UNDER, Curve, Function

# Flat lines make intervals, parallel ones Fast-Lin, and adaptive ones CROWN.
Style = Literal["flat", "parallel", "adaptive"]

_TANGENT_STEPS = 8


@dataclass(frozen=True)
class Line:
    """slope · z + offset. In a pooling, z is the element at `source` in the flattened map.

    With a `dim`, the products are summed along that axis, and `offset` is shaped like the sum.
    """

    slope: Tensor
    offset: Tensor
    source: Tensor | None = None
    dim: int | None = None

    def operand(self, z: Tensor) -> Tensor:
        if self.source is None:
            return z
        return z.flatten(2).gather(2, self.source.flatten(2)).view_as(self.source)

    def at(self, z: Tensor) -> Tensor:
        if self.dim is not None:
            return self.offset + (self.slope * z).sum(self.dim, keepdim=True)
        return torch.addcmul(self.offset, self.slope, self.operand(z))

    def reach(self, drift: Tensor) -> Tensor:
        """The most that the line moves when its operand moves by up to `drift`."""
        moves = self.slope.abs() * self.operand(drift)
        return moves if self.dim is None else moves.sum(self.dim, keepdim=True)


Lines = tuple[Line, Line]


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole, and 0 where both are 0."""
    return part / (whole + (whole == 0))


def relu(style: Style, lower: Tensor, upper: Tensor) -> Lines:
    below, above = (-lower).relu(), upper.relu()
    chord = _share(above, above + below)
    slope = chord if style == "parallel" else (above > below).to(chord.dtype)
    return Line(slope, torch.zeros_like(slope)), Line(chord, chord * below)


def _touching(
    function: Function, slope: Tensor, points: Sequence[Tensor], lower: Tensor, upper: Tensor
) -> Lines:
    """The closest lines of this slope, given every point where function − slope·z can turn.

    The offsets are extremes over the whole interval, so any slope at all is sound.
    """
    places = [lower, upper, *(point.clamp(lower, upper) for point in points)]
    gaps = torch.stack([function(z) - slope * z for z in places])
    return Line(slope, gaps.amin(0)), Line(slope, gaps.amax(0))


def _kinked(
    function: Function, kinks: Sequence[float], style: Style, lower: Tensor, upper: Tensor
) -> Lines:
    """For a function that is straight between its `kinks`."""
    points = [lower.new_tensor(kink) for kink in kinks]
    chord = _share(function(upper) - function(lower), upper - lower)
    below, above = _touching(function, chord, points, lower, upper)
    if style == "parallel":
        return below, above
    # The other candidate is the piece under the middle. Each side keeps the closer line there.
    middle, step = (lower + upper) / 2, (upper - lower) / 1024
    piece = _share(function(middle + step) - function(middle), step).detach()
    under, over = _touching(function, piece, points, lower, upper)
    return (
        _choose(under.at(middle) > below.at(middle), under, below),
        _choose(over.at(middle) < above.at(middle), over, above),
    )


def _choose(first: Tensor, one: Line, other: Line) -> Line:
    return Line(one.slope.where(first, other.slope), one.offset.where(first, other.offset))


def leaky_relu(style: Style, lower: Tensor, upper: Tensor, **attrs: Any) -> Lines:
    return _kinked(partial(F.leaky_relu, **attrs), [0.0], style, lower, upper)


def clamp(style: Style, lower: Tensor, upper: Tensor, **attrs: Any) -> Lines:
    kinks = [end for end in attrs.values() if end is not None]
    return _kinked(partial(torch.clamp, **attrs), kinks, style, lower, upper)


def _tanh_lines(slope: Tensor, lower: Tensor, upper: Tensor) -> Lines:
    # tanh′ z = 1 / cosh² z, so tanh z − slope·z turns at ±acosh(slope^−½).
    turn = slope.detach().clamp(0, 1).rsqrt().acosh()
    return _touching(torch.tanh, slope, [turn, -turn], lower, upper)


def _tanh_chord(lower: Tensor, upper: Tensor) -> Tensor:
    return _share(upper.tanh() - lower.tanh(), upper - lower).clamp(0, 1)


def _slope_under_tanh(lower: Tensor, upper: Tensor) -> Tensor:
    """The slope of tanh's convex envelope at the middle, which leaves the least area."""
    # The envelope follows tanh up to the point whose tangent passes through the upper end.
    end = upper.relu()
    point = -end.asinh() / 2
    for _ in range(_TANGENT_STEPS):
        point = -_tanh_chord(point, end).clamp_min(1e-12).rsqrt().acosh()
    point = point.minimum((lower + upper) / 2)
    return torch.where(point > lower, 1 - point.tanh() ** 2, _tanh_chord(lower, upper))


def tanh(style: Style, lower: Tensor, upper: Tensor, turn: Tensor | None = None) -> Lines:
    """`turn` is added to the logarithms of the adaptive slopes: the lower line's, the upper's."""
    if style == "parallel":
        return _tanh_lines(_tanh_chord(lower, upper), lower, upper)
    with torch.no_grad():
        under, over = _slope_under_tanh(lower, upper), _slope_under_tanh(-upper, -lower)
    if turn is not None:
        under, over = (under * turn[0].exp()).clamp(0, 1), (over * turn[1].exp()).clamp(0, 1)
    return _tanh_lines(under, lower, upper)[0], _tanh_lines(over, lower, upper)[1]


def sigmoid(style: Style, lower: Tensor, upper: Tensor, turn: Tensor | None = None) -> Lines:
    # sigmoid z = (1 + tanh(z / 2)) / 2.
    below, above = (
        Line(line.slope / 4, (1 + line.offset) / 2)
        for line in tanh(style, lower / 2, upper / 2, turn)
    )
    return below, above


def curved(curve: Curve, style: Style, lower: Tensor, upper: Tensor) -> Lines:
    """Adaptive slopes count as constants in a gradient. `Curve.offset` takes any other slope."""
    if style == "parallel":
        under = over = curve.chord(lower, upper)
    else:
        under, over = (curve.closest_slope(side, lower, upper) for side in (UNDER, OVER))
    return (
        Line(under, curve.offset(UNDER, under, lower, upper)),
        Line(over, curve.offset(OVER, over, lower, upper)),
    )


def _of_curve(make: Callable[..., Curve]) -> Callable[..., Lines]:
    return lambda style, lower, upper, **attrs: curved(make(**attrs), style, lower, upper)


def power(style: Style, lower: Tensor, upper: Tensor, exponent: float) -> Lines:
    return curved(curves.power(exponent), style, power_domain(lower, upper, exponent), upper)


def softplus(
    style: Style, lower: Tensor, upper: Tensor, beta: float = 1.0, threshold: float = 20.0
) -> Lines:
    """Past its threshold softplus is z itself, which is farthest under the curve at the step."""
    beta = beta if beta > 0 else math.nan
    curve, step = curves.smooth_softplus(beta), softplus_step(beta, threshold)
    below, above = curved(curve, style, lower, upper)
    drop = curve.function(-lower.clamp(min=step)) * (upper >= step)
    return Line(below.slope, below.offset - drop), above


def logsumexp(style: Style, lower: Tensor, upper: Tensor, dim: int) -> Lines:
    """It is convex, so the tangent at the middle lies under it.

    For any t, it is at most t − 1 + Σ exp(zⱼ − t). Each term of that less its part of a line is
    convex in zⱼ, and so largest at an end. This gives the upper offset for any slopes.
    """
    middle = (lower + upper) / 2
    tangent = middle.softmax(dim)
    height = middle.logsumexp(dim, keepdim=True)
    below = Line(tangent, height - (tangent * middle).sum(dim, keepdim=True), dim=dim)
    level = torch.logaddexp(lower, upper).logsumexp(dim, keepdim=True) - math.log(2)
    low, high = (lower - level).exp(), (upper - level).exp()
    # The chords' slopes, written so that a narrow range does not cancel.
    width = (upper - lower).clamp_min(torch.finfo(lower.dtype).eps)
    slope = tangent if style == "parallel" else (-high * (-width).expm1() / width).detach()
    gaps = torch.maximum(low - slope * lower, high - slope * upper)
    return below, Line(slope, level - 1 + gaps.sum(dim, keepdim=True), dim=dim)


def _windows(maps: Tensor, out: Sequence[int], attrs: dict[str, Any]) -> Tensor:
    """(windows, kernel) positions in the flattened map. Padding is one past its end."""
    size, count = maps.shape[2:], partial(torch.arange, device=maps.device)

    def pair(name: str, default: Any) -> list[int]:
        value = attrs.get(name) or default
        return [value] * 2 if isinstance(value, int) else (list(value) * 2)[:2]

    kernel = pair("kernel_size", 1)
    stride, padding, dilation = pair("stride", kernel), pair("padding", 0), pair("dilation", 1)
    y, x = (
        count(out[axis])[:, None] * stride[axis]
        + count(kernel[axis]) * dilation[axis]
        - padding[axis]
        for axis in (0, 1)
    )
    y, x = y[:, None, :, None], x[None, :, None, :]
    inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
    return torch.where(inside, y * size[1] + x, size[0] * size[1]).reshape(out[0] * out[1], -1)


def max_pool2d(style: Style, lower: Tensor, upper: Tensor, **attrs: Any) -> Lines:
    """With z the element that can rise highest and r the most that any other can reach,
    the maximum is at most max(z, r), which lies under its chord.
    """
    floor = F.max_pool2d(lower, **attrs)
    top, source = F.max_pool2d(upper, **attrs, return_indices=True)
    windows = _windows(lower, top.shape[2:], attrs)
    others = F.pad(upper.flatten(2), (0, 1), value=-torch.inf)[:, :, windows]
    others = others.masked_fill(windows == source.flatten(2)[..., None], -torch.inf)
    bottom = Line(top, top, source).operand(lower)
    rival = others.amax(-1).view_as(top).maximum(bottom)
    chord = _share(top - rival, top - bottom)
    above = Line(chord, rival - chord * bottom, source)
    if style == "parallel":
        # The maximum is at least z and at least `floor`, so at least any blend of the two.
        return Line(chord, (1 - chord) * floor, source), above
    likeliest = F.max_pool2d(lower + upper, **attrs, return_indices=True)[1]
    return Line(torch.ones_like(top), torch.zeros_like(top), likeliest), above


RULES: dict[str, Callable[..., Lines]] = {
    "relu": relu,
    "leaky_relu": leaky_relu,
    "clamp": clamp,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "max_pool2d": max_pool2d,
    "abs": partial(_kinked, torch.abs, [0.0]),
    "gelu": _of_curve(curves.gelu),
    "silu": _of_curve(curves.silu),
    "hardswish": _of_curve(curves.hardswish),
    "elu": _of_curve(curves.elu),
    "erf": _of_curve(curves.erf),
    "exp": _of_curve(curves.exp),
    "log": _of_curve(curves.log),
    "sqrt": partial(power, exponent=0.5),
    "pow": power,
    "softplus": softplus,
    "logsumexp": logsumexp,
}
