"""A trigger set as one .npz file that carries its own salt and signed commitment."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from numpy.typing import NDArray

from certmark_core.certificates.envelope import CheckError, expect, parse, verify
from certmark_core.claims.kinds import Claim, Json, Spec
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.statement import TRIGGER_COMMITMENT, Artifact
from certmark_core.schemas.triggers import MakeTriggers

SALT_BYTES = 32

# Stored as one-dimensional uint8 arrays, so that `numpy.load` opens the file as usual.
_SALT, _ENVELOPE = "certmark_salt.npy", "certmark_commitment.npy"
_MOST_MEMBER_BYTES = 1 << 22
_NPY_HEADER_BYTES = 128


def digest(salt: bytes, x: NDArray[Any], y: NDArray[Any]) -> str:
    """The salt keeps the labels from being guessed from the digest."""
    hashed = hashlib.sha256(salt)
    for array in (x, y):
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        hashed.update(f"|{little.dtype.str}{list(little.shape)}|".encode())
        hashed.update(little.data)
    return hashed.hexdigest()


def _as_npy(data: bytes) -> bytes:
    file = io.BytesIO()
    np.save(file, np.frombuffer(data, np.uint8))
    return file.getvalue()


def write_triggers(path: Path, salt: bytes, x: NDArray[Any], y: NDArray[Any]) -> None:
    np.savez_compressed(path, x=x, y=y)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_SALT, _as_npy(salt))


def read_seal(path: Path, x: NDArray[Any], y: NDArray[Any]) -> Seal | None:
    """The seal of the file from which (x, y) were read, or None if it has none that is intact."""
    try:
        with zipfile.ZipFile(path) as archive:
            found = {}
            for name in {_SALT, _ENVELOPE} & set(archive.namelist()):
                with archive.open(name) as member:
                    found[name] = member.read(_MOST_MEMBER_BYTES)[_NPY_HEADER_BYTES:]
        envelope = found[_ENVELOPE].decode("ascii") if _ENVELOPE in found else None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError):
        return None
    if len(found.get(_SALT, b"")) != SALT_BYTES:
        return None
    return Seal(digest=digest(found[_SALT], x, y), envelope=envelope)


def read_salt(archive: zipfile.ZipFile) -> bytes:
    """Of a file whose seal has been read."""
    return archive.read(_SALT)[_NPY_HEADER_BYTES:]


def sealed_predicate(seal: Seal | None, keys: Iterable[Ed25519PublicKey], uri: str) -> Json:
    """What one of `keys` signed, in a statement of this type, for exactly this data."""
    if seal is None or seal.envelope is None:
        raise CheckError("It carries no commitment.")
    statement = verify(seal.envelope.encode(), keys)
    expect(statement.predicate_type == uri, "Its envelope is not a commitment of this kind.")
    opens = statement.predicate.get("digest") == seal.digest
    expect(opens, "Its inputs or labels are not the committed ones.")
    return statement.predicate


def open_seal(seal: Seal | None, keys: Iterable[Ed25519PublicKey]) -> Commitment:
    """The commitment that one of `keys` signed for exactly these triggers, or a CheckError."""
    return parse(Commitment, sealed_predicate(seal, keys, TRIGGER_COMMITMENT))


def trusted_commitment(seal: Seal | None, keys: Iterable[Ed25519PublicKey]) -> Commitment | None:
    try:
        return open_seal(seal, keys)
    except CheckError:
        return None


def about_triggers(predicate: Json) -> tuple[Artifact, ...]:
    return (Artifact(name="triggers", digest={"sha256": predicate["digest"]}),)


class SealedClaim(Claim[Spec]):
    """A commitment that travels inside the data set that its job makes."""

    runs_model = False

    def enclose(self, archive: zipfile.ZipFile, envelope: bytes) -> None:
        archive.writestr(_ENVELOPE, _as_npy(envelope))

    def sealed(self, reading: Json, predicate: Json, envelope: bytes) -> Json:
        seal = reading["seal"]
        opens = seal["digest"] == predicate["digest"]
        expect(opens, "Its trigger set does not open its commitment.")
        return {**reading, "seal": seal | {"envelope": envelope.decode()}}


class CommitmentClaim(SealedClaim[MakeTriggers]):
    uri, spec = TRIGGER_COMMITMENT, MakeTriggers
    subject = staticmethod(about_triggers)

    def recheck(self, predicate: Json) -> str:
        parse(Commitment, predicate)
        return "the commitment is well formed; only the trigger set can open it"
