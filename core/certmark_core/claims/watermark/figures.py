"""From counts to radii, the curve and the verdict. Workers and `certmark check` share this."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.special import bdtrc

from certmark_core import statistics
from certmark_core.claims.curves import falling, median
from certmark_core.claims.ownership import false_claims
from certmark_core.noise.families import family_of
from certmark_core.noise.law import Noise
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.watermark import (
    CertifyWatermark,
    ControlCounts,
    CurvePoint,
    Figures,
    Requirement,
    Subject,
    TriggerFigures,
    WatermarkResult,
)
from certmark_core.statistics import Counts, Floats

R = TypeVar("R", bound=WatermarkResult)

COLLAPSE_RATE = 0.25
# Matches that guessing reaches with a higher chance than this show nothing.
_LUCK = 1e-3


@dataclass(frozen=True)
class Radii:
    """Inside `levels[j − 1]`, at least j triggers survive. `published` is the paper's version."""

    triggers: tuple[TriggerFigures, ...]
    levels: Floats
    published: Floats | None
    threshold: int | None
    ownership: float | None


def paid_threshold(spec: CertifyWatermark, subject: Subject, triggers: int) -> int | None:
    """Certificates sign no number of noise settings, so theirs is always that of format 1."""
    prices = subject.log10_reading_price or 0.0, false_claims.FORMAT_1_SETTINGS
    return false_claims.threshold(triggers, subject.classes, spec.significance, *prices)


def event_alpha(spec: CertifyWatermark, triggers: int, samples: int) -> float:
    """The alpha of each single bound, for a job that may take up to `samples` draws."""
    look_count = len(statistics.looks(samples, stop_early=spec.stops_early))
    return statistics.alpha_per_event(spec.alpha, triggers, look_count)


def smoothed(spec: CertifyWatermark, subject: Subject, noise: Noise, counts: Counts) -> Radii:
    """What `counts` prove about the smoothed model, all together with probability 1 − alpha.

    That takes m + 1 events at most: m for the curve, and "at least t triggers hit".
    """
    m = len(counts.hits)
    alpha = event_alpha(spec, m, spec.most_samples)
    at_least = np.cumsum(counts.histogram[::-1])[::-1][1:]
    p_at_least = statistics.lower_bound(at_least, counts.draws, alpha)
    t = paid_threshold(spec, subject, m)
    owned = None if t is None else float(noise.radius(p_at_least[t - 1]))

    if spec.method == "certified_watermarks":
        levels = noise.radius(p_at_least)
        return Radii(tuple(TriggerFigures(hits=k) for k in counts.hits), levels, levels, t, owned)

    p = statistics.lower_bound(counts.hits, counts.draws, alpha)
    radius, published = noise.radius(p), noise.published_radius(p)
    triggers = tuple(
        TriggerFigures(hits=k, p_lower=p[i], radius=radius[i], published_radius=published[i])
        for i, k in enumerate(counts.hits)
    )
    return Radii(triggers, falling(radius), falling(published), t, owned)


def deterministic(spec: CertifyWatermark, subject: Subject, radius: Floats) -> Radii:
    """Radii proved for the deployed model. They hold at once, so the t-th largest keeps t."""
    t = paid_threshold(spec, subject, len(radius))
    levels = falling(radius)
    triggers = tuple(TriggerFigures(radius=each) for each in radius)
    return Radii(triggers, levels, None, t, None if t is None else float(levels[t - 1]))


def estimated(radius: Floats, published: Floats) -> Radii:
    """Radii that prove nothing, and so give no ownership radius."""
    triggers = tuple(
        TriggerFigures(radius=ours, published_radius=theirs)
        for ours, theirs in zip(radius, published, strict=True)
    )
    return Radii(triggers, falling(radius), falling(published), None, None)


def weight_scale(subject: Subject, norm: float) -> float:
    """rms(w)·d^(1/q), the unit of a relative radius."""
    return float(subject.weight_rms * subject.dimension ** (1 / norm))


def accuracy_at(levels: Floats, radius: float) -> float:
    return int((levels > radius).sum()) / len(levels)


def required_radius(require: Requirement, scale: float) -> float | None:
    """The absolute radius that goes with `require.accuracy`."""
    return require.radius if require.relative_radius is None else require.relative_radius * scale


def meets(require: Requirement, radii: Radii, scale: float) -> bool:
    """Whether the radii are large enough. Collapse is judged apart from this."""
    if require.relative_radius is not None and scale == 0:
        return False  # Every radius would be large enough.
    radius = required_radius(require, scale)
    if radius is not None and accuracy_at(radii.levels, radius) < (require.accuracy or 1):
        return False
    return require.ownership_radius is None or (radii.ownership or 0) > require.ownership_radius


def control_counts(landed: int, tried: int) -> ControlCounts | None:
    return ControlCounts(landed=landed, tried=tried, rate=landed / tried) if tried else None


def is_collapsed(subject: Subject, radii: Radii, control: ControlCounts | None) -> bool:
    """Whether always answering with the commonest label would explain the triggers that survive."""
    if control is not None:
        return control.rate >= COLLAPSE_RATE
    return _is_one_label(subject.commonest_label_share, radii)


def _is_one_label(share: float, radii: Radii) -> bool:
    """Whether a label with this share of the triggers could account for all that is certified."""
    accuracy = accuracy_at(radii.levels, 0)
    # t triggers of one label can hit in most draws although no single trigger is certified.
    is_owned = bool(radii.ownership) and (radii.threshold or 0) / len(radii.levels) <= share
    return accuracy <= share and (accuracy > 0 or is_owned)


def is_luck(matches: int, count: int, chance: float, log10_tries: float) -> bool:
    """Whether guessing explains the `matches`, which are the best of so many tries."""
    return bool(matches == 0 or bdtrc(matches - 1, count, chance) >= _LUCK * 10**-log10_tries)


def is_unearned(
    spec: CertifyWatermark, subject: Subject, radii: Radii, *, has_control: bool
) -> bool:
    """What counts as a collapse beside `is_collapsed`, though a certificate verifies without it.

    A label that the control does not watch explains the result, or a part of the requirement is
    met by no more than one constant answer or guessing would give.
    """
    count, share = len(radii.levels), subject.commonest_label_share
    if has_control:
        # No label but the commonest can have more than this share.
        share = min(share, (count - round(share * count)) / count)
    if _is_one_label(share, radii):
        return True
    scale, require = weight_scale(subject, spec.norm), spec.require
    if require is None or not meets(require, radii, scale):
        return False
    owned = (radii.threshold or 0) / count
    # For each part of the requirement: its radius, and a share that is known to hold there.
    parts = (required_radius(require, scale), 0), (require.ownership_radius, owned)
    if any(r is not None and max(accuracy_at(radii.levels, r), held) <= share for r, held in parts):
        return True
    known = max(subject.trigger_accuracy, accuracy_at(radii.levels, 0))
    known = max(known, owned * bool(radii.ownership))
    chance = max(1 / subject.classes, share * (subject.labels == "uploaded"))
    price = subject.log10_reading_price or 0
    # Among very few triggers luck explains any number, so half of the rest must be missed too.
    return known < (1 + chance) / 2 and is_luck(round(known * count), count, chance, price)


def _cannot_pass(
    spec: CertifyWatermark, subject: Subject, radii: Radii, control: ControlCounts | None
) -> bool:
    is_void = is_unearned(spec, subject, radii, has_control=control is not None)
    return is_void or is_collapsed(subject, radii, control)


def _round_points(largest: float) -> list[float]:
    """At most a dozen round radii, from 0 to just past `largest`."""
    if largest == 0:
        return [0.0]
    decade = 10.0 ** math.floor(math.log10(largest / 10))
    step = next(k * decade for k in (1, 2, 5, 10) if k * decade * 10 >= largest * (1 - 1e-9))
    return [float(f"{i * step:.6g}") for i in range(math.floor(largest / step) + 2)]


def _curve_points(spec: CertifyWatermark, radii: Radii, scale: float) -> list[float]:
    if spec.radii is not None:
        return list(spec.radii)
    required = required_radius(spec.require, scale) if spec.require else None
    return sorted({*_round_points(float(radii.levels[0])), required or 0.0})


def figures(
    spec: CertifyWatermark,
    subject: Subject,
    radii: Radii,
    control: ControlCounts | None,
    *,
    is_proof: bool,
    is_issued: bool = False,
) -> Figures:
    """`is_issued` leaves out `is_unearned`, to which not every certificate was held."""
    scale = weight_scale(subject, spec.norm)
    collapsed = (
        is_collapsed(subject, radii, control)
        if is_issued
        else _cannot_pass(spec, subject, radii, control)
    )
    published = radii.published

    def relative(radius: float | None) -> float | None:
        if radius is None or scale == 0 or not np.isfinite(radius / scale):
            return None
        return radius / scale

    verdict: Verdict | None = None
    if is_proof and spec.require is not None:
        verdict = "pass" if meets(spec.require, radii, scale) and not collapsed else "fail"

    return Figures(
        triggers=radii.triggers,
        curve=tuple(
            CurvePoint(
                radius=radius,
                relative_radius=relative(radius),
                accuracy=accuracy_at(radii.levels, radius),
                published_accuracy=None if published is None else accuracy_at(published, radius),
            )
            for radius in _curve_points(spec, radii, scale)
        ),
        median_radius=median(radii.levels),
        median_relative_radius=relative(median(radii.levels)),
        median_published_radius=None if published is None else median(published),
        threshold=radii.threshold,
        ownership_radius=radii.ownership,
        relative_ownership_radius=relative(radii.ownership),
        control=control,
        collapsed=collapsed,
        verdict=verdict,
    )


def next_look(spec: CertifyWatermark, subject: Subject, noise: Noise, counts: Counts) -> int | None:
    """The number of draws to reach next, or None to stop. `counts` are of draws 0, 1, 2, …

    A job stops only at one of its looks, each of which has paid for its share of alpha.
    """
    looks = statistics.looks(spec.most_samples, stop_early=spec.stops_early)
    later = [look for look in looks if look > counts.draws]
    if not later:
        return None
    if counts.draws not in looks or spec.require is None:
        return later[0]

    scale = weight_scale(subject, spec.norm)
    radii = smoothed(spec, subject, noise, counts)
    control = control_counts(counts.control_landed, counts.control_tried)
    if meets(spec.require, radii, scale) and not _cannot_pass(spec, subject, radii, control):
        return None
    # If every further draw hit, the last look would give the best bounds.
    at_best = counts + Counts.perfect(len(counts.hits), later[-1] - counts.draws)
    return later[0] if meets(spec.require, smoothed(spec, subject, noise, at_best), scale) else None


def with_ownership(spec: CertifyWatermark, result: R) -> R:
    """The result with `proves_ownership` filled in, from fields that a certificate signs."""
    proves = result.guarantee != "none" and result.labels == "committed" and not result.collapsed
    if result.guarantee == "probabilistic":
        # The radius then covers only the smoothed test, which takes standard noise alone.
        noise = family_of(spec.method)(result.sigma or 0, spec.norm, result.dimension)
        proves = proves and spec.parameters is None and false_claims.is_standard(noise)
    return result.model_copy(update={"proves_ownership": proves and bool(result.ownership_radius)})
