"""How a claim stands to the file that ships."""

from typing import Annotated, Literal

from pydantic import Field

from certmark_core.schemas.base import Notice, Schema, is_unset

# The departure of bare weights, which a policy accepts by naming their architecture.
ARCHITECTURE = "architecture"

# The other departures, by their codes. A policy accepts only those that it lists.
Repair = Literal[
    "evaluation_mode", "precision_changed", "weights_replaced", "output_stated", "no_runtime"
]


class Basis(Schema):
    """A statement carries these two in its model's `read_as`."""

    compared_with: tuple[str, ...] = Field(description="What gave the same outputs as our reading.")
    departures: tuple[Notice, ...] = Field(
        description="What was changed or assumed. With none, the claim is of the model as deployed."
    )


OptionalBasis = Annotated[Basis | None, Field(exclude_if=is_unset)]
