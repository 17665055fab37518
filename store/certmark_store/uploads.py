"""Adding and removing models, data sets and properties."""

from collections.abc import Iterable
from typing import BinaryIO

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from certmark_core.schemas.base import Schema
from certmark_core.schemas.files import joint_sha256
from certmark_core.schemas.reading import ReadUpload
from certmark_core.schemas.views import UploadKind
from certmark_store import deleting, jobs, leftovers, made_models, quotas, sizes
from certmark_store.api_keys import Caller
from certmark_store.blobs import prefix
from certmark_store.cleanup import remove_blobs
from certmark_store.errors import ConflictError, is_disk_full
from certmark_store.lookup import find_upload
from certmark_store.mending import mend_with, repeats
from certmark_store.store import Store
from certmark_store.tables import DELETED, Job, JobInput, Upload, new_id


def add(
    store: Store,
    caller: Caller,
    kind: UploadKind,
    name: str | None,
    streams: Iterable[tuple[str, BinaryIO]],
    options: Schema,
) -> Upload:
    """Store the files, and queue the job that reads them. They may mend an upload instead.

    Made weights that take their remembered options are not stored twice: a client cannot tell that
    the service has them already, so it sends them with every command.
    """
    project, upload_id = caller.project, new_id(kind)
    under = prefix(project, "uploads", upload_id)
    try:
        new = jobs.NewUpload(
            id=upload_id,
            kind=kind,
            name=name,
            files=tuple(store.blobs.put(under, *stream) for stream in streams),
            options=options.model_dump(mode="json"),
        )
        new, stored = _as_made(store, project, new) if kind == "model" else (new, None)
        if earlier := mend_with(store, project, new) or stored:
            remove_blobs(store, under)
            return earlier
        with store.database.write() as session:
            if kind == "property" and name is not None:
                _require_free_name(session, project, name)
            upload = jobs.insert_upload(session, project, new)
            upload.submitted_by = caller.key
            quotas.require_within(session, store.settings, project)
            reading = ReadUpload.model_validate({kind: upload_id})
            jobs.enqueue(session, project, reading, reads=upload_id)
            session.refresh(upload)
            return upload
    except Exception as error:
        # After a lost connection the row may exist all the same, so the sweep decides then.
        if not isinstance(error, OperationalError) or is_disk_full(error):
            remove_blobs(store, under)
        raise


def _require_free_name(session: Session, project: str, name: str) -> None:
    """A policy may name its property, so no later upload may take that name over."""
    jobs.lock_project(session, project)
    named = select(Upload.id).filter_by(project_id=project, kind="property", name=name)
    if session.scalar(named.where(Upload.status != "rejected").limit(1)):
        cause = f"This project already has a property named {name!r}."
        raise ConflictError("name_taken", cause, "Choose another name, or delete that one first.")


def _as_made(
    store: Store, project: str, new: jobs.NewUpload
) -> tuple[jobs.NewUpload, Upload | None]:
    """A model with any options that are remembered for it, and the upload that it then repeats."""
    with store.database.read() as session:
        options = made_models.remembered_options(session, project, new.files, new.options)
        if options is None:
            return new, None
        new = new.model_copy(update={"options": options})
        digest = joint_sha256([file.sha256 for file in new.files])
        alike = select(Upload).filter_by(project_id=project, kind="model", sha256=digest)
        usable = session.scalars(alike.where(Upload.status != "rejected").order_by(Upload.id))
        return new, next((upload for upload in usable.all() if repeats(new, upload)), None)


def record_cache(store: Store, upload: Upload) -> None:
    """Store a new reading, with its `info`, so that statements name the reading that they used.

    An earlier cache is left for the sweep, since another worker may be reading it.
    """
    with store.database.write() as session:
        change = update(Upload).filter_by(id=upload.id).values(cache=upload.cache)
        if upload.status == "ready":
            made_models.warn(session, upload)
            change = change.values(info=upload.info)
        is_deleted = session.scalar(change.returning(Upload.id)) is None
        if not is_deleted:
            sizes.record(session, upload)
    if is_deleted:
        remove_blobs(store, prefix(upload.project_id, "uploads", upload.id))


def _needed_by_fingerprint(
    session: Session, upload: Upload, uses: ColumnElement[bool]
) -> str | None:
    """A `fingerprint` job whose original or probes it is."""
    field = Job.spec["model" if upload.kind == "model" else "probes"].as_string()
    made = select(Job.id).where(Job.kind == "fingerprint", Job.status.in_(("succeeded", DELETED)))
    return session.scalar(made.where(uses, field == upload.id).limit(1))


def remove(
    store: Store,
    project: str,
    kind: str,
    upload_id: str,
    *,
    force: bool,
    only_if: ColumnElement[bool] | None = None,
) -> bool:
    """Delete an upload and its files. Forcing cancels its jobs, and leaves its certificates.

    False, with nothing deleted, if `only_if` does not hold of the upload once it is locked.
    """
    with store.database.write() as session:
        find_upload(session, project, kind, upload_id)
        uses = Job.id.in_(select(JobInput.job_id).where(JobInput.upload_id == upload_id))
        live = select(Job).where(Job.status.in_(jobs.LIVE)).order_by(Job.id).with_for_update()
        # Workers lock a job and then its upload, so take the locks in that order.
        reading = session.scalars(live.where(Job.reads == upload_id)).all()
        upload = find_upload(session, project, kind, upload_id, lock=True)
        if only_if is not None:
            # A query of its own, which sees the job of a submission that held the lock.
            holds = select(Upload.id).filter_by(id=upload_id).where(only_if)
            if session.scalar(holds) is None:
                return False
        running = session.scalars(live.where(uses)).all()
        cited = session.scalar(
            select(Job.certificate_id).where(uses, Job.certificate_id.is_not(None))
        )
        if not force and (marked := _needed_by_fingerprint(session, upload, uses)):
            raise ConflictError(
                "in_use",
                f"Tracing the copy made by {marked} needs this upload.",
                "Keep its files yourself, and delete it with `force=true`. Upload the very same "
                "files again before a trace.",
            )
        if not force and (user := cited or next((job.id for job in running), None)):
            raise ConflictError(
                "in_use",
                f"This {'data set' if kind == 'dataset' else kind} is used by {user}.",
                "Delete it with `force=true`: certificates stay valid but can no longer be "
                "replayed, and unfinished jobs are cancelled.",
            )
        holding = leftovers.holders(session, upload)
        for job in (*reading, *running):
            jobs.cancel(session, job)
        leftovers.forget(session, upload, holding)
        sizes.forget(session, upload)
        session.delete(upload)
    remove_blobs(store, prefix(project, "uploads", upload_id))
    for job in (*running, *holding):
        deleting.remove_outputs(store, job)
    return True
