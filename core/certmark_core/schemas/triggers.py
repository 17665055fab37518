"""The `make_triggers` job."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from certmark_core.schemas.base import Name, Notice, Schema
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE, MAX_TRIGGERS, Significance

Scheme = Literal["content", "noise", "unrelated", "pattern", "tokens"]

TRIGGERS_FILE = "triggers.npz"
INPUTS_FILE = "inputs.zip"


class MakeTriggers(JobSpec):
    """Make a trigger set, with labels that the service draws and commits to."""

    refers: ClassVar[dict[str, Referent]] = {"source": "dataset", "model": "model"}

    kind: Literal["make_triggers"] = "make_triggers"
    scheme: Scheme = Field("pattern", description="For a text model, `pattern` means `tokens`.")
    count: int | None = Field(
        None, ge=1, le=MAX_TRIGGERS, description="By default, enough for the number of classes."
    )
    source: Id | None = Field(
        None, description="The inputs to start from; for `unrelated`, images foreign to the task."
    )
    model: Id | None = Field(None, description="Gives the shape and the classes.")
    text: str = Field("TEST", pattern="^[ -~]*[!-~][ -~]*$", max_length=16)
    name: Name | None = Field(None, description="The name of the new data set.")
    significance: Significance = Field(
        DEFAULT_SIGNIFICANCE, description="What the set must be able to reach."
    )

    @model_validator(mode="after")
    def _has_a_shape(self) -> Self:
        if self.source is None and self.model is None:
            raise ValueError("give a `source` data set or a `model`, for the shape and classes")
        return self


class TriggersResult(Schema):
    dataset: str | None = None
    scheme: Scheme
    count: int
    classes: int
    threshold: int = Field(description="The matches that prove ownership.")
    warnings: tuple[Notice, ...] = ()
