"""The input certificate: what it states, and how its figures are rechecked."""

from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.certificates.formatting import percent
from certmark_core.claims.curves import Curve, Target, falling
from certmark_core.claims.inputs import wording
from certmark_core.claims.inputs.figures import accuracy_at, input_figures, required_radius
from certmark_core.claims.kinds import Certificate, Json, draft, without_order
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.inputs import MAX_INPUTS, CertifyInputs, InputsResult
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
    findings = sorted(result.inputs, key=lambda each: (each.radius, each.status))
    # The limits state the coverage. It is a field too only where format 1 cannot do without it.
    coverage = result.coverage and result.coverage.model_copy(update={"labels_taken": None})
    is_format_2 = bool(spec.sample or (coverage and coverage.is_easy))
    signed = {"inputs": tuple(findings), "coverage": coverage if is_format_2 else None}
    claims = _Drafted(
        **dict(result) | signed | {"basis": None},
        settings=spec,
        units="the norm of the change to one input, before normalisation; pixels run from 0 to 1",
        limits=tuple(wording.limits(spec, result)),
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
    sentence, summary = staticmethod(wording.sentence), staticmethod(wording.summary)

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
