"""The `verify_ownership` job."""

from typing import ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    model_validator,
)

from certmark_core.schemas.base import Name, Norm, Notice, Schema, Seed
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.statement import OptionalBasis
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

    @model_validator(mode="after")
    def _has_one_suspect(self) -> Self:
        if (self.model is None) == (self.predictions is None):
            raise ValueError("give the suspect as a `model` or as its `predictions`, not both")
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
    answers_from: Literal["model", "claimant"]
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
    basis: OptionalBasis = None
    trigger_sets: int | None = None
    tests: int | None = None
    warnings: tuple[Notice, ...]
