"""The `inspect` and `recheck` jobs, which look at a model and sign nothing."""

from typing import ClassVar, Literal

from pydantic import Field

from certmark_core.schemas.base import Notice, Probability, Schema, is_unset
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.inputs import InputMethod
from certmark_core.schemas.models import ModelInfo
from certmark_core.schemas.spec import Id, JobSpec, Referent


class Inspect(JobSpec):
    """Report how a model was read, its accuracy on some data, and what can be proved about it."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "dataset": "dataset"}

    kind: Literal["inspect"] = "inspect"
    model: Id
    dataset: Id | None = None
    limit: int = Field(
        10_000, ge=1, le=1_000_000, description="The most inputs to try, evenly spaced."
    )


class Support(Schema):
    """Whether a method can take the model. `obstacle` says why not."""

    kind: str
    method: str
    obstacle: str | None


class InspectionResult(Schema):
    model: ModelInfo
    dataset: DatasetInfo | None = None
    tried: int | None = None
    correct: int | None = None
    accuracy: Probability | None = None
    methods: tuple[Support, ...]
    input_method: InputMethod | None = Field(
        None, exclude_if=is_unset, description="The `method` of `certify_inputs` that suits it."
    )
    warnings: tuple[Notice, ...] = ()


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
