"""Remove the jobs and uploads that are older than the operator keeps them.

Nothing signed expires, and nor does what a certificate, an ownership test or a trace rests on.
Each removal is a transaction of its own that checks its conditions again under a lock, so several
processes may do this at once, beside any request.
"""

import logging
import threading
from collections.abc import Iterator
from functools import cache, partial

from sqlalchemy import ColumnElement, and_, exists, or_, select
from sqlalchemy.orm import defer

from certmark_core.certificates.envelope import read_unverified
from certmark_core.schemas.folders import weights_sha256
from certmark_store import deleting, sizes, uploads
from certmark_store.errors import NotFoundError
from certmark_store.made_models import IS_MADE
from certmark_store.store import Store
from certmark_store.tables import Fingerprint, Job, JobInput, Now, Upload, UsedAsTriggers

log = logging.getLogger(__name__)

_DAY_SECONDS = 24 * 3600
_MOST_SECONDS_BETWEEN = 3600
_BATCH = 500
# Between two removals, so that a backlog does not keep SQLite's one write lock from others.
_PAUSE_SECONDS = 0.005

_ENDED = ("succeeded", "failed", "cancelled")
# Their outputs are signed evidence, or the inputs with which a suspect is queried.
_LASTING_OUTPUTS = ("verify_ownership", "trace", "verify_scores", "make_triggers")

_JOB_MAY_GO = and_(
    Job.status.in_(_ENDED),
    Job.callback.is_distinct_from("pending"),
    or_(Job.kind.not_in(_LASTING_OUTPUTS), ~sizes.HAS_OUTPUTS),
)
_IS_TRIGGERS = Upload.seal.is_not(None) | exists().where(UsedAsTriggers.upload_id == Upload.id)
# A name keeps an upload only if a user chose it.
_IS_NAMED = Upload.name.is_not(None) & ~IS_MADE
# A deleted job still names the uploads of its certificate, and its fingerprint's original.
_UPLOAD_MAY_GO = and_(
    ~exists().where(JobInput.upload_id == Upload.id),
    or_(
        Upload.status == "rejected",
        and_(Upload.status == "ready", ~_IS_NAMED, ~_IS_TRIGGERS),
    ),
)


def expire(store: Store, stop: threading.Event) -> None:
    """Remove all that is past its age, and wait until that is worth doing again."""
    assert store.settings.retention_days is not None
    age = store.settings.retention_days * _DAY_SECONDS
    with store.database.read() as session:
        before = session.scalars(select(Now())).one() - age
    # Jobs first, since an upload stays while any job names it.
    jobs = sum(_paced(_expire_jobs(store, before), stop))
    files = sum(_paced(_expire_uploads(store, before), stop))
    if jobs or files:
        log.info("Old jobs and uploads are removed.", extra={"jobs": jobs, "uploads": files})
    stop.wait(min(max(age / 10, 1), _MOST_SECONDS_BETWEEN))


def _paced(removals: Iterator[bool], stop: threading.Event) -> Iterator[bool]:
    for is_removed in removals:
        yield is_removed
        if stop.wait(_PAUSE_SECONDS * is_removed):
            return


def _ids(store: Store, table: type[Job | Upload], where: ColumnElement[bool]) -> Iterator[str]:
    """Oldest first, with no transaction open between them."""
    batch, last = select(table.id).where(where).order_by(table.id).limit(_BATCH), ""
    while True:
        with store.database.read() as session:
            ids = session.scalars(batch.where(table.id > last)).all()
        yield from ids
        if len(ids) < _BATCH:
            return
        last = ids[-1]


def _expire_jobs(store: Store, before: float) -> Iterator[bool]:
    """Whether each old one was removed. The service's own jobs that read uploads are among them."""
    is_due = _JOB_MAY_GO & (Job.finished_at < before)
    due = select(Job).where(is_due).options(defer(Job.result)).with_for_update(skip_locked=True)
    for job_id in _ids(store, Job, is_due):
        with store.database.write() as session:
            if job := session.scalar(due.where(Job.id == job_id)):
                deleting.forget_job(session, job)
        if job:
            deleting.remove_outputs(store, job)
        yield job is not None


def _expire_uploads(store: Store, before: float) -> Iterator[bool]:
    traced = cache(partial(_traced_digests, store))
    for upload_id in _ids(store, Upload, _UPLOAD_MAY_GO & (Upload.created_at < before)):
        with store.database.read() as session:
            upload = session.get(Upload, upload_id)
        yield (
            upload is not None
            and traced(upload.project_id).isdisjoint({upload.sha256, weights_sha256(upload.files)})
            and _remove_if_unused(store, upload)
        )


def _traced_digests(store: Store, project: str) -> set[str]:
    """Those of the originals and the probes of the project's fingerprints.

    A trace finds these by digest, so they need not be the uploads that a job named: the files may
    have been sent again, or the fingerprint imported.
    """
    digests = set()
    issued = select(Fingerprint.original_sha256, Fingerprint.envelope).filter_by(project_id=project)
    issued = issued.where(Fingerprint.envelope.is_not(None)).execution_options(yield_per=20)
    with store.database.read() as session:
        for original, envelope in session.execute(issued):
            digests.add(original)
            if probes := read_unverified(envelope or b"").predicate["datasets"].get("probes"):
                digests.add(probes["sha256"])
    return digests


def _remove_if_unused(store: Store, upload: Upload) -> bool:
    ours = upload.project_id, upload.kind, upload.id
    try:
        return uploads.remove(store, *ours, force=False, only_if=_UPLOAD_MAY_GO)
    except NotFoundError:  # Another process came first.
        return False
