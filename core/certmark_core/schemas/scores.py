"""The jobs `mark_scores` and `verify_scores`: their requests, results and commitment."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from certmark_core.schemas.base import Notice, Probability, Schema, is_unset
from certmark_core.schemas.endpoints import EndpointUrl, OptionalQueried, has_one_suspect
from certmark_core.schemas.fingerprint import Decision
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.statement import OptionalBasis, Provenance, UploadRecord

MARK_FILE = "mark.npz"

# The true key is ranked among this many others, so no p-value is below 1e-5.
RIVAL_KEYS = 99_999
DEFAULT_SIGNIFICANCE = 1e-4

Significance = Annotated[
    float,
    Field(ge=1 / (RIVAL_KEYS + 1), le=0.5, description="The chance of accusing an innocent model."),
]


class MarkScores(JobSpec):
    """Hide a secret wave in a model's scores, which a model trained on them inherits."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "probes": "dataset"}

    kind: Literal["mark_scores"] = "mark_scores"
    model: Id
    probes: Id = Field(description="Ordinary inputs, on which suspects will be tested.")
    amplitude: float = Field(
        0.05, ge=1e-3, le=0.25, description="The wave's height, as a share of probability."
    )
    frequency: float | None = Field(
        None, ge=1e-6, le=1e6, description="Along a unit direction; from the probes if left out."
    )


class Wave(Schema):
    """All that is fixed before the key is drawn. `probes` is how many were kept."""

    amplitude: PositiveFloat
    frequency: PositiveFloat
    target_class: NonNegativeInt
    classes: int = Field(ge=2)
    probes: PositiveInt


class MarkScoresResult(Wave):
    model: str | None = Field(None, description="The id of the marked model, as ONNX.")
    mark: str | None = Field(None, description="The id of the data set that holds the secret.")
    agreement: Probability = Field(description="The probes whose class the mark leaves as it was.")
    mark_number: PositiveInt | None = None
    warnings: tuple[Notice, ...]


class MarkClaims(Wave):
    """`digest` covers the secret and the probes. `mean` and `std` are the model's normalisation.

    `mark_number` is its place among its project's marks, which the signer fills in.
    `state_sha256` covers the names and shapes of the model's tensors, if it is a `.pt2`.
    """

    digest: str
    coordinates_sha256: str
    input_shape: tuple[PositiveInt, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mark_number: PositiveInt | None = None
    state_sha256: str | None = Field(None, exclude_if=is_unset)


class MarkCommitment(MarkClaims, Provenance):
    """The predicate of a signed commitment. Its `model` is the original."""

    model: UploadRecord


class VerifyScores(JobSpec):
    """Test whether a suspect was trained on a marked model's scores."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "mark": "dataset"}

    kind: Literal["verify_scores"] = "verify_scores"
    model: Id | None = Field(None, description="The suspect.")
    mark: Id = Field(description="The `mark` that `mark_scores` made.")
    significance: Significance = DEFAULT_SIGNIFICANCE
    endpoint: EndpointUrl = None

    _has_one_suspect = model_validator(mode="after")(has_one_suspect)


class ScoresResult(Schema):
    """`p_value` is for one test. `marks` and `tests` count all that the project has made."""

    score: float = Field(description="How the suspect's scores correlate with the true wave.")
    best_rival: float = Field(description="The highest score of any other key.")
    rivals: PositiveInt
    rivals_as_high: NonNegativeInt
    p_value: Probability
    significance: Significance
    decision: Decision
    queried: OptionalQueried = None
    basis: OptionalBasis = None
    mark_number: PositiveInt = Field(description="The mark's place among its own project's.")
    marks: int | None = None
    tests: int | None = None
    warnings: tuple[Notice, ...]
