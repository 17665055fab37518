"""The service's signed word that it drew a trigger set's labels."""

from pydantic import Field, PositiveInt

from certmark_core.schemas.base import Schema
from certmark_core.schemas.statement import Provenance


class CommitmentClaims(Schema):
    """`digest` covers the salt, the inputs and the labels."""

    digest: str
    count: PositiveInt
    classes: int = Field(ge=2)
    class_names: tuple[str, ...] | None
    scheme: str


class Commitment(CommitmentClaims, Provenance):
    """The predicate of a signed commitment."""


class Seal(Schema):
    """What a trigger set says about its origin. `digest` is of the data as it was read."""

    digest: str
    envelope: str | None
