"""Curves of certified accuracy against the radius, and the attacks that are drawn beside them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from certmark_core.schemas.attack import AttackResult, AttackStep, is_within
from certmark_core.statistics import Floats


def falling(radii: Iterable[float | None]) -> Floats:
    """Levels from radii: inside `levels[j − 1]`, at least j triggers or inputs hold."""
    return np.array(sorted((radius or 0.0 for radius in radii), reverse=True), np.float64)


def median(levels: Floats) -> float:
    """The radius inside which at least half of the triggers or inputs hold."""
    return float(levels[math.ceil(len(levels) / 2) - 1])


@dataclass(frozen=True)
class Target:
    """The point that the curve had to reach, and the share that it has at that radius."""

    radius: float
    share: float
    reached: float


@dataclass(frozen=True)
class Curve:
    """`measure` says what the radii are lengths of, such as "weights in l2". No two kinds of
    certificate share one.

    `marks` are further radii that the axis must hold. `published` are the levels by the paper's
    bound, where that differs.
    """

    measure: str
    levels: Floats
    target: Target | None
    marks: tuple[float, ...]
    published: Floats | None = None

    @property
    def median(self) -> float:
        return median(self.levels)


@dataclass(frozen=True)
class Trail:
    """One attack's steps with their distances. A new network has no distance.

    `leaves_scope` says that it changed, or may have changed, a tensor that the proof holds fixed.
    """

    result: AttackResult
    steps: tuple[tuple[float | None, AttackStep], ...]
    leaves_scope: bool

    @property
    def worst(self) -> tuple[float | None, AttackStep]:
        """The step that keeps fewest triggers, and of several such the last."""
        return min(reversed(self.steps), key=lambda each: each[1].matches or 0)

    def is_inside(self, radius: float) -> bool:
        distance = self.worst[0]
        return not self.leaves_scope and distance is not None and is_within(distance, radius)
