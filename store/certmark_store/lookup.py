"""Finding and listing a project's rows. Another project's row looks like no row at all."""

import re
from collections.abc import Sequence
from typing import TypeVar

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from certmark_core.schemas.errors import InputError
from certmark_store.errors import NotFoundError
from certmark_store.tables import DELETED, Certificate, Fingerprint, Job, Owned, Upload

Row = TypeVar("Row", bound=Owned)

ID_PATTERN = "^[a-z]+_[0-9a-f]{28}$"

# Neither the service's own job that reads an upload, nor the remains of a deleted one.
IS_USERS_JOB = Job.reads.is_(None) & (Job.status != DELETED)


def _find(
    session: Session,
    table: type[Row],
    what: str,
    project: str,
    row_id: str,
    *where: ColumnElement[bool],
    lock: bool = False,
) -> Row:
    query = select(table).where(table.project_id == project, table.id == row_id, *where)
    if lock:
        query = query.with_for_update()
    row = session.scalar(query) if re.fullmatch(ID_PATTERN, row_id) else None
    if row is None:
        raise NotFoundError(
            "not_found",
            f"This project has no {what} with the id {row_id[:80]!r}.",
            "Use the id that the service answered with, or list them to find it.",
        )
    return row


def find_upload(
    session: Session, project: str, kind: str, upload_id: str, *, lock: bool = False
) -> Upload:
    what = "data set" if kind == "dataset" else kind
    return _find(session, Upload, what, project, upload_id, Upload.kind == kind, lock=lock)


def find_job(session: Session, project: str, job_id: str, *, lock: bool = False) -> Job:
    return _find(session, Job, "job", project, job_id, IS_USERS_JOB, lock=lock)


def find_certificate(session: Session, project: str, certificate_id: str) -> Certificate:
    return _find(session, Certificate, "certificate", project, certificate_id)


def find_fingerprint(session: Session, project: str, fingerprint_id: str) -> Fingerprint:
    return _find(session, Fingerprint, "fingerprint", project, fingerprint_id)


def standing_certificate(session: Session, project: str, certificate_id: str) -> Certificate:
    """One that a job may cite."""
    row = find_certificate(session, project, certificate_id)
    if row.revoked is not None:
        cause = f"The certificate {row.id} was revoked: {row.revoked!r}."
        raise InputError("revoked", cause, "Certify the model again.")
    return row


def page(
    session: Session,
    table: type[Row],
    project: str,
    cursor: str | None,
    limit: int,
    *where: ColumnElement[bool],
) -> tuple[Sequence[str], str | None]:
    """The ids of the newest rows that are older than `cursor`, and the cursor that follows them."""
    query = select(table.id).where(table.project_id == project, *where)
    if cursor is not None:
        query = query.where(table.id < cursor)
    ids = session.scalars(query.order_by(table.id.desc()).limit(limit + 1)).all()
    return ids[:limit], ids[limit - 1] if len(ids) > limit else None
