"""The input certificate: what it states, and how its figures are rechecked."""

from collections.abc import Mapping
from typing import Any

from certmark_core.certificates.claims import ARITHMETIC_LIMIT, SIGNATURE_LIMIT, expect, parse
from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.inputs import MAX_INPUTS, CertifyInputs, InputsResult
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance
from certmark_core.statistics.input_figures import input_figures

_LIMITS = (
    "It covers only the inputs of the named data set, up to `limit`, and only points within the "
    "stated input range.",
    SIGNATURE_LIMIT,
    ARITHMETIC_LIMIT,
)
_SOLVER_LIMIT = (
    "The proofs counted in `certified_by_solver` rest on a floating-point solver's verdict, with "
    "a margin of ten times its tolerance."
)


class InputsClaims(InputsResult):
    settings: CertifyInputs
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class InputsCertificate(InputsClaims, Provenance):
    """The predicate of a signed input certificate."""


def draft_certificate(spec: CertifyInputs, result: InputsResult, versions: dict[str, str]) -> Draft:
    # In the data set's order, the statuses would tell which labels the model's answers match.
    findings = sorted(result.inputs, key=lambda each: (each.radius, each.status))
    claims = InputsClaims(
        **dict(result) | {"inputs": tuple(findings)},
        settings=spec,
        units="the norm of the change to one input, before normalisation; pixels run from 0 to 1",
        limits=(*_LIMITS, _SOLVER_LIMIT) if result.certified_by_solver else _LIMITS,
        versions=versions,
    )
    return Draft(type=INPUTS_CERTIFICATE, claims=claims.model_dump(mode="json"))


def recheck(predicate: Mapping[str, Any]) -> str:
    """Work the figures out again. Returns what that covered, or raises CheckError."""
    claimed = parse(InputsCertificate, predicate)
    spec = claimed.settings
    expect(
        (claimed.norm, claimed.epsilon, claimed.arithmetic, claimed.guarantee)
        == (spec.norm, spec.epsilon, spec.arithmetic, "deterministic"),
        "Its norm, epsilon, arithmetic or guarantee differs from its own settings.",
    )
    expect(
        len(claimed.inputs) <= (spec.limit or MAX_INPUTS),
        "It lists more inputs than its own settings take.",
    )
    read_as = claimed.model.read_as if claimed.model else {}
    options = parse(ModelOptions, {key: read_as[key] for key in {"input_range"} & read_as.keys()})
    expect(
        claimed.input_range == options.input_range,
        "Its input range is not the one that its model was read with.",
    )
    try:
        ours = input_figures(spec, claimed.inputs)
    except ValueError as error:
        raise CheckError("Its radii do not fit their statuses and its epsilon.") from error
    for name, value in ours:
        expect(getattr(claimed, name) == value, f"Its {name} does not follow from its radii.")
    expect(
        claimed.certified_by_solver <= (ours.counts["certified"] if spec.exact else 0),
        "It credits the solver with more inputs than it can have certified.",
    )
    return "accuracies and verdict follow from the radii, which cannot be recomputed offline"
