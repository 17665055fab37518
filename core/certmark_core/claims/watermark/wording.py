"""The watermark claim and its limits, in words."""

import math

from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.kinds import ARITHMETIC_LIMIT, FLOAT32_LIMIT, SIGNATURE_LIMIT, Summary
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.watermark import CertifyWatermark, WatermarkResult

_SMOOTHING_LIMIT = (
    "It is about the smoothed model, and can be wrong with probability alpha. Running several "
    "jobs and keeping the best multiplies that."
)
_LIMITS = (
    "It covers this architecture and these coordinates only: not distillation into another model, "
    "permuted or rescaled neurons, folded BatchNorm, or changes to the fixed tensors.",
    "It proves no legal title.",
    SIGNATURE_LIMIT,
)


def limits(result: WatermarkResult) -> tuple[str, ...]:
    if result.guarantee == "deterministic":
        return (*_LIMITS, FLOAT32_LIMIT)
    return (_SMOOTHING_LIMIT, *_LIMITS, ARITHMETIC_LIMIT)


def sentence(result: WatermarkResult) -> str:
    """What was proved, and about which model. That it has no watermark comes before all else."""
    is_unmarked = any(warning.code == "no_watermark" for warning in result.warnings[:1])
    return "This model does not carry the watermark. " * is_unmarked + _claim(result)


def _claim(result: WatermarkResult) -> str:
    count, norm = len(result.triggers), norm_name(result.norm)
    if result.method == "approximate":
        return (
            f"Nothing is proved: to first order, half the triggers would survive a change of "
            f"{figure(result.median_radius)} in {norm}."
        )
    change = "any change to the weights"
    if any(warning.code == "chosen_parameters" for warning in result.warnings):
        change = f"any change to {len(result.perturbed)} chosen tensor(s), and to no other,"
    claims = []
    if result.median_radius > 0:
        in_median = " in the median draw" if result.method == "certified_watermarks" else ""
        claims.append(
            f"keeps at least half of the {count} triggers{in_median} under {change} shorter than "
            f"{figure(result.median_radius)} in {norm}"
        )
    if result.ownership_radius:
        matches = f"{result.threshold} labels{' in the median draw' if result.noise else ''}"
        if result.proves_ownership:
            matches += f", enough to prove ownership at significance {result.significance:g},"
        claims.append(
            f"matches at least {matches} under {'any such change' if claims else change} shorter "
            f"than {figure(result.ownership_radius)} in {norm}"
        )
    if result.noise is None:
        model, lead = which_model(result.basis), "With certainty"
    else:
        model = (
            f"the smoothed model (these weights under {result.noise} noise of "
            f"{figure(result.noise_std)} each, not the model as deployed)"
        )
        lead = f"Except with probability {result.alpha:g}"
    if not claims:
        return f"No radius is proved for half of the triggers, or for ownership, in {model}."
    if result.guarantee == "none":
        lead = "A replay proves nothing, but these counts would say that"
    doubt = "This shows no watermark, since one class may explain it. " * result.collapsed
    return f"{doubt}{lead}, {model} {', and '.join(claims)}.{caveat(result.basis)}"


def summary(result: WatermarkResult) -> Summary:
    accuracy = "estimated accuracy" if result.guarantee == "none" else "certified accuracy"
    draws = f", {result.samples:,} draws" if result.samples else ""
    return Summary(
        (f"{norm_name(result.norm)} radius", "relative radius", accuracy, "by the published bound"),
        [
            (
                *map(figure, (point.radius, point.relative_radius)),
                *map(percent, (point.accuracy, point.published_accuracy)),
            )
            for point in result.curve
        ],
        f"Method {result.method}, {result.dimension:,} weights{draws}.",
    )


def _asked(spec: CertifyWatermark) -> dict[str, float]:
    return spec.require.model_dump(exclude_none=True) if spec.require else {}


def required(spec: CertifyWatermark) -> str:
    asked = _asked(spec)
    parts = [
        f"{asked['accuracy'] * 100:g}% at {field.replace('_', ' ')} {asked[field]:g}"
        for field in ("radius", "relative_radius")
        if field in asked
    ]
    if "ownership_radius" in asked:
        parts.append(f"ownership past {asked['ownership_radius']:g}")
    return f"{' and '.join(parts)} in {norm_name(spec.norm)}"


def proved(spec: CertifyWatermark, result: WatermarkResult) -> str:
    asked = _asked(spec)
    # The curve has a point at the required radius, unless the job chose its own points.
    parts = [
        percent(point.accuracy)
        for field in asked.keys() & {"radius", "relative_radius"}
        for point in result.curve
        if math.isclose(getattr(point, field) or 0, asked[field], rel_tol=1e-13)
    ][-1:]
    if "accuracy" in asked and not parts:
        parts.append(f"50% to {figure(result.median_radius)}")
    if "ownership_radius" in asked:
        parts.append(f"ownership to {figure(result.ownership_radius or 0)}")
    return " and ".join(parts)
