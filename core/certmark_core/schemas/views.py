"""What the HTTP API answers with."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field

from certmark_core.schemas import spec
from certmark_core.schemas.base import Name, Notice, Schema, is_unset
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import Problem
from certmark_core.schemas.files import FileRecord
from certmark_core.schemas.models import Activation, ModelOptions
from certmark_core.schemas.properties import PropertyOptions
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import Statement
from certmark_core.schemas.watermark import Labels

T = TypeVar("T")

UploadKind = spec.UploadKind
UploadStatus = Literal["pending", "ready", "rejected"]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Role = Literal["owner", "pipeline"]

# Where each kind of upload is in the API.
COLLECTIONS = {"model": "models", "dataset": "datasets", "property": "properties"}

UNSETTLED = ("pending", "queued", "running")

Waiting = Annotated[str | None, Field(description="Why nothing is happening, if nothing is.")]


class UploadView(Schema):
    """The fields that describe what was read stay null until the upload is `ready`."""

    id: str
    name: str | None
    sha256: str
    files: tuple[FileRecord, ...]
    status: UploadStatus
    error: Problem | None
    created_at: datetime
    waiting: Waiting = None
    damaged: bool = Field(False, description="The service has lost a file. Send it again.")
    format: str | None = None
    classes: int | None = None
    repairs: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()


class ModelView(UploadView):
    options: ModelOptions
    architecture: str | None = None
    activation: Activation | None = None
    input_shape: tuple[int, ...] | None = None
    dimension: int | None = None
    weights: dict[str, tuple[int, ...]] | None = None
    buffers: dict[str, tuple[int, ...]] | None = None
    tied: dict[str, str] | None = None
    class_names: tuple[str, ...] | None = Field(None, exclude_if=is_unset)
    assumptions: tuple[Notice, ...] = ()


class DatasetView(UploadView):
    options: DatasetOptions
    count: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    labels: Labels | None = None


class PropertyView(UploadView):
    options: PropertyOptions
    inputs: int | None = None
    outputs: int | None = None
    boxes: int | None = None
    cases: int | None = None


class JobView(Schema, Generic[T]):
    id: str
    kind: str
    settings: dict[str, Any]
    status: JobStatus
    progress: float = Field(description="From 0 to 1.")
    stage: str | None
    error: Problem | None
    result: T | None
    certificate: str | None
    outputs: tuple[FileRecord, ...]
    created_at: datetime
    finished_at: datetime | None
    waiting: Waiting = None
    callback: Literal["pending", "delivered", "failed"] | None = None


class Revocation(Schema):
    reason: Name


class Revoked(Revocation):
    at: datetime


class CertificateView(Statement):
    """The statement as it was signed, beside the service's record of it."""

    id: str
    job: str
    verdict: Verdict | None = Field(description="Null once it is revoked.")
    created_at: datetime
    revoked: Revoked | None = None


class CallerView(Schema):
    project: str = Field(description="Its name.")
    role: Role


class CallbackSecret(Schema):
    secret: str = Field(description="What a Standard Webhooks library verifies callbacks with.")


class Readiness(Schema):
    status: Literal["ok"] = "ok"
    workers: int = Field(description="How many are alive. Jobs are accepted even with none.")


class SigningKeyView(Schema):
    id: str
    pem: str


class SigningKeys(Schema):
    keys: tuple[SigningKeyView, ...]


class Page(Schema, Generic[T]):
    """Newest first. Pass `next` as `cursor` for the following page."""

    items: tuple[T, ...]
    next: str | None
