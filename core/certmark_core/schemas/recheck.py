"""The `recheck` job."""

from typing import ClassVar, Literal

from pydantic import Field

from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.spec import Id, JobSpec, Referent


class Recheck(JobSpec):
    """Read a certificate's model as this version does, and say if that puts it in doubt."""

    refers: ClassVar[dict[str, Referent]] = {
        "certificate": "certificate",
        "model": "model",
        "dataset": "dataset",
        "triggers": "dataset",
    }

    kind: Literal["recheck"] = "recheck"
    certificate: Id
    model: Id = Field(description="The one in the certificate's `settings`.")
    dataset: Id | None = Field(None, description="That of an input certificate.")
    triggers: Id | None = Field(None, description="Those of a watermark certificate.")


class RecheckResult(Schema):
    doubts: tuple[Notice, ...] = Field(description="With none, the certificate stands.")
