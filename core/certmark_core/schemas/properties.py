"""Properties in VNN-LIB, and the job that settles one."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.inputs import Arithmetic
from certmark_core.schemas.spec import Id, JobSpec, Referent, Verdict
from certmark_core.schemas.statement import OptionalBasis

PropertyStatus = Literal["holds", "violated", "unknown"]
# Why a property is `unknown`.
Obstacle = Literal["time", "room", "undecided"]

COUNTEREXAMPLE_FILE = "counterexample.npz"
MAX_TIMEOUT = 6 * 3600


class PropertyOptions(Schema):
    """A VNN-LIB file says all that there is to say."""


class PropertyInfo(Schema):
    """What reading a property found. Cases are counted with every `or` multiplied out."""

    format: Literal["vnnlib"] = "vnnlib"
    inputs: PositiveInt
    outputs: PositiveInt
    boxes: PositiveInt
    cases: PositiveInt


class CertifyProperty(JobSpec):
    """Prove that no input meets a VNN-LIB property's assertions, or find one that does."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model", "property": "property"}

    kind: Literal["certify_property"] = "certify_property"
    model: Id
    property: Id
    timeout: float = Field(
        60, gt=0, le=MAX_TIMEOUT, description="Seconds of work, summed over workers."
    )
    arithmetic: Arithmetic = Field(
        "real", description="`float32` also covers the worst rounding of any float32 evaluation."
    )


class PropertyResult(Schema):
    """Only `holds` is a pass."""

    status: PropertyStatus
    verdict: Verdict | None = Field(description="Null once its certificate is revoked.")
    guarantee: Literal["deterministic"] = "deterministic"
    obstacle: Obstacle | None = Field(description="Why it is `unknown`, if it is.")
    seconds: NonNegativeFloat = Field(description="Of work, summed over workers.")
    inputs: PositiveInt
    outputs: PositiveInt
    boxes: PositiveInt
    cases: PositiveInt
    cases_refuted: NonNegativeInt = Field(description="Those of the boxes that were proved.")
    subproblems: NonNegativeInt = Field(description="How many the search bounded.")
    counterexample_sha256: str | None = Field(description=f"Of the output {COUNTEREXAMPLE_FILE}.")
    arithmetic: Arithmetic
    device: str
    precision: str = "float64"
    basis: OptionalBasis = None
    warnings: tuple[Notice, ...] = ()
