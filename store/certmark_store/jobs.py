"""A job's start and its end. Every change to a job is made with its row locked."""

from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError, Problem
from certmark_core.schemas.files import joint_sha256
from certmark_core.schemas.fingerprint import Fingerprint
from certmark_core.schemas.folders import weights_sha256
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import Draft
from certmark_core.schemas.views import UploadKind
from certmark_store import fingerprints, made_models, seeds, sizes
from certmark_store.api_keys import Caller
from certmark_store.blobs import StoredFile
from certmark_store.errors import ConflictError, QueueFullError
from certmark_store.lookup import find_upload, standing_certificate
from certmark_store.tables import (
    DeletedJobs,
    Job,
    JobInput,
    Json,
    Now,
    Project,
    Shard,
    Upload,
    UsedAsTriggers,
    new_id,
)

LIVE = ("queued", "running", "signing")


class NewUpload(Schema):
    """A model or data set whose files are stored. A job's product has its `reading` already."""

    id: str
    kind: UploadKind
    name: str | None
    files: tuple[StoredFile, ...]
    options: Json
    reading: Json | None = None
    cache: Json | None = None


class Ending(Schema):
    """All that a job leaves. Nothing of it shows until `succeed` records it."""

    result: Json
    draft: Draft | None = None
    products: Mapping[str, NewUpload] = {}
    outputs: Sequence[StoredFile] = ()

    def blob_keys(self) -> set[str]:
        keys = {file.key for file in self.outputs}
        for product in self.products.values():
            keys |= {file.key for file in product.files}
            keys |= {file["key"] for file in (product.cache or {}).get("files", ())}
        return keys

    def with_warning(self, notice: Notice) -> "Ending":
        """With `notice` first, wherever its result or its statement lists warnings."""

        def warned(fields: Json) -> Json:
            if "warnings" not in fields:
                return fields
            return fields | {"warnings": [notice.model_dump(), *fields["warnings"]]}

        draft = self.draft and self.draft.model_copy(update={"claims": warned(self.draft.claims)})
        return self.model_copy(update={"result": warned(self.result), "draft": draft})


def rejection(upload: Upload, field: str) -> InputError:
    detail = (upload.error or {})["detail"]
    return InputError("rejected_upload", f"The upload given as `{field}` was rejected.", detail)


def enqueue(
    session: Session,
    project: str,
    spec: JobSpec,
    seed_secret: bytes | None = None,
    /,
    **columns: str | None,
) -> Job:
    seed, device = seeds.for_job(session, project, spec, seed_secret)
    job = Job(
        id=new_id("job"),
        project_id=project,
        kind=spec.kind,
        spec=spec.model_dump(mode="json"),
        seed=seed,
        device=device,
        status="queued",
        **columns,
    )
    session.add(job)
    session.flush()
    session.add(Shard(job_id=job.id, is_advance=True))
    return job


def submit(
    session: Session,
    caller: Caller,
    spec: JobSpec,
    idempotency_key: str | None,
    most_live: int,
    seed_secret: bytes | None = None,
    admit: Callable[[Job], None] = lambda _: None,
) -> Job:
    """Queue a user's job, or return the one that the same key and request made before.

    `admit` sees a new job, and never an earlier one. It refuses the job by raising.
    """
    project = caller.project
    if earlier := _earlier(session, project, spec, idempotency_key):
        return earlier
    uploads = set()
    # In order of id, so that two submissions cannot each hold a lock that the other needs.
    for field, (referent, row_id) in sorted(spec.references().items(), key=lambda r: r[1][1]):
        if referent == "certificate":
            standing_certificate(session, project, row_id)
        elif referent == "fingerprint":
            fingerprints.find_usable(session, project, row_id)
        elif (upload := find_upload(session, project, referent, row_id, lock=True)).error:
            raise rejection(upload, field)
        else:
            uploads.add(upload.id)
    # From here on the project's submissions take turns. This lock comes after the uploads' own.
    lock_project(session, project)
    if earlier := _earlier(session, project, spec, idempotency_key):
        return earlier
    _require_room(session, project, most_live)
    job = enqueue(
        session,
        project,
        spec,
        seed_secret,
        idempotency_key=idempotency_key,
        submitted_by=caller.key,
        callback_url=spec.callback_url,
        callback=spec.callback_url and "pending",
    )
    session.add_all(JobInput(job_id=job.id, upload_id=upload_id) for upload_id in uploads)
    if triggers := job.spec.get("triggers"):
        session.merge(UsedAsTriggers(upload_id=triggers))
    if isinstance(spec, Fingerprint):
        fingerprints.draw(session, job, weights_sha256(session.get_one(Upload, spec.model).files))
    session.refresh(job)
    admit(job)
    return job


def lock_project(session: Session, project: str) -> None:
    session.get_one(Project, project, with_for_update={"key_share": True})


def _require_room(session: Session, project: str, most_live: int) -> None:
    live = Job.project_id == project, Job.status.in_(LIVE), Job.reads.is_(None)
    if session.scalars(select(func.count()).where(*live)).one() >= most_live:
        raise QueueFullError(
            "too_many_jobs",
            f"This project has reached its limit of {most_live:,} unfinished jobs.",
            "Wait for some to end, cancel some, or raise CERTMARK_MAX_QUEUED_JOBS.",
        )


def _earlier(session: Session, project: str, spec: JobSpec, key: str | None) -> Job | None:
    if key is None:
        return None
    job = session.scalar(select(Job).where(Job.project_id == project, Job.idempotency_key == key))
    request = spec.model_dump(mode="json"), spec.callback_url
    if job and ((job.spec, job.callback_url) != request or spec.device not in (None, job.device)):
        raise ConflictError(
            "idempotency_key_reused",
            f"This Idempotency-Key was used for {job.id}, whose request was different.",
            "Send a new key with each new request.",
        )
    return job


def insert_upload(session: Session, project: str, new: NewUpload) -> Upload:
    upload = Upload(
        id=new.id,
        project_id=project,
        kind=new.kind,
        name=new.name,
        sha256=joint_sha256([file.sha256 for file in new.files]),
        files=[file.model_dump() for file in new.files],
        options=new.options,
        cache=new.cache,
        status="pending" if new.reading is None else "ready",
        **new.reading or {},
    )
    try:
        with session.begin_nested():
            session.add(upload)
    except IntegrityError as error:
        raise ConflictError(
            "name_taken",
            f"This project already has a data set named {new.name!r}.",
            "Choose another name, or delete that data set first.",
        ) from error
    sizes.record(session, upload)
    return upload


def _end(session: Session, job: Job, status: str) -> None:
    job.status, job.stage, job.state, job.ending = status, None, None, None
    job.finished_at = session.scalar(select(Now()))
    if job.callback_url is not None:
        job.callback_due = job.finished_at
    session.execute(delete(Shard).where(Shard.job_id == job.id))


def succeed(session: Session, job: Job, ending: Ending) -> bool:
    """Record the ending. Returns False, having failed the job, if a product's name is taken."""
    try:
        with session.begin_nested():
            for product in ending.products.values():
                made = insert_upload(session, job.project_id, product)
                if made.kind == "model" and made.name is None:
                    made.name = made_models.new_name(session, job, product.files)
    except ConflictError as error:
        fail(session, job, error.problem)
        return False
    if job.reads is None:
        job.result = ending.result | {field: new.id for field, new in ending.products.items()}
    elif upload := session.get(Upload, job.reads):
        upload.status = "ready"
        upload.info, upload.seal = ending.result["info"], ending.result["seal"]
        made_models.warn(session, upload)
        if upload.seal is not None or upload.kind == "model" or upload.info.get("feature_names"):
            # This waits for any submission that holds the upload, so that its job is seen below.
            session.flush()
            seeds.after_reading(session, upload)
    job.outputs, job.progress = [file.model_dump() for file in ending.outputs], 1.0
    sizes.record(session, job)
    _end(session, job, "succeeded")
    return True


def fail(session: Session, job: Job, problem: Problem) -> None:
    # It may quote a file. Postgres stores a NUL or a surrogate in JSON, but then cannot query it.
    detail = problem.detail.replace("\0", "?").encode(errors="replace").decode()
    upload = None if job.reads is None else session.get(Upload, job.reads)
    if upload and (other := made_models.other_reading(session, upload)):
        detail = f"{other.message} As it was sent, it cannot be read: {detail}"
    job.error = problem.model_dump() | {"detail": detail}
    if upload:
        upload.status, upload.error = "rejected", job.error
    _end(session, job, "failed")


def cancel(session: Session, job: Job) -> None:
    """Stop a live job. A worker that is in one of its shards finds nowhere to put the answer."""
    if job.status in LIVE:
        _end(session, job, "cancelled")


def count_succeeded(session: Session, project: str, kind: str) -> int:
    """Deleted ones too. It is one query, so a job that is deleted meanwhile counts exactly once."""
    alike = {"project_id": project, "kind": kind, "status": "succeeded"}
    kept = select(func.count(Job.id)).filter_by(**alike)
    return sum(session.scalars(kept.union_all(select(DeletedJobs.total).filter_by(**alike))))
