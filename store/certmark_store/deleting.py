"""Deleting a job, with its outputs. The uploads that it made, and whatever was signed, stay.

Statements and metrics count jobs, so each deleted one is added to a total. If a certificate or a
fingerprint refers to the job, a small part of its row remains, which no request finds.
"""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from certmark_store import jobs, sizes
from certmark_store.blobs import prefix
from certmark_store.cleanup import remove_blobs
from certmark_store.database import insert
from certmark_store.errors import ConflictError
from certmark_store.lookup import find_job
from certmark_store.store import Store
from certmark_store.tables import DELETED, DeletedJobs, Fingerprint, Job, JobInput


def remove_job(store: Store, project: str, job_id: str, *, force: bool) -> None:
    """Forcing cancels an unfinished job, and drops a callback that is not yet delivered."""
    with store.database.write() as session:
        job = find_job(session, project, job_id, lock=True)
        if not force and job.status in jobs.LIVE:
            remedy = "Cancel it first, or delete it with `force=true`."
            raise ConflictError("in_use", f"{job.id} has not ended.", remedy)
        if not force and job.callback == "pending":
            remedy = "Wait for that, or delete it with `force=true`, which drops the callback."
            raise ConflictError("in_use", f"The callback of {job.id} is not delivered yet.", remedy)
        jobs.cancel(session, job)
        forget_job(session, job)
    remove_outputs(store, job)


def remove_outputs(store: Store, job: Job) -> None:
    """And the parts that they were joined from. Call this once the transaction has committed."""
    remove_blobs(store, prefix(job.project_id, "jobs", job.id))
    remove_blobs(store, prefix(job.project_id, "scratch", job.id))


def forget_job(session: Session, job: Job) -> None:
    """Take an ended job, whose row is locked, out of the database."""
    _count(session, job)
    sizes.forget(session, job)
    issued = select(Fingerprint.envelope.is_not(None)).filter_by(job_id=job.id)
    is_issued = session.scalar(issued)  # None if the job drew no fingerprint.
    if job.certificate_id is None:
        # What a certificate or a trace needs goes on counting as in use.
        traced = [job.spec["model"], job.spec.get("probes") or ""] if is_issued else []
        freed = JobInput.job_id == job.id, JobInput.upload_id.not_in(traced)
        session.execute(delete(JobInput).where(*freed))
    if job.certificate_id is None and is_issued is None:
        session.delete(job)
        return
    # An ownership test's seed may depend on the settings and the noise of the job that it cites.
    result = (job.result or {}).items()
    job.result = {name: value for name, value in result if not isinstance(value, list | dict)}
    job.status, job.outputs, job.error, job.idempotency_key = DELETED, [], None, None
    job.callback = job.callback_url = job.callback_due = None


def _count(session: Session, job: Job) -> None:
    code = (job.error or {}).get("code", "")
    ended = {"project_id": job.project_id, "kind": job.kind, "status": job.status, "code": code}
    first, more = insert(session, DeletedJobs).values(total=1, **ended), DeletedJobs.total + 1
    session.execute(first.on_conflict_do_update(index_elements=list(ended), set_={"total": more}))
