"""Choose a noise level from pilot draws.

The pilot's draws have a purpose of their own, so they are independent of the draws that are
counted, and the choice costs no confidence. Every level sees the same pilot draws, scaled.
"""

import numpy as np
from scipy.special import ndtr

from certmark_core import statistics
from certmark_core.claims.ownership import false_claims
from certmark_core.claims.watermark.figures import (
    event_alpha,
    paid_threshold,
    required_radius,
    weight_scale,
)
from certmark_core.noise.families import family_of, proof_of
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.statistics import Floats

# Each stage is (draws, powers of two by which to scale the best level so far). The first starts
# from the weights' root mean square. A radius grows slowly with noise and then falls fast, so the
# best level of a coarse stage tends to lie below the peak.
STAGES = (
    (8, (-9, -7, -5, -3, -1, 1, 3)),
    (16, (-0.5, 0, 0.5, 1, 1.5)),
    (48, (-0.25, 0, 0.25)),
)


def levels(stage: int, best: float) -> list[float]:
    """The standard noise levels that a stage tries."""
    scaled = best * 2.0 ** np.array(STAGES[stage][1])
    within = scaled.clip(false_claims.LEAST_STANDARD_STD, false_claims.MOST_STANDARD_STD)
    return sorted({false_claims.two_digits(level) for level in within})


def _chance_positive(values: Floats) -> Floats:
    """Φ(mean/std) down each column: a smoother estimate than the share of positive values."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(ndtr(values.mean(0) / values.std(0, ddof=1))))


def promise(
    spec: CertifyWatermark, subject: Subject, std: float, margins: Floats
) -> tuple[float, ...]:
    """How good the certificate at noise `std` looks, from pilot `margins` (draws, triggers).

    Larger is better: first by the requirement, then by the median radius, then by the mean.
    """
    m, n = margins.shape[1], spec.most_samples
    noise = family_of(spec.method).with_std(std, spec.norm, subject.dimension)
    alpha = event_alpha(spec, m, n)
    # At least j triggers hit exactly when the j-th largest margin is positive.
    ranked = -np.sort(-margins, axis=1)

    def radii(values: Floats) -> Floats:
        hits = np.round(n * _chance_positive(values))
        return -np.sort(-noise.radius(statistics.lower_bound(hits, n, alpha)))

    at_least = radii(ranked)
    each = at_least if proof_of(spec.method) == "median_draw" else radii(margins)
    shares = []
    if spec.require is not None:
        radius = required_radius(spec.require, weight_scale(subject, spec.norm))
        if radius and spec.require.accuracy:
            needed = int(np.searchsorted(np.arange(1, m + 1) / m, spec.require.accuracy))
            shares.append(each[needed] / radius)
        t = paid_threshold(spec, subject, m)
        if spec.require.ownership_radius and t:
            shares.append(at_least[t - 1] / spec.require.ownership_radius)
    return min(shares, default=0.0), each[(m - 1) // 2], each.mean()
