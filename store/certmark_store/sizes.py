"""The record of how many bytes each upload and each job holds, so that a total is one quick sum."""

from sqlalchemy import delete, exists
from sqlalchemy.orm import Session

from certmark_store.tables import Job, StoredSize, Upload

OUTPUTS = "outputs"

HAS_OUTPUTS = exists().where(StoredSize.owner_id == Job.id)


def record(session: Session, row: Upload | Job) -> None:
    """Call this whenever an upload's files or cache, or a job's outputs, are set."""
    if isinstance(row, Upload):
        kind, files = row.kind, [*row.files, *(row.cache or {}).get("files", ())]
    else:
        kind, files = OUTPUTS, row.outputs
    if files:
        size = sum(file["size"] for file in files)
        session.merge(StoredSize(owner_id=row.id, project_id=row.project_id, kind=kind, size=size))


def forget(session: Session, row: Upload | Job) -> None:
    session.execute(delete(StoredSize).filter_by(owner_id=row.id))
