"""The registry's versions, through MLflow's client. No model is ever loaded, only downloaded."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from certmark.errors import RegistryError
from certmark_core.schemas.errors import InputError

# By default MLflow's client tries a server that is down for four minutes, and reports its use.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

try:
    import mlflow
    from mlflow.entities.model_registry import ModelVersion
except ModuleNotFoundError as missing:
    raise RegistryError(
        "no_mlflow", "MLflow's client is not installed. Install certmark with its `mlflow` extra."
    ) from missing

__all__ = ["ModelVersion", "Registry", "uri_of"]

_URI = re.compile(r"models:/(?P<name>[^/]+)(/(?P<version>[0-9]+)|@(?P<alias>[\w-]+))/?")


def uri_of(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


@contextmanager
def _asking(what: str) -> Iterator[None]:
    """Each artifact store behind MLflow raises errors of its own types."""
    try:
        yield
    except Exception as error:
        reason = re.sub(r"://[^/\s]*@", "://", str(error))[:500].rstrip(". ")
        raise RegistryError(
            "registry_error",
            f"MLflow could not {what}: {reason}. Check the name, MLFLOW_TRACKING_URI and its "
            "credentials, and that the server is running.",
        ) from error


class Registry:
    """The one that MLflow's own settings name, such as MLFLOW_TRACKING_URI."""

    def __init__(self) -> None:
        # Left to itself, MLflow would make an empty registry in the current folder.
        if not (mlflow.is_tracking_uri_set() or os.environ.get("MLFLOW_REGISTRY_URI")):
            raise RegistryError("no_registry", "No registry is named. Set MLFLOW_TRACKING_URI.")
        with _asking("open the registry"):
            self._client = mlflow.MlflowClient()

    def version(self, uri: str) -> ModelVersion:
        """An alias is followed once, so that what is tagged is what was downloaded."""
        if not (parts := _URI.fullmatch(uri)):
            cause = f"{uri!r} does not name one version of a registered model."
            raise InputError("bad_uri", cause, "Write models:/NAME/VERSION or models:/NAME@ALIAS.")
        with _asking(f"find {uri}"):
            if parts["alias"]:
                return self._client.get_model_version_by_alias(parts["name"], parts["alias"])
            return self._client.get_model_version(parts["name"], parts["version"])

    def unchanged(self, version: ModelVersion) -> ModelVersion:
        """The version as it is now. A model that is deleted and registered again counts from 1."""
        now = self.version(uri_of(version))
        if (now.creation_timestamp, now.source) != (version.creation_timestamp, version.source):
            raise RegistryError(
                "version_replaced",
                f"{uri_of(version)} was replaced by another while it was gated. Gate it again.",
            )
        return now

    def versions(self, name: str) -> list[ModelVersion]:
        """Those that are ready, newest first."""
        # MLflow's filters have no escapes, so a name with quotes is picked from the whole list.
        query = None if re.search(r"""['"`\\]""", name) else f"name = '{name}'"
        found: list[ModelVersion] = []
        token = None
        with _asking(f"list the versions of {name!r}"):
            # Tagging a version would move it between pages of the default order.
            order = ["name", "version_number"]
            while token != "":
                page = self._client.search_model_versions(query, order_by=order, page_token=token)
                found += [each for each in page if each.name == name and each.status == "READY"]
                token = page.token or ""
        return sorted(found, key=lambda each: int(each.version), reverse=True)

    @contextmanager
    def downloaded(self, version: ModelVersion) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            with _asking(f"download {uri_of(version)}"):
                source = self._client.get_model_version_download_uri(version.name, version.version)
                path = mlflow.artifacts.download_artifacts(source, dst_path=folder)
            yield Path(path)

    def tag(self, version: ModelVersion, tags: dict[str, str | None]) -> None:
        """Sets them in order. None removes a tag."""
        with _asking(f"tag {uri_of(version)}"):
            for key, value in tags.items():
                if value is not None:
                    self._client.set_model_version_tag(version.name, version.version, key, value)
                elif key in version.tags:
                    self._client.delete_model_version_tag(version.name, version.version, key)

    def holder(self, name: str, alias: str) -> int | None:
        """The number of the version that has the alias."""
        with _asking(f"read the aliases of {name!r}"):
            number = self._client.get_registered_model(name).aliases.get(alias)
        return None if number is None else int(number)

    def move_alias(self, version: ModelVersion, alias: str) -> None:
        with _asking(f"move the alias {alias!r}"):
            self._client.set_registered_model_alias(version.name, alias, version.version)
