"""Properties in VNN-LIB, and the job that settles one."""

from typing import Literal

from certmark_core.schemas.base import Schema

PropertyStatus = Literal["holds", "violated", "unknown"]


class PropertyInfo(Schema):
    """What reading a property found. Cases are counted with every `or` multiplied out."""

    format: Literal["vnnlib"] = "vnnlib"
    inputs: int
    outputs: int
    boxes: int
    cases: int
