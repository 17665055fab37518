"""A trace's evidence: a zip of the signed test, and the secrets of the fingerprints that it names.

The signed test repeats each named commitment, so that it outlasts the key that first signed that.
"""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import PositiveInt, TypeAdapter

from certmark_core.certificates.envelope import expect, parse, verify
from certmark_core.certificates.formatting import counted
from certmark_core.claims import transcripts
from certmark_core.claims.fingerprint import figures
from certmark_core.claims.kinds import (
    SIGNATURE_LIMIT,
    Cited,
    Claim,
    Json,
    draft,
    reading_zip,
    zip_holds,
)
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.endpoints import OptionalQueried, Transcript
from certmark_core.schemas.fingerprint import (
    Decision,
    Match,
    Significance,
    Trace,
    TraceResult,
    View,
)
from certmark_core.schemas.folders import weights_sha256
from certmark_core.schemas.issued import FingerprintCommitment, Issued, Opening
from certmark_core.schemas.statement import TRACE_EVIDENCE, Draft, Provenance

_ENVELOPE, _SECRETS = "evidence.json", "fingerprints.json"
_MOST_MEMBER_BYTES = 1 << 28
_OPENINGS = TypeAdapter(dict[str, Opening])

_LIMITS = (
    "It holds only if every one of the suspect's files came unaltered, and under its own name, "
    "from the accused. The owner has each key, and could plant it in any model.",
    "It tells whose copy the suspect came from, and not who leaked it: the owner holds every copy.",
    "The p-value is for one suspect. It assumes a service that the claimant does not control.",
    "Whoever holds this file can remove the fingerprints that it names.",
    SIGNATURE_LIMIT,
)


class Named(Match):
    """A detected fingerprint. `imported_from` is its signer's key, if it came in a file."""

    commitment: FingerprintCommitment
    imported_from: str | None


class _Drafted(Schema):
    """Of the `tested` fingerprints it shows only those that were detected."""

    decision: Decision
    named: tuple[Named, ...]
    tested: PositiveInt
    significance: Significance
    views: PositiveInt
    traces: int | None = None
    queried: OptionalQueried = None
    warnings: tuple[Notice, ...]
    limits: tuple[str, ...] = _LIMITS
    versions: dict[str, str]


class TraceEvidence(_Drafted, Provenance):
    """The predicate of signed evidence. `datasets` has the `original`.

    The suspect is the `model`, or else the endpoint that was `queried`.
    """


def match_of(
    fingerprint: str, recipient: str, serial: int, scores: dict[View, float], significance: float
) -> Match:
    view = max(scores, key=lambda each: abs(scores[each]))
    return Match(
        fingerprint=fingerprint,
        recipient=recipient,
        serial=serial,
        view=view,
        score=abs(scores[view]),
        scores=scores,
        threshold=figures.threshold(serial, significance),
        log10_p=figures.log10_p(scores[view], serial),
        decision=figures.decision(scores[view], serial, significance),
    )


def draft_evidence(
    result: TraceResult,
    detected: Sequence[Issued],
    versions: dict[str, str],
    path: Path,
    transcript: Transcript | None = None,
) -> Draft:
    """Also writes, at `path`, the zip that the signed envelope will join."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_SECRETS, _OPENINGS.dump_json({one.id: one.opening for one in detected}))
        transcripts.enclose(archive, transcript)
    matches = {match.fingerprint: match for match in result.matches}
    named = tuple(
        Named(**dict(matches[one.id]), commitment=one.commitment, imported_from=one.imported_from)
        for one in detected
    )
    shared = result.model_dump(exclude={"matches"})
    limits = (transcripts.ENDPOINT_LIMIT, *_LIMITS[1:]) if result.queried else _LIMITS
    claims = _Drafted(**shared, named=named, tested=len(matches), limits=limits, versions=versions)
    return draft(TRACE_EVIDENCE, claims, None, format=2).model_copy(
        update={"enclose_in": path.name}
    )


def recheck(predicate: Json) -> str:
    claimed = parse(TraceEvidence, predicate)
    expect(claimed.views == figures.VIEWS, "It pays for another number of views.")
    expect((claimed.model is None) != (claimed.queried is None), "It has not one suspect.")
    for each in claimed.named:
        committed = each.commitment
        expect(
            ({"answers"} if claimed.queried else {"values", "signs"}) <= each.scores.keys()
            and each.recipient == committed.recipient
            and each.serial >= committed.serial
            and committed.original_sha256
            == weights_sha256(map(dict, claimed.datasets["original"].files)),
            "It names a fingerprint otherwise than its commitment does.",
        )
        found = match_of("", each.recipient, each.serial, each.scores, claimed.significance)
        expect(
            (each.score, each.decision) == (found.score, found.decision)
            and abs(each.scores.get(each.view, math.nan)) == each.score
            and found.decision == "detected"
            and math.isclose(each.log10_p, found.log10_p, rel_tol=1e-9)
            and math.isclose(each.threshold, found.threshold, rel_tol=1e-9),
            "A p-value or a decision in it does not follow from its scores.",
        )
    is_detected = claimed.decision == "detected"
    expect(is_detected == bool(claimed.named), "Its decision does not follow from its matches.")
    return "the p-values and the decision follow from the scores"


def is_trace_evidence(path: Path) -> bool:
    """Whether the file is laid out as such evidence. That says nothing of its truth."""
    return zip_holds(path, _SECRETS)


def open_evidence(
    path: Path, keys: Sequence[Ed25519PublicKey]
) -> tuple[TraceEvidence, dict[str, Opening], bytes]:
    """The checked test, the secrets by id, and the envelope. Raises CheckError."""
    with reading_zip(path, "a trace's evidence.zip") as archive:
        envelope, secrets = (
            archive.open(name).read(_MOST_MEMBER_BYTES) for name in (_ENVELOPE, _SECRETS)
        )
        openings = _OPENINGS.validate_json(secrets)
    statement = verify(envelope, keys)
    expect(statement.predicate_type == TRACE_EVIDENCE, "It is not a trace's evidence.")
    recheck(statement.predicate)
    evidence = parse(TraceEvidence, statement.predicate)
    if evidence.queried is not None:
        with reading_zip(path, "a trace's evidence.zip") as archive:
            transcripts.enclosed(archive, evidence.queried)
    expect(
        {name: opening.digest for name, opening in openings.items()}
        == {each.fingerprint: each.commitment.digest for each in evidence.named},
        "Its secrets are not the committed ones.",
    )
    return evidence, openings, envelope


def sentence(named: Sequence[Match], tested: int, significance: float, traces: int | None) -> str:
    """`named` are the detected fingerprints."""
    among = f"Of {counted(tested, 'fingerprint')}, at significance {significance:g},"
    if not named:
        return f"Not detected. {among} the suspect carries none."
    weakest = math.ceil(max(each.log10_p for each in named))
    recipients = ", ".join(repr(each.recipient) for each in named)
    return (
        f"Detected. {among} the suspect carries the mark of the copy made for {recipients}. An "
        f"innocent model names anyone so clearly with probability at most 1e{weakest}. That is for "
        f"one suspect, and this project has run {counted(traces or 0, 'trace')}."
    )


class TraceClaim(Claim[Trace]):
    uri, spec, runs_model = TRACE_EVIDENCE, Trace, False
    job_counts: ClassVar = {"traces": "trace"}
    recheck, subject = staticmethod(recheck), staticmethod(transcripts.suspect_subject)

    def fingerprints(self, predicate: Json) -> list[Cited]:
        named = predicate["named"]
        return [
            (each["fingerprint"], each["serial"], each["commitment"]["digest"]) for each in named
        ]

    def enclose(self, archive: zipfile.ZipFile, envelope: bytes) -> None:
        archive.writestr(_ENVELOPE, envelope)
