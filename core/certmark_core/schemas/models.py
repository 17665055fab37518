"""How to read a model's files, and what was read."""

from typing import Annotated, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from certmark_core.schemas.base import Name, Notice, Schema, is_unset
from certmark_core.schemas.typed_lists import split_names, split_numbers, split_range, split_shape

Activation = Literal["relu", "sigmoid", "tanh"]
Output = Literal["logit", "probability"]
Library = Literal["transformers", "timm"]
Part = Literal["names", "range", "normalisation"]

# The `architecture` of tensors that are read with no graph.
NO_GRAPH: Final = "none"

# The warnings of a model whose outputs are not classes. Only a property can be asked of those.
NO_CLASSES = ("output_needed", "not_a_classifier")

MAX_FEATURE_NAMES = 1000


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _distinct(names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if names and len(set(names)) < len(names):
        raise ValueError("two features have the same name")
    return names


class ModelOptions(Schema):
    """The part of a model's identity that its files do not hold. Lists may be typed as text."""

    architecture: Annotated[Name | None, BeforeValidator(lower_case)] = Field(
        None, description="What bare weights belong to, such as `cnn`, or `none` for tensors alone."
    )
    activation: Annotated[Activation | None, BeforeValidator(lower_case)] = Field(
        None, description="For `mlp` and `cnn`; `relu` if left out."
    )
    input_shape: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None, min_length=1, max_length=5, description="One input, without the batch: `3,32,32`."
    )
    mean: Annotated[tuple[float, ...] | None, BeforeValidator(split_numbers)] = Field(
        None,
        min_length=1,
        description="Subtracted from inputs: one, or one per channel or feature.",
    )
    std: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(split_numbers)] = Field(
        None, min_length=1, description="Divides the input after `mean` is subtracted."
    )
    input_range: Annotated[tuple[float, ...] | Literal["none"], BeforeValidator(split_range)] = (
        Field(
            (0.0, 1.0),
            description="`low,high` before normalisation, one such pair per feature, or `none`.",
        )
    )
    checkpoint_key: Name | None = Field(
        None,
        description="Which weights to read from a file that holds several: `state_dict_ema`.",
    )
    output: Annotated[Output | None, BeforeValidator(lower_case)] = Field(
        None,
        exclude_if=is_unset,
        description="What a single output is, where the graph does not tell: cut at 0, or at ½.",
    )
    feature_names: Annotated[
        tuple[Name, ...] | None, BeforeValidator(split_names), AfterValidator(_distinct)
    ] = Field(
        None,
        min_length=1,
        max_length=MAX_FEATURE_NAMES,
        exclude_if=is_unset,
        description="In the order that the model takes them. A table's columns are found by these.",
    )


class FeatureSource(Schema):
    """Where a command or a policy takes options from, so that nobody types them."""

    features: str | None = Field(
        None, description="A data set, or a feature file: a table with a row for each feature."
    )
    take: Annotated[tuple[Part, ...] | None, BeforeValidator(split_names)] = Field(
        None,
        min_length=1,
        description="What `features` gives. By default, a data set's names or a whole file.",
    )

    @model_validator(mode="after")
    def _takes_from_somewhere(self) -> Self:
        if self.take and not self.features:
            raise ValueError("`take` goes with `features`")
        return self


class ModelInfo(Schema):
    """What reading a model found. `weights` and `buffers` give shapes by the file's own names.

    `tied` takes each further name of a shared tensor to the one under which it is held.
    `assumptions` holds what the files could not tell and the options did not say.
    `fixes_input_shape` is true if the file takes no other shape.
    `external_data` takes each path at which an ONNX graph keeps weights, as the graph spells it,
    to the name of the uploaded file that was read for it.
    `class_names` are the model's own, in the order of its outputs, if its files give any.
    `library` built the network of a Hugging Face folder. A model that `takes_text` has the most
    tokens of a text as its `input_shape`.
    `plainest_key` stands for every `checkpoint_key` that chooses the same bare weights, and is
    empty if they need none.
    """

    format: str
    architecture: str | None
    activation: Activation | None
    input_shape: tuple[int, ...]
    classes: int
    dimension: int
    weights: dict[str, tuple[int, ...]]
    buffers: dict[str, tuple[int, ...]]
    tied: dict[str, str] = Field(default_factory=dict)
    repairs: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()
    assumptions: tuple[Notice, ...] = ()
    fixes_input_shape: bool = False
    external_data: dict[str, str] | None = Field(None, exclude_if=is_unset)
    class_names: tuple[str, ...] | None = Field(None, exclude_if=is_unset)
    library: Library | None = Field(None, exclude_if=is_unset)
    takes_text: Literal[True] | None = Field(None, exclude_if=is_unset)
    plainest_key: str | None = Field(None, exclude_if=is_unset)


class TensorsInfo(Schema):
    """What a model with no graph holds. `weights` are its floating-point tensors."""

    format: str
    architecture: Literal["none"] = NO_GRAPH
    dimension: int
    weights: dict[str, tuple[int, ...]]
    buffers: dict[str, tuple[int, ...]]
    external_data: dict[str, str] | None = Field(None, exclude_if=is_unset)
