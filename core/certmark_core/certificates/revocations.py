"""The signed list of keys and certificates that a service has taken back.

Anyone may fetch it, so it names a certificate only by the digest of its job's id. That id is in the
signed statement, so no change to the envelope around it escapes the list.
"""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Literal, Self

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from certmark_core.certificates.envelope import (
    CheckError,
    expect,
    key_id,
    parse,
    sign,
    signers,
    verify,
)
from certmark_core.schemas.base import Schema
from certmark_core.schemas.statement import REVOCATIONS, Artifact, Statement


def _digest(job: str) -> str:
    return hashlib.sha256(job.encode()).hexdigest()


class _Listed(Schema):
    format: Literal[1]
    issued_at: datetime
    keys: tuple[str, ...]
    jobs: tuple[str, ...]


class Revocations(_Listed):
    """`issuers` are the list's subjects: the keys of the service that it speaks for."""

    issuers: tuple[str, ...]

    @classmethod
    def opened(cls, envelope: bytes, keys: Sequence[Ed25519PublicKey]) -> Self:
        try:
            statement = verify(envelope, keys)
            expect(statement.predicate_type == REVOCATIONS, "It is another kind of statement.")
            issuers = [subject.digest["sha256"] for subject in statement.subject]
            revocations = parse(cls, statement.predicate | {"issuers": issuers})
            verify(envelope, revocations.standing(keys))
        except CheckError as error:
            raise CheckError(
                f"The list of revocations cannot be used. {error} Fetch it and the public keys "
                "again, with `certmark revocations` and `certmark public-key`."
            ) from error
        return revocations

    def standing(self, keys: Iterable[Ed25519PublicKey]) -> list[Ed25519PublicKey]:
        return [key for key in keys if key_id(key) not in self.keys]

    def require_standing(self, envelope: bytes, keys: Sequence[Ed25519PublicKey]) -> None:
        """Raise CheckError if the statement was revoked, or the key that signed it."""
        expect(signers(envelope).isdisjoint(self.keys), "The key that signed it was revoked.")
        job = verify(envelope, keys).predicate.get("job")
        expect(_digest(str(job)) not in self.jobs, "It was revoked by the service that issued it.")
        try:
            verify(envelope, [key for key in keys if key_id(key) in self.issuers])
        except CheckError as error:
            raise CheckError(
                "The list of revocations is another service's, or is older than the key that "
                "signed this. Fetch its own service's list, with `certmark revocations`."
            ) from error


def sign_revocations(
    key: Ed25519PrivateKey,
    now: float,
    keys: Iterable[str],
    jobs: Iterable[str],
    issuers: Iterable[str] = (),
) -> bytes:
    """`issuers` are the ids of the service's other keys."""
    ours = sorted({key_id(key.public_key()), *issuers})
    listed = _Listed(
        format=1,
        issued_at=datetime.fromtimestamp(now, UTC),
        keys=tuple(sorted(keys)),
        jobs=tuple(sorted(map(_digest, jobs))),
    )
    statement = Statement(
        _type="https://in-toto.io/Statement/v1",
        subject=tuple(Artifact(name="signing key", digest={"sha256": each}) for each in ours),
        predicateType=REVOCATIONS,
        predicate=listed.model_dump(mode="json"),
    )
    return sign(statement, key)
