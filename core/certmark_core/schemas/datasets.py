"""How to read a data set's files, and what was read."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from certmark_core.schemas.base import Name, Notice, Schema, is_unset
from certmark_core.schemas.typed_lists import split_shape


def _split_names(value: object) -> object:
    """`id, notes` and a form's repeated field are the same list."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return value
    return [name.strip() for item in items for name in item.split(",") if name.strip()] or None


def _spelled_mark(value: object) -> object:
    if not isinstance(value, str):
        return value
    return {".": "point", ",": "comma"}.get(value.strip(), value.strip().lower())


class DatasetOptions(Schema):
    """The choices that a data set's files leave open. An option that does not apply is refused."""

    resize: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None,
        min_length=1,
        max_length=2,
        description="`height,width`, or one number for a square. Nothing is resized without it.",
    )
    split: Name | None = Field(
        None, description="Which part to read, such as `test`, where the files hold several."
    )
    label_column: Name | None = Field(
        None, description="A table's labels: a column's name, its number from 1, `first` or `last`."
    )
    text_column: Name | None = Field(
        None, exclude_if=is_unset, description="The texts of a table or of JSON Lines, by name."
    )
    ignore_columns: Annotated[tuple[Name, ...] | None, BeforeValidator(_split_names)] = Field(
        None, description="Columns of a table that are not features, by name or number."
    )
    header: bool | None = Field(
        None, description="Whether a table's first row names its columns, where that is unclear."
    )
    decimal: Annotated[Literal["point", "comma"] | None, BeforeValidator(_spelled_mark)] = Field(
        None, description="A table's decimal mark, where `1,234` or `1.234` could mean two things."
    )
    pixels: Annotated[bool | None, AfterValidator(lambda is_set: is_set or None)] = Field(
        None,
        exclude_if=is_unset,
        description="A table holds pixels from 0 to 255, which a model gets from 0 to 1.",
    )
    image_shape: Annotated[tuple[PositiveInt, ...] | None, BeforeValidator(split_shape)] = Field(
        None,
        min_length=2,
        max_length=3,
        exclude_if=is_unset,
        description="The image in each row of a table: `32,32,3` if it is stored pixel by pixel.",
    )


class DatasetInfo(Schema):
    """What reading a data set found. `shape` is one input's, as stored."""

    format: str
    count: int
    shape: tuple[int, ...]
    dtype: str
    classes: int
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    repairs: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()


class Matching(Schema):
    """How a data set was rearranged to follow a model's names. What stayed as it was is null."""

    columns: tuple[NonNegativeInt, ...] | None = Field(
        description="For each of the model's features, its place among the data's, from 0."
    )
    labels: Literal["names", "values"] | None = Field(
        description="What of the data's labels was looked up in the model's class names."
    )
