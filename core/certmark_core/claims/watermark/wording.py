"""The watermark claim and its limits, in words."""

import math

from certmark_core.certificates.formatting import counted, exact, figure, figure_beside, percent
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.kinds import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    READING_LIMIT,
    SIGNATURE_LIMIT,
    Condition,
    Summary,
    share_condition,
    short_of,
)
from certmark_core.claims.watermark.figures import weight_scale
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.watermark import CertifyWatermark, WatermarkResult

_ANY_CHANGE = "any change to the weights"
# A mark can lie in these as well as in the weights.
_HELD_FIXED = " Its graph and its other numbers, such as running statistics, must stay as they are."
_SMOOTHING_LIMIT = (
    "It is about the smoothed model, and can be wrong with probability alpha. Running several "
    "jobs and keeping the best multiplies that."
)
_LIMITS = (
    "It covers this architecture and these coordinates only: not distillation into another model, "
    "permuted or rescaled neurons, folded BatchNorm, or changes to the fixed tensors.",
    "It does not show that the mark lies in the weights. A graph can be built to keep it in "
    "fixed numbers, or to scale its weights up, and so to have any radius at all.",
    "It proves no legal title.",
    READING_LIMIT,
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


def _changed(result: WatermarkResult) -> str:
    if any(warning.code == "chosen_parameters" for warning in result.warnings):
        return f"any change to {counted(len(result.perturbed), 'chosen tensor')}, and to no other,"
    return _ANY_CHANGE


def _whose(result: WatermarkResult) -> str:
    return ", in the smoothed model" if result.noise else ""


def _claim(result: WatermarkResult) -> str:
    count, norm, change = len(result.triggers), norm_name(result.norm), _changed(result)
    if result.method == "approximate":
        return (
            f"Nothing is proved: to first order, half the triggers would survive a change of "
            f"{figure(result.median_radius)} in {norm}."
        )
    claims = []
    if result.median_radius > 0:
        in_median = " in the median draw" if result.method == "certified_watermarks" else ""
        claims.append(
            f"keeps at least half of the {count} triggers{in_median} under {change} shorter than "
            f"{figure(result.median_radius)} in {norm}."
        )
    if result.ownership_radius:
        matches = f"{result.threshold} labels{' in the median draw' if result.noise else ''}"
        enough = f" That is enough to prove ownership at significance {result.significance:g}."
        claims.append(
            f"matches at least {matches} under {'any such change' if claims else change} shorter "
            f"than {figure(result.ownership_radius)} in {norm}."
            + enough
            * bool(result.proves_ownership)
        )
    model, lead, meaning = which_model(result.basis), "With certainty", ""
    if result.noise is not None:
        model, lead = "the smoothed model", f"Except with probability {result.alpha:g}"
        meaning = (
            f" The smoothed model is these weights under {result.noise} noise of "
            f"{figure(result.noise_std)} each, and not the model as deployed."
        )
    if not claims:
        nothing = f"No radius is proved for half of the triggers, or for ownership, in {model}."
        return nothing + meaning
    if result.guarantee == "none":
        lead = "A replay proves nothing, but these counts would say that"
    doubt = "This shows no watermark, since one class may explain it. " * result.collapsed
    meaning += _HELD_FIXED * (change == _ANY_CHANGE) + caveat(result.basis)
    return f"{doubt}{lead}, {model} {' It also '.join(claims)}{meaning}"


def conditions(spec: CertifyWatermark, result: WatermarkResult, held: int) -> list[Condition]:
    """`held` triggers are proved at the radius that goes with the required accuracy.

    None is ever disproved: a near tie counts as a miss, though the model may get it right.
    """
    if (require := spec.require) is None or result.guarantee == "none":
        return []
    found, count = [], len(result.triggers)
    if require.accuracy is not None:
        size = f"{exact(require.radius or 0)} in {norm_name(result.norm)}"
        if require.relative_radius is not None:
            radius = require.relative_radius * weight_scale(result, result.norm)
            size = (
                f"{exact(100 * require.relative_radius)}% of the weights' size, which is about "
                f"{radius:.3g} in {norm_name(result.norm)}"
            )
        claim = f"keep their label under {_changed(result)} of up to {size}{_whose(result)}"
        found.append(share_condition(claim, "trigger", require.accuracy, held, count))
    if require.ownership_radius is not None:
        found.append(_ownership(result, require.ownership_radius))
    if result.collapsed:
        doubt = "A model that guesses, or gives one answer to everything, would do about as well."
        found.append(Condition("The model must tell its triggers apart.", doubt, "not met"))
    return found


def _ownership(result: WatermarkResult, radius: float) -> Condition:
    count, needed = len(result.triggers), result.threshold
    under = f"under {_changed(result)} of up to {exact(radius)} in {norm_name(result.norm)}"
    under += _whose(result)
    if needed is None:
        required = f"More labels than chance explains must match {under}."
        too_few = f"Chance could explain even {count:,} of {count:,}: there are too few triggers."
        return Condition(required, too_few, "not met")
    required = f"At least {needed:,} of the {count:,} labels must match {under}."
    if (owned := result.ownership_radius or 0) > radius:
        proved = f"This holds for changes shorter than {figure_beside(owned, radius)}."
        return Condition(required, proved, "met")
    return short_of(required, figure(owned) if owned else None)


def summary(result: WatermarkResult) -> Summary:
    """Radii at which no trigger holds are left out. Ownership may be proved there all the same."""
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
            if point.accuracy or point.published_accuracy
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
        reach = figure_beside(result.ownership_radius or 0, asked["ownership_radius"])
        parts.append(f"ownership to {reach}")
    return " and ".join(parts)
