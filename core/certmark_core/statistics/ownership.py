"""How many matching labels prove ownership.

The service draws each of m labels uniformly from K classes, so a suspect made without them
matches Binomial(m, 1/K). The claimant may also test the suspect under any one standard noise
setting, and by Markov's inequality each setting costs four times the binomial tail.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtrc

from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.noise import Gaussian, Noise

SMOOTHED_DRAWS = 256
SMOOTHED_QUORUM = 64

LEAST_STANDARD_STD, MOST_STANDARD_STD = 1e-4, 99.0
_STANDARD_NORMS = (1, 2, 3, math.inf)
# Gaussian and four mollifiers, each with 90 two-digit levels in each of six decades.
_STANDARD_SETTINGS = (1 + len(_STANDARD_NORMS)) * 90 * 6
_PRICE = 1 + SMOOTHED_DRAWS // SMOOTHED_QUORUM * _STANDARD_SETTINGS


def p_value(matches: ArrayLike, triggers: int, classes: int) -> Floats:
    """A bound on the chance that an innocent model reaches `matches` in any allowed test."""
    tail = bdtrc(np.asarray(matches) - 1, triggers, 1 / classes)
    # A tail that underflows is not zero.
    return np.asarray(np.clip(_PRICE * tail, 1e-300, 1.0))


def count_matches(answers: Sequence[int | None], labels: Sequence[int]) -> int:
    return sum(answer == label for answer, label in zip(answers, labels, strict=True))


def decision(p: float, significance: float) -> Literal["detected", "not_detected"]:
    return "detected" if p <= significance else "not_detected"


def threshold(triggers: int, classes: int, significance: float) -> int | None:
    """t, the fewest matches that reach `significance`; None if even all of them would not."""
    enough = p_value(np.arange(triggers + 1), triggers, classes) <= significance
    return int(enough.argmax()) if enough.any() else None


def fewest_triggers(classes: int, significance: float) -> int:
    """The smallest trigger set that has a threshold."""
    count = max(1, math.floor(math.log(_PRICE / significance, classes)))
    while threshold(count, classes, significance) is None:
        count += 1
    return count


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def is_standard(noise: Noise) -> bool:
    """Whether the p-value has paid for this noise, provided that it is added to every weight."""
    level = two_digits(noise.std)
    return (
        (isinstance(noise, Gaussian) or noise.norm in _STANDARD_NORMS)
        and LEAST_STANDARD_STD <= level <= MOST_STANDARD_STD
        and math.isclose(noise.std, level, rel_tol=1e-14)
    )


def smoothed_matches(histogram: ArrayLike) -> int:
    """The highest count of matches that at least the quorum of draws reached."""
    reached = np.cumsum(np.asarray(histogram)[::-1])[::-1]
    return int(np.flatnonzero(reached >= SMOOTHED_QUORUM).max())
