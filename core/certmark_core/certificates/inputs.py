"""The input certificate: what it states, and how its figures are rechecked."""

from collections.abc import Iterator, Mapping
from typing import Any

from certmark_core.certificates.claims import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    SIGNATURE_LIMIT,
    draft,
    expect,
    parse,
)
from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.inputs import MAX_INPUTS, CertifyInputs, InputsResult
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Draft, Provenance
from certmark_core.statistics.input_figures import input_figures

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


def draft_certificate(spec: CertifyInputs, result: InputsResult, versions: dict[str, str]) -> Draft:
    # In the data set's order, the statuses would tell which labels the model's answers match.
    findings = sorted(result.inputs, key=lambda each: (each.radius, each.status))
    # The limits state the coverage. It is a field too only where format 1 cannot do without it.
    coverage = result.coverage and result.coverage.model_copy(update={"labels_taken": None})
    is_format_2 = bool(spec.sample or (coverage and coverage.is_easy))
    signed = {"inputs": tuple(findings), "coverage": coverage if is_format_2 else None}
    claims = InputsClaims(
        **dict(result) | signed | {"basis": None},
        settings=spec,
        units="the norm of the change to one input, before normalisation; pixels run from 0 to 1",
        limits=tuple(_limits(spec, result)),
        versions=versions,
    )
    return draft(INPUTS_CERTIFICATE, claims, result.basis, 2 if is_format_2 else 1)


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
