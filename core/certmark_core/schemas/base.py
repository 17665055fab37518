"""The base of every schema, and the small types that many of them share."""

import math
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
)

MAX_FINITE_NORM = 1e6


class Schema(BaseModel):
    """Immutable, and strict about unknown fields and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def is_unset(value: object) -> bool:
    """For `exclude_if`. A field that is left out when unset keeps earlier readers working."""
    return value in (None, ())


class Notice(Schema):
    """A warning or a repair: `code` is for programs and `message` for people."""

    code: str
    message: str


def _spelled_norm(value: object) -> object:
    """Accept `l2`, `Linf` and `∞` beside plain numbers."""
    if isinstance(value, str):
        return value.strip().lower().removeprefix("l").replace("∞", "inf")
    return value


def _checked_norm(norm: float) -> float:
    if not (1 <= norm <= MAX_FINITE_NORM or norm == math.inf):
        raise ValueError(f'a norm is a number from 1 to {MAX_FINITE_NORM:,.0f}, or "inf"')
    return norm


Norm = Annotated[
    float,
    Field(allow_inf_nan=True),
    BeforeValidator(_spelled_norm),
    AfterValidator(_checked_norm),
    PlainSerializer(lambda norm: "inf" if norm == math.inf else norm, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 1}, {"const": "inf"}]}),
]

# Written as a decimal string, because most JSON readers round integers above 2**53.
Seed = Annotated[
    int,
    Field(ge=0, lt=2**128),
    PlainSerializer(str, when_used="json"),
    WithJsonSchema(
        {"anyOf": [{"type": "string", "pattern": "^[0-9]+$"}, {"type": "integer", "minimum": 0}]}
    ),
]

# Control characters are left out: Postgres refuses NUL, and terminals obey the others.
Name = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")]

Probability = Annotated[float, Field(ge=0, le=1)]


def norm_name(norm: float) -> str:
    return "l∞" if norm == math.inf else f"l{norm:g}"
