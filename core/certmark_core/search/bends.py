"""The activations whose neurons can be split, each as a function of one number."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certmark_core.bounds.linear import curves
from certmark_core.bounds.linear.curves import CONCAVE, CONVEX, OVER, UNDER, Curve, Function
from certmark_core.graph.operators import RULES

_SAMPLES = 17
# A line any steeper touches a curve only at an end.
_STEEPEST = 1e6


@dataclass(frozen=True)
class Bend:
    """It is straight between its `kinks`, or else is a `curve`.

    `turns` gives the points at which a curve has a slope, where a formula for them is known.
    """

    function: Function
    kinks: tuple[float, ...] = ()
    curve: Curve | None = None
    turns: Callable[[Tensor], Tensor] | None = None

    def least(self, gain: Tensor, slope: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """A lower bound on gain·f(z) − slope·z from `lower` to `upper`. NaN is passed on."""
        if self.curve is None:
            places = [lower, upper, *(lower.clamp(min=k).minimum(upper) for k in self.kinks)]
            return torch.stack([gain * self.function(z) - slope * z for z in places]).amin(0)
        line = (slope / gain).nan_to_num(0).clamp(-_STEEPEST, _STEEPEST)
        under, over = (self.curve.offset(side, line, lower, upper) for side in (UNDER, OVER))
        rest = gain * line - slope
        return gain * under.where(gain > 0, over) + torch.minimum(rest * lower, rest * upper)

    def touching(
        self, side: int, slope: Tensor, lower: Tensor, upper: Tensor
    ) -> tuple[Tensor, Tensor]:
        """About where a line of this slope touches from one `side`, and its offset. No proof."""
        if self.curve is None:
            inner = [lower.clamp(min=kink).minimum(upper) for kink in self.kinks]
        elif self.turns is not None:
            inner = [(-side * self.turns(slope)).clamp(lower, upper)]
        else:
            inner = [lower.lerp(upper, at / (_SAMPLES - 1)) for at in range(1, _SAMPLES - 1)]
        place, gap = lower, side * (self.function(lower) - slope * lower)
        for z in (upper, *inner):
            other = side * (self.function(z) - slope * z)
            place, gap = z.where(other < gap, place), gap.minimum(other)
        return place, side * gap

    def usual_slopes(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Of the lines under and over it, to start from."""
        if self.curve is None:
            chord = (self.function(upper) - self.function(lower)) / (upper - lower).clamp(min=1e-30)
            return chord, chord
        under, over = (self.curve.closest_slope(side, lower, upper) for side in (UNDER, OVER))
        return under, over

    def slope_spread(self, lower: Tensor, upper: Tensor) -> Tensor:
        """About how much its slope varies from `lower` to `upper`."""
        heights = torch.stack([self.function(lower.lerp(upper, at / 4)) for at in range(5)])
        least, most = heights.diff(dim=0).aminmax(dim=0)
        return 4 * (most - least) / (upper - lower).clamp(min=1e-30)

    def cut(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Where to split each range: at the kink that is nearest to its middle, or else there."""
        middle = (lower + upper) / 2
        if not self.kinks:
            return middle
        kinks = middle.new_tensor(self.kinks)
        return kinks[(middle[..., None] - kinks).abs().argmin(-1)]


def _s_shaped(function: Function, derivative: Function, turns: Function) -> Bend:
    return Bend(function, curve=Curve(function, derivative, (CONVEX, CONCAVE), (0.0,)), turns=turns)


def _tanh_turn(slope: Tensor) -> Tensor:
    return slope.clamp(1e-12, 1).rsqrt().acosh()


_CURVES: dict[str, Callable[..., Curve]] = {
    "gelu": curves.gelu,
    "silu": curves.silu,
    "hardswish": curves.hardswish,
    "elu": curves.elu,
}


def bend_of(op: str, attrs: Mapping[str, Any]) -> Bend | None:
    """None for any other operator, which keeps the lines that one pass of bounds gave it."""
    if op in ("relu", "leaky_relu", "abs"):
        return Bend(partial(RULES[op], **attrs), (0.0,))
    if op == "clamp":
        ends = tuple(end for end in attrs.values() if end is not None)
        return Bend(partial(RULES[op], **attrs), ends)
    if op == "tanh":
        return _s_shaped(torch.tanh, lambda z: z.cosh() ** -2, _tanh_turn)
    if op == "sigmoid":
        return _s_shaped(
            torch.sigmoid, lambda z: z.sigmoid() * (-z).sigmoid(), lambda s: 2 * _tanh_turn(4 * s)
        )
    if op in _CURVES:
        return Bend((curve := _CURVES[op](**attrs)).function, curve=curve)
    return None
