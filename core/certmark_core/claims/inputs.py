"""The certificate that answers survive every small change to the inputs.

Workers and the offline check share the code that derives its figures from each input's radius.
"""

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
)
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance

_SOLVER_LIMIT = (
    "The proofs counted in `certified_by_solver` rest on a floating-point solver's verdict, with "
    "a margin of ten times its tolerance."
)

_CURVE_STEPS = 10


class _Drafted(InputsResult):
    settings: CertifyInputs
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class InputsCertificate(_Drafted, Provenance):
    """The predicate of a signed input certificate."""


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
    return spec.epsilon if radius is None else radius


def input_figures(
    spec: CertifyInputs, findings: Sequence[InputFinding], coverage: Coverage | None = None
) -> InputFigures:
    """Raises ValueError if there are no findings, or a radius contradicts its status."""
    if not findings or not all(_is_possible(each, spec.epsilon) for each in findings):
        raise ValueError("the radii do not fit their statuses and epsilon")
    total, counts = len(findings), Counter(each.status for each in findings)
    radii = {float(f"{spec.epsilon * at / _CURVE_STEPS:.12g}") for at in range(_CURVE_STEPS)}
    verdict: Verdict | None = None
    if spec.require is not None:
        required = required_radius(spec)
        radii.add(required)
        is_met = accuracy_at(findings, required) >= spec.require.accuracy
        verdict = "pass" if is_met and not (coverage and coverage.is_easy) else "fail"
    attacked = spec.attack != "none" or bool(spec.exact)
    return InputFigures(
        clean_accuracy=(total - counts["misclassified"]) / total,
        certified_accuracy=counts["certified"] / total,
        attacked_accuracy=(counts["certified"] + counts["unknown"]) / total if attacked else None,
        mean_radius=min(spec.epsilon, math.fsum(each.radius for each in findings) / total),
        counts={status: counts[status] for status in get_args(Status)},
        curve=tuple(
            InputCurvePoint(radius=radius, accuracy=accuracy_at(findings, radius))
            for radius in sorted({*radii, spec.epsilon})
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
    yield SIGNATURE_LIMIT
    yield FLOAT32_LIMIT if spec.arithmetic == "float32" else ARITHMETIC_LIMIT
    if result.certified_by_solver:
        yield _SOLVER_LIMIT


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
    if spec.exact and figures.counts["unknown"]:
        message = (
            f"The solver left {figures.counts['unknown']:,} of the inputs open: time ran out, "
            "the program was too large, or the margin lies within its tolerance of 0."
        )
        yield Notice(code="exact_unfinished", message=message)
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
    if ties:
        message = (
            f"For {ties:,} of the inputs the logits favour the label, but the model's own outputs "
            "tie or come within rounding of a tie, so they count as misclassified."
        )
        yield Notice(code="tied_outputs", message=message)


def draft_certificate(spec: CertifyInputs, result: InputsResult, versions: dict[str, str]) -> Draft:
    # In the data set's order, the statuses would tell which labels the model's answers match.
    findings = sorted(result.inputs, key=lambda each: (each.radius, each.status))
    # The limits state the coverage. It is a field too only where format 1 cannot do without it.
    coverage = result.coverage and result.coverage.model_copy(update={"labels_taken": None})
    is_format_2 = bool(spec.sample or (coverage and coverage.is_easy))
    signed = {"inputs": tuple(findings), "coverage": coverage if is_format_2 else None}
    claims = _Drafted(
        **dict(result) | signed | {"basis": None},
        settings=spec,
        units="the norm of the change to one input, before normalisation; pixels run from 0 to 1",
        limits=tuple(_limits(spec, result)),
        versions=versions,
    )
    return draft(INPUTS_CERTIFICATE, claims, result.basis, 2 if is_format_2 else 1)


def recheck(predicate: Json) -> str:
    claimed = parse(InputsCertificate, predicate)
    spec = claimed.settings
    expect(
        (claimed.norm, claimed.epsilon, claimed.arithmetic, claimed.guarantee)
        == (spec.norm, spec.epsilon, spec.arithmetic, "deterministic"),
        "Its norm, epsilon, arithmetic or guarantee differs from its own settings.",
    )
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
    return "accuracies and verdict follow from the radii, which cannot be recomputed offline"


class InputsClaim(Certificate[CertifyInputs, InputsResult, InputsCertificate]):
    uri, name, command = INPUTS_CERTIFICATE, "inputs", "certify-inputs"
    spec, result, signed = CertifyInputs, InputsResult, InputsCertificate
    example_requirement = "accuracy = 0.9"
    recheck = staticmethod(recheck)

    def sentence(self, result: InputsResult) -> str:
        within = "" if result.input_range == "none" else ", within the input range"
        arithmetic = "exact arithmetic" if result.arithmetic == "real" else "float32"
        solved = result.certified_by_solver
        solver = f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else ""
        return (
            f"With certainty, {which_model(result.basis)} gets {result.counts['certified']:,} of "
            f"these {len(result.inputs):,} inputs right under any change of at most "
            f"{figure(result.epsilon, digits=6)} in {norm_name(result.norm)}{within}, in "
            f"{arithmetic}.{solver}{caveat(result.basis)}"
        )

    def summary(self, result: InputsResult) -> Summary:
        counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items())
        return Summary(
            (f"{norm_name(result.norm)} radius", "certified accuracy"),
            [(figure(point.radius), percent(point.accuracy)) for point in result.curve],
            f"{counts}. The mean radius is {figure(result.mean_radius)}.",
        )

    def required(self, spec: CertifyInputs) -> str:
        share = f"{spec.require.accuracy * 100:g}%" if spec.require else "nothing"
        return f"{share} at radius {required_radius(spec):g} in {norm_name(spec.norm)}"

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
        return Curve(f"inputs in {norm_name(signed.norm)}", levels, target, (signed.epsilon,))
