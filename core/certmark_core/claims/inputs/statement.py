"""The input certificate: what it states, how it is rechecked, and what a report draws."""

import hashlib
import math

from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.certificates.formatting import percent
from certmark_core.claims.curves import Curve, Target, falling
from certmark_core.claims.inputs import wording
from certmark_core.claims.inputs.figures import (
    accuracy_at,
    input_figures,
    required_radius,
    widths_of,
)
from certmark_core.claims.inputs.smoothed import recheck_votes
from certmark_core.claims.kinds import (
    Certificate,
    Json,
    draft,
    without_order,
)
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.inputs import (
    MAX_INPUTS,
    CertifyInputs,
    InputsResult,
    full_radius,
)
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance


class _Drafted(InputsResult):
    settings: CertifyInputs
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class InputsCertificate(_Drafted, Provenance):
    """The predicate of a signed input certificate."""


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
        units=wording.units(spec),
        limits=tuple(wording.limits(spec, result)),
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


class InputsClaim(Certificate[CertifyInputs, InputsResult, InputsCertificate]):
    uri, name, command = INPUTS_CERTIFICATE, "inputs", "certify-inputs"
    spec, result, signed = CertifyInputs, InputsResult, InputsCertificate
    example_requirement = "accuracy = 0.9"
    recheck, sentence = staticmethod(recheck), staticmethod(wording.sentence)
    summary, required = staticmethod(wording.summary), staticmethod(wording.required)
    conditions = staticmethod(wording.conditions)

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
        measure = f"inputs in {wording.unit_name(signed) or norm_name(signed.norm)}"
        if signed.smoothing:
            measure += " of a smoothed model"
        if signed.widths is not None:
            # Two such radii can be compared only if one unit is the same change in both.
            scale = repr(signed.deviations or signed.widths).encode()
            measure += f" (scale {hashlib.sha256(scale).hexdigest()[:12]})"
        return Curve(measure, levels, target, (full_radius(signed.epsilon),))
