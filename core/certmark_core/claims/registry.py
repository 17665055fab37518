"""Every kind of signed statement, and the steps that are the same for all of them.

A statement of a kind that is not listed here is an error, and is never taken for another kind.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark_core.certificates.envelope import CheckError, expect, verify
from certmark_core.claims.fingerprint.certificate import FingerprintClaim
from certmark_core.claims.fingerprint.commitment import FingerprintCommitmentClaim
from certmark_core.claims.fingerprint.evidence import TraceClaim
from certmark_core.claims.inputs.statement import InputsClaim
from certmark_core.claims.kinds import Certificate, Claim
from certmark_core.claims.ownership.commitment import CommitmentClaim
from certmark_core.claims.ownership.evidence import EvidenceClaim
from certmark_core.claims.properties import PropertyClaim
from certmark_core.claims.scores.commitment import MarkCommitmentClaim
from certmark_core.claims.scores.evidence import ScoresEvidenceClaim
from certmark_core.claims.watermark.statement import WatermarkClaim
from certmark_core.schemas.folders import weight_files
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import Draft, Provenance, Statement

AnyCertificate = Certificate[Any, Any, Any]

CLAIMS: tuple[Claim[Any], ...] = (
    WatermarkClaim(),
    InputsClaim(),
    PropertyClaim(),
    CommitmentClaim(),
    EvidenceClaim(),
    FingerprintClaim(),
    FingerprintCommitmentClaim(),
    TraceClaim(),
    MarkCommitmentClaim(),
    ScoresEvidenceClaim(),
)

# Both by the kind of job that drafts them.
BY_JOB = {claim.job: claim for claim in CLAIMS}
CERTIFICATES: dict[str, AnyCertificate] = {
    claim.job: claim for claim in CLAIMS if isinstance(claim, Certificate)
}


def claim_of(job_kind: str, draft: Draft) -> Claim[Any]:
    """The kind of a worker's draft. Raises CheckError unless such a job makes such a statement."""
    if (claim := BY_JOB.get(job_kind)) is None or claim.uri != draft.type:
        raise CheckError(f"A `{job_kind}` job makes no statement of the type {draft.type!r}.")
    return claim


def certificate_kind(statement: Statement) -> AnyCertificate:
    """Raises CheckError for any other statement."""
    for kind in CERTIFICATES.values():
        if kind.uri == statement.predicate_type:
            return kind
    raise CheckError(f"It is not a certificate, but a {statement.predicate_type!r}.")


def sentence_of(statement: Statement) -> str:
    """What a certificate proves."""
    kind = certificate_kind(statement)
    return kind.sentence(kind.read(statement.predicate))


def complete(claim: Claim[Any], draft: Draft, provenance: Provenance) -> Statement:
    """The statement to sign. Raises CheckError unless its figures hold up."""
    predicate = provenance.model_dump(mode="json") | draft.claims
    if provenance.model is not None and claim.runs_model:
        expect(
            bool(draft.read_as.get("compared_with")),
            "Its model was compared with nothing, so a worker is older than the API.",
        )
        read_as = provenance.model.read_as
        files = weight_files([file.name for file in provenance.model.files])
        expect(
            read_as["format"] != "onnx" or len(files) == 1 or "external_data" in read_as,
            "It does not say where its model's weights lie, so a worker is older than the API.",
        )
        predicate["model"]["read_as"] |= draft.read_as
    claim.recheck(predicate)
    return Statement(
        _type="https://in-toto.io/Statement/v1",
        subject=claim.subject(predicate),
        predicateType=claim.uri,
        predicate=predicate,
    )


@dataclass(frozen=True)
class CheckedCertificate:
    """A genuine certificate. That is not a pass: read `verdict`."""

    statement: Statement
    verdict: Verdict | None
    figures: str
    model_checked: bool


def check_certificate(
    envelope: bytes, keys: Iterable[Ed25519PublicKey], model_digests: Iterable[str] = ()
) -> CheckedCertificate:
    """Check the signature, the figures and, if their digests are given, the model's files."""
    statement = verify(envelope, keys)
    kind = certificate_kind(statement)
    figures = kind.recheck(statement.predicate)
    is_about_model = statement.subject == kind.subject(statement.predicate)
    expect(is_about_model, "Its subjects are not its model's files.")
    certified = {artifact.digest["sha256"]: artifact.name for artifact in statement.subject}
    if given := set(model_digests):
        expect(given <= certified.keys(), "It is about another model: the SHA-256 differs.")
        # An ONNX graph can match while the weights beside it do not.
        missing = [name for digest, name in certified.items() if digest not in given]
        expect(not missing, f"The model has more files, which must be checked too: {missing}.")
    return CheckedCertificate(statement, statement.predicate["verdict"], figures, bool(given))
