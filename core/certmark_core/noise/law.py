"""What every noise family states: its spread, the radius that it proves, and how it is drawn.

docs/methods/watermarks.md argues for each radius, and docs/architecture.md says how to add one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from certmark_core.schemas.watermark import Method, NoiseFamily
from certmark_core.statistics import Floats

# What a radius is about: one trigger's hits, or the number of hits in the median draw.
ProofKind = Literal["per_trigger", "median_draw"]

# Far more than the special functions' error, so that a radius is always rounded down.
ROUND_DOWN = 1 - 1e-9


@dataclass(frozen=True)
class Noise(ABC):
    """Noise of scale `sigma` over `dimension` weights, with radii given in `norm`.

    One draw is `draw_scale` times independent values of density ∝ exp(−|x|^power / power).
    Every device can draw such values, so a family needs no code for any device.
    """

    family: ClassVar[NoiseFamily]
    # The values of a job's `method` that add this noise. Advice recommends the first.
    methods: ClassVar[tuple[tuple[Method, ProofKind], ...]]

    sigma: float
    norm: float
    dimension: int

    @classmethod
    def with_std(cls, std: float, norm: float, dimension: int) -> Self:
        return cls(std / cls(1.0, norm, dimension).std, norm, dimension)

    @property
    @abstractmethod
    def std(self) -> float:
        """The standard deviation of one weight's noise, which is proportional to `sigma`."""

    @abstractmethod
    def radius(self, p: ArrayLike) -> Floats:
        """How far the weights may move while an event of probability at least p stays above ½.

        The move is measured in `norm`, and the radius is proportional to `sigma`.
        """

    def published_radius(self, p: ArrayLike) -> Floats:
        """The radius in the family's own paper, where ours improves on it."""
        return self.radius(p)

    @property
    @abstractmethod
    def power(self) -> float:
        """1 gives Laplace values, 2 normal ones, and ∞ uniform ones on (−1, 1)."""

    @property
    def is_normalised(self) -> bool:
        """Whether the values are divided by their own `power`-norm before they are scaled."""
        return False

    def draw_scale(self, rng: np.random.Generator) -> float:
        return self.sigma


def from_l2(norm: float, dimension: int) -> float:
    """The radius of the largest ball of `norm` inside the unit l2 ball."""
    return float(dimension ** min(0.0, 1 / norm - 0.5))


def above_half(p: ArrayLike) -> Floats:
    """Every formula is 0 at ½, which is also the radius of any smaller p."""
    return np.maximum(np.asarray(p, dtype=np.float64), 0.5)
