"""The test for a fingerprint, and the radius within which it cannot fail.

A suspect gives a vector φ, made without the key k, and scores z = ⟨φ, k⟩/‖φ‖₂. Each kⱼ is a sum of
eight fair signs over √8, so by Hoeffding's inequality P(|z| ≥ t) ≤ 2·exp(−t²/2) for any such φ.
"""

import math
from dataclasses import dataclass
from typing import Self

from certmark_core.schemas.fingerprint import Decision, Sums

# How many ways of making φ a p-value pays for. Five are in use.
VIEWS = 8

# Of ‖w‖₂‖k‖₂. A block has at most 2²⁵ terms, so in float64 a cosine is off by less than this.
_ROUNDING = 1e-8
# Outside this range a vector's squares could leave float64's.
LEAST_VALUE, MOST_VALUE = 1e-140, 1e140


def _log_tries(serial: int) -> float:
    """Σ 1/(i(i + 1)) = 1, so one significance covers every fingerprint that a project will make."""
    return math.log(2 * VIEWS * serial * (serial + 1))


def threshold(serial: int, significance: float) -> float:
    return math.sqrt(2 * (_log_tries(serial) - math.log(significance)))


def log10_p(score: float, serial: int) -> float:
    return min(0.0, (_log_tries(serial) - score * score / 2) / math.log(10))


def decision(score: float, serial: int, significance: float) -> Decision:
    return "detected" if abs(score) >= threshold(serial, significance) else "not_detected"


def score_of(product: float, squares: float) -> float:
    return product / math.sqrt(squares) if squares else 0.0


def _key_length(sums: Sums, norm: float) -> float:
    sizes = [(size / math.sqrt(2), count) for size, count in enumerate(sums.key_sizes) if count]
    if (largest := sizes[-1][0]) == 0 or norm == math.inf:
        return largest
    powers = sum(count * (size / largest) ** norm for size, count in sizes)
    return float(largest * powers ** (1 / norm))


def radius(sums: Sums, least_score: float, norm: float) -> float:
    """An r such that w + δ scores at least `least_score`, T, for every ‖δ‖_q < r.

    The vectors that score so much form a cone about k, whose half-angle has the cosine T/‖k‖₂. In
    l2, r is w's distance from its edge, and is exact. In any norm, ‖δ‖₂ ≤ c·‖δ‖_q for
    c = max(1, d^(1/2 − 1/q)), and ⟨δ, k⟩ ≥ −‖δ‖_q·‖k‖_q* by Hölder's inequality.
    """
    length, key = math.sqrt(sums.squares), _key_length(sums, 2)
    needed = least_score + _ROUNDING * key
    if needed >= key or not 1e20 * LEAST_VALUE < length < 1e-20 * MOST_VALUE:
        return 0.0
    product = sums.product - _ROUNDING * length * key
    cosine, edge = min(1.0, max(0.0, product / (length * key))), needed / key
    in_l2 = length * (math.sqrt(1 - edge**2) * cosine - edge * math.sqrt(1 - cosine**2))
    spread = max(1.0, sum(sums.key_sizes) ** (1 / 2 - 1 / norm))
    dual = math.inf if norm == 1 else 1 / (1 - 1 / norm)
    by_holder = (product - needed * length) / (_key_length(sums, dual) + needed * spread)
    return float(max(0.0, by_holder, in_l2 / spread))


@dataclass(frozen=True)
class Figures:
    """All that follows from the sums. The relative radius is r/(rms(w)·d^(1/q))."""

    dimension: int
    score: float
    threshold: float
    radius: float
    relative_radius: float

    @classmethod
    def of(cls, sums: Sums, serial: int, significance: float, norm: float) -> Self:
        dimension, needed = sum(sums.key_sizes), threshold(serial, significance)
        found = radius(sums, needed, norm)
        unit = math.sqrt(sums.squares / dimension) * dimension ** (1 / norm)
        score = score_of(sums.product, sums.squares)
        return cls(dimension, score, needed, found, found / unit if found else 0.0)
