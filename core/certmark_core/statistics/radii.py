"""The radii that a method arrives at, before they are read as a curve and a verdict."""

from dataclasses import dataclass

import numpy as np

from certmark_core.schemas.watermark import CertifyWatermark, Subject, TriggerFigures
from certmark_core.statistics import confidence, ownership
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.counts import Counts
from certmark_core.statistics.noise import Noise


@dataclass(frozen=True)
class Radii:
    """Inside `levels[j − 1]`, at least j triggers survive. `published` is the paper's version."""

    triggers: tuple[TriggerFigures, ...]
    levels: Floats
    published: Floats | None
    threshold: int | None
    ownership: float | None


def _falling(radii: Floats) -> Floats:
    return np.sort(radii)[::-1]


def _threshold(spec: CertifyWatermark, subject: Subject, triggers: int) -> int | None:
    """Certificates sign no number of noise settings, so theirs is always that of format 1."""
    prices = subject.log10_reading_price or 0.0, ownership.FORMAT_1_SETTINGS
    return ownership.threshold(triggers, subject.classes, spec.significance, *prices)


def event_alpha(spec: CertifyWatermark, triggers: int, samples: int) -> float:
    """The alpha of each single bound, for a job that may take up to `samples` draws."""
    look_count = len(confidence.looks(samples, stop_early=spec.stops_early))
    return confidence.alpha_per_event(spec.alpha, triggers, look_count)


def smoothed(spec: CertifyWatermark, subject: Subject, noise: Noise, counts: Counts) -> Radii:
    """What `counts` prove about the smoothed model, all together with probability 1 − alpha.

    That takes m + 1 events at most: m for the curve, and "at least t triggers hit".
    """
    m = len(counts.hits)
    alpha = event_alpha(spec, m, spec.most_samples)
    at_least = np.cumsum(counts.histogram[::-1])[::-1][1:]
    p_at_least = confidence.lower_bound(at_least, counts.draws, alpha)
    t = _threshold(spec, subject, m)
    owned = None if t is None else float(noise.radius(p_at_least[t - 1]))

    if spec.method == "certified_watermarks":
        levels = noise.radius(p_at_least)
        return Radii(tuple(TriggerFigures(hits=k) for k in counts.hits), levels, levels, t, owned)

    p = confidence.lower_bound(counts.hits, counts.draws, alpha)
    radius, published = noise.radius(p), noise.published_radius(p)
    triggers = tuple(
        TriggerFigures(hits=k, p_lower=p[i], radius=radius[i], published_radius=published[i])
        for i, k in enumerate(counts.hits)
    )
    return Radii(triggers, _falling(radius), _falling(published), t, owned)


def deterministic(spec: CertifyWatermark, subject: Subject, radius: Floats) -> Radii:
    """Radii proved for the deployed model. They hold at once, so the t-th largest keeps t."""
    t = _threshold(spec, subject, len(radius))
    levels = _falling(radius)
    triggers = tuple(TriggerFigures(radius=each) for each in radius)
    return Radii(triggers, levels, None, t, None if t is None else float(levels[t - 1]))


def estimated(radius: Floats, published: Floats) -> Radii:
    """Radii that prove nothing, and so give no ownership radius."""
    triggers = tuple(
        TriggerFigures(radius=ours, published_radius=theirs)
        for ours, theirs in zip(radius, published, strict=True)
    )
    return Radii(triggers, _falling(radius), _falling(published), None, None)
