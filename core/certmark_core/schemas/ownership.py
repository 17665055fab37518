"""The `verify_ownership` job."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictInt,
    model_validator,
)

from certmark_core.schemas.base import Name, Norm, Notice, Schema, Seed, is_unset
from certmark_core.schemas.endpoints import EndpointUrl, OptionalQueried
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.statement import OptionalBasis
from certmark_core.schemas.typed_lists import split_numbers, split_shape
from certmark_core.schemas.watermark import (
    DEFAULT_SIGNIFICANCE,
    MAX_TRIGGERS,
    Labels,
    NoiseFamily,
    Significance,
)

EVIDENCE_FILE = "evidence.zip"


class Prediction(Schema):
    id: StrictInt | Name = Field(description="The trigger's row from 0, or its file's name.")
    label: StrictInt | Name | None = Field(description="A class's number or name; null for none.")


class VerifyOwnership(JobSpec):
    """Test whether a suspect carries a watermark."""

    refers: ClassVar[dict[str, Referent]] = {
        "triggers": "dataset",
        "model": "model",
        "certificate": "certificate",
    }

    kind: Literal["verify_ownership"] = "verify_ownership"
    triggers: Id
    model: Id | None = Field(None, description="The suspect.")
    predictions: tuple[Prediction, ...] | None = Field(
        None, max_length=2 * MAX_TRIGGERS, description="The suspect's answer to every trigger."
    )
    certificate: Id | None = Field(None, description="Gives the noise of the smoothed test.")
    significance: Significance = DEFAULT_SIGNIFICANCE
    any_class_order: bool | None = Field(
        None,
        exclude_if=is_unset,
        description="Match the suspect's classes to ours. More matches are then needed.",
    )
    endpoint: EndpointUrl = None
    input_shape: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None, min_length=1, max_length=5, exclude_if=is_unset, description="What `endpoint` takes."
    )
    mean: Annotated[tuple[float, ...] | None, BeforeValidator(split_numbers)] = Field(
        None, min_length=1, exclude_if=is_unset, description="Subtracted from what it is sent."
    )
    std: Annotated[tuple[PositiveFloat, ...] | None, BeforeValidator(split_numbers)] = Field(
        None, min_length=1, exclude_if=is_unset, description="Divides what it is sent."
    )

    @model_validator(mode="after")
    def _has_one_suspect(self) -> Self:
        if [self.model, self.predictions, self.endpoint].count(None) != 2:
            raise ValueError("give the suspect in one way: `model`, `endpoint` or `predictions`")
        if self.endpoint is None and (self.input_shape or self.mean or self.std):
            raise ValueError(
                "`input_shape`, `mean` and `std` go with an `endpoint`; a `model` keeps those of "
                "its upload"
            )
        return self


class SmoothedTest(Schema):
    """`histogram[j]` draws of noise on the suspect's weights gave exactly j matches."""

    noise: NoiseFamily
    norm: Norm
    noise_std: float = Field(gt=0)
    dimension: PositiveInt
    seed: Seed
    sampler: PositiveInt
    histogram: tuple[NonNegativeInt, ...]
    matches: NonNegativeInt


class OwnershipResult(Schema):
    """`p_value` is for one test. `trigger_sets` and `tests` count all that the project has made."""

    labels: Labels
    answers_from: Literal["model", "claimant", "endpoint"]
    count: PositiveInt
    classes: int | None = Field(ge=2, description="The committed number; null without one.")
    plain_matches: NonNegativeInt
    smoothed: SmoothedTest | None
    matches: NonNegativeInt
    significance: Significance
    threshold: PositiveInt | None
    p_value: float | None
    decision: Literal["detected", "not_detected"] | None
    noise_settings: PositiveInt | None = Field(None, description="How many `p_value` pays for.")
    log10_reading_price: NonNegativeFloat | None = Field(
        None, description="What `p_value` pays for the options that the suspect was read with."
    )
    class_order: tuple[NonNegativeInt, ...] | None = Field(
        None, exclude_if=is_unset, description="The suspect's class for each of ours, if matched."
    )
    queried: OptionalQueried = None
    basis: OptionalBasis = None
    trigger_sets: int | None = None
    tests: int | None = None
    warnings: tuple[Notice, ...]
