"""Lower bounds on probabilities, and the sample counts at which a job may look at them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainccinv

Floats = NDArray[np.float64]

_FIRST_LOOK_AT_LEAST = 50


def lower_bound(hits: ArrayLike, draws: int, alpha: float) -> Floats:
    """The one-sided Clopper–Pearson bound: p exceeds it with probability at least 1 − alpha."""
    k = np.asarray(hits, dtype=np.float64)
    # Radii depend on 1 − p, so find that directly, then let rounding only lower p.
    miss = betainccinv(draws - k + 1, np.maximum(k, 1), alpha)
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
