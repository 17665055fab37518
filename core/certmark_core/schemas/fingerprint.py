"""The jobs `fingerprint`, `certify_fingerprint` and `trace`: their requests and their results."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from certmark_core.schemas.base import Name, Norm, Notice, Probability, Schema
from certmark_core.schemas.endpoints import EndpointUrl, OptionalQueried, has_one_suspect
from certmark_core.schemas.spec import Id, JobSpec, Referent, Verdict
from certmark_core.schemas.statement import OptionalBasis
from certmark_core.schemas.training import OptionalInputCost, SettingsUsed, TrainingSettings
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE, Radius

DEFAULT_STRENGTH = 0.05
MAX_STRENGTH = 1.0

View = Literal["values", "signs", "aligned_values", "aligned_signs", "answers"]
Decision = Literal["detected", "not_detected"]

Strength = Annotated[float, Field(ge=1e-4, le=MAX_STRENGTH)]
Patterns = Annotated[tuple[Name, ...], Field(min_length=1, max_length=1000)]
Significance = Annotated[
    float,
    Field(
        ge=1e-100, le=1e-3, description="The chance that a suspect names any innocent recipient."
    ),
]

_FOR_REPAIR = ("epochs", "batch_size", "learning_rate")


class Fingerprint(TrainingSettings):
    """Make one recipient's copy of a model, with a secret pattern in its weights."""

    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "dataset": "dataset",
        "test_dataset": "dataset",
        "probes": "dataset",
        "triggers": "dataset",
    }

    kind: Literal["fingerprint"] = "fingerprint"
    model: Id = Field(description="The original. Keep it: tracing needs it.")
    recipient: Name = Field(description="Who gets this copy. The copy does not say.")
    strength: Strength | Literal["auto"] = Field(
        "auto", description="The pattern's size beside each row of weights; 0.05 with no data."
    )
    max_accuracy_loss: float = Field(
        0.01, ge=0, le=1, description="What `auto` may cost, as a share: 0.01 is one point."
    )
    dataset: Id | None = Field(None, description="Training data, to repair the accuracy with.")
    probes: Id | None = Field(None, description="Inputs by whose answers the copy can be traced.")
    triggers: Id | None = Field(None, description="The model's trigger set, which is to be kept.")
    parameters: Patterns | None = Field(
        None, description="Shell-style patterns over the matrices to mark; all if left out."
    )

    @model_validator(mode="after")
    def _trains_only_with_data(self) -> Self:
        for field in _FOR_REPAIR if self.dataset is None else ():
            if getattr(self, field) is not None:
                raise ValueError(f"`{field}` is for the repair, which needs a `dataset`")
        return self

    @property
    def needs_graph(self) -> bool:
        return len(self.uploads()) > 1


class FingerprintResult(Schema):
    """`radius` is in l2, at the default significance. `agreement` is with the original."""

    model: str | None = Field(None, description="The copy's id.")
    fingerprint: str
    serial: PositiveInt
    strength: Strength
    dimension: PositiveInt
    score: float
    threshold: float
    radius: NonNegativeFloat
    relative_radius: NonNegativeFloat
    accuracy_before: Probability | None = None
    accuracy_after: Probability | None = None
    agreement: Probability | None = None
    accuracy_on: Literal["test_dataset", "dataset"] | None = None
    trigger_accuracy_before: Probability | None = None
    trigger_accuracy: Probability | None = None
    training: SettingsUsed | None = Field(None, description="Of the repair, if there was one.")
    input_cost: OptionalInputCost = None
    warnings: tuple[Notice, ...]


class FingerprintRequirement(Schema):
    """What a pass needs. The proved radius must be strictly larger."""

    radius: Radius | None = None
    relative_radius: Radius | None = None

    @model_validator(mode="after")
    def _has_one_radius(self) -> Self:
        if (self.radius is None) == (self.relative_radius is None):
            raise ValueError("give exactly one of `radius` and `relative_radius`")
        return self


class CertifyFingerprint(JobSpec):
    """Prove that a copy's fingerprint outlasts every small change to its weights."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "fingerprint": "fingerprint"}

    kind: Literal["certify_fingerprint"] = "certify_fingerprint"
    model: Id
    fingerprint: Id | None = Field(None, description="Found from an unaltered copy if left out.")
    norm: Norm = 2.0
    significance: Significance = DEFAULT_SIGNIFICANCE
    parameters: Patterns | None = Field(
        None, description="If given, the fingerprint must have been made with these."
    )
    require: FingerprintRequirement | None = None

    @property
    def needs_graph(self) -> bool:
        return False


class Sums(Schema):
    """Over the marked weights w and the key k: ⟨w, k⟩, ‖w‖₂², and how often √2·|k| is 0 to 4."""

    product: float
    squares: NonNegativeFloat
    key_sizes: tuple[NonNegativeInt, ...] = Field(min_length=5, max_length=5)

    @classmethod
    def total(cls, parts: "list[Sums]") -> Self:
        return cls(
            product=sum(part.product for part in parts),
            squares=sum(part.squares for part in parts),
            key_sizes=tuple(map(sum, zip(*(part.key_sizes for part in parts), strict=True))),
        )


class CertifiedFingerprint(Schema):
    """With no `score`, the model was not measured, and its radius is 0."""

    guarantee: Literal["deterministic"] = "deterministic"
    fingerprint: str | None
    serial: PositiveInt | None
    is_issued_copy: bool = Field(description="Whether its marked values are the issued ones.")
    parameters: Patterns | None = Field(description="What the fingerprint was made with.")
    norm: Norm
    significance: Significance
    views: PositiveInt = Field(description="How many views the threshold pays for.")
    dimension: PositiveInt | None
    marked_share: Probability | None = Field(description="Of all the numbers in its tensors.")
    added_weights: NonNegativeInt | None = Field(description="Numbers beyond the issued copy's.")
    sums: Sums | None
    score: float | None
    threshold: float | None
    radius: NonNegativeFloat
    relative_radius: NonNegativeFloat
    verdict: Verdict | None
    basis: OptionalBasis = None
    warnings: tuple[Notice, ...]


class Trace(JobSpec):
    """Find whose copy of a model a suspect came from."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "original": "model"}

    kind: Literal["trace"] = "trace"
    model: Id | None = Field(None, description="The suspect.")
    original: Id = Field(description="The model that the copies were made from.")
    significance: Significance = DEFAULT_SIGNIFICANCE
    endpoint: EndpointUrl = None

    _has_one_suspect = model_validator(mode="after")(has_one_suspect)

    @property
    def needs_graph(self) -> bool:
        return False


class Match(Schema):
    """`score` is the largest in size of `scores`, which has one for each view that applied."""

    fingerprint: str
    recipient: Name
    serial: PositiveInt
    view: View
    score: NonNegativeFloat
    scores: dict[View, float]
    threshold: float
    log10_p: float = Field(le=0)
    decision: Decision


class TraceResult(Schema):
    """`matches` come best first. `traces` counts all that the project has run."""

    decision: Decision
    matches: tuple[Match, ...]
    significance: Significance
    views: PositiveInt = Field(description="How many views each p-value pays for.")
    traces: int | None = None
    queried: OptionalQueried = None
    warnings: tuple[Notice, ...]
