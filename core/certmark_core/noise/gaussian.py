"""Gaussian noise."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from certmark_core.noise.law import ROUND_DOWN, Noise, above_half, from_l2
from certmark_core.statistics import Floats


class Gaussian(Noise):
    """N(0, σ²I)."""

    family = "gaussian"
    methods = (("randomized_smoothing", "per_trigger"), ("certified_watermarks", "median_draw"))
    power = 2.0

    @property
    def std(self) -> float:
        return self.sigma

    def radius(self, p: ArrayLike) -> Floats:
        """Cohen et al. 2019, Theorem 1."""
        scale = self.sigma * from_l2(self.norm, self.dimension) * ROUND_DOWN
        return np.asarray(scale * scipy.special.ndtri(above_half(p)))


FAMILY = Gaussian
