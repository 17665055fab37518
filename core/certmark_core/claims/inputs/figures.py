"""From the inputs' radii to the curve and the verdict. Workers and `certmark check` share this."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import get_args

from certmark_core.schemas.inputs import (
    CertifyInputs,
    Coverage,
    InputCurvePoint,
    InputFigures,
    InputFinding,
    Status,
    full_radius,
)
from certmark_core.schemas.spec import Verdict

_CURVE_STEPS = 10


def widths_of(spec: CertifyInputs, deviations: Sequence[float] | None) -> tuple[float, ...] | None:
    """How far each channel or feature moves at `epsilon`. None if that is one plain number."""
    if isinstance(spec.epsilon, tuple):
        return spec.epsilon
    return None if deviations is None else tuple(spec.epsilon * each for each in deviations)


def _is_possible(finding: InputFinding, epsilon: float) -> bool:
    if finding.status == "certified":
        return finding.radius == epsilon
    return finding.radius <= (0 if finding.status == "misclassified" else epsilon)


def accuracy_at(findings: Sequence[InputFinding], radius: float) -> float:
    """The share proved on the closed ball of `radius`, which must not exceed epsilon."""
    proved = sum(each.status == "certified" or each.radius > radius for each in findings)
    return proved / len(findings)


def required_radius(spec: CertifyInputs) -> float:
    radius = spec.require.radius if spec.require else None
    return full_radius(spec.epsilon) if radius is None else radius


def input_figures(
    spec: CertifyInputs, findings: Sequence[InputFinding], coverage: Coverage | None = None
) -> InputFigures:
    """Raises ValueError if there are no findings, or a radius contradicts its status."""
    epsilon = full_radius(spec.epsilon)
    if not findings or not all(_is_possible(each, epsilon) for each in findings):
        raise ValueError("the radii do not fit their statuses and epsilon")
    total, counts = len(findings), Counter(each.status for each in findings)
    radii = {float(f"{epsilon * at / _CURVE_STEPS:.12g}") for at in range(_CURVE_STEPS)}
    verdict: Verdict | None = None
    if spec.require is not None:
        required = required_radius(spec)
        radii.add(required)
        is_met = accuracy_at(findings, required) >= spec.require.accuracy
        verdict = "pass" if is_met and not (coverage and coverage.is_easy) else "fail"
    attacked = spec.method is None and (spec.attack != "none" or bool(spec.exact or spec.branch))
    return InputFigures(
        clean_accuracy=(total - counts["misclassified"]) / total,
        certified_accuracy=counts["certified"] / total,
        attacked_accuracy=(counts["certified"] + counts["unknown"]) / total if attacked else None,
        mean_radius=min(epsilon, math.fsum(each.radius for each in findings) / total),
        counts={status: counts[status] for status in get_args(Status)},
        curve=tuple(
            InputCurvePoint(radius=radius, accuracy=accuracy_at(findings, radius))
            for radius in sorted({*radii, epsilon})
        ),
        verdict=verdict,
    )
