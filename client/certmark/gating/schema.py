"""The fields of a policy file."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    StrictBool,
    field_validator,
    model_validator,
)

from certmark_core.schemas.base import Name, Schema
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.models import FeatureSource, ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import Repair

MAX_CHECKS = 100


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]


class DataSource(DatasetOptions):
    """A data set of a check. With a `path` or a `sha256`, the reading options must match too."""

    id: Name | None = None
    name: Name | None = None
    path: Names = ()
    sha256: str | None = None

    @field_validator("sha256")
    @classmethod
    def _is_a_digest(cls, digest: str) -> str:
        if not re.fullmatch("[0-9a-fA-F]{64}", digest):
            raise ValueError("a SHA-256 digest has 64 hexadecimal digits")
        return digest.lower()

    @model_validator(mode="after")
    def _names_one_data_set(self) -> Self:
        if sum(map(bool, (self.id, self.name, self.path))) != 1:
            raise ValueError("give exactly one of `id`, `name` and `path`")
        if self.options != DatasetOptions() and not (self.path or self.sha256):
            raise ValueError("reading options go with a `path` or a `sha256`")
        return self

    @property
    def options(self) -> DatasetOptions:
        return DatasetOptions(**self.model_dump(include=set(DatasetOptions.model_fields)))

    def __str__(self) -> str:
        return self.id or self.name or ", ".join(self.path)


class BareWord(DataSource):
    """A word that could be an upload's name, and is a `path` only because that exists."""


class ModelSource(FeatureSource, ModelOptions):
    """A policy's [model]. `features` is a path."""

    @property
    def options(self) -> ModelOptions:
        return ModelOptions(**self.model_dump(exclude_unset=True, exclude={"features", "take"}))


class Promotion(Schema):
    """What to do in an MLflow registry."""

    alias: Name | None = Field(None, description="Moved to a version that passes.")
    models: Names = Field((), description="The registered models that `serve --watch` gates.")
    take_back_revoked: StrictBool = Field(
        False, description="Whether it takes the verdict and the alias back after a revocation."
    )

    @field_validator("alias")
    @classmethod
    def _is_allowed_by_mlflow(cls, alias: str | None) -> str | None:
        if alias is not None and not re.fullmatch(r"(?i)(?!(latest|v\d+)$)[\w-]+", alias):
            raise ValueError(
                "an alias is made of letters, digits, `_` and `-`, and MLflow keeps `latest` and "
                "`v1`, `v2`, … for itself"
            )
        return alias


class CheckExtras(Schema):
    """What a check has beside its job's fields."""

    name: Name | None = None
    allow_uploaded_labels: StrictBool | None = None


class PolicyFields(Schema):
    allow_uploaded_labels: StrictBool = False
    allow_repairs: Annotated[tuple[Repair, ...], BeforeValidator(_listed)] = ()
    model: ModelSource = ModelSource()
    mlflow: Promotion = Promotion()
    check: tuple[dict[str, Any], ...] = Field((), max_length=MAX_CHECKS)


class Check(Schema):
    """One job of a policy. The ids in `spec` are placeholders: `data` says what is meant."""

    name: str
    spec: SerializeAsAny[JobSpec]
    data: dict[str, DataSource]
    allow_uploaded_labels: bool
    allow_repairs: tuple[Repair, ...] = ()
