"""A mark in the scores as one .npz file: its probes, its secret and its signed commitment.

It is laid out as a trigger set is, with the secret for a salt, and the original's classes for
labels. Its commitment is of another type, so those never count as labels that the service drew.
"""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from numpy.typing import NDArray

from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.claims.kinds import Json, reading_zip
from certmark_core.claims.ownership.commitment import (
    SealedClaim,
    read_salt,
    read_seal,
    sealed_predicate,
    write_triggers,
)
from certmark_core.schemas.commitment import Seal
from certmark_core.schemas.scores import MarkCommitment, MarkScores
from certmark_core.schemas.statement import SCORES_COMMITMENT, Artifact
from certmark_core.statistics import Floats

_COORDINATES = "certmark_coordinates.npy"
_MOST_COORDINATE_BYTES = 1 << 24


def write_mark(
    path: Path, secret: bytes, x: NDArray[Any], y: NDArray[Any], coordinates: Floats
) -> str:
    """Returns the digest of the coordinates, which another machine would round otherwise."""
    write_triggers(path, secret, x, y)
    np.save(held := io.BytesIO(), coordinates.astype("<f4"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(_COORDINATES, held.getvalue())
    return hashlib.sha256(held.getvalue()).hexdigest()


def mark_commitment(seal: Seal | None, keys: Iterable[Ed25519PublicKey]) -> MarkCommitment | None:
    """The one that one of `keys` signed for exactly this secret and these probes."""
    try:
        return parse(MarkCommitment, sealed_predicate(seal, keys, SCORES_COMMITMENT))
    except CheckError:
        return None


@dataclass(frozen=True)
class OpenMark:
    commitment: MarkCommitment
    secret: bytes
    coordinates: Floats


def open_mark(
    path: Path, x: NDArray[Any], y: NDArray[Any], keys: Iterable[Ed25519PublicKey]
) -> OpenMark:
    """Of the file from which (x, y) were read. Raises CheckError."""
    predicate = sealed_predicate(read_seal(path, x, y), keys, SCORES_COMMITMENT)
    commitment = parse(MarkCommitment, predicate)
    with reading_zip(path, "a mark") as archive, archive.open(_COORDINATES) as member:
        held, secret = member.read(_MOST_COORDINATE_BYTES), read_salt(archive)
    is_committed = hashlib.sha256(held).hexdigest() == commitment.coordinates_sha256
    expect(is_committed, "Its coordinates are not the committed ones.")
    return OpenMark(commitment, secret, np.load(io.BytesIO(held)))


def about_mark(predicate: Json) -> tuple[Artifact, ...]:
    return (Artifact(name="mark", digest={"sha256": predicate["digest"]}),)


class MarkCommitmentClaim(SealedClaim[MarkScores]):
    uri, spec = SCORES_COMMITMENT, MarkScores
    job_counts: ClassVar = {"mark_number": "mark_scores"}
    subject = staticmethod(about_mark)

    def recheck(self, predicate: Json) -> str:
        parse(MarkCommitment, predicate)
        return "the commitment is well formed; only the mark's file can open it"
