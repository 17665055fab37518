"""The geometry of a chart of shares against radii. Positions are percentages of the plot."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from certmark_core.claims.curves import median
from certmark_core.statistics import Floats

_MOST_STAIRS = 400
_MOST_TICKS = 6
# Beyond this ratio, a linear axis would press the nearer thing against its edge.
_LINEAR_SPREAD = 12
# The room that a label needs, on a phone too.
_LINE_HEIGHT, _DISC_WIDTH = 8, 7


@dataclass(frozen=True)
class Axis:
    """From the first tick to the last. A logarithmic one puts all smaller radii at its start."""

    ticks: tuple[float, ...]
    is_logarithmic: bool

    def x(self, radius: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.is_logarithmic:
            return round(100 * math.log(max(radius, low) / low) / math.log(high / low), 2)
        return round(100 * radius / high, 2)

    def radius(self, x: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return float(low * (high / low) ** (x / 100) if self.is_logarithmic else high * x / 100)

    @staticmethod
    def y(share: float) -> float:
        return round(100 * (1 - share), 2)

    def staircase(self, levels: Floats) -> str:
        """An SVG path along the share of the falling `levels` that exceed each radius.

        With many levels it skips stairs, and then runs below the true curve, never above it.
        """
        start = self.ticks[0]
        proved, at_top = int((levels > start).sum()), int((levels == levels[0]).sum())
        counts = np.linspace(proved, at_top, _MOST_STAIRS).round().astype(int) if proved else ()
        stairs = (
            f"V{self.y(count / len(levels)):g}H{self.x(float(levels[count - 1])):g}"
            for count in map(int, dict.fromkeys(counts))
        )
        return f"M0 {self.y(proved / len(levels)):g}{''.join(stairs)}V100{'' if proved else 'H100'}"


def axis_for(curves: Sequence[Floats], marks: Iterable[float] = ()) -> Axis:
    """An axis that holds every curve and every mark, and hides no curve that reaches a half."""
    largest = 1.02 * max([*(float(levels[0]) for levels in curves), *marks]) or 1.0
    ends = [float(levels[0]) for levels in curves if median(levels) > 0]
    if ends and largest > _LINEAR_SPREAD * min(ends):
        first, last = math.floor(math.log10(min(ends) / 5)), math.ceil(math.log10(largest))
        stride = math.ceil((last - first) / (_MOST_TICKS - 1))
        return Axis(tuple(10.0**power for power in range(first, last + stride, stride)), True)
    decade = 10.0 ** math.floor(math.log10(largest / _MOST_TICKS))
    step = next(k * decade for k in (1, 2, 2.5, 5, 10) if k * decade * _MOST_TICKS >= largest)
    return Axis(tuple(i * step for i in range(math.ceil(largest / step) + 1)), False)


def tags(points: Iterable[tuple[float, float, str]]) -> list[tuple[float, float, str]]:
    """Labels for points. Those that would print over each other are joined into one."""
    placed: list[tuple[float, float, str]] = []
    for x, y, label in points:
        for at, (near_x, near_y, others) in enumerate(placed):
            if abs(x - near_x) < 4 + len(others) and abs(y - near_y) < _LINE_HEIGHT:
                placed[at] = near_x, near_y, f"{others} {label}"
                break
        else:
            placed.append((x, y, label))
    return placed


def points_on(axis: Axis, curves: Sequence[Floats]) -> list[tuple[float, float]]:
    """A point on each curve for its number. They lie apart even where the curves coincide."""
    placed: list[tuple[float, float]] = []
    for levels in curves:
        # Halfway down the curve if that is free, and otherwise anywhere along it.
        shares = (at / 10 for at in (5, 4, 6, 3, 7, 2, 8, 1, 9))
        spots = [(levels[int(share * len(levels))], share) for share in shares]
        spots += [(r, (levels > r).mean()) for r in map(axis.radius, range(8, 100, 8))]
        on_curve = [(axis.x(float(r)), axis.y(float(share))) for r, share in spots if r > 0]
        free = (
            (x, y)
            for x, y in on_curve
            if all(abs(x - a) >= _DISC_WIDTH or abs(y - b) >= _LINE_HEIGHT for a, b in placed)
        )
        placed.append(next(free, on_curve[0]))
    return placed
