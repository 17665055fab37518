"""Evidence of ownership: a zip of the signed test and the trigger set that it opens."""

import math
import tempfile
import zipfile
from collections.abc import Sequence
from decimal import ROUND_CEILING
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import Field

from certmark_core.certificates.envelope import CheckError, expect, parse, verify
from certmark_core.certificates.formatting import counted, figure
from certmark_core.claims import transcripts
from certmark_core.claims.kinds import (
    SIGNATURE_LIMIT,
    Claim,
    Json,
    draft,
    reading_zip,
    unpack_signed,
)
from certmark_core.claims.ownership import class_order, false_claims
from certmark_core.claims.ownership.commitment import about_triggers, open_seal, read_seal
from certmark_core.claims.ownership.reading_price import network_price, prices
from certmark_core.noise.families import FAMILIES
from certmark_core.schemas.base import Notice
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.endpoints import Transcript
from certmark_core.schemas.ownership import OwnershipResult, VerifyOwnership
from certmark_core.schemas.statement import OWNERSHIP_EVIDENCE, Draft, Provenance
from certmark_core.schemas.triggers import TRIGGERS_FILE

_ENVELOPE = "evidence.json"
_MOST_ENVELOPE_BYTES = 1 << 24

_LIMITS = (
    "The p-value is for one test. It assumes a service that the claimant does not control, and a "
    "suspect whose files, and their names, the claimant neither altered nor chose among many.",
    "A detected watermark proves no legal title.",
    SIGNATURE_LIMIT,
)

PRICE_CORRECTED = Notice(
    code="price_corrected",
    message="The signed p-value did not pay in full for the suspect's options, and this one does. "
    "A new test says which options have a price, and may avoid them.",
)


class _Drafted(OwnershipResult):
    """`answers` are the suspect's, in the triggers' order; `digest` is the commitment's."""

    labels: Literal["committed"]
    classes: int = Field(ge=2)
    digest: str
    answers: tuple[int | None, ...]
    limits: tuple[str, ...]
    versions: dict[str, str]


class Evidence(_Drafted, Provenance):
    """The predicate of signed evidence."""


def draft_evidence(
    result: OwnershipResult,
    answers: Sequence[int | None],
    commitment: Commitment,
    versions: dict[str, str],
    path: Path,
    triggers: Path,
    read_as: Json,
    transcript: Transcript | None = None,
) -> Draft:
    """Also writes, at `path`, the zip that the signed envelope will join.

    `read_as` is the suspect's reading, as it was priced.
    """
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(triggers, TRIGGERS_FILE)
        transcripts.enclose(archive, transcript)
    claims = _Drafted(
        **dict(result) | {"basis": None},
        digest=commitment.digest,
        answers=tuple(answers),
        limits=(transcripts.ENDPOINT_LIMIT, *_LIMITS) if result.queried else _LIMITS,
        versions=versions,
    )
    made = draft(OWNERSHIP_EVIDENCE, claims, result.basis, format=2)
    return made.model_copy(update={"enclose_in": path.name, "read_as": {**read_as, **made.read_as}})


def recheck(predicate: Json) -> str:
    """All that can be checked without the labels."""
    claimed = parse(Evidence, predicate)
    matches, order = claimed.plain_matches, claimed.class_order
    reading = (claimed.log10_reading_price or 0.0) + class_order.log10_price(order)
    expect(
        order is None or (claimed.format > 1 and sorted(order) == list(range(claimed.classes))),
        "Its order of classes is not an order of the committed ones.",
    )
    expect(
        (claimed.answers_from == "endpoint") == (claimed.queried is not None),
        "It does not say where its answers came from.",
    )
    settings = claimed.noise_settings or false_claims.FORMAT_1_SETTINGS
    expect(
        claimed.format == 1 or None not in (claimed.noise_settings, claimed.log10_reading_price),
        "It does not say what its p-value pays for.",
    )
    expect(
        settings in false_claims.PAID_LAWS,
        "It pays for noise settings that are not known here; if a newer certmark issued it, "
        "upgrade this one.",
    )
    if (test := claimed.smoothed) is not None:
        noise = FAMILIES[test.noise].with_std(test.noise_std, test.norm, test.dimension)
        expect(
            claimed.answers_from == "model"
            and false_claims.is_standard(noise, settings)
            and sum(test.histogram) == false_claims.SMOOTHED_DRAWS
            and len(test.histogram) == claimed.count + 1
            and test.matches == false_claims.smoothed_matches(test.histogram),
            "Its smoothed test is not one that the p-value pays for.",
        )
        matches = max(matches, test.matches)
    expect(claimed.matches == matches <= claimed.count, "Its matches do not follow from its tests.")
    p = float(false_claims.p_value(matches, claimed.count, claimed.classes, reading, settings))
    expect(
        math.isclose(claimed.p_value or 0, p, rel_tol=1e-9),
        f"Its p-value does not follow from its matches, which give {p:.3g}.",
    )
    test_of = claimed.count, claimed.classes, claimed.significance
    expect(
        claimed.threshold == false_claims.threshold(*test_of, reading, settings)
        and claimed.decision == false_claims.decision(p, claimed.significance),
        "Its threshold or decision does not follow from its matches.",
    )
    return "the p-value and the decision follow from the matches"


def check_evidence(path: Path, keys: Sequence[Ed25519PublicKey]) -> tuple[Evidence, Commitment]:
    """Check an evidence file from end to end, or raise CheckError.

    Evidence that paid too little for its suspect's options, as format 1 paid nothing, comes back
    with the p-value, threshold and decision that it has once they are paid for, and a warning.
    """
    with reading_zip(path, "an evidence.zip") as archive, tempfile.TemporaryDirectory() as folder:
        with archive.open(_ENVELOPE) as member:
            statement = verify(member.read(_MOST_ENVELOPE_BYTES), keys)
        expect(statement.predicate_type == OWNERSHIP_EVIDENCE, "It is not ownership evidence.")
        recheck(statement.predicate)
        evidence = parse(Evidence, statement.predicate)
        commitment, shape = _open(evidence, archive, Path(folder, TRIGGERS_FILE), keys)
        return _with_reading_paid(evidence, commitment, shape), commitment


def _with_reading_paid(
    evidence: Evidence, commitment: Commitment, trigger_shape: Sequence[int]
) -> Evidence:
    price, committed = 0.0, commitment.model
    if (suspect := evidence.model) is not None:
        price = sum(prices(suspect.read_as, commitment.read_as, trigger_shape).values())
        price += network_price(suspect.read_as, [file.sha256 for file in suspect.files], committed)
    elif evidence.queried is not None:
        before = commitment.sent_as or None
        price = sum(prices(evidence.queried.sent_as, before, trigger_shape).values())
    if (signed := evidence.log10_reading_price) is not None and signed >= price - 1e-9:
        return evidence
    size = evidence.count, evidence.classes
    settings = evidence.noise_settings or false_claims.FORMAT_1_SETTINGS
    costs = price + class_order.log10_price(evidence.class_order), settings
    p = float(false_claims.p_value(evidence.matches, *size, *costs))
    paid = {
        "p_value": p,
        "threshold": false_claims.threshold(*size, evidence.significance, *costs),
        "decision": false_claims.decision(p, evidence.significance),
        "log10_reading_price": price,
        "noise_settings": settings,
        "warnings": (*evidence.warnings, *[PRICE_CORRECTED] * (price > 0)),
    }
    return evidence.model_copy(update=paid)


def envelope_in(path: Path) -> bytes:
    """The signed test in a file that `check_evidence` has accepted."""
    with zipfile.ZipFile(path) as archive, archive.open(_ENVELOPE) as member:
        return member.read(_MOST_ENVELOPE_BYTES)


def _open(
    evidence: Evidence, archive: zipfile.ZipFile, scratch: Path, keys: Sequence[Ed25519PublicKey]
) -> tuple[Commitment, tuple[int, ...]]:
    """The commitment, and the shape of one trigger."""
    changed = "Its trigger set is not the one that was tested."
    unpack_signed(archive, evidence.datasets["triggers"].files[0], scratch, changed)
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
    labels = class_order.reordered(y.tolist(), evidence.class_order)
    expect(
        evidence.plain_matches == false_claims.count_matches(evidence.answers, labels),
        "Its matches do not follow from the answers and the labels.",
    )
    if evidence.queried is not None:
        said = transcripts.classes_in(transcripts.enclosed(archive, evidence.queried).outputs)
        expect(tuple(said) == evidence.answers, "Its answers are not those of its transcript.")
    return commitment, x.shape[1:]


def sentence(result: OwnershipResult) -> str:
    found = f"The suspect matches {result.plain_matches} of {result.count} labels"
    if result.smoothed is not None:
        found += f", and {result.smoothed.matches} under noise"
    if result.class_order is not None:
        found += ", in the best order of its classes"
    if result.p_value is None:
        return f"{found}. The service did not draw these labels, so there is no p-value."
    needed = f"{result.threshold} are needed" if result.threshold else "no number would be enough"
    word = "On the claimant's word alone: " * (result.answers_from == "claimant")
    p = figure(result.p_value, ROUND_CEILING)
    chance = "may well do the same" if p == "1" else f"does as well with probability at most {p}"
    return (
        f"{word}Watermark {'detected' if result.decision == 'detected' else 'not detected'}. "
        f"{found}; {needed} at significance {result.significance:g}. An innocent "
        f"model {chance}. That is for one test, and this project has made "
        f"{counted(result.trigger_sets or 0, 'trigger set')} and "
        f"{counted(result.tests or 0, 'test')}."
    )


class EvidenceClaim(Claim[VerifyOwnership]):
    uri, spec, needs_commitment = OWNERSHIP_EVIDENCE, VerifyOwnership, True
    job_counts: ClassVar = {"trigger_sets": "make_triggers", "tests": "verify_ownership"}
    recheck, subject = staticmethod(recheck), staticmethod(about_triggers)

    def seed(self, predicate: Json) -> object:
        return predicate["smoothed"] and predicate["smoothed"]["seed"]

    def enclose(self, archive: zipfile.ZipFile, envelope: bytes) -> None:
        archive.writestr(_ENVELOPE, envelope)
