"""The `certify_watermark` job: its request and its result."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from certmark_core.schemas.base import Name, Norm, Notice, Probability, Schema, Seed, is_unset
from certmark_core.schemas.spec import Guarantee, Id, JobSpec, Referent, Verdict
from certmark_core.schemas.statement import OptionalBasis

DEFAULT_SAMPLES = 1_000
DEFAULT_SIGNIFICANCE = 1e-6
MAX_SAMPLES = 10_000_000
MAX_TRIGGERS = 10_000

Method = Literal[
    "mollifier", "approximate", "randomized_smoothing", "certified_watermarks", "interval"
]
NoiseFamily = Literal["gaussian", "mollifier"]
Labels = Literal["committed", "uploaded"]

NoiseScale = Annotated[float, Field(ge=1e-20, le=1e12)]
Radius = Annotated[float, Field(ge=0, le=1e12)]
Significance = Annotated[float, Field(ge=1e-100, lt=1)]


class Requirement(Schema):
    """What a pass needs. The proved radius must be strictly larger than each radius here."""

    accuracy: float | None = Field(None, gt=0, le=1, description="A share of the triggers.")
    radius: Radius | None = None
    relative_radius: Radius | None = None
    ownership_radius: Radius | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        radii = (self.radius is not None) + (self.relative_radius is not None)
        if radii != (self.accuracy is not None):
            raise ValueError("`accuracy` goes with exactly one of `radius` and `relative_radius`")
        if self.accuracy is None and self.ownership_radius is None:
            raise ValueError("give `accuracy` with a radius, or `ownership_radius`, or both")
        return self


class CertifyWatermark(JobSpec):
    """Prove that a model keeps its triggers under every small change to its weights."""

    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "triggers": "dataset",
        "control": "dataset",
    }

    kind: Literal["certify_watermark"] = "certify_watermark"
    model: Id
    triggers: Id
    method: Method = "mollifier"
    norm: Norm = 2.0
    noise_std: NoiseScale | Literal["auto"] | None = Field(
        None, description="The noise's standard deviation per weight; `auto` if left out."
    )
    sigma: NoiseScale | None = Field(None, description="The density's σ, in place of `noise_std`.")
    samples: int | None = Field(None, ge=1, le=MAX_SAMPLES, description="1,000 if left out.")
    alpha: float = Field(0.001, ge=1e-30, le=0.5, description="The chance of a false certificate.")
    seed: Seed | None = Field(None, description="Makes the job a replay, which proves nothing.")
    sampler: PositiveInt | None = Field(None, description="The sampler version of a replay.")
    parameters: tuple[Name, ...] | None = Field(
        None, min_length=1, max_length=1000, description="Shell-style patterns over tensor names."
    )
    radii: tuple[Radius, ...] | None = Field(None, min_length=1, max_length=1000)
    significance: Significance = DEFAULT_SIGNIFICANCE
    a: float = Field(2.0, ge=-1e12, le=1e12, description="The constant of `approximate`.")
    control: Id | None = Field(None, description="Ordinary data, which decides about collapse.")
    require: Requirement | None = None
    stop_early: bool | None = Field(
        None, description="On by default when there is a `require` and no `samples`."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.noise_std is not None and self.sigma is not None:
            raise ValueError("give `noise_std` or `sigma`, not both")
        if self.stop_early and self.require is None:
            raise ValueError("`stop_early` needs a `require` to stop at")
        if self.sampler is not None and self.seed is None:
            raise ValueError("`sampler` belongs to a replay, so give the certificate's `seed` too")
        return self

    @property
    def most_samples(self) -> int:
        return self.samples or DEFAULT_SAMPLES

    @property
    def stops_early(self) -> bool:
        if self.stop_early is None:
            return self.require is not None and self.samples is None
        return self.stop_early


class TriggerFigures(Schema):
    hits: NonNegativeInt | None = None
    p_lower: Probability | None = None
    radius: NonNegativeFloat | None = None
    published_radius: NonNegativeFloat | None = None


class CurvePoint(Schema):
    radius: NonNegativeFloat
    relative_radius: NonNegativeFloat | None
    accuracy: Probability
    published_accuracy: Probability | None


class ControlCounts(Schema):
    """Of `tried` control inputs from other classes, `landed` got the commonest trigger label."""

    landed: NonNegativeInt
    tried: PositiveInt
    rate: Probability


class Subject(Schema):
    """The facts about a model and its triggers that the figures depend on."""

    dimension: PositiveInt
    weight_rms: NonNegativeFloat = Field(
        description="Root mean square of the perturbed weights, which padding cannot lower far."
    )
    classes: int = Field(ge=2)
    labels: Labels
    commonest_label_share: Probability
    trigger_accuracy: Probability = Field(description="Of the model as it is, with no noise.")
    perturbed: tuple[str, ...]
    fixed: tuple[str, ...]
    log10_reading_price: float | None = Field(
        None,
        gt=0,
        exclude_if=is_unset,
        description="What an ownership test pays for a copy that is read with these options.",
    )
    basis: OptionalBasis = None


class Figures(Schema):
    """Radii, and what follows from them. A relative radius is r / (weight_rms · d^(1/q))."""

    triggers: tuple[TriggerFigures, ...] = Field(min_length=1)
    curve: tuple[CurvePoint, ...]
    median_radius: NonNegativeFloat = Field(description="Half the triggers survive inside it.")
    median_relative_radius: NonNegativeFloat | None
    median_published_radius: NonNegativeFloat | None
    threshold: PositiveInt | None = Field(description="t: the matches that prove ownership.")
    ownership_radius: NonNegativeFloat | None
    relative_ownership_radius: NonNegativeFloat | None
    control: ControlCounts | None
    collapsed: bool
    verdict: Verdict | None


class WatermarkResult(Subject, Figures):
    guarantee: Guarantee
    method: Method
    norm: Norm
    noise: NoiseFamily | None = None
    sigma: float | None = Field(None, gt=0)
    noise_std: float | None = Field(None, gt=0)
    samples: PositiveInt | None = Field(None, description="The draws used.")
    histogram: tuple[NonNegativeInt, ...] | None = Field(
        None, description="Entry j counts the draws in which exactly j triggers hit."
    )
    alpha: float | None = None
    significance: Significance
    seed: Seed | None = None
    sampler: PositiveInt | None = None
    proves_ownership: bool | None = Field(
        None,
        exclude_if=is_unset,
        description="Whether the ownership test detects every copy inside `ownership_radius`.",
    )
    log10_gradient_factor: float | None = Field(None, description="For `approximate` only.")
    device: str
    precision: str
    warnings: tuple[Notice, ...]
