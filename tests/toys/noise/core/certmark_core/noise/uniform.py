"""Uniform noise: a toy family, which the tests add to a copy of the source."""

import math

import numpy as np
from numpy.typing import ArrayLike

from certmark_core.noise.law import ROUND_DOWN, Noise, above_half
from certmark_core.statistics import Floats


class Uniform(Noise):
    """Each weight's noise is uniform on (−σ, σ)."""

    family = "uniform"
    methods = (("uniform_smoothing", "per_trigger"),)
    power = math.inf

    @property
    def std(self) -> float:
        return self.sigma / math.sqrt(3)

    def radius(self, p: ArrayLike) -> Floats:
        """A move δ takes at most ‖δ‖₁ / 2σ of the cube's mass out of it."""
        in_l1 = 2 * self.sigma * (above_half(p) - 0.5)
        return np.asarray(in_l1 * self.dimension ** (1 / self.norm - 1) * ROUND_DOWN)


FAMILY = Uniform
