"""A toy job, which certifies that a model is small."""

from typing import ClassVar, Literal

from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.spec import Guarantee, Id, JobSpec, Referent, Verdict
from certmark_core.schemas.statement import OptionalBasis


class SizeRequirement(Schema):
    most: int


class CertifySize(JobSpec):
    """Prove that a model has few weights."""

    refers: ClassVar[dict[str, Referent]] = {"model": "model"}

    kind: Literal["certify_size"] = "certify_size"
    model: Id
    require: SizeRequirement


class SizeResult(Schema):
    weights: int
    note: str | None
    verdict: Verdict
    guarantee: Guarantee = "deterministic"
    warnings: tuple[Notice, ...] = ()
    basis: OptionalBasis = None
