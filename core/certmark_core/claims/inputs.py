"""The certificate that answers survive every small change to the inputs.

Workers and the offline check share the code that derives its figures from each input's radius.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.curves import Curve, Target, falling
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.kinds import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    SIGNATURE_LIMIT,
    Certificate,
    Json,
    Summary,
    draft,
    without_order,
)
from certmark_core.claims.smoothed_inputs import recheck_votes, shrinking, smoothing_limits
from certmark_core.schemas.base import Notice, norm_name
from certmark_core.schemas.inputs import (
    MAX_INPUTS,
    CertifyInputs,
    Coverage,
    InputCurvePoint,
    InputFigures,
    InputFinding,
    InputsResult,
    Status,
    full_radius,
)
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance

_SOLVER_LIMIT = (
    "The proofs counted in `certified_by_solver` rest on a floating-point solver's verdict, with "
    "a margin of ten times its tolerance."
)

_CURVE_STEPS = 10
# A curve misleads if this share of the inputs that are right have no radius at all.
_LOOSE_SHARE = 0.1


class _Drafted(InputsResult):
    settings: CertifyInputs
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class InputsCertificate(_Drafted, Provenance):
    """The predicate of a signed input certificate."""


def widths_of(spec: CertifyInputs, deviations: Sequence[float] | None) -> tuple[float, ...] | None:
    """How far each channel or feature moves at `epsilon`. None if that is one plain number."""
    if isinstance(spec.epsilon, tuple):
        return spec.epsilon
    return None if deviations is None else tuple(spec.epsilon * each for each in deviations)


def _unit_name(job: CertifyInputs | InputsResult) -> str | None:
    """What a radius counts, unless that is the input's own unit."""
    if isinstance(job.epsilon, tuple):
        return "shares of each feature's own epsilon"
    return "standard deviations" if job.unit else None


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


def _limits(spec: CertifyInputs, result: InputsResult) -> Iterator[str]:
    rows = "the inputs of the named data set"
    if whole := result.coverage:
        rows = (
            f"{'a random' if spec.sample else 'the first'} {len(result.inputs):,} of the named "
            f"data set's {whole.rows:,} inputs, which hold {whole.classes_taken:,} of its "
            f"{whole.classes:,} classes"
        )
    yield f"It covers only {rows}, and only points within the stated input range."
    if result.smoothing:
        yield from smoothing_limits(result.smoothing, result.norm)
    if result.unit:
        yield (
            "The standard deviations are those of the whole named data set: of each channel if it "
            "holds images, and otherwise of each feature."
        )
    if fixed := (result.widths or ()).count(0):
        yield f"It covers no change at all where the width is 0, as {fixed:,} of the widths are."
    yield SIGNATURE_LIMIT
    yield FLOAT32_LIMIT if spec.arithmetic == "float32" else ARITHMETIC_LIMIT
    if result.certified_by_solver:
        yield _SOLVER_LIMIT


def coverage_warnings(coverage: Coverage | None) -> Iterator[Notice]:
    if coverage is not None and coverage.is_easy:
        message = (
            "A model that gives one answer to everything would meet the requirement on the inputs "
            "taken, and not on the whole data set, so this cannot pass. Take a larger `sample`, "
            "or shuffle the data."
        )
        yield Notice(code="easy_subset", message=message)
    if coverage is not None and coverage.classes_taken < coverage.classes:
        message = (
            f"The inputs taken hold only {coverage.classes_taken:,} of the data set's "
            f"{coverage.classes:,} classes. `limit` takes the first rows, and `sample` random ones."
        )
        yield Notice(code="missing_classes", message=message)


def warnings(
    spec: CertifyInputs,
    figures: InputFigures,
    skipped: Sequence[str],
    coverage: Coverage | None,
    ties: int,
) -> Iterator[Notice]:
    """The result's warnings. They are signed, so none may name a label.

    `skipped` are the methods of bounding that were not used. For `ties` inputs the logits favour
    the label, but the model's own outputs tie.
    """
    if spec.bounds == "best" and skipped:
        message = (
            f"The model is too large for these bounds, so they were left out: {', '.join(skipped)}."
        )
        yield Notice(code="bounds_skipped", message=message)
    if figures.clean_accuracy == 0:
        message = "No input is classified correctly. Check the labels, `mean` and `std`."
        yield Notice(code="nothing_certified", message=message)
    elif figures.certified_accuracy == 0 and not (spec.search and figures.mean_radius):
        message = (
            "No input is certified at `epsilon`. Unless a model was trained for it, that is usual "
            "at all but small radii: `search` finds the radius that each input does have."
        )
        yield Notice(code="nothing_certified", message=message)
    elif (
        not spec.search and figures.curve[0].accuracy < (1 - _LOOSE_SHARE) * figures.clean_accuracy
    ):
        message = (
            f"The model gets {percent(figures.clean_accuracy)} of the inputs right, but the curve "
            f"starts at {percent(figures.curve[0].accuracy)}, because bounds for a large ball "
            "prove little about a small one. `search` finds the radius that each input does have."
        )
        yield Notice(code="loose_curve", message=message)
    if spec.exact and figures.counts["unknown"]:
        message = (
            f"The solver left {figures.counts['unknown']:,} of the inputs open: time ran out, "
            "the program was too large, or the margin lies within its tolerance of 0."
        )
        yield Notice(code="exact_unfinished", message=message)
    elif spec.branch and figures.counts["unknown"]:
        message = (
            f"Branch and bound left {figures.counts['unknown']:,} of the inputs open: time or room "
            "ran out, or the margin lies within rounding of 0."
        )
        yield Notice(code="branch_unfinished", message=message)
    yield from coverage_warnings(coverage)
    if ties:
        message = (
            f"For {ties:,} of the inputs the logits favour the label, but the model's own outputs "
            "tie or come within rounding of a tie, so they count as misclassified."
        )
        yield Notice(code="tied_outputs", message=message)


def _units(spec: CertifyInputs) -> str:
    if (name := _unit_name(spec)) is None:
        return "the norm of the change to one input, before normalisation; pixels run from 0 to 1"
    return f"{name}; `widths` gives each channel's or feature's change before normalisation"


def draft_certificate(spec: CertifyInputs, result: InputsResult, versions: dict[str, str]) -> Draft:
    # In the data set's order, the statuses would tell which labels the model's answers match.
    findings = sorted(result.inputs, key=lambda f: (f.radius, f.status, f.hits or 0, f.draws or 0))
    # The limits state the coverage. It is a field too only where format 1 cannot do without it.
    coverage = result.coverage and result.coverage.model_copy(update={"labels_taken": None})
    is_format_2 = bool(spec.sample or (coverage and coverage.is_easy))
    signed = {"inputs": tuple(findings), "coverage": coverage if is_format_2 else None}
    # A checker that knows nothing of these refuses them as unknown fields.
    is_format_2 |= bool(result.widths or result.matching or result.smoothing or spec.branch)
    claims = _Drafted(
        **dict(result) | signed | {"basis": None},
        settings=spec,
        units=_units(spec),
        limits=tuple(_limits(spec, result)),
        versions=versions,
    )
    return draft(INPUTS_CERTIFICATE, claims, result.basis, 2 if is_format_2 else 1)


def _recheck_widths(claimed: InputsCertificate, read_as: Json) -> None:
    spec, widths = claimed.settings, claimed.widths
    expect(
        claimed.unit == spec.unit
        and (claimed.deviations is None) == (spec.unit is None)
        and widths == widths_of(spec, claimed.deviations),
        "Its widths do not follow from its epsilon, its unit and its standard deviations.",
    )
    if widths is not None:
        shape = read_as.get("input_shape") or (0,)
        counts = (1, shape[0], shape[-1], math.prod(shape))
        expect(any(widths) and len(widths) in counts, "Its widths do not fit its model's input.")


def _recheck_columns(claimed: InputsCertificate, read_as: Json) -> None:
    if claimed.matching is not None and (columns := claimed.matching.columns) is not None:
        expect(
            len(set(columns)) == len(columns) == len(read_as.get("feature_names") or ()),
            "Its columns are not one for each of its model's feature names.",
        )


def recheck(predicate: Json) -> str:
    claimed = parse(InputsCertificate, predicate)
    spec = claimed.settings
    expect(
        (claimed.norm, claimed.epsilon, claimed.arithmetic, claimed.guarantee)
        == (
            spec.norm,
            spec.epsilon,
            spec.arithmetic,
            "probabilistic" if spec.method else "deterministic",
        ),
        "Its norm, epsilon, arithmetic or guarantee differs from its own settings.",
    )
    expect(claimed.method == spec.method, "Its method differs from its own settings.")
    expect(
        len(claimed.inputs) <= (spec.limit or spec.sample or MAX_INPUTS),
        "It lists more inputs than its own settings take.",
    )
    read_as = claimed.model.read_as if claimed.model else {}
    options = parse(ModelOptions, {key: read_as[key] for key in {"input_range"} & read_as.keys()})
    expect(
        claimed.input_range == options.input_range,
        "Its input range is not the one that its model was read with.",
    )
    _recheck_widths(claimed, read_as)
    _recheck_columns(claimed, read_as)
    recheck_votes(spec, claimed, read_as.get("input_shape") or (0,))
    try:
        ours = input_figures(spec, claimed.inputs, claimed.coverage)
    except ValueError as error:
        raise CheckError("Its radii do not fit their statuses and its epsilon.") from error
    for name, value in ours:
        expect(getattr(claimed, name) == value, f"Its {name} does not follow from its radii.")
    expect(
        claimed.certified_by_solver <= (ours.counts["certified"] if spec.exact else 0),
        "It credits the solver with more inputs than it can have certified.",
    )
    expect(
        (claimed.certified_by_branching or 0) <= (ours.counts["certified"] if spec.branch else 0),
        "It credits branch and bound with more inputs than it can have certified.",
    )
    if claimed.smoothing:
        return (
            "radii, accuracies and verdict follow from the counts, which cannot be redone offline"
        )
    return "accuracies and verdict follow from the radii, which cannot be recomputed offline"


def _change(result: InputsResult) -> str:
    """How large a change is covered, in words that follow "any change of"."""
    if (widths := result.widths) is None:
        return (
            f"at most {figure(full_radius(result.epsilon), digits=6)} in {norm_name(result.norm)}"
        )
    if isinstance(result.epsilon, tuple):
        ends = dict.fromkeys(figure(each, digits=6) for each in (min(widths), max(widths)))
        size = f"each feature by at most its own epsilon ({' to '.join(ends)})"
    else:
        size = f"each feature by at most {figure(result.epsilon, digits=6)} standard deviations"
    fixed = widths.count(0)
    return size + (f", which allows none in {fixed:,} of the {len(widths):,}" if fixed else "")


class InputsClaim(Certificate[CertifyInputs, InputsResult, InputsCertificate]):
    uri, name, command = INPUTS_CERTIFICATE, "inputs", "certify-inputs"
    spec, result, signed = CertifyInputs, InputsResult, InputsCertificate
    example_requirement = "accuracy = 0.9"
    recheck = staticmethod(recheck)

    def sentence(self, result: InputsResult) -> str:
        if smoothing := result.smoothing:
            return (
                f"Except with probability {smoothing.alpha:g}, the smoothed model gets "
                f"{result.counts['certified']:,} of these {len(result.inputs):,} inputs right "
                f"under any change of {_change(result)}. That model is a vote over copies of the "
                f"input with Gaussian noise of standard deviation {smoothing.noise_std:g}, and "
                f"nothing is proved of the model without it.{caveat(result.basis)}"
            )
        within = "" if result.input_range == "none" else ", within the input range"
        arithmetic = "exact arithmetic" if result.arithmetic == "real" else "float32"
        solved = result.certified_by_solver
        solver = f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else ""
        return (
            f"With certainty, {which_model(result.basis)} gets {result.counts['certified']:,} of "
            f"these {len(result.inputs):,} inputs right under any change of {_change(result)}"
            f"{within}, in {arithmetic}.{solver}{caveat(result.basis)}"
        )

    def summary(self, result: InputsResult) -> Summary:
        counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items())
        unit = _unit_name(result)
        drawn = ""
        if result.smoothing:
            copies = sum(each.draws or 0 for each in result.inputs)
            drawn = f" It took {copies:,} noisy copies."
            drawn += shrinking(result.norm, result.smoothing.dimension)
        return Summary(
            (unit or f"{norm_name(result.norm)} radius", "certified accuracy"),
            [(figure(point.radius), percent(point.accuracy)) for point in result.curve],
            f"{counts}. The mean radius is {figure(result.mean_radius)}"
            f"{f', in {unit}' if unit else ''}.{drawn}",
        )

    def required(self, spec: CertifyInputs) -> str:
        share = f"{spec.require.accuracy * 100:g}%" if spec.require else "nothing"
        if isinstance(spec.epsilon, tuple):
            return f"{share} at each feature's own epsilon"
        if spec.unit:
            return f"{share} at {required_radius(spec):g} standard deviations"
        smoothed = ", smoothed" if spec.method else ""
        return f"{share} at radius {required_radius(spec):g} in {norm_name(spec.norm)}{smoothed}"

    def proved(self, signed: InputsCertificate) -> str:
        return percent(accuracy_at(signed.inputs, required_radius(signed.settings)))

    def for_pipeline(self, result: Json) -> Json:
        seen = {**result, "inputs": without_order(result["inputs"])}
        if "coverage" in seen:
            seen["coverage"] = seen["coverage"] | {"labels_taken": None}
        return seen

    def curve(self, signed: InputsCertificate) -> Curve:
        radius, target = required_radius(signed.settings), None
        if require := signed.settings.require:
            target = Target(radius, require.accuracy, accuracy_at(signed.inputs, radius))
        levels = falling(each.radius for each in signed.inputs)
        measure = f"inputs in {_unit_name(signed) or norm_name(signed.norm)}"
        if signed.smoothing:
            measure += " of a smoothed model"
        if signed.widths is not None:
            # Two such radii can be compared only if one unit is the same change in both.
            scale = repr(signed.deviations or signed.widths).encode()
            measure += f" (scale {hashlib.sha256(scale).hexdigest()[:12]})"
        return Curve(measure, levels, target, (full_radius(signed.epsilon),))
