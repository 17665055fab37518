"""What the jobs that train a model have in common."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from certmark_core.schemas.base import Name, Schema, Seed, is_unset
from certmark_core.schemas.models import Activation, ModelOptions
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.typed_lists import split_numbers, split_range, split_shape

MAX_EPOCHS = 10_000
MAX_BATCH_SIZE = 4_096
MAX_STEPS = 10_000_000

OptimizerName = Literal["adam", "adamw", "sgd"]


class TrainingSettings(JobSpec):
    """Each job derives what is left out from its model and data, and reports what it used."""

    epochs: float | None = Field(
        None, gt=0, le=MAX_EPOCHS, description="Passes over the data; a fraction is allowed."
    )
    batch_size: int | None = Field(None, ge=2, le=MAX_BATCH_SIZE, description="Inputs per step.")
    optimizer: OptimizerName = Field("adam", description="`sgd` has momentum 0.9.")
    learning_rate: float | None = Field(None, gt=0, le=1e6, description="Its highest value.")
    seed: Seed | None = Field(None, description="Repeats a training; drawn afresh if left out.")
    freeze_buffers: bool = Field(False, description="Keep BatchNorm's running statistics fixed.")
    test_dataset: Id | None = Field(None, description="Where accuracy is measured.")


class TrainingSpec(TrainingSettings):
    """A job that trains an uploaded `model`, or an `architecture` from random weights."""

    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "dataset": "dataset",
        "test_dataset": "dataset",
    }

    model: Id | None = Field(None, description="The model to start from.")
    architecture: Name | None = Field(None, description="In place of `model`: such as `cnn`.")
    dataset: Id = Field(description="The training data.")
    new_head: bool = Field(
        False, description="Give `model` a new last layer for the data's classes."
    )
    activation: Activation | None = Field(None, description="For a new `mlp` or `cnn`.")
    input_shape: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None, min_length=1, max_length=5, description="Of a new model; the data's if left out."
    )
    mean: Annotated[tuple[float, ...] | None, BeforeValidator(split_numbers)] = Field(
        None, min_length=1, max_length=10_000, description="A new model subtracts it from inputs."
    )
    std: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(split_numbers)] = Field(
        None, min_length=1, max_length=10_000, description="A new model divides inputs by it."
    )

    input_range: Annotated[
        tuple[float, ...] | Literal["none"] | None, BeforeValidator(split_range)
    ] = Field(None, description="Of a new model's inputs; `0,1` if left out.")

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if (self.model is None) == (self.architecture is None):
            raise ValueError("give `model` or `architecture`, and not both")
        if self.model is None and self.new_head:
            raise ValueError("`new_head` is for a `model`; an `architecture` is new throughout")
        if self.model is not None and (
            self.activation or self.input_shape or self.mean or self.std or self.input_range
        ):
            raise ValueError(
                "`activation`, `input_shape`, `mean`, `std` and `input_range` go with "
                "`architecture`; a `model` keeps those of its upload"
            )
        return self

    @property
    def new_model_options(self) -> ModelOptions:
        fields = {"architecture", "activation", "input_shape", "mean", "std", "input_range"}
        return ModelOptions(**self.model_dump(include=fields, exclude_none=True))


class SettingsUsed(Schema):
    """The training settings, with every default filled in."""

    steps: PositiveInt
    epochs: PositiveFloat
    batch_size: PositiveInt
    optimizer: OptimizerName
    learning_rate: PositiveFloat
    seed: Seed


class InputCost(Schema):
    """How many `inputs` one pass of bounds proves, before and after marking. It is no certificate.

    The ball is in l∞, with no input range. With the `unit` `std` it is in each feature's own.
    """

    epsilon: PositiveFloat
    unit: Literal["std"] | None
    inputs: PositiveInt
    certified_before: PositiveInt
    certified_after: NonNegativeInt

    @property
    def sentence(self) -> str:
        return (
            f"Against changes of {self.epsilon:g}{' standard deviations' if self.unit else ''} in "
            f"l∞, bounds proved {self.certified_before} of {self.inputs} inputs before, and prove "
            f"{self.certified_after} now."
        )


OptionalInputCost = Annotated[InputCost | None, Field(exclude_if=is_unset)]
