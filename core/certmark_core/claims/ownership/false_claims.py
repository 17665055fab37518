"""How many matching labels prove ownership.

The service draws each of m labels uniformly from K classes, so a suspect made without them
matches Binomial(m, 1/K). The claimant may also test the suspect under any one standard noise
setting, and by Markov's inequality each setting costs four times the binomial tail. The options
that the suspect is read with have a price too, which `reading_price` gives as a log₁₀.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import scipy
from numpy.typing import ArrayLike

from certmark_core.noise.law import Noise
from certmark_core.statistics import Floats

SMOOTHED_DRAWS = 256
SMOOTHED_QUORUM = 64

LEAST_STANDARD_STD, MOST_STANDARD_STD = 1e-4, 99.0
# 90 two-digit levels in each of six decades.
_LEVELS = 90 * 6
# A family, and its norm if the law depends on one.
_FIVE_LAWS = {("gaussian", None), *(("mollifier", norm) for norm in (1, 2, 3, math.inf))}

# The laws that evidence may use, by the number of settings that it says it pays for. Entries are
# never changed: a new law makes a new one, and NOISE_SETTINGS then names that.
PAID_LAWS = {len(_FIVE_LAWS) * _LEVELS: _FIVE_LAWS}
FORMAT_1_SETTINGS = NOISE_SETTINGS = 2700


def _noise_price(settings: int) -> int:
    return 1 + SMOOTHED_DRAWS // SMOOTHED_QUORUM * settings


def p_value(
    matches: ArrayLike,
    triggers: int,
    classes: int,
    reading: float = 0.0,
    settings: int = NOISE_SETTINGS,
) -> Floats:
    """A bound on the chance that an innocent model reaches `matches` in any allowed test."""
    tail = scipy.special.bdtrc(np.asarray(matches) - 1, triggers, 1 / classes)
    # A tail that underflows is not zero.
    p = np.clip(_noise_price(settings) * tail, 1e-300, 1.0)
    return np.asarray(np.minimum(p * 10 ** min(reading, 301), 1.0))


def count_matches(answers: Sequence[int | None], labels: Sequence[int]) -> int:
    return sum(answer == label for answer, label in zip(answers, labels, strict=True))


def decision(p: float, significance: float) -> Literal["detected", "not_detected"]:
    return "detected" if p <= significance else "not_detected"


def threshold(
    triggers: int,
    classes: int,
    significance: float,
    reading: float = 0.0,
    settings: int = NOISE_SETTINGS,
) -> int | None:
    """t, the fewest matches that reach `significance`; None if even all of them would not."""
    enough = p_value(np.arange(triggers + 1), triggers, classes, reading, settings) <= significance
    return int(enough.argmax()) if enough.any() else None


def fewest_triggers(classes: int, significance: float) -> int:
    """The smallest trigger set that has a threshold."""
    count = max(1, math.floor(math.log(_noise_price(NOISE_SETTINGS) / significance, classes)))
    while threshold(count, classes, significance) is None:
        count += 1
    return count


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def is_standard(noise: Noise, settings: int = NOISE_SETTINGS) -> bool:
    """Whether the p-value has paid for this noise, provided that it is added to every weight."""
    level = two_digits(noise.std)
    return (
        not PAID_LAWS[settings].isdisjoint({(noise.family, None), (noise.family, noise.norm)})
        and LEAST_STANDARD_STD <= level <= MOST_STANDARD_STD
        and math.isclose(noise.std, level, rel_tol=1e-14)
    )


def smoothed_matches(histogram: ArrayLike) -> int:
    """The highest count of matches that at least the quorum of draws reached."""
    reached = np.cumsum(np.asarray(histogram)[::-1])[::-1]
    return int(np.flatnonzero(reached >= SMOOTHED_QUORUM).max())
