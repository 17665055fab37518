"""The certificate of a property: whether any input of its boxes meets one of its cases."""

from collections.abc import Sequence

from certmark_core.certificates.envelope import expect, parse
from certmark_core.certificates.formatting import counted
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.kinds import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    READING_LIMIT,
    SIGNATURE_LIMIT,
    Certificate,
    Condition,
    Json,
    Summary,
    draft,
)
from certmark_core.schemas.base import Notice
from certmark_core.schemas.properties import CertifyProperty, PropertyResult, PropertyStatus
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import PROPERTY_CERTIFICATE, Draft, Provenance

_SCOPE_LIMIT = (
    "It covers only the named property's boxes, and does not say whether that is the right "
    "property to ask for."
)
_OBSTACLES = {
    "time": "the search ran out of time",
    "room": "its open subproblems outgrew their limit",
    "undecided": "part of it is within rounding of a tie, or is beyond the search",
}


class Drafted(PropertyResult):
    settings: CertifyProperty
    limits: tuple[str, ...]
    versions: dict[str, str]


class PropertyCertificate(Drafted, Provenance):
    """The predicate of a signed certificate. The property's digest is among its `datasets`."""


def verdict_of(status: PropertyStatus) -> Verdict:
    return "pass" if status == "holds" else "fail"


def draft_certificate(
    spec: CertifyProperty,
    result: PropertyResult,
    repairs: Sequence[Notice],
    versions: dict[str, str],
) -> Draft:
    """`repairs` replace the upload's own, which tell of its reading as a classifier."""
    rounding = FLOAT32_LIMIT if spec.arithmetic == "float32" else ARITHMETIC_LIMIT
    limits = _SCOPE_LIMIT, rounding, READING_LIMIT, SIGNATURE_LIMIT
    fields = dict(result) | {"basis": None}
    claims = Drafted(**fields, settings=spec, limits=limits, versions=versions)
    made = draft(PROPERTY_CERTIFICATE, claims, result.basis, 2)
    read_as = made.read_as | {"repairs": [each.model_dump() for each in repairs]}
    return made.model_copy(update={"read_as": read_as})


class PropertyClaim(Certificate[CertifyProperty, PropertyResult, PropertyCertificate]):
    uri, name, command = PROPERTY_CERTIFICATE, "property", "certify-property"
    spec, result, signed = CertifyProperty, PropertyResult, PropertyCertificate

    def recheck(self, predicate: Json) -> str:
        signed = parse(PropertyCertificate, predicate)
        status, asked, record = signed.status, signed.settings, signed.datasets.get("property")
        expect(
            record is not None
            and (record.id, signed.arithmetic) == (asked.property, asked.arithmetic),
            "It does not answer its own settings.",
        )
        expect(
            signed.cases_refuted <= signed.cases
            and (status == "holds") == (signed.cases_refuted == signed.cases)
            and (status == "violated") == (signed.counterexample_sha256 is not None)
            and (status == "unknown") == (signed.obstacle is not None),
            "Its status does not follow from its cases and its counterexample.",
        )
        expect(signed.verdict == verdict_of(status), "Its verdict does not follow from its status.")
        return "the status and the verdict follow from the signed counts; the search is not redone"

    def sentence(self, result: PropertyResult) -> str:
        model, doubts = which_model(result.basis), caveat(result.basis)
        if result.status == "holds":
            how = (
                "whatever float32's rounding"
                if result.arithmetic == "float32"
                else "in real arithmetic"
            )
            return (
                f"The property holds: with certainty, {how}, no input in its boxes gives {model} "
                f"outputs that meet one of its cases.{doubts}"
            )
        if result.status == "violated":
            return (
                f"The property is violated: an input in one of its boxes gives {model} outputs "
                f"that meet one of its cases.{doubts}"
            )
        why = _OBSTACLES[result.obstacle or "time"]
        return f"The property is neither proved nor disproved, because {why}."

    def conditions(self, spec: CertifyProperty, result: PropertyResult) -> list[Condition]:
        required = "No input in the property's boxes may give the outputs that it rules out."
        if result.status == "holds":
            return [Condition(required, "None does.", "met")]
        if result.status == "violated":
            return [Condition(required, "The search found one that does.", "disproved")]
        proved = f"This was proved for {result.cases_refuted:,} of {counted(result.cases, 'case')}."
        return [Condition(required, proved, "not met")]

    def summary(self, result: PropertyResult) -> Summary:
        refuted = f"{result.cases_refuted:,} of {result.cases:,}"
        row = result.status, refuted, f"{result.subproblems:,}", f"{result.seconds:.1f}"
        sizes = f"Inputs: {result.inputs:,}. Outputs: {result.outputs:,}. Boxes: {result.boxes:,}."
        return Summary(("status", "cases refuted", "subproblems", "seconds"), [row], sizes)

    def required(self, spec: CertifyProperty) -> str:
        return "the property holds"

    def proved(self, signed: PropertyCertificate) -> str:
        return signed.status

    def is_final(self, result: Json) -> bool:
        """An idler or a faster worker may settle it, and no further try can prove what is false."""
        return bool(result["status"] != "unknown")

    def for_pipeline(self, result: Json) -> Json:
        return result
