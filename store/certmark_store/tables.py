"""The tables. Times are seconds since the epoch, by the database's clock."""

import secrets
import time
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.sql.functions import FunctionElement

Json = dict[str, Any]

# The status of what remains of a deleted job, if a certificate or a fingerprint refers to it.
DELETED = "deleted"


class Now(FunctionElement[float]):
    """The one clock that all processes share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _postgres_now(*_: object, **__: object) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


@compiles(Now, "sqlite")
def _sqlite_now(*_: object, **__: object) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can page by id alone."""
    return f"{prefix}_{time.time_ns():016x}{secrets.token_hex(6)}"


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        float: Double,
        Json: JSON(none_as_null=True),
        list[Json]: JSON(none_as_null=True),
    }


class Project(Base):
    __tablename__ = "projects"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    callback_secret: Mapped[str]
    served_at: Mapped[float] = mapped_column(default=0.0)


class Owned(Base):
    """A row that belongs to one project."""

    __abstract__ = True

    id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id"))
    created_at: Mapped[float] = mapped_column(default=Now())


class ApiKey(Owned):
    __tablename__ = "api_keys"

    name: Mapped[str]
    role: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    is_first: Mapped[bool] = mapped_column(default=False)
    revoked_at: Mapped[float | None]


class PublicKey(Base):
    """A key whose signature the service believes: one that it has signed with, or a peer's."""

    __tablename__ = "public_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    pem: Mapped[str]
    is_own: Mapped[bool]
    created_at: Mapped[float] = mapped_column(default=Now())
    revoked_at: Mapped[float | None]


_NAMED_DATASET = text("kind = 'dataset' AND status != 'rejected'")


class Upload(Owned):
    """A model, a data set or a property. Each of `files` is a file's record and its blob's `key`.

    `cache` lists more such files, with what reading it gave. They can be made again.
    """

    __tablename__ = "uploads"
    __table_args__ = (
        Index(None, "project_id", "kind", "id"),
        Index(None, "project_id", "sha256"),
        Index(
            None,
            "project_id",
            "name",
            unique=True,
            postgresql_where=_NAMED_DATASET,
            sqlite_where=_NAMED_DATASET,
        ),
    )

    kind: Mapped[str]
    name: Mapped[str | None]
    sha256: Mapped[str]
    files: Mapped[list[Json]]
    options: Mapped[Json]
    status: Mapped[str]
    error: Mapped[Json | None]
    info: Mapped[Json | None]
    seal: Mapped[Json | None]
    is_damaged: Mapped[bool | None]
    cache: Mapped[Json | None]
    submitted_by: Mapped[str | None]


class Job(Owned):
    """A user's job, or the service's own that `reads` an upload.

    Between `running` and `succeeded`, a job with a statement is `signing`: its `ending` waits
    for the API. `step` is what each shard of the current round adds to `progress`, and `seconds`
    is the time that workers have spent on it. `sampler` is set once a worker has lacked that one.
    """

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("project_id", "idempotency_key"),
        Index(None, "project_id", "id"),
        Index(None, "project_id", "kind", "id"),
        Index(None, "project_id", "status", "id"),
        Index(None, "status", "kind"),
    )

    kind: Mapped[str]
    spec: Mapped[Json]
    reads: Mapped[str | None]
    idempotency_key: Mapped[str | None]
    seed: Mapped[str]
    device: Mapped[str | None]
    sampler: Mapped[int | None]
    submitted_by: Mapped[str | None]
    status: Mapped[str]
    seconds: Mapped[float] = mapped_column(default=0.0)
    progress: Mapped[float] = mapped_column(default=0.0)
    step: Mapped[float] = mapped_column(default=0.0)
    stage: Mapped[str | None]
    state: Mapped[Json | None] = mapped_column(deferred=True)
    ending: Mapped[Json | None] = mapped_column(deferred=True)
    error: Mapped[Json | None]
    result: Mapped[Json | None]
    outputs: Mapped[list[Json]] = mapped_column(default=list)
    certificate_id: Mapped[str | None]
    served_at: Mapped[float] = mapped_column(default=0.0)
    finished_at: Mapped[float | None]
    callback_url: Mapped[str | None]
    callback: Mapped[str | None]
    callback_attempts: Mapped[int] = mapped_column(default=0)
    callback_due: Mapped[float | None] = mapped_column(index=True)


class JobInput(Base):
    __tablename__ = "job_inputs"

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), primary_key=True)
    upload_id: Mapped[str] = mapped_column(
        ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True, index=True
    )


class QuestionSeed(Base):
    """The seed of every job that asks one question, and the device that the first asked for.

    It outlasts the uploads and the jobs.
    """

    __tablename__ = "seeds"

    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    question: Mapped[str] = mapped_column(primary_key=True)
    seed: Mapped[str]
    device: Mapped[str | None]


class Shard(Base):
    """One call of `advance` or `run`. Only a live job's current round is kept.

    `strikes` counts the attempts whose worker neither answered nor gave the shard back.
    """

    __tablename__ = "shards"
    # A deleted shard's id must never come back, or a late worker could answer for the new one.
    __table_args__ = ({"sqlite_autoincrement": True},)

    id: Mapped[int] = mapped_column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    is_advance: Mapped[bool]
    payload: Mapped[Json | None]
    answer: Mapped[Json | None]
    attempt: Mapped[int] = mapped_column(default=0)
    strikes: Mapped[int] = mapped_column(default=0)
    leased_until: Mapped[float] = mapped_column(default=0.0)


class LiveWorker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    device: Mapped[str]
    sampler: Mapped[int | None]
    alive_until: Mapped[float]


class Tally(Base):
    """A total that only grows, for the metrics."""

    __tablename__ = "tallies"

    name: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    total: Mapped[float]


class Certificate(Owned):
    """`envelope` is the signed bytes, kept exactly. `revoked` is the reason, if it was.

    `labels_key_id` is the key that committed its triggers' labels or its imported fingerprint.
    """

    __tablename__ = "certificates"
    __table_args__ = (
        Index(None, "project_id", "id"),
        Index(None, "project_id", "verdict", "id"),
    )

    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), unique=True)
    verdict: Mapped[str | None]
    envelope: Mapped[bytes]
    key_id: Mapped[str] = mapped_column(ForeignKey("public_keys.id"))
    labels_key_id: Mapped[str | None]
    revoked: Mapped[str | None] = mapped_column(index=True)
    revoked_at: Mapped[float | None]


class Fingerprint(Owned):
    """Never deleted, so that no serial number comes free. It is issued once it has an `envelope`.

    One that came from a file has no job, and `imported_from` is the key that signed it.
    `landmark` is the digest of one tensor of its copy, by which that copy is recognised.
    """

    __tablename__ = "fingerprints"
    __table_args__ = (
        UniqueConstraint("project_id", "serial"),
        UniqueConstraint("project_id", "digest"),
        Index(None, "project_id", "id"),
        Index(None, "project_id", "original_sha256"),
        Index(None, "project_id", "landmark"),
    )

    serial: Mapped[int]
    recipient: Mapped[str]
    original_sha256: Mapped[str]
    secret: Mapped[str]
    salt: Mapped[str]
    digest: Mapped[str]
    job_id: Mapped[str | None] = mapped_column(ForeignKey("jobs.id"), unique=True)
    imported_from: Mapped[str | None]
    envelope: Mapped[bytes | None]
    landmark: Mapped[str | None]


class CertificateSubject(Base):
    __tablename__ = "certificate_subjects"

    sha256: Mapped[str] = mapped_column(primary_key=True)
    certificate_id: Mapped[str] = mapped_column(ForeignKey("certificates.id"), primary_key=True)


class DeletedJobs(Base):
    """How many jobs were deleted, by how they had ended. `code` is their error's, or empty."""

    __tablename__ = "deleted_jobs"

    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    kind: Mapped[str] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(primary_key=True)
    code: Mapped[str] = mapped_column(primary_key=True)
    total: Mapped[int] = mapped_column(BigInteger)


class UsedAsTriggers(Base):
    """A data set that some job has named as its `triggers`. This outlasts the job."""

    __tablename__ = "used_as_triggers"

    upload_id: Mapped[str] = mapped_column(
        ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True
    )


class StoredSize(Base):
    """The bytes of an upload's files and cache, or of a job's outputs if it has any.

    `kind` is the upload's, or `outputs`.
    """

    __tablename__ = "stored_sizes"
    __table_args__ = (Index(None, "project_id", "kind", "size"),)

    owner_id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id"))
    kind: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)


class Quota(Base):
    """A project's own limit on stored bytes, in place of the default. None is no limit."""

    __tablename__ = "quotas"

    project_id: Mapped[str] = mapped_column(ForeignKey("projects.id"), primary_key=True)
    size: Mapped[int | None] = mapped_column(BigInteger)
