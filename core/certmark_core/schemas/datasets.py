"""How to read a data set's files, and what was read."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.typed_lists import split_shape


class DatasetOptions(Schema):
    resize: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None,
        min_length=1,
        max_length=2,
        description="`height,width`, or one number for a square. Nothing is resized without it.",
    )


class DatasetInfo(Schema):
    """What reading a data set found. `shape` is one input's, as stored."""

    format: str
    count: int
    shape: tuple[int, ...]
    dtype: str
    classes: int
    class_names: tuple[str, ...] | None = None
    repairs: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()
