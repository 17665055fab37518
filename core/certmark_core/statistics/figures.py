"""From radii to the curve and the verdict. Workers and `certmark check` share this code."""

import math

import numpy as np

from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.watermark import (
    CertifyWatermark,
    ControlCounts,
    CurvePoint,
    Figures,
    Requirement,
    Subject,
)
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.radii import Radii

COLLAPSE_RATE = 0.25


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
    radius = required_radius(require, scale)
    if radius is not None and accuracy_at(radii.levels, radius) < (require.accuracy or 1):
        return False
    return require.ownership_radius is None or (radii.ownership or 0) > require.ownership_radius


def control_counts(landed: int, tried: int) -> ControlCounts | None:
    return ControlCounts(landed=landed, tried=tried, rate=landed / tried) if tried else None


def is_collapsed(subject: Subject, radii: Radii, control: ControlCounts | None) -> bool:
    """Whether always answering with one class would explain the triggers that survive."""
    if control is not None:
        return control.rate >= COLLAPSE_RATE
    share, accuracy = subject.commonest_label_share, accuracy_at(radii.levels, 0)
    if accuracy > share:
        return False
    # t triggers of one label can hit in most draws although no single trigger is certified.
    owned_by_one_label = (
        bool(radii.ownership) and (radii.threshold or 0) / len(radii.levels) <= share
    )
    return accuracy > 0 or owned_by_one_label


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


def median(levels: Floats) -> float:
    """The radius inside which at least half the triggers survive."""
    return float(levels[math.ceil(len(levels) / 2) - 1])


def figures(
    spec: CertifyWatermark,
    subject: Subject,
    radii: Radii,
    control: ControlCounts | None,
    *,
    is_proof: bool,
) -> Figures:
    scale = weight_scale(subject, spec.norm)
    collapsed = is_collapsed(subject, radii, control)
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
