"""Evidence of ownership: a zip of the signed test and the trigger set that it opens."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field

from certmark_core.certificates.claims import SIGNATURE_LIMIT, expect, parse
from certmark_core.certificates.commitment import open_seal, read_seal
from certmark_core.certificates.envelope import CheckError, verify
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.files import file_sha256
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.statement import OWNERSHIP_EVIDENCE, Draft, Provenance
from certmark_core.schemas.triggers import TRIGGERS_FILE
from certmark_core.statistics import ownership
from certmark_core.statistics.noise import FAMILIES

_ENVELOPE = "evidence.json"
_MOST_ENVELOPE_BYTES = 1 << 24

_LIMITS = (
    "The p-value is for one test. It assumes a service that the claimant does not control, and a "
    "suspect, with its preprocessing, that the claimant did not alter.",
    "A detected watermark proves no legal title.",
    SIGNATURE_LIMIT,
)


class EvidenceClaims(OwnershipResult):
    """`answers` are the suspect's, in the triggers' order; `digest` is the commitment's."""

    labels: Literal["committed"]
    classes: int = Field(ge=2)
    digest: str
    answers: tuple[int | None, ...]
    limits: tuple[str, ...]
    versions: dict[str, str]


class Evidence(EvidenceClaims, Provenance):
    """The predicate of signed evidence."""


def draft_evidence(
    result: OwnershipResult,
    answers: Sequence[int | None],
    commitment: Commitment,
    versions: dict[str, str],
    path: Path,
    triggers: Path,
) -> Draft:
    """Also writes, at `path`, the zip that the signed envelope will join."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(triggers, TRIGGERS_FILE)
    claims = EvidenceClaims(
        **dict(result),
        digest=commitment.digest,
        answers=tuple(answers),
        limits=_LIMITS,
        versions=versions,
    )
    return Draft(
        type=OWNERSHIP_EVIDENCE, claims=claims.model_dump(mode="json"), enclose_in=path.name
    )


def enclose(archive: zipfile.ZipFile, envelope: bytes) -> None:
    archive.writestr(_ENVELOPE, envelope)


def recheck(predicate: Mapping[str, Any]) -> str:
    """All that can be checked without the labels."""
    claimed = parse(Evidence, predicate)
    matches = claimed.plain_matches
    if (test := claimed.smoothed) is not None:
        noise = FAMILIES[test.noise].with_std(test.noise_std, test.norm, test.dimension)
        expect(
            claimed.answers_from == "model"
            and ownership.is_standard(noise)
            and sum(test.histogram) == ownership.SMOOTHED_DRAWS
            and len(test.histogram) == claimed.count + 1
            and test.matches == ownership.smoothed_matches(test.histogram),
            "Its smoothed test is not one that the p-value pays for.",
        )
        matches = max(matches, test.matches)
    expect(claimed.matches == matches <= claimed.count, "Its matches do not follow from its tests.")
    p = float(ownership.p_value(matches, claimed.count, claimed.classes))
    expect(
        math.isclose(claimed.p_value or 0, p, rel_tol=1e-9),
        f"Its p-value does not follow from its matches, which give {p:.3g}.",
    )
    expect(
        claimed.threshold
        == ownership.threshold(claimed.count, claimed.classes, claimed.significance)
        and claimed.decision == ownership.decision(p, claimed.significance),
        "Its threshold or decision does not follow from its matches.",
    )
    return "the p-value and the decision follow from the matches"


def check_claim(path: Path, keys: Sequence[Ed25519PublicKey]) -> tuple[Evidence, Commitment]:
    """Check an evidence file from end to end, or raise CheckError."""
    try:
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            with archive.open(_ENVELOPE) as member:
                statement = verify(member.read(_MOST_ENVELOPE_BYTES), keys)
            expect(statement.predicate_type == OWNERSHIP_EVIDENCE, "It is not ownership evidence.")
            recheck(statement.predicate)
            evidence = parse(Evidence, statement.predicate)
            return evidence, _open(evidence, archive, Path(folder, TRIGGERS_FILE), keys)
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError) as error:
        raise CheckError("The file is damaged, or is not an evidence.zip.") from error


def envelope_in(path: Path) -> bytes:
    """The signed test in a file that `check_claim` has accepted."""
    with zipfile.ZipFile(path) as archive, archive.open(_ENVELOPE) as member:
        return member.read(_MOST_ENVELOPE_BYTES)


def _open(
    evidence: Evidence, archive: zipfile.ZipFile, scratch: Path, keys: Sequence[Ed25519PublicKey]
) -> Commitment:
    # The trigger file is parsed only once it is known to be the one that the service read.
    signed = evidence.datasets["triggers"].files[0]
    changed = "Its trigger set is not the one that was tested."
    expect(archive.getinfo(TRIGGERS_FILE).file_size == signed.size, changed)
    with archive.open(TRIGGERS_FILE) as member, scratch.open("wb") as copy:
        shutil.copyfileobj(member, copy)
    expect(file_sha256(scratch) == signed.sha256, changed)

    with np.load(scratch) as arrays:
        x, y = arrays["x"], arrays["y"]
    try:
        commitment = open_seal(read_seal(scratch, x, y), keys)
    except CheckError as error:
        raise CheckError(f"Its trigger set does not open a commitment. {error}") from error
    expect(
        (commitment.digest, commitment.count, commitment.classes)
        == (evidence.digest, evidence.count, evidence.classes)
        and len(evidence.answers) == len(y),
        "The test did not use every committed trigger and the committed classes.",
    )
    expect(
        evidence.plain_matches == ownership.count_matches(evidence.answers, y.tolist()),
        "Its matches do not follow from the answers and the labels.",
    )
    return commitment
