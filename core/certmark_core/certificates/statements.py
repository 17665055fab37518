"""Each type of signed statement: how it is put together, rechecked and delivered."""

import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark_core.certificates import commitment, evidence, inputs, watermark
from certmark_core.certificates.claims import expect, parse
from certmark_core.certificates.envelope import CheckError, verify
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import (
    INPUTS_CERTIFICATE,
    OWNERSHIP_EVIDENCE,
    TRIGGER_COMMITMENT,
    WATERMARK_CERTIFICATE,
    Artifact,
    Draft,
    Provenance,
    Statement,
)

Recheck = Callable[[Mapping[str, Any]], str]

CERTIFICATES: dict[str, Recheck] = {
    WATERMARK_CERTIFICATE: watermark.recheck,
    INPUTS_CERTIFICATE: inputs.recheck,
}

_RECHECKS: dict[str, Recheck] = CERTIFICATES | {
    TRIGGER_COMMITMENT: commitment.recheck,
    OWNERSHIP_EVIDENCE: evidence.recheck,
}

# Statements that travel inside a zip, and how each joins it.
ENCLOSERS: dict[str, Callable[[zipfile.ZipFile, bytes], None]] = {
    TRIGGER_COMMITMENT: commitment.enclose,
    OWNERSHIP_EVIDENCE: evidence.enclose,
}


def _model_files(provenance: Provenance) -> tuple[Artifact, ...]:
    files = () if provenance.model is None else provenance.model.files
    return tuple(Artifact(name=file.name, digest={"sha256": file.sha256}) for file in files)


def complete(draft: Draft, provenance: Provenance) -> Statement:
    """The statement to sign. Raises CheckError unless its figures hold up."""
    predicate = provenance.model_dump(mode="json") | draft.claims
    if provenance.model is not None and draft.type != TRIGGER_COMMITMENT:
        expect(
            bool(draft.read_as.get("compared_with")),
            "Its model was compared with nothing, so a worker is older than the API.",
        )
        predicate["model"]["read_as"] |= draft.read_as
    _RECHECKS[draft.type](predicate)
    if draft.type in CERTIFICATES:
        subject = _model_files(provenance)
    else:
        subject = (Artifact(name="triggers", digest={"sha256": predicate["digest"]}),)
    return Statement(
        _type="https://in-toto.io/Statement/v1",
        subject=subject,
        predicateType=draft.type,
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
    if statement.predicate_type not in CERTIFICATES:
        raise CheckError(f"It is not a certificate, but a {statement.predicate_type!r}.")
    figures = CERTIFICATES[statement.predicate_type](statement.predicate)
    provenance = parse(
        Provenance, {name: statement.predicate[name] for name in Provenance.model_fields}
    )
    expect(statement.subject == _model_files(provenance), "Its subjects are not its model's files.")

    certified = {artifact.digest["sha256"]: artifact.name for artifact in statement.subject}
    if given := set(model_digests):
        expect(given <= certified.keys(), "It is about another model: the SHA-256 differs.")
        # An ONNX graph can match while the weights beside it do not.
        missing = [name for digest, name in certified.items() if digest not in given]
        expect(not missing, f"The model has more files, which must be checked too: {missing}.")
    return CheckedCertificate(statement, statement.predicate["verdict"], figures, bool(given))
