"""The operator's settings, from `CERTMARK_` environment variables."""

import logging
import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Literal, Self

from platformdirs import user_data_path
from pydantic import (
    ByteSize,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

log = logging.getLogger(__name__)

_PREFIX = "CERTMARK_"
_S3 = "s3://"
_READ_BY_COMMANDS = ("URL", "WATCH", "WATCH_API_KEY", "POLL_SECONDS", "MLFLOW_WEBHOOK_SECRET")

Bytes = Annotated[ByteSize, Field(ge=1)]
_Origin = Annotated[str, Field(pattern=r"^https?://([A-Za-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?/?$")]
_HeaderName = Annotated[str, Field(pattern="^[A-Za-z0-9_-]+$")]
_HeaderValue = Annotated[str, Field(pattern="^[!-~]([ -~]*[!-~])?$")]
_HEADERS = TypeAdapter(dict[_Origin, dict[_HeaderName, _HeaderValue]])


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    data: Path = Field(default_factory=lambda: user_data_path("certmark"))
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    blob_url: str | None = None
    api_key: SecretStr | None = None
    signing_key: Path | None = None
    callback_hosts: str = ""
    endpoint_hosts: str = ""
    endpoint_headers: SecretStr | None = None
    endpoint_seconds: float = Field(60, gt=0, le=3600)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    lease_seconds: float = Field(15, ge=1)
    retention_days: float | None = Field(None, gt=0, allow_inf_nan=False)
    model_cache_bytes: Bytes = ByteSize(512 << 20)

    max_upload_bytes: Bytes = ByteSize(4 << 30)
    max_project_bytes: Bytes | None = None
    max_body_seconds: float = Field(3600, gt=0)
    max_queued_jobs: int = Field(1000, ge=1)
    max_job_seconds: float = Field(24 * 3600, gt=0)
    max_memory_bytes: Bytes | None = None

    @field_validator("log_level", "device", mode="before")
    @classmethod
    def _in_any_case(cls, value: object) -> str:
        return str(value).strip().lower()

    @field_validator("blob_url", mode="before")
    @classmethod
    def _names_a_folder_or_bucket(cls, value: object) -> str | None:
        if value is None:
            return None
        place = str(value).strip().removeprefix("file://")
        if re.fullmatch(rf"{_S3}[\w.-]+(/[^/]+)*/?", place):
            return place
        if "://" in place or place.lower().startswith("s3:"):
            raise ValueError("give the path of a shared folder, or s3://BUCKET/PREFIX")
        return str(Path(place).expanduser().resolve())

    @field_validator("callback_hosts", "endpoint_hosts")
    @classmethod
    def _names_hosts(cls, hosts: str) -> str:
        if re.search("[/*@]", hosts):
            raise ValueError("list each as HOST or HOST:PORT, with no scheme, path or wildcard")
        return hosts

    @field_validator("endpoint_headers")
    @classmethod
    def _gives_headers_by_origin(cls, headers: SecretStr | None) -> SecretStr | None:
        try:
            _HEADERS.validate_json(headers.get_secret_value() if headers else "{}")
        except ValidationError:
            # Its own text would repeat the value.
            raise ValueError(
                'give JSON such as {"https://HOST": {"Authorization": "Bearer TOKEN"}}'
            ) from None
        return headers

    @field_validator("data", "signing_key")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @model_validator(mode="after")
    def _has_both_urls_or_neither(self) -> Self:
        if (self.database_url is None) != (self.broker_url is None):
            raise ValueError(
                "a cluster needs both CERTMARK_DATABASE_URL and CERTMARK_BROKER_URL; "
                "unset both to run embedded"
            )
        return self

    @property
    def is_cluster(self) -> bool:
        return self.broker_url is not None

    @property
    def blob_place(self) -> Path | str:
        """A folder, or a bucket's URL."""
        if self.blob_url is None:
            return self.data / "blobs"
        return self.blob_url if self.blob_url.startswith(_S3) else Path(self.blob_url)

    @property
    def headers_by_origin(self) -> dict[str, dict[str, str]]:
        held = self.endpoint_headers
        return _HEADERS.validate_json(held.get_secret_value() if held else "{}")

    def worker_environment(self) -> dict[str, str]:
        """These settings for a worker process, with both keys blanked out."""
        values = dict(self) | {"api_key": None, "signing_key": None}
        return {
            _PREFIX + name.upper(): (
                value.get_secret_value() if isinstance(value, SecretStr) else str(value or "")
            )
            for name, value in values.items()
        }


def warn_of_unknown_settings() -> None:
    """A misspelt limit would be left at its default. Kubernetes adds names, so none is refused."""
    known = [*map(str.upper, Settings.model_fields), *_READ_BY_COMMANDS]
    for variable in sorted(os.environ):
        name = variable.upper().removeprefix(_PREFIX)
        if name != variable.upper() and name not in known:
            nearest = [f" Is it {_PREFIX}{each}?" for each in get_close_matches(name, known, 1)]
            log.warning("%s is no setting, and is ignored.%s", variable, "".join(nearest))
