"""The service's own job that reads an upload."""

from typing import ClassVar, Literal

from pydantic import Field

from certmark_core.schemas.base import Notice, Schema, is_unset
from certmark_core.schemas.commitment import Seal
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.models import ModelInfo, TensorsInfo
from certmark_core.schemas.properties import PropertyInfo
from certmark_core.schemas.spec import Id, JobSpec, Referent


class ReadUpload(JobSpec):
    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "dataset": "dataset",
        "property": "property",
    }

    kind: Literal["read_upload"] = "read_upload"
    model: Id | None = None
    dataset: Id | None = None
    property: Id | None = Field(None, exclude_if=is_unset)


class UnbuiltInfo(TensorsInfo):
    """Tensors alone, with a warning that says why there is no graph."""

    warnings: tuple[Notice, ...]


class Reading(Schema):
    info: ModelInfo | DatasetInfo | TensorsInfo | UnbuiltInfo | PropertyInfo
    seal: Seal | None = None
