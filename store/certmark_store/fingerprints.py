"""Each fingerprint's serial number and secret.

A p-value pays for a fingerprint by its serial number, so a project never gives one out twice.
Both ways of adding one need the project's row to be locked.
"""

import secrets

from sqlalchemy import Select, func, or_, select
from sqlalchemy.orm import Session

from certmark_core.schemas.errors import InputError
from certmark_core.schemas.issued import FingerprintCommitment, FingerprintFile, Opening
from certmark_store.lookup import find_fingerprint
from certmark_store.tables import Fingerprint, Job, PublicKey, new_id

_SECRET_BYTES = 32


def _next_serial(session: Session, project: str) -> int:
    last = select(func.max(Fingerprint.serial)).filter_by(project_id=project)
    return (session.scalar(last) or 0) + 1


def draw(session: Session, job: Job, original_sha256: str) -> None:
    """For a new `fingerprint` job, whose request is fixed by now."""
    serial = _next_serial(session, job.project_id)
    opening = Opening(
        secret=secrets.token_hex(_SECRET_BYTES), salt=secrets.token_hex(_SECRET_BYTES)
    )
    session.add(
        Fingerprint(
            id=new_id("fingerprint"),
            project_id=job.project_id,
            serial=serial,
            recipient=job.spec["recipient"],
            original_sha256=original_sha256,
            digest=opening.digest,
            job_id=job.id,
            **dict(opening),
        )
    )


def of_job(session: Session, job_id: str) -> Fingerprint:
    return session.scalars(select(Fingerprint).filter_by(job_id=job_id)).one()


def add_imported(
    session: Session, project: str, file: FingerprintFile, made: FingerprintCommitment, signer: str
) -> Fingerprint:
    """It keeps its id and its serial number if those are free. A new number is always higher."""
    ours = select(Fingerprint).filter_by(project_id=project)
    if row := session.scalar(ours.filter_by(digest=made.digest)):
        if row.imported_from is not None:
            row.imported_from, row.envelope = signer, file.envelope.encode()
        return row
    is_taken = session.scalar(ours.filter_by(serial=made.serial)) is not None
    row = Fingerprint(
        id=new_id("fingerprint")
        if session.get(Fingerprint, made.fingerprint)
        else made.fingerprint,
        project_id=project,
        serial=_next_serial(session, project) if is_taken else made.serial,
        recipient=made.recipient,
        original_sha256=made.original_sha256,
        secret=file.secret,
        salt=file.salt,
        digest=made.digest,
        imported_from=signer,
        envelope=file.envelope.encode(),
        landmark=made.landmark,
    )
    session.add(row)
    session.flush()
    session.refresh(row)
    return row


def issued_ids(project: str) -> Select[str]:
    """Oldest first."""
    ours = select(Fingerprint.id).filter_by(project_id=project)
    return ours.where(Fingerprint.envelope.is_not(None)).order_by(Fingerprint.serial)


def usable_ids(project: str) -> Select[str]:
    """Issued fingerprints, less imported ones whose signer is no longer trusted.

    One that was drawn here needs no signature to be believed, since the database saw it drawn.
    """
    trusted = select(PublicKey.id).filter_by(revoked_at=None)
    signer = Fingerprint.imported_from
    return issued_ids(project).where(or_(signer.is_(None), signer.in_(trusted)))


def find_usable(session: Session, project: str, fingerprint_id: str) -> Fingerprint:
    row = find_fingerprint(session, project, fingerprint_id)
    if row.envelope is None:
        cause = f"{row.id} has no copy: its job has not succeeded."
        raise InputError("not_issued", cause, f"See {row.job_id}.")
    if session.scalar(usable_ids(project).where(Fingerprint.id == row.id)) is None:
        raise InputError(
            "untrusted_commitment",
            f"The key that signed {row.id} was revoked, or is no longer trusted here.",
            "The operator can trust another installation's key with `certmark trust add`.",
        )
    return row
