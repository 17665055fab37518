"""How much a project stores."""

from pydantic import Field

from certmark_core.schemas.base import Schema, is_unset


class Usage(Schema):
    """In bytes. An upload counts with its files and with the form in which workers read it."""

    models: int
    datasets: int
    properties: int | None = Field(None, exclude_if=is_unset, description="If it has any.")
    outputs: int
    reserved: int = Field(description="For the models that unfinished jobs are making.")
    total: int
    quota: int | None = Field(description="What `total` may reach. Null if there is no limit.")
