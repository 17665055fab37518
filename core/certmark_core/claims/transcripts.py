"""The transcript of an endpoint's answers, as evidence carries it, and what those answers mean."""

import hashlib
import zipfile
from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from certmark_core.certificates.envelope import CheckError, expect
from certmark_core.claims.kinds import Json, model_subject
from certmark_core.schemas.endpoints import (
    TRANSCRIPT_FILE,
    Output,
    Queried,
    Transcript,
    protocol_of,
)
from certmark_core.schemas.statement import Artifact
from certmark_core.statistics import Floats

ENDPOINT_LIMIT = (
    "It shows what that URL answered at that time, and not whose URL it is. Whoever knows the "
    "secret can run a server that passes, so confirm that the accused runs this one."
)

_MOST_TRANSCRIPT_BYTES = 1 << 28


def _as_file(transcript: Transcript) -> bytes:
    return transcript.model_dump_json().encode()


def queried(url: str, transcript: Transcript, sent_as: Json) -> Queried:
    return Queried(
        url=url,
        protocol=protocol_of(url),
        first_at=transcript.exchanges[0].at,
        last_at=transcript.exchanges[-1].at,
        requests=len(transcript.exchanges),
        transcript_sha256=hashlib.sha256(_as_file(transcript)).hexdigest(),
        sent_as=dict(sent_as),
    )


def enclose(archive: zipfile.ZipFile, transcript: Transcript | None) -> None:
    if transcript is not None:
        archive.writestr(TRANSCRIPT_FILE, _as_file(transcript), zipfile.ZIP_DEFLATED)


def enclosed(archive: zipfile.ZipFile, signed: Queried) -> Transcript:
    """The transcript of an evidence file. Raises CheckError unless it is the signed one."""
    with archive.open(TRANSCRIPT_FILE) as member:
        held = member.read(_MOST_TRANSCRIPT_BYTES)
    is_signed = hashlib.sha256(held).hexdigest() == signed.transcript_sha256
    expect(is_signed, "Its transcript is not the one that was signed.")
    try:
        return Transcript.model_validate_json(held)
    except ValidationError as error:
        raise CheckError("Its transcript cannot be read.") from error


def suspect_subject(predicate: Json) -> tuple[Artifact, ...]:
    """The suspect's files, or else the transcript of its answers."""
    if asked := predicate.get("queried"):
        return (Artifact(name=TRANSCRIPT_FILE, digest={"sha256": asked["transcript_sha256"]}),)
    return model_subject(predicate)


def classes_in(outputs: Sequence[Output]) -> list[int | None]:
    """The class that each output stands for, or None after a tie.

    Single scores are probabilities if they all lie within 0 to 1, and otherwise logits.
    """
    single = [each for each in outputs if isinstance(each, float)]
    cut = 0.5 if all(0 <= each <= 1 for each in single) else 0.0

    def class_of(output: Output) -> int | None:
        if isinstance(output, int):
            return output
        scores = np.array((cut, output) if isinstance(output, float) else output)
        return int(scores.argmax()) if (scores == scores.max()).sum() == 1 else None

    return list(map(class_of, outputs))


def scores_in(outputs: Sequence[Output]) -> Floats:
    """As (N, classes). A single score is that of class 1, and is read as in `classes_in`."""
    rows = np.array(outputs, np.float64).reshape(len(outputs), -1)
    if rows.shape[1] > 1:
        return rows
    is_probability = ((rows >= 0) & (rows <= 1)).all()
    return np.hstack([1 - rows if is_probability else np.zeros_like(rows), rows])
