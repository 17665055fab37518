"""Counts of hits, lower bounds on their probabilities, and when a job may look at them."""

from typing import Self

import numpy as np
import scipy  # Its submodules load on first use, which a client that only submits never reaches.
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeInt

from certmark_core.schemas.base import Schema

Floats = NDArray[np.float64]

_FIRST_LOOK_AT_LEAST = 50


def lower_bound(hits: ArrayLike, draws: int, alpha: float) -> Floats:
    """The one-sided Clopper–Pearson bound: p exceeds it with probability at least 1 − alpha."""
    k = np.asarray(hits, dtype=np.float64)
    # Radii depend on 1 − p, so find that directly, then let rounding only lower p.
    miss = scipy.special.betainccinv(draws - k + 1, np.maximum(k, 1), alpha)
    p = np.nextafter(1 - miss * (1 + 1e-12), 0)
    return np.where((k > 0) & (p > 0), p, 0.0)


def looks(samples: int, *, stop_early: bool) -> tuple[int, ...]:
    """The draw counts at which a job may stop: doubling up to `samples`, fixed in advance."""
    counts = [samples]
    while stop_early and counts[0] // 2 >= _FIRST_LOOK_AT_LEAST:
        counts.insert(0, counts[0] // 2)
    return tuple(counts)


def alpha_per_event(alpha: float, triggers: int, look_count: int) -> float:
    """Split alpha so that every bound of one certificate, at whichever look, holds together."""
    return alpha / ((triggers + 1) * look_count)


class Counts(Schema):
    """`hits[i]` draws hit trigger i, and in `histogram[j]` draws exactly j triggers hit."""

    hits: tuple[NonNegativeInt, ...]
    histogram: tuple[NonNegativeInt, ...]
    control_landed: NonNegativeInt = 0
    control_tried: NonNegativeInt = 0

    @classmethod
    def perfect(cls, triggers: int, draws: int) -> Self:
        """The counts of `draws` draws in which every trigger hit."""
        return cls(hits=(draws,) * triggers, histogram=(0,) * triggers + (draws,))

    @property
    def draws(self) -> int:
        return sum(self.histogram)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            hits=tuple(map(sum, zip(self.hits, other.hits, strict=True))),
            histogram=tuple(map(sum, zip(self.histogram, other.histogram, strict=True))),
            control_landed=self.control_landed + other.control_landed,
            control_tried=self.control_tried + other.control_tried,
        )


def are_probabilities(scores: Floats) -> bool:
    """Whether every row of (N, classes) is one of shares, up to a server's rounding."""
    return bool((scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=0.02))


def log_probabilities(scores: Floats) -> Floats:
    """From a classifier's outputs, which may be logits or probabilities. All are finite."""
    scores = np.nan_to_num(scores, nan=0.0, posinf=1e30, neginf=-1e30)
    if are_probabilities(scores):
        return np.asarray(np.log(scores.clip(min=1e-38)))
    return np.asarray(scipy.special.log_softmax(scores, axis=1))
