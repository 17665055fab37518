"""Adding and removing models and data sets."""

from collections.abc import Iterable
from typing import BinaryIO

from sqlalchemy import select

from certmark_core.schemas.base import Schema
from certmark_core.schemas.reading import ReadUpload
from certmark_core.schemas.views import UploadKind
from certmark_store import jobs
from certmark_store.blobs import upload_prefix
from certmark_store.errors import ConflictError
from certmark_store.rows import find_upload
from certmark_store.store import Store
from certmark_store.tables import Job, JobInput, Upload, new_id


def add(
    store: Store,
    project: str,
    kind: UploadKind,
    name: str | None,
    streams: Iterable[tuple[str, BinaryIO]],
    options: Schema,
) -> Upload:
    """Store the files, and queue the job that reads them."""
    upload_id = new_id(kind)
    prefix = upload_prefix(upload_id)
    try:
        new = jobs.NewUpload(
            id=upload_id,
            kind=kind,
            name=name,
            files=tuple(store.blobs.put(prefix, *stream) for stream in streams),
            options=options.model_dump(mode="json"),
        )
        with store.database.write() as session:
            upload = jobs.insert_upload(session, project, new)
            reading = ReadUpload.model_validate({kind: upload_id})
            jobs.enqueue(session, project, reading, reads=upload_id)
            session.refresh(upload)
            return upload
    except (OSError, ConflictError):
        # After a database error the row may exist all the same, so the sweep decides then.
        store.blobs.remove_prefix(prefix)
        raise


def remove(store: Store, project: str, kind: UploadKind, upload_id: str, *, force: bool) -> None:
    """Delete an upload and its files. Forcing cancels its jobs, and leaves its certificates."""
    with store.database.write() as session:
        find_upload(session, project, kind, upload_id)
        uses = Job.id.in_(select(JobInput.job_id).where(JobInput.upload_id == upload_id))
        live = select(Job).where(Job.status.in_(jobs.LIVE)).order_by(Job.id).with_for_update()
        # Workers lock a job and then its upload, so take the locks in that order.
        reading = session.scalars(live.where(Job.reads == upload_id)).all()
        upload = find_upload(session, project, kind, upload_id, lock=True)
        running = session.scalars(live.where(uses)).all()
        cited = session.scalar(
            select(Job.certificate_id).where(uses, Job.certificate_id.is_not(None))
        )
        if not force and (user := cited or next((job.id for job in running), None)):
            raise ConflictError(
                "in_use",
                f"This {'data set' if kind == 'dataset' else kind} is used by {user}.",
                "Delete it with `force=true`: certificates stay valid but can no longer be "
                "replayed, and unfinished jobs are cancelled.",
            )
        for job in (*reading, *running):
            jobs.cancel(session, job)
        session.delete(upload)
    store.blobs.remove_prefix(upload_prefix(upload_id))
