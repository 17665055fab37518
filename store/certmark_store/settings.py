"""The operator's settings, from `CERTMARK_` environment variables."""

from pathlib import Path
from typing import Literal, Self

from platformdirs import user_data_path
from pydantic import Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

_PREFIX = "CERTMARK_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    data: Path = Field(default_factory=lambda: user_data_path("certmark"))
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    blob_url: Path | None = None
    api_key: SecretStr | None = None
    signing_key: Path | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    lease_seconds: float = Field(15, ge=1)
    max_upload_bytes: int = Field(4 << 30, ge=1)

    @field_validator("blob_url", mode="before")
    @classmethod
    def _names_a_folder(cls, value: object) -> object:
        if isinstance(value, str) and "://" in (value := value.removeprefix("file://")):
            raise ValueError("give the path of a folder that the API and all workers share")
        return value

    @field_validator("data", "blob_url", "signing_key")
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
    def blob_folder(self) -> Path:
        return self.blob_url or self.data / "blobs"

    def worker_environment(self) -> dict[str, str]:
        """These settings for a worker process, with both keys blanked out."""
        values = dict(self) | {"api_key": None, "signing_key": None}
        return {
            _PREFIX + name.upper(): (
                value.get_secret_value() if isinstance(value, SecretStr) else str(value or "")
            )
            for name, value in values.items()
        }
