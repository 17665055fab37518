"""The database as the queue: claiming a shard, keeping its lease, and its one write.

The attempt number fences that write, so a worker that wakes late changes nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, exists, func, or_, select, update
from sqlalchemy.orm import Session

from certmark_core.schemas.errors import Problem
from certmark_store import jobs
from certmark_store.database import Database
from certmark_store.tables import Job, JobInput, Json, Now, Project, Shard, Upload

MOST_ATTEMPTS = 4

_WORKER_LOST = Problem(
    code="worker_lost",
    detail=f"A worker died or froze {MOST_ATTEMPTS} times in the same part of this job, most "
    "likely for lack of memory. Give the workers more memory, or use a smaller model or less data.",
)


@dataclass(frozen=True)
class Claim:
    """A leased shard. For `advance`, `payload` is None at first, and then the finished round."""

    shard: int
    attempt: int
    is_advance: bool
    payload: Json | None
    job: str
    project: str
    spec: Json
    seed: int
    device: str


def _is_free() -> ColumnElement[bool]:
    return Shard.answer.is_(None) & (Shard.leased_until < Now())


def _is_claimable() -> ColumnElement[bool]:
    """A job waits, in its first shard, until all its uploads have been read."""
    unread = select(JobInput).join(Upload).where(Upload.status == "pending")
    return _is_free() & ~exists(unread.where(JobInput.job_id == Shard.job_id))


def waiting(session: Session) -> int:
    """How many shards a worker could claim now."""
    return session.scalars(select(func.count(Shard.id)).where(_is_claimable())).one()


def claim(database: Database, devices: Sequence[str], lease_seconds: float) -> Claim | None:
    """Lease a shard of the least recently served project's least recently served job.

    A job stays on the class of device that first served it; `devices[0]` is the one preferred.
    """
    fairest = (
        select(Job)
        .join(Project)
        .where(Job.id.in_(select(Shard.job_id).where(_is_claimable())))
        .where(or_(Job.device.is_(None), Job.device.in_(devices)))
        .order_by(Project.served_at, Job.served_at, Job.id)
        .limit(1)
        .with_for_update(of=Job, skip_locked=True)
    )
    while True:
        with database.write() as session:
            if (job := session.scalar(fairest)) is None:
                return None
            free = select(Shard).where(Shard.job_id == job.id, _is_free()).order_by(Shard.id)
            if (shard := session.scalar(free.limit(1).with_for_update())) is None:
                continue  # Another worker took it between our snapshot and our lock.
            if shard.attempt >= MOST_ATTEMPTS:
                jobs.fail(session, job, _WORKER_LOST)
                continue
            now = session.scalars(select(Now())).one()
            shard.attempt, shard.leased_until = shard.attempt + 1, now + lease_seconds
            job.status, job.served_at, job.device = "running", now, job.device or devices[0]
            session.get_one(Project, job.project_id).served_at = now
            return Claim(
                shard=shard.id,
                attempt=shard.attempt,
                is_advance=shard.is_advance,
                payload=shard.payload,
                job=job.id,
                project=job.project_id,
                spec=job.spec,
                seed=int(job.seed),
                device=job.device,
            )


def _is_held(claim: Claim) -> ColumnElement[bool]:
    return (Shard.id == claim.shard) & (Shard.attempt == claim.attempt) & Shard.answer.is_(None)


def renew(database: Database, claim: Claim, lease_seconds: float) -> None:
    with database.write() as session:
        session.execute(
            update(Shard).where(_is_held(claim)).values(leased_until=Now() + lease_seconds)
        )


class LeaseLostError(Exception):
    """The job was cancelled, or another worker has the shard now."""


@contextmanager
def _holding(database: Database, claim: Claim) -> Iterator[tuple[Session, Job, Shard]]:
    with database.write() as session:
        job = session.get_one(Job, claim.job, with_for_update=True)
        if (shard := session.scalar(select(Shard).where(_is_held(claim)))) is None:
            raise LeaseLostError
        yield session, job, shard


def answer(database: Database, claim: Claim, value: Json) -> None:
    """Store what `run` returned. Whoever finishes a round queues the next `advance`."""
    with _holding(database, claim) as (session, job, shard):
        shard.answer, job.progress = value, min(job.progress + job.step, 1.0)
        in_round = Shard.job_id == job.id
        if not session.scalar(select(exists().where(in_round, Shard.answer.is_(None)))):
            answers = session.scalars(select(Shard.answer).where(in_round).order_by(Shard.id))
            finished = {"state": job.state, "answers": answers.all()}
            session.execute(delete(Shard).where(in_round))
            session.add(Shard(job_id=job.id, is_advance=True, payload=finished))


def start_round(
    database: Database,
    claim: Claim,
    shards: Sequence[Json],
    state: Json,
    progress: float,
    stage: str,
) -> None:
    with _holding(database, claim) as (session, job, advance):
        job.state, job.stage = state, stage
        job.step = max(progress - job.progress, 0) / len(shards)
        session.delete(advance)
        session.add_all(Shard(job_id=job.id, is_advance=False, payload=each) for each in shards)


def finish(database: Database, claim: Claim, ending: jobs.Ending) -> None:
    """End the job, or leave it for the API if it has a statement to sign."""
    with _holding(database, claim) as (session, job, advance):
        if ending.draft is None:
            jobs.succeed(session, job, ending)
        else:
            job.status, job.stage, job.ending = "signing", "signing", ending.model_dump(mode="json")
            session.delete(advance)


def fail(database: Database, claim: Claim, problem: Problem) -> None:
    with _holding(database, claim) as (session, job, _):
        jobs.fail(session, job, problem)
