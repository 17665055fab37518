"""The `train_robust` job: its request and its result."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from certmark_core.schemas.base import Norm, Notice, Probability, Schema, is_unset
from certmark_core.schemas.inputs import OR_FRACTION
from certmark_core.schemas.training import MAX_BATCH_SIZE, SettingsUsed, TrainingSpec

RobustRecipeName = Literal[
    "plain",
    "at",
    "kw",
    "ibp",
    "crown_ibp",
    "c-per",
    "i-per",
    "c-per+at",
    "i-per+at",
    "gaussian",
    "mmr",
    "mmr+at",
]
TrainedBounds = Literal["ibp", "crown_ibp", "fastlin", "crown", "ibp_linear"]

_WORST_CASE = ("kw", "ibp", "crown_ibp")
MMR = ("mmr", "mmr+at")
_PENALISED = ("c-per", "i-per", "c-per+at", "i-per+at", *MMR)

RECIPES_OF_FIELD = {
    "ramp": ("at", *_WORST_CASE, *_PENALISED),
    "attack_steps": ("at", "c-per+at", "i-per+at", "mmr+at"),
    "bounds": ("c-per", "c-per+at"),
    "subsample": (*_WORST_CASE, *_PENALISED),
    "clean_share": _WORST_CASE,
    "envelope_weight": _PENALISED,
    "planes": _PENALISED,
    "overshoot": _PENALISED,
    "noise_std": ("gaussian",),
    "consistency": ("gaussian",),
}


class TrainRobust(TrainingSpec):
    """Train a model to keep its answers under every small change to its inputs."""

    kind: Literal["train_robust"] = "train_robust"
    recipe: RobustRecipeName = Field("c-per", description="The loss to minimise.")
    norm: Norm = Field(math.inf, description="The norm in which inputs move: 1 or more, or `inf`.")
    epsilon: Annotated[float, OR_FRACTION] = Field(
        0.1, ge=1e-12, le=1e6, description="The radius to train for, before normalisation."
    )
    ramp: float | None = Field(
        None, ge=0, le=1, description="The share of the steps over which the radius grows."
    )
    attack_steps: int | None = Field(
        None, ge=1, le=100, description="Steps of PGD, for `at` and the `+at` recipes."
    )
    bounds: Literal["fastlin", "crown"] | None = Field(
        None, description="The planes of `c-per` and `c-per+at`."
    )
    subsample: int | None = Field(
        None, ge=1, le=MAX_BATCH_SIZE, description="How many inputs of each batch are bounded."
    )
    clean_share: float | None = Field(
        None, ge=0, lt=1, description="The clean loss's last share in `kw`, `ibp` and `crown_ibp`."
    )
    envelope_weight: float | None = Field(
        None, gt=0, le=1e3, description="How much PER's or MMR's penalty counts beside the task."
    )
    overshoot: float | None = Field(
        None, ge=1, le=10, description="PER and MMR train for this many times `epsilon`."
    )
    planes: int | None = Field(
        None, ge=1, le=1000, description="How many of the nearest classes PER or MMR penalises."
    )
    noise_std: Annotated[float | None, OR_FRACTION] = Field(
        None,
        ge=1e-12,
        le=1e6,
        exclude_if=is_unset,
        description="For `gaussian`: the standard deviation of the noise on each input value.",
    )
    consistency: float | None = Field(
        None,
        ge=0,
        le=1e3,
        exclude_if=is_unset,
        description="For `gaussian`: how much it counts that two noisy copies get one answer.",
    )

    @field_validator("epsilon", mode="before")
    @classmethod
    def _is_one_number(cls, value: object) -> object:
        if isinstance(value, list | tuple) or (isinstance(value, str) and "," in value):
            raise ValueError(
                "training takes one number, with a decimal point; only `certify_inputs` takes one "
                "for each feature"
            )
        return value

    @model_validator(mode="after")
    def _suits_the_recipe(self) -> Self:
        for field, recipes in RECIPES_OF_FIELD.items():
            if getattr(self, field) is not None and self.recipe not in recipes:
                raise ValueError(
                    f"the recipe `{self.recipe}` takes no `{field}`; these do: {', '.join(recipes)}"
                )
        return self


class RobustRecipeUsed(Schema):
    """The recipe's settings, with every default filled in. Those that do not apply are null."""

    recipe: RobustRecipeName
    norm: Norm
    epsilon: PositiveFloat
    ramp: Probability | None = None
    attack_steps: PositiveInt | None = None
    bounds: TrainedBounds | None = None
    subsample: PositiveInt | None = None
    clean_share: Probability | None = None
    envelope_weight: PositiveFloat | None = None
    overshoot: PositiveFloat | None = None
    planes: PositiveInt | None = None
    noise_std: PositiveFloat | None = Field(None, exclude_if=is_unset)
    consistency: NonNegativeFloat | None = Field(None, exclude_if=is_unset)


class RobustPoint(Schema):
    """The model before training, or part of the way through. No figure here is a certificate."""

    epoch: NonNegativeFloat
    epsilon: NonNegativeFloat = Field(description="The radius that the ramp has reached.")
    loss: float | None = Field(description="The steps' mean since the point before, if any.")
    probe_loss: float | None = Field(
        description="The recipe's loss on the probe, at the full radius. Null if it overflows."
    )
    accuracy: Probability
    noisy_accuracy: Probability | None = Field(
        None, exclude_if=is_unset, description="For `gaussian`: on noisy copies of the probe."
    )
    attacked_accuracy: Probability | None = Field(
        description="On the probe, at the full radius. Null for `gaussian`."
    )
    certified_accuracy: Probability | None = Field(
        description="On the probe, at the full radius. Null for a recipe without bounds."
    )


class TrainRobustResult(RobustRecipeUsed, SettingsUsed):
    model: str | None = Field(None, description="The trained model's id.")
    accuracy_on: Literal["test_dataset", "dataset"]
    probe_size: PositiveInt = Field(description="The probe is this many rows of `accuracy_on`.")
    history: tuple[RobustPoint, ...]
    warnings: tuple[Notice, ...]
