"""The service's signed word that it drew a trigger set's labels."""

from typing import Any

from pydantic import Field, PositiveInt

from certmark_core.schemas.base import Schema, is_unset
from certmark_core.schemas.statement import Provenance


class CommitmentClaims(Schema):
    """`digest` covers the salt, the inputs and the labels.

    `normalisation` has the `mean` and `std` that the model's folder gave, in place of options.
    `feature_names` are those of the inputs' columns, if the model or the source has any.
    `names_dropped` says that the source had some which were not kept, as those of images are not.
    """

    digest: str
    count: PositiveInt
    classes: int = Field(ge=2)
    class_names: tuple[str, ...] | None
    scheme: str
    normalisation: dict[str, tuple[float, ...]] | None = Field(None, exclude_if=is_unset)
    feature_names: tuple[str, ...] | None = Field(None, exclude_if=is_unset)
    names_dropped: bool | None = Field(None, exclude_if=is_unset)


class Commitment(CommitmentClaims, Provenance):
    """The predicate of a signed commitment."""

    @property
    def read_as(self) -> dict[str, Any]:
        """How its model was read, with the `normalisation`. A suspect's options pay against it."""
        return self.model.read_as | {"normalisation": self.normalisation} if self.model else {}

    @property
    def sent_as(self) -> dict[str, Any]:
        """How its model's network takes the triggers, which is the free way to send them."""
        read_as = self.model.read_as | {"repairs": ()} if self.model else {}
        return read_as | (self.normalisation or {})


class Seal(Schema):
    """What a trigger set says about its origin. `digest` is of the data as it was read."""

    digest: str
    envelope: str | None
