"""Evidence of extraction: a zip of the signed test, the mark, and the suspect's scores."""

import hashlib
import io
import math
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark_core.certificates.envelope import CheckError, expect, parse, verify
from certmark_core.certificates.formatting import counted
from certmark_core.claims import transcripts
from certmark_core.claims.kinds import (
    SIGNATURE_LIMIT,
    Claim,
    Json,
    draft,
    reading_zip,
    unpack_signed,
    zip_holds,
)
from certmark_core.claims.ownership.false_claims import decision
from certmark_core.claims.scores import ranking
from certmark_core.claims.scores.commitment import OpenMark, about_mark, open_mark
from certmark_core.schemas.endpoints import Transcript
from certmark_core.schemas.scores import (
    MARK_FILE,
    RIVAL_KEYS,
    MarkCommitment,
    ScoresResult,
    VerifyScores,
)
from certmark_core.schemas.statement import SCORES_EVIDENCE, Draft, Provenance
from certmark_core.statistics import Floats

_ENVELOPE, _SCORES = "evidence.json", "scores.npy"
_MOST_MEMBER_BYTES = 1 << 28

_LIMITS = (
    "The p-value is for one test. It assumes a service that the claimant does not control, and a "
    "suspect that the claimant neither altered nor chose among many.",
    "It shows that the suspect learnt from the marked model's scores, perhaps through another "
    "model. It does not show who trained it, or that this was forbidden.",
    "Whoever holds this file can remove the mark, or teach it to any model.",
    SIGNATURE_LIMIT,
)


class _Drafted(ScoresResult):
    """`digest` is the commitment's."""

    digest: str
    scores_sha256: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class ScoresEvidence(_Drafted, Provenance):
    """The predicate of signed evidence. The suspect is its `model`, or else what was `queried`."""


def draft_evidence(
    result: ScoresResult,
    mark: tuple[Path, MarkCommitment],
    said: tuple[Floats, Transcript | None],
    versions: dict[str, str],
    path: Path,
) -> Draft:
    """Also writes, at `path`, the zip that the signed envelope will join."""
    np.save(scores := io.BytesIO(), said[0])
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(mark[0], MARK_FILE)
        archive.writestr(_SCORES, scores.getvalue())
        transcripts.enclose(archive, said[1])
    claims = _Drafted(
        **dict(result) | {"basis": None},
        digest=mark[1].digest,
        scores_sha256=hashlib.sha256(scores.getvalue()).hexdigest(),
        limits=(transcripts.ENDPOINT_LIMIT, *_LIMITS) if result.queried else _LIMITS,
        versions=versions,
    )
    made = draft(SCORES_EVIDENCE, claims, result.basis, format=2)
    return made.model_copy(update={"enclose_in": path.name})


def recheck(predicate: Json) -> str:
    """All that can be checked without the secret."""
    claimed = parse(ScoresEvidence, predicate)
    expect((claimed.model is None) != (claimed.queried is None), "It has not one suspect.")
    p = ranking.p_value(claimed.rivals_as_high, claimed.rivals)
    expect(
        claimed.rivals == RIVAL_KEYS
        and math.isclose(claimed.p_value, p, rel_tol=1e-9)
        and claimed.decision == decision(p, claimed.significance),
        "Its p-value or its decision does not follow from its rank.",
    )
    return "the p-value and the decision follow from the rank"


def is_scores_evidence(path: Path) -> bool:
    """Whether the file is laid out as such evidence. That says nothing of its truth."""
    return zip_holds(path, _SCORES)


def check_evidence(
    path: Path, keys: Sequence[Ed25519PublicKey]
) -> tuple[ScoresEvidence, MarkCommitment]:
    """Check an evidence file from end to end, and rank its keys again. Raises CheckError."""
    with reading_zip(path, "the evidence.zip of `verify-scores`") as archive:
        envelope, held = (archive.open(n).read(_MOST_MEMBER_BYTES) for n in (_ENVELOPE, _SCORES))
        statement = verify(envelope, keys)
        expect(statement.predicate_type == SCORES_EVIDENCE, "It is not evidence about scores.")
        recheck(statement.predicate)
        evidence = parse(ScoresEvidence, statement.predicate)
        is_signed = hashlib.sha256(held).hexdigest() == evidence.scores_sha256
        expect(is_signed, "Its scores are not the ones that were tested.")
        scores, mark = np.load(io.BytesIO(held)), _mark_in(archive, evidence, keys)
        if evidence.queried is not None:
            said = transcripts.scores_in(transcripts.enclosed(archive, evidence.queried).outputs)
            expect(np.array_equal(said, scores), "Its scores are not those of its transcript.")
    found = ranking.rank(mark.secret, mark.commitment, mark.coordinates, scores)
    expect(
        found.rivals_as_high(tie=0) <= evidence.rivals_as_high,
        "More keys score as high as the true one than it says.",
    )
    return evidence, mark.commitment


def _mark_in(
    archive: zipfile.ZipFile, evidence: ScoresEvidence, keys: Sequence[Ed25519PublicKey]
) -> OpenMark:
    changed = "Its mark is not the one that was tested."
    with tempfile.TemporaryDirectory() as folder:
        unpack_signed(archive, evidence.datasets["mark"].files[0], Path(folder, MARK_FILE), changed)
        with np.load(path := Path(folder, MARK_FILE)) as arrays:
            x, y = arrays["x"], arrays["y"]
        try:
            mark = open_mark(path, x, y, keys)
        except CheckError as error:
            raise CheckError(f"Its mark does not open a commitment. {error}") from error
    committed = mark.commitment.digest, mark.commitment.mark_number or 1
    expect(committed == (evidence.digest, evidence.mark_number), changed)
    return mark


def sentence(result: ScoresResult) -> str:
    return (
        f"Mark {'detected' if result.decision == 'detected' else 'not detected'}. The suspect's "
        f"scores follow the secret wave with a correlation of {result.score:.2f}, and "
        f"{result.rivals_as_high:,} of {result.rivals:,} other keys do as well. An innocent model "
        f"ranks so high with probability {result.p_value:.5g}, and the significance is "
        f"{result.significance:g}. That is for one mark and one test. This was mark number "
        f"{result.mark_number:,} of its project, and this project has run "
        f"{counted(result.tests or 0, 'test')}."
    )


def price_of_mark(number: int) -> int:
    """A claimant may draw marks until one is lucky, so the n-th pays n(n + 1).

    The reciprocals of those prices sum to 1, so all marks together keep to the significance.
    """
    return number * (number + 1)


def p_among_marks(result: ScoresResult) -> float:
    return min(1.0, result.p_value * price_of_mark(result.mark_number))


class ScoresEvidenceClaim(Claim[VerifyScores]):
    uri, spec = SCORES_EVIDENCE, VerifyScores
    job_counts: ClassVar = {"marks": "mark_scores", "tests": "verify_scores"}
    recheck, subject = staticmethod(recheck), staticmethod(about_mark)

    def enclose(self, archive: zipfile.ZipFile, envelope: bytes) -> None:
        archive.writestr(_ENVELOPE, envelope)
