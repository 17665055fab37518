"""The service's signed word that it drew a fingerprint's secret after all else was fixed."""

import hashlib
import json
from collections.abc import Iterable, Mapping

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark_core.certificates.envelope import expect, parse, verify
from certmark_core.claims.kinds import Cited, Claim, Json
from certmark_core.schemas.fingerprint import Fingerprint
from certmark_core.schemas.issued import FingerprintCommitment, FingerprintFile
from certmark_core.schemas.statement import FINGERPRINT_COMMITMENT, Artifact


def values_sha256(digests: Mapping[str, str], names: Iterable[str]) -> str:
    """One digest for the named tensors, from their own."""
    listed = [(name, digests.get(name)) for name in sorted(names)]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def open_file(file: FingerprintFile, keys: Iterable[Ed25519PublicKey]) -> FingerprintCommitment:
    """The commitment that one of `keys` signed for exactly this secret, or a CheckError."""
    statement = verify(file.envelope.encode(), keys)
    expect(statement.predicate_type == FINGERPRINT_COMMITMENT, "Its envelope is no commitment.")
    commitment = parse(FingerprintCommitment, statement.predicate)
    expect(commitment.digest == file.digest, "Its secret is not the committed one.")
    return commitment


class FingerprintCommitmentClaim(Claim[Fingerprint]):
    uri, spec, runs_model = FINGERPRINT_COMMITMENT, Fingerprint, False

    def recheck(self, predicate: Json) -> str:
        parse(FingerprintCommitment, predicate)
        return "the commitment is well formed; only the secret can open it"

    def subject(self, predicate: Json) -> tuple[Artifact, ...]:
        return (Artifact(name="fingerprint", digest={"sha256": predicate["digest"]}),)

    def fingerprints(self, predicate: Json) -> list[Cited]:
        return [(predicate["fingerprint"], predicate["serial"], predicate["digest"])]
