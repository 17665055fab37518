"""Each project's limit on stored bytes.

Work is refused before it starts, and never thrown away: what an accepted job makes is kept, even
past the limit. So that a queue of jobs cannot go far past it, each job that makes a new version of
a model reserves that model's size.
"""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from certmark_core.schemas.usage import Usage
from certmark_store import jobs
from certmark_store.errors import OverQuotaError
from certmark_store.settings import Settings
from certmark_store.sizes import OUTPUTS
from certmark_store.tables import Job, JobInput, Quota, StoredSize, Upload

_MAKE_MODELS = ("embed", "attack", "train_robust", "fingerprint")
_STORE_NO_FILE = ("certify_watermark", "certify_fingerprint", "inspect", "recheck")


def set_own(session: Session, project: str, size: int | None) -> None:
    """With None, the project has no limit, whatever the default."""
    session.merge(Quota(project_id=project, size=size))


def use_default(session: Session, project: str) -> None:
    session.execute(delete(Quota).filter_by(project_id=project))


def has_own(session: Session, project: str) -> bool:
    return session.get(Quota, project) is not None


def limit(session: Session, settings: Settings, project: str) -> int | None:
    own = session.get(Quota, project)
    return settings.max_project_bytes if own is None else own.size


def usage(session: Session, settings: Settings, project: str) -> Usage:
    return _usage(session, project, limit(session, settings, project))


def _usage(session: Session, project: str, quota: int | None) -> Usage:
    total = func.sum(StoredSize.size)
    making = select(total).join(JobInput, JobInput.upload_id == StoredSize.owner_id).join(Job)
    making = making.where(Job.project_id == project, Job.status.in_(jobs.LIVE))
    making = making.where(Job.kind.in_(_MAKE_MODELS), StoredSize.kind == "model")
    # In this order, a job that ends between the two queries is not missed.
    reserved = int(session.scalar(making) or 0)
    by_kind = select(StoredSize.kind, total).filter_by(project_id=project).group_by(StoredSize.kind)
    stored = {kind: int(size) for kind, size in session.execute(by_kind)}
    return Usage(
        models=stored.get("model", 0),
        datasets=stored.get("dataset", 0),
        properties=stored.get("property"),
        outputs=stored.get(OUTPUTS, 0),
        reserved=reserved,
        total=sum(stored.values()) + reserved,
        quota=quota,
    )


def if_limited(session: Session, settings: Settings, project: str) -> Usage | None:
    """The usage to hold a body against. None with no limit, or if the body may mend an upload."""
    damaged = select(Upload.id).filter_by(project_id=project, is_damaged=True).limit(1)
    if (quota := limit(session, settings, project)) is None or session.scalar(damaged):
        return None
    return _usage(session, project, quota)


def require_room(used: Usage | None, more: int) -> None:
    if used is not None and used.quota is not None and used.total + more > used.quota:
        raise OverQuotaError(
            "over_quota",
            f"This would take the project over its quota of {used.quota:,} bytes.",
            "See `certmark usage`, and delete uploads or jobs. The operator can raise the quota "
            "with `certmark quota set`.",
        )


def require_within(session: Session, settings: Settings, project: str, more: int = 0) -> None:
    """For a transaction that has just added to the project. Those that race take turns."""
    if (quota := limit(session, settings, project)) is not None:
        jobs.lock_project(session, project)
        require_room(_usage(session, project, quota), more)


def require_room_for(session: Session, settings: Settings, job: Job) -> None:
    """For a job that was just queued. A full project can still run the kinds that store no file."""
    if job.kind not in _STORE_NO_FILE:
        require_within(session, settings, job.project_id, more=1)
