"""The noise families, and the radius that each proves.

Let an event have probability at least p when noise is added to the weights. `radius(p)` is a
length such that its probability stays above ½ after any shorter move of the weights, measured in
`norm`. docs/mathematics.md gives the argument for each formula.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln, ndtri, poch, stdtrit

from certmark_core.statistics.confidence import Floats

# Far more than the special functions' error, so that a radius is always rounded down.
_ROUND_DOWN = 1 - 1e-9


def _from_l2(norm: float, dimension: int) -> float:
    """The radius of the largest ball of `norm` inside the unit l2 ball."""
    return float(dimension ** min(0.0, 1 / norm - 0.5))


def _above_half(p: ArrayLike) -> Floats:
    """Every formula is 0 at ½, which is also the radius of any smaller p."""
    return np.maximum(np.asarray(p, dtype=np.float64), 0.5)


def _direction_moment(power: float, norm: float, dimension: int) -> float:
    """E|uⱼ|^power for the noise's direction u, whose |uⱼ|^q is Beta(1/q, (d−1)/q)."""
    # B(a + s, b) / B(a, b), with `poch` because a difference of huge log-gammas loses digits.
    shift = power / norm
    numerator = math.exp(gammaln(1 / norm + shift) - gammaln(1 / norm))
    return numerator / float(poch(dimension / norm, shift))


@dataclass(frozen=True)
class Gaussian:
    """N(0, σ²I) over `dimension` weights, with radii given in `norm`."""

    family: ClassVar[Literal["gaussian"]] = "gaussian"

    sigma: float
    norm: float
    dimension: int

    @classmethod
    def with_std(cls, std: float, norm: float, dimension: int) -> Self:
        return cls(std, norm, dimension)

    @property
    def std(self) -> float:
        return self.sigma

    def radius(self, p: ArrayLike) -> Floats:
        """Cohen et al. 2019, Theorem 1."""
        scale = self.sigma * _from_l2(self.norm, self.dimension) * _ROUND_DOWN
        return np.asarray(scale * ndtri(_above_half(p)))

    def published_radius(self, p: ArrayLike) -> Floats:
        return self.radius(p)


@dataclass(frozen=True)
class Mollifier:
    """Density proportional to exp(−‖ε‖ / σ), with `norm` taken over all `dimension` weights."""

    family: ClassVar[Literal["mollifier"]] = "mollifier"

    sigma: float
    norm: float
    dimension: int

    @classmethod
    def with_std(cls, std: float, norm: float, dimension: int) -> Self:
        return cls(std / cls(1.0, norm, dimension).std, norm, dimension)

    @property
    def std(self) -> float:
        """The standard deviation of one weight's noise."""
        d = self.dimension
        if self.norm == math.inf:
            return self.sigma * math.sqrt((d + 1) * (d + 2) / 3)
        return self.sigma * math.sqrt(d * (d + 1) * _direction_moment(2, self.norm, d))

    def radii(self, p: ArrayLike) -> dict[str, Floats]:
        """Each formula that applies. All are sound for the same p, so the largest is too."""
        p, d, q = _above_half(p), self.dimension, self.norm
        unit = {"published": p - 0.5, "logarithmic": np.abs(np.log(2 * (1 - p)))}
        if d >= 2:
            information = 1 / d if q == math.inf else _direction_moment(2 * q - 2, q, d)
            unit["fisher"] = np.arcsin(2 * p - 1) / math.sqrt(information) * _from_l2(q, d)
        if d >= 2 and q == 2:
            # artanh(2·I⁻¹(p; ν/2, ν/2) − 1) = arsinh(t_ν(p)/√ν), which does not cancel for large ν.
            quantile = np.where(p > 0.5, stdtrit(d - 1, p), 0.0)
            unit["spherical"] = (d - 1) * np.arcsinh(quantile / math.sqrt(d - 1))
        return {name: self.sigma * _ROUND_DOWN * radius for name, radius in unit.items()}

    def radius(self, p: ArrayLike) -> Floats:
        return np.asarray(np.max(list(self.radii(p).values()), axis=0))

    def published_radius(self, p: ArrayLike) -> Floats:
        """Ren et al., Theorem 5, with the runner-up's probability bounded by 1 − p."""
        return self.radii(p)["published"]


Noise = Gaussian | Mollifier

FAMILIES: dict[str, type[Noise]] = {"gaussian": Gaussian, "mollifier": Mollifier}


def family_of(method: str) -> type[Noise]:
    """The noise that a sampling method adds."""
    return Mollifier if method == "mollifier" else Gaussian
