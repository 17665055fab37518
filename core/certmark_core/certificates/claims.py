"""Small assertions from which each statement's recheck is built."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.basis import Basis
from certmark_core.schemas.statement import Draft

P = TypeVar("P", bound=BaseModel)

# Libraries differ in their last digits. Radii are rounded down by more than this.
_SLACK = 5e-10

SIGNATURE_LIMIT = "The signature and its time are the word of whoever runs the service."
ARITHMETIC_LIMIT = (
    "The proof assumes real arithmetic, and does not carry over to fp16, int8 or another runtime."
)
FLOAT32_LIMIT = (
    "The proof covers the rounding of ordinary float32, and does not carry over to fp16, TF32, "
    "int8 or kernels that rearrange a layer's arithmetic."
)


def draft(kind: str, claims: BaseModel, basis: Basis | None, format: int) -> Draft:
    """`format` is the earliest that has all the claims' fields, so older checkers read the most."""
    return Draft(
        type=kind,
        claims=claims.model_dump(mode="json") | {"format": format},
        read_as={} if basis is None else basis.model_dump(mode="json"),
    )


def parse(schema: type[P], predicate: Mapping[str, Any]) -> P:
    try:
        return schema.model_validate(predicate)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CheckError(
            f"Its field {where!r} is not valid ({first['msg']}); if a newer certmark issued it, "
            "upgrade this one."
        ) from error


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def expect_at_most(name: str, claimed: float | None, supported: float | None) -> None:
    """A statement may claim less than its evidence supports, and never more."""
    if claimed is not None and (supported is None or claimed > supported * (1 + _SLACK)):
        raise CheckError(
            f"It claims {name} {claimed:.9g}, but its own figures support "
            f"{'none' if supported is None else format(supported, '.9g')}."
        )
