"""The short form of each list's rows: enough to pick one out, and nothing that grows with data."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from certmark_core.schemas.base import Norm, Notice, Schema
from certmark_core.schemas.errors import Problem
from certmark_core.schemas.fingerprint import Decision
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.views import JobStatus, Revoked, UploadStatus, Waiting
from certmark_core.schemas.watermark import Labels


class UploadSummary(Schema):
    id: str
    name: str | None
    file: str = Field(description="The name of its first file.")
    sha256: str
    size: int = Field(description="Of all its files, in bytes.")
    status: UploadStatus
    error: Problem | None
    created_at: datetime
    waiting: Waiting
    format: str | None
    repairs: tuple[Notice, ...]
    warnings: tuple[Notice, ...]


class ModelSummary(UploadSummary):
    architecture: str | None
    dimension: int | None
    assumptions: tuple[Notice, ...]
    recipient: str | None = Field(description="Whose copy it is. For an owner's key only.")


class DatasetSummary(UploadSummary):
    count: int | None
    labels: Labels | None


class PropertySummary(UploadSummary):
    cases: int | None


class About(Schema):
    """What tells a job or a certificate from others of its kind."""

    names: dict[str, str] = Field(description="Of its uploads, by field.")
    chosen: dict[str, str] = Field(description="Its settings that are not the defaults, in short.")
    recipient: str | None = Field(description="Whose copy its model is. For an owner's key only.")
    labels: Labels | None = Field(None, description="Those of a certificate's triggers.")


class JobSummary(About):
    id: str
    kind: str
    model: str | None = Field(description="The id of the model in its settings.")
    status: JobStatus
    progress: float = Field(description="From 0 to 1.")
    stage: str | None
    error: Problem | None
    certificate: str | None
    created_at: datetime
    finished_at: datetime | None
    waiting: Waiting
    callback: Literal["pending", "delivered", "failed"] | None
    is_own: bool = Field(description="Whether this key submitted it.")
    finding: Literal[Verdict, Decision, "revoked"] | None = None
    outcome: str | None = Field(None, description="In words, unless it is in a certificate.")
    warnings: tuple[Notice, ...] = Field((), description="Those that go with `outcome`.")
    made: dict[str, str] = Field({}, description="The ids of the uploads that it made, by field.")
    files: tuple[str, ...] = Field((), description="The names of its outputs.")


class CertificateSummary(About):
    id: str
    job: str
    kind: str = Field(description="Its job's.")
    name: str | None = Field(description="The name that its model was uploaded under.")
    file: str = Field(description="The name of its model's first file.")
    method: str | None
    norm: Norm | None
    verdict: Verdict | None = Field(description="Null once it is revoked.")
    created_at: datetime
    revoked: Revoked | None
