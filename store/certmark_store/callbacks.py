"""The queue of callbacks. A job's row holds its one callback, which falls due when it ends."""

from dataclasses import dataclass

from sqlalchemy import select

from certmark_store.database import Database
from certmark_store.tables import Certificate, Job, Json, Now, Project

# The waits between attempts add up to about a day.
RETRY_SECONDS = (2, 10, 60, 300, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)


@dataclass(frozen=True)
class Delivery:
    job: str
    attempt: int
    url: str
    secret: str
    finished_at: float
    facts: Json


def claim(database: Database, most: int, lease_seconds: float) -> list[Delivery]:
    """Lease the callbacks that are due. If this process dies, they fall due again."""
    due = select(Job).where(Job.callback_due < Now()).order_by(Job.callback_due).limit(most)
    with database.read() as session:
        if session.scalar(due) is None:
            return []
    with database.write() as session:
        now, claimed = session.scalars(select(Now())).one(), []
        for job in session.scalars(due.with_for_update(skip_locked=True)).all():
            job.callback_due, job.callback_attempts = now + lease_seconds, job.callback_attempts + 1
            standing = select(Certificate.verdict).filter_by(job_id=job.id, revoked=None)
            facts = {
                "job": job.id,
                "kind": job.kind,
                "status": job.status,
                "verdict": session.scalar(standing),
                "certificate": job.certificate_id,
            }
            secret = session.get_one(Project, job.project_id).callback_secret
            url, ended = str(job.callback_url), job.finished_at or now
            claimed.append(Delivery(job.id, job.callback_attempts, url, secret, ended, facts))
        return claimed


def settle(database: Database, delivery: Delivery, *, delivered: bool, retry: bool) -> None:
    with database.write() as session:
        job = session.get(Job, delivery.job, with_for_update=True)
        if job is None or job.callback != "pending":
            return
        if not delivered and retry and delivery.attempt <= len(RETRY_SECONDS):
            wait = RETRY_SECONDS[delivery.attempt - 1]
            job.callback_due = session.scalars(select(Now())).one() + wait
        else:
            job.callback, job.callback_due = "delivered" if delivered else "failed", None
