"""The `embed` job: its request and its result."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from certmark_core.schemas.base import Norm, Notice, Probability, Schema
from certmark_core.schemas.spec import Id, Referent
from certmark_core.schemas.training import (
    MAX_BATCH_SIZE,
    OptionalInputCost,
    SettingsUsed,
    TrainingSpec,
)
from certmark_core.schemas.watermark import NoiseFamily

RecipeName = Literal["plain", "noise", "adversarial", "interval"]

_RECIPES_OF_FIELD = {
    "noise_std": ("noise", "interval"),
    "interval_radius": ("interval",),
    "adversarial_radius": ("adversarial",),
}


class Embed(TrainingSpec):
    """Train a model to give its triggers their labels, even after its weights have moved."""

    refers: ClassVar[dict[str, Referent]] = TrainingSpec.refers | {"triggers": "dataset"}

    kind: Literal["embed"] = "embed"
    triggers: Id = Field(description="The trigger set.")
    recipe: RecipeName | None = Field(
        None, description="If left out, `interval` for a shallow model and `noise` for a deep one."
    )
    noise: NoiseFamily = Field("gaussian", description="The family of the weight noise.")
    norm: Norm = Field(2.0, description="The norm of `mollifier` noise.")
    noise_std: float | None = Field(
        None,
        ge=1e-12,
        le=1e6,
        description="The noise's standard deviation per weight. If left out, 0.3 for a shallow "
        "model, and for a deep one as much as it learns to stand.",
    )
    interval_radius: float | None = Field(
        None, ge=1e-12, le=1e6, description="The l∞ radius that `interval` trains for."
    )
    adversarial_radius: float | None = Field(
        None, ge=1e-12, le=1e6, description="The l2 length of `adversarial`'s step."
    )
    trigger_weight: float = Field(
        0.5, gt=0, le=1e3, description="The triggers' loss counts this much beside the task's."
    )
    trigger_batch_size: int | None = Field(
        None, ge=1, le=MAX_BATCH_SIZE, description="Triggers per step."
    )

    @model_validator(mode="after")
    def _suits_the_recipe(self) -> Self:
        given = [field for field in _RECIPES_OF_FIELD if getattr(self, field) is not None]
        for field in given:
            if self.recipe not in (None, *_RECIPES_OF_FIELD[field]):
                raise ValueError(f"the recipe `{self.recipe}` takes no `{field}`")
        if "adversarial_radius" in given and len(given) > 1:
            raise ValueError(f"no recipe takes both `{given[0]}` and `adversarial_radius`")
        return self


class RecipeUsed(Schema):
    """The recipe's settings, with every default filled in. Those that do not apply are null."""

    recipe: RecipeName
    noise: NoiseFamily | None
    noise_std: PositiveFloat | None
    interval_radius: PositiveFloat | None
    adversarial_radius: PositiveFloat | None
    trigger_batch_size: PositiveInt


class EmbedPoint(Schema):
    """Part of the way through. `loss` is the mean since the point before."""

    epoch: PositiveFloat
    loss: float
    trigger_accuracy: Probability


class EmbedResult(RecipeUsed, SettingsUsed):
    model: str | None = Field(None, description="The watermarked model's id.")
    accuracy_before: Probability
    accuracy_after: Probability
    accuracy_on: Literal["test_dataset", "dataset"]
    trigger_accuracy_before: Probability
    trigger_accuracy: Probability
    history: tuple[EmbedPoint, ...]
    input_cost: OptionalInputCost = None
    warnings: tuple[Notice, ...]
