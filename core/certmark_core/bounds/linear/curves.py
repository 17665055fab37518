"""Smooth functions of one number: the offset of a line of any slope, and a good slope.

A curve is convex, concave or straight between its `bends`. So its distance from a line is extreme
at an end, at a bend, or at the one place in a piece where both have the same slope.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[[Tensor], Tensor]

CONVEX, STRAIGHT, CONCAVE = 1, 0, -1
# The sides of a curve. From each, a piece of the same sign bulges towards the line.
UNDER, OVER = CONVEX, CONCAVE

# Each quarters what an offset gives away.
_HALVINGS = 16
_SAMPLES, _SWINGS = 9, 2

_TANH_SCALE, _TANH_CUBIC = math.sqrt(8 / math.pi), 0.044715
# The second derivative is 0 at these points and at their negatives.
_GELU_BEND = {"none": math.sqrt(2), "tanh": 1.4185040087908284}
_SILU_BEND = 2.3993572805154677


@dataclass(frozen=True)
class Curve:
    """`shapes` has an entry for each piece, so one more than `bends`. A bend may be a corner."""

    function: Function
    derivative: Function
    shapes: tuple[int, ...]
    bends: tuple[float, ...] = ()

    def offset(self, side: int, slope: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """The offset at which a line of any `slope` stays on one `side` from `lower` to `upper`.

        It is differentiable in all three, and as close as can be but for the search's last step.
        """
        knots = [lower, *(lower.clamp(min=bend).minimum(upper) for bend in self.bends), upper]
        places = torch.stack(knots)
        gaps = [side * (self.function(places) - slope * places)]
        for shape, (start, stop) in zip(self.shapes, pairwise(knots), strict=True):
            if shape == side:
                gaps.append(self._least_gap(side, slope, start, stop - start)[None])
        return side * torch.cat(gaps).amin(0)

    def _least_gap(self, side: int, slope: Tensor, start: Tensor, width: Tensor) -> Tensor:
        """A lower bound on a gap that is convex from `start` on for `width`."""
        with torch.no_grad():
            share = torch.full_like(width, 0.5)
            for halving in range(_HALVINGS):
                rise = self.derivative(start.addcmul(share, width)) - slope
                share = share.sub(rise.sign(), alpha=side / 2 ** (halving + 2))
        # The least gap is within one last step of z, and the gap lies above its tangent at z.
        z, step = start.addcmul(share, width), width / 2 ** (_HALVINGS + 1)
        gap: Tensor = side * (self.function(z) - slope * z)
        fall: Tensor = (self.derivative(z) - slope).abs() * step
        return gap - fall

    def chord(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Its slope, or the tangent's where the ends are so near that rounding would decide it."""
        low, high, share = (
            self.function(lower),
            self.function(upper),
            torch.finfo(lower.dtype).eps ** 0.5,
        )
        rise, width = high - low, upper - lower
        near = (width <= share * (1 + upper.abs())) & (rise.abs() <= share * high.abs())
        return self.derivative((lower + upper) / 2).where(near, rise / width.where(~near, 1))

    @torch.no_grad()
    def closest_slope(self, side: int, lower: Tensor, upper: Tensor) -> Tensor:
        """About the slope of the line on one `side` that leaves the least area.

        That line is the tangent at the middle, or else touches the curve once in each half. So
        swing it about a point in one half until it meets a sample of the other, and back again.
        """
        middle = (lower + upper) / 2
        slope = self.derivative(middle)
        if self.shapes == (side,):
            return slope
        shares = torch.linspace(0, 1, _SAMPLES, dtype=lower.dtype, device=lower.device)
        halves = [middle[..., None].lerp(end[..., None], shares) for end in (lower, upper)]
        samples = [(z, self.function(z)) for z in halves]
        points = [(z[..., :1], y[..., :1]) for z, y in samples]
        for half in (1, 0) * _SWINGS:
            (z, y), (pivot, height) = samples[half], points[1 - half]
            slopes = ((y - height) / (z - pivot)).where(z != pivot, slope[..., None])
            first = (slopes * (side if half else -side)).argmin(-1, keepdim=True)
            points[half] = z.gather(-1, first), y.gather(-1, first)
        return self.chord(points[0][0], points[1][0])[..., 0]


def _gelu_slope(z: Tensor) -> Tensor:
    return torch.erfc(-z / math.sqrt(2)) / 2 + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi)


def _gated_slope(z: Tensor, inner: Tensor, rate: Tensor | float) -> Tensor:
    """Of z·sigmoid(inner), where `inner` grows at this `rate` with z."""
    return inner.sigmoid() * (1 + (-inner).sigmoid() * z * rate)


def _tanh_gelu_slope(z: Tensor) -> Tensor:
    cubic = _TANH_CUBIC * z * z
    return _gated_slope(z, _TANH_SCALE * z * (1 + cubic), _TANH_SCALE * (1 + 3 * cubic))


def gelu(approximate: str = "none") -> Curve:
    function, bend = partial(F.gelu, approximate=approximate), _GELU_BEND[approximate]
    derivative = _gelu_slope if approximate == "none" else _tanh_gelu_slope
    return Curve(function, derivative, (CONCAVE, CONVEX, CONCAVE), (-bend, bend))


def silu() -> Curve:
    bends = -_SILU_BEND, _SILU_BEND
    return Curve(F.silu, lambda z: _gated_slope(z, z, 1), (CONCAVE, CONVEX, CONCAVE), bends)


def hardswish() -> Curve:
    def derivative(z: Tensor) -> Tensor:
        return torch.where(z.abs() < 3, z / 3 + 0.5, z > 0)

    return Curve(F.hardswish, derivative, (STRAIGHT, CONVEX, STRAIGHT), (-3.0, 3.0))


def elu(alpha: float = 1.0) -> Curve:
    def derivative(z: Tensor) -> Tensor:
        return torch.where(z > 0, 1, alpha * z.clamp_max(0).exp())

    shapes = CONVEX if alpha > 0 else CONCAVE, STRAIGHT
    return Curve(partial(F.elu, alpha=alpha), derivative, shapes, (0.0,))


def smooth_softplus(beta: float) -> Curve:
    """Softplus with no threshold, for a positive `beta`."""
    return Curve(
        lambda z: -F.logsigmoid(-beta * z) / beta, lambda z: (beta * z).sigmoid(), (CONVEX,)
    )


def erf() -> Curve:
    peak = 2 / math.sqrt(math.pi)
    return Curve(torch.erf, lambda z: peak * (-z * z).exp(), (CONVEX, CONCAVE), (0.0,))


def exp() -> Curve:
    return Curve(torch.exp, torch.exp, (CONVEX,))


def log() -> Curve:
    return Curve(torch.log, torch.reciprocal, (CONCAVE,))


def power(exponent: float) -> Curve:
    """Only for ranges that hold no pole."""

    def derivative(z: Tensor) -> Tensor:
        return exponent * z ** (exponent - 1) if exponent else torch.zeros_like(z)

    function = partial(torch.pow, exponent=exponent)
    right = CONCAVE if 0 < exponent < 1 else CONVEX
    if exponent % 2 == 1:
        return Curve(function, derivative, (-right, right), (0.0,))
    return Curve(function, derivative, (right,))
