"""The mollifier of Ren et al., whose density follows the norm that it certifies."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from certmark_core.noise.law import ROUND_DOWN, Noise, above_half, from_l2
from certmark_core.statistics import Floats


class Mollifier(Noise):
    """Density proportional to exp(−‖ε‖ / σ), with `norm` taken over all `dimension` weights."""

    family = "mollifier"
    methods = (("mollifier", "per_trigger"),)

    @property
    def std(self) -> float:
        d = self.dimension
        if self.norm == math.inf:
            return self.sigma * math.sqrt((d + 1) * (d + 2) / 3)
        return self.sigma * math.sqrt(d * (d + 1) * _direction_moment(2, self.norm, d))

    def radii(self, p: ArrayLike) -> dict[str, Floats]:
        """Each formula that applies. All are sound for the same p, so the largest is too."""
        p, d, q = above_half(p), self.dimension, self.norm
        unit = {"published": p - 0.5, "logarithmic": np.abs(np.log(2 * (1 - p)))}
        if d >= 2:
            information = 1 / d if q == math.inf else _direction_moment(2 * q - 2, q, d)
            unit["fisher"] = np.arcsin(2 * p - 1) / math.sqrt(information) * from_l2(q, d)
        if d >= 2 and q == 2:
            # artanh(2·I⁻¹(p; ν/2, ν/2) − 1) = arsinh(t_ν(p)/√ν), which does not cancel for large ν.
            quantile = np.where(p > 0.5, scipy.special.stdtrit(d - 1, p), 0.0)
            unit["spherical"] = (d - 1) * np.arcsinh(quantile / math.sqrt(d - 1))
        return {name: self.sigma * ROUND_DOWN * radius for name, radius in unit.items()}

    def radius(self, p: ArrayLike) -> Floats:
        return np.asarray(np.max(list(self.radii(p).values()), axis=0))

    def published_radius(self, p: ArrayLike) -> Floats:
        """Ren et al., Theorem 5, with the runner-up's probability bounded by 1 − p."""
        return self.radii(p)["published"]

    @property
    def power(self) -> float:
        return self.norm

    @property
    def is_normalised(self) -> bool:
        """A draw is a length times a direction. Three norms have a quicker way to the same law."""
        return self.norm not in (1, 2, math.inf)

    def draw_scale(self, rng: np.random.Generator) -> float:
        d = self.dimension
        if self.norm == 1:
            return self.sigma
        if self.norm == 2:
            # exp(−‖ε‖₂) is a mixture of normals whose variance is χ²(d + 1).
            return self.sigma * math.sqrt(rng.chisquare(d + 1))
        return self.sigma * rng.gamma(d + 1 if self.norm == math.inf else d)


def _direction_moment(power: float, norm: float, dimension: int) -> float:
    """E|uⱼ|^power for the noise's direction u, whose |uⱼ|^q is Beta(1/q, (d−1)/q)."""
    # B(a + s, b) / B(a, b), with `poch` because a difference of huge log-gammas loses digits.
    shift = power / norm
    numerator = math.exp(scipy.special.gammaln(1 / norm + shift) - scipy.special.gammaln(1 / norm))
    return numerator / float(scipy.special.poch(dimension / norm, shift))


FAMILY = Mollifier
