"""The database as the queue: claiming a shard, keeping its lease, and its one write.

The attempt number fences that write, so a worker that wakes late changes nothing.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sqlalchemy import ColumnElement, case, delete, exists, func, select, true, update
from sqlalchemy.orm import InstrumentedAttribute, Session

from certmark_core.schemas.errors import Problem
from certmark_store import jobs, made_models
from certmark_store.api_keys import is_owners
from certmark_store.database import Database
from certmark_store.tables import Job, JobInput, Json, LiveWorker, Now, Project, Shard, Upload

MOST_STRIKES = 4

# While a worker with a GPU lives, the others leave it the jobs of these kinds that name no device.
_HEAVY = (
    "certify_watermark",
    "certify_inputs",
    "certify_property",
    "embed",
    "train_robust",
    "attack",
)

_WORKER_LOST = Problem(
    code="worker_lost",
    detail=f"A worker died or froze {MOST_STRIKES} times in the same part of this job, most "
    "likely for lack of memory. Give the workers more memory, or use a smaller model or less data.",
)


@dataclass(frozen=True)
class ClaimedShard:
    """A leased shard. For `advance`, `payload` is None at first, and then the finished round.

    `spent` is the time that workers had given the job before. `strikes` counts this attempt too.
    """

    shard: int
    attempt: int
    is_advance: bool
    payload: Json | None
    job: str
    project: str
    spec: Json
    seed: int
    device: str
    spent: float
    strikes: int
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


@dataclass(frozen=True)
class Claimant:
    """Which jobs a worker takes. `devices[0]` is the class of device that it prefers.

    One that works `beside` long shards, given as (job, project), takes only jobs that no worker is
    serving. Their projects come last, and one that has two of them gets no third.
    """

    devices: Sequence[str]
    sampler: int | None = None
    beside: Sequence[tuple[str, str]] = ()

    def takes(self) -> list[ColumnElement[bool]]:
        is_for_gpu = Job.kind.in_(_HEAVY) & _has_worker(LiveWorker.device == "cuda")
        is_open = Job.device.is_(None) & (true() if "cuda" in self.devices else ~is_for_gpu)
        # With no worker for its sampler, any worker takes the job, and fails it.
        has_sampler = (Job.sampler == self.sampler) | ~_has_worker(_has_sampler(Job.sampler))
        where = [_has_claimable_shard(), is_open | Job.device.in_(self.devices), has_sampler]
        if self.beside:
            where += [~_is_served(), Job.id.not_in([job for job, _ in self.beside])]
            full = [project for project, count in Counter(self.busy_projects).items() if count > 1]
            where.append(Job.project_id.not_in(full))
        return where

    @property
    def busy_projects(self) -> list[str]:
        return [project for _, project in self.beside]


def _has_worker(able: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(LiveWorker.alive_until > Now(), able).correlate(Job)


def _has_sampler(version: int | InstrumentedAttribute[int | None]) -> ColumnElement[bool]:
    return (LiveWorker.sampler == version) & ((LiveWorker.device == "cuda") | (Job.device == "cpu"))


def _is_free() -> ColumnElement[bool]:
    return Shard.answer.is_(None) & (Shard.leased_until < Now())


def _is_claimable() -> ColumnElement[bool]:
    """A job waits, in its first shard, until all its uploads have been read."""
    unread = select(JobInput).join(Upload).where(Upload.status == "pending")
    return _is_free() & ~exists(unread.where(JobInput.job_id == Shard.job_id))


def _has_claimable_shard() -> ColumnElement[bool]:
    return Job.id.in_(select(Shard.job_id).where(_is_claimable()))


def _is_served() -> ColumnElement[bool]:
    held = Shard.answer.is_(None), Shard.leased_until >= Now()
    return Job.id.in_(select(Shard.job_id).where(*held))


def _waits_since() -> ColumnElement[float]:
    return case((Job.served_at > 0, Job.served_at), else_=Job.created_at)


def neglected(session: Session, seconds: float, by: Claimant | None = None) -> set[str]:
    """The jobs, and the unread uploads, that have waited so long for a turn with any worker."""
    where = by.takes() if by else [_has_claimable_shard(), ~_is_served()]
    ids = select(func.coalesce(Job.reads, Job.id)).where(_waits_since() < Now() - seconds, *where)
    return set(session.scalars(ids))


def served(session: Session) -> Sequence[tuple[Job, float]]:
    """The jobs that some worker has in hand, each with the seconds since it last took one up."""
    held = select(Job, Now() - Job.served_at).where(_is_served()).order_by(Job.id)
    return [(job, seconds) for job, seconds in session.execute(held)]


def waiting(session: Session) -> int:
    """How many shards a worker could claim now."""
    return session.scalars(select(func.count(Shard.id)).where(_is_claimable())).one()


def longest_wait(session: Session) -> float:
    """Seconds since a worker last served, or a user submitted, the most neglected waiting job."""
    query = select(Now() - func.min(_waits_since())).where(_has_claimable_shard())
    return session.scalar(query) or 0.0


def claim(
    database: Database, claimant: Claimant, lease_seconds: float, only: str | None = None
) -> ClaimedShard | None:
    """Lease a shard of the least recently served project's least recently served job.

    A job stays on the class of device that first served it. `only` names the one job to consider.
    """
    is_busy = [Job.project_id.in_(claimant.busy_projects)] if claimant.beside else []
    fairest = (
        select(Job)
        .join(Project)
        .where(*claimant.takes(), *([Job.id == only] if only else []))
        .order_by(*is_busy, Project.served_at, Job.served_at, Job.id)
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
            if shard.strikes >= MOST_STRIKES:
                jobs.fail(session, job, _WORKER_LOST)
                continue
            now = session.scalars(select(Now())).one()
            shard.attempt, shard.leased_until = shard.attempt + 1, now + lease_seconds
            shard.strikes += 1
            job.status, job.served_at = "running", now
            job.device = job.device or claimant.devices[0]
            session.get_one(Project, job.project_id).served_at = now
            return ClaimedShard(
                shard=shard.id,
                attempt=shard.attempt,
                is_advance=shard.is_advance,
                payload=shard.payload,
                job=job.id,
                project=job.project_id,
                spec=job.spec,
                seed=int(job.seed),
                device=job.device,
                spent=job.seconds,
                strikes=shard.strikes,
            )


def _is_held(claim: ClaimedShard) -> ColumnElement[bool]:
    return (Shard.id == claim.shard) & (Shard.attempt == claim.attempt) & Shard.answer.is_(None)


def renew(database: Database, claim: ClaimedShard, lease_seconds: float) -> bool:
    """False if the shard is no longer this claim's."""
    with database.write() as session:
        longer = update(Shard).where(_is_held(claim)).values(leased_until=Now() + lease_seconds)
        return session.scalar(longer.returning(Shard.id)) is not None


class LeaseLostError(Exception):
    """The job was cancelled or deleted, or another worker has the shard now."""


@contextmanager
def _holding(database: Database, claim: ClaimedShard) -> Iterator[tuple[Session, Job, Shard]]:
    with database.write() as session:
        job = session.get(Job, claim.job, with_for_update=True)
        shard = session.scalar(select(Shard).where(_is_held(claim)))
        if job is None or shard is None:
            raise LeaseLostError
        job.seconds += claim.seconds
        yield session, job, shard


def _free(shard: Shard, after_seconds: float = 0, *, is_strike: bool = False) -> None:
    shard.attempt, shard.strikes = shard.attempt + 1, shard.strikes - (not is_strike)
    shard.leased_until = Now() + after_seconds if after_seconds else 0


def release(
    database: Database, claim: ClaimedShard, after_seconds: float = 0, *, is_strike: bool = False
) -> None:
    """Give a shard back for another try. Its job is charged the time."""
    with suppress(LeaseLostError), _holding(database, claim) as (_, _, shard):
        _free(shard, after_seconds, is_strike=is_strike)


def leave_to_sampler(database: Database, claim: ClaimedShard, version: int) -> bool:
    """Give the job up to the workers that have this sampler. False if none is alive."""
    with database.read() as session:
        able = select(Job.id).where(Job.id == claim.job, _has_worker(_has_sampler(version)))
        if session.scalar(able) is None:
            return False
    with _holding(database, claim) as (_, job, shard):
        job.sampler = version
        _free(shard)
    return True


def answer(
    database: Database, claim: ClaimedShard, value: Json, *, ends_round: bool = False
) -> None:
    """Store what `run` returned. Whoever finishes a round queues the next `advance`.

    With `ends_round`, the round's shards that no worker has in hand are dropped.
    """
    with _holding(database, claim) as (session, job, shard):
        shard.answer, job.progress = value, min(job.progress + job.step, 1.0)
        in_round = Shard.job_id == job.id
        if ends_round:
            session.flush()
            session.execute(delete(Shard).where(in_round, _is_free()))
        if not session.scalar(select(exists().where(in_round, Shard.answer.is_(None)))):
            answers = session.scalars(select(Shard.answer).where(in_round).order_by(Shard.id))
            finished = {"state": job.state, "answers": answers.all()}
            session.execute(delete(Shard).where(in_round))
            session.add(Shard(job_id=job.id, is_advance=True, payload=finished))


def start_round(
    database: Database,
    claim: ClaimedShard,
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


def finish(database: Database, claim: ClaimedShard, ending: jobs.Ending) -> None:
    """End the job, or leave it for the API if it has a statement to sign."""
    with _holding(database, claim) as (session, job, advance):
        if other := made_models.other_reading_in(session, job):
            # A pipeline's policy says how the model is deployed, so its `fail` is a true answer.
            is_fail = ending.result.get("verdict") == "fail"
            if is_fail and other.is_oversight and is_owners(session, job.submitted_by):
                jobs.fail(session, job, other.in_place_of_fail)
                return
            ending = ending.with_warning(other.notice)
        if ending.draft is None:
            jobs.succeed(session, job, ending)
        else:
            job.status, job.stage, job.ending = "signing", "signing", ending.model_dump(mode="json")
            session.delete(advance)


def fail(database: Database, claim: ClaimedShard, problem: Problem) -> None:
    with _holding(database, claim) as (session, job, _):
        jobs.fail(session, job, problem)
