"""The registry's versions, through MLflow's client. No model is ever loaded, only downloaded."""

import os
import re
import tempfile
import textwrap
import threading
from collections.abc import Iterator, Mapping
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

__all__ = ["ModelVersion", "Registry", "open_registry", "uri_of"]

_URI = re.compile(r"models:/(?P<name>[^/]+)(/(?P<version>[0-9]+)|@(?P<alias>[\w-]+))/?")
_TRACKING = "MLFLOW_TRACKING_URI"


def uri_of(version: ModelVersion) -> str:
    return f"models:/{version.name}/{version.version}"


@contextmanager
def _asking(what: str) -> Iterator[None]:
    """Each artifact store behind MLflow raises errors of its own types."""
    try:
        yield
    except Exception as error:
        reason = re.sub(r"://[^/\s]*@", "://", str(error))[:500].rstrip(". ")
        remedy = "Check the name, MLflow's URI and credentials, and that the server is running."
        if isinstance(error, ImportError):
            remedy = "Install that package. certmark's `mlflow` extra has only what S3 needs."
        detail = f"MLflow could not {what}: {reason}. {remedy}"
        raise RegistryError("registry_error", detail) from error


@contextmanager
def _default_tracking_uri(uri: str) -> Iterator[None]:
    """A download opens further clients, which would each make an `mlflow.db` without this."""
    if mlflow.is_tracking_uri_set():
        yield
        return
    os.environ[_TRACKING] = uri
    try:
        yield
    finally:
        os.environ.pop(_TRACKING, None)


class Registry:
    """An ordinary MLflow registry. Its methods name a tag `verdict` for `certmark.verdict`."""

    tag_prefix = "certmark."

    def __init__(self, tracking_uri: str) -> None:
        self._tracking_uri = tracking_uri
        # A verdict takes several requests to record, and two threads must not mix theirs.
        self.recording = threading.Lock()
        with _asking("open the registry"):
            self._client = mlflow.MlflowClient(tracking_uri)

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
        """Those that are ready, newest first. Pass one to `with_tags` before reading its tags."""
        found: list[ModelVersion] = []
        token = None
        with _asking(f"list the versions of {name!r}"):
            while token != "":
                page, token = self._search(name, token)
                found += [each for each in page if each.status == "READY"]
        return sorted(found, key=lambda each: int(each.version), reverse=True)

    def _search(self, name: str, token: str | None) -> tuple[list[ModelVersion], str]:
        """One page of versions, and the next page's token, which is empty after the last."""
        # MLflow's filters have no escapes, so a name with quotes is picked from the whole list.
        query = None if re.search(r"""['"`\\]""", name) else f"name = '{name}'"
        # Tagging a version would move it between pages of the default order.
        order = ["name", "version_number"]
        page = self._client.search_model_versions(query, order_by=order, page_token=token)
        return [each for each in page if each.name == name], page.token or ""

    def with_tags(self, listed: ModelVersion) -> ModelVersion:
        return listed

    @contextmanager
    def downloaded(self, version: ModelVersion) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            with _asking(f"download {uri_of(version)}"), _default_tracking_uri(self._tracking_uri):
                path = mlflow.artifacts.download_artifacts(self._source(version), dst_path=folder)
            yield Path(path)

    def _source(self, version: ModelVersion) -> str:
        return str(self._client.get_model_version_download_uri(version.name, version.version))

    def tags(self, version: ModelVersion) -> dict[str, str]:
        """certmark's own."""
        ours = (key for key in version.tags if key.startswith(self.tag_prefix))
        return {key.removeprefix(self.tag_prefix): version.tags[key] for key in ours}

    def tag(self, version: ModelVersion, tags: Mapping[str, str | None]) -> None:
        """Sets them in order. None removes a tag."""
        with _asking(f"tag {uri_of(version)}"):
            for name, value in tags.items():
                key = self.tag_prefix + name
                if value is not None:
                    self._client.set_model_version_tag(version.name, version.version, key, value)
                elif key in version.tags:
                    self._client.delete_model_version_tag(version.name, version.version, key)

    def holder(self, name: str, alias: str) -> int | None:
        """The number of the version that has the alias."""
        number = self._aliases(name).get(alias)
        return None if number is None else int(number)

    def _aliases(self, name: str) -> dict[str, str]:
        with _asking(f"read the aliases of {name!r}"):
            return dict(self._client.get_registered_model(name).aliases)

    def move_alias(self, version: ModelVersion, alias: str) -> None:
        with _asking(f"move the alias {alias!r}"):
            self._client.set_registered_model_alias(version.name, alias, version.version)

    def remove_alias(self, name: str, alias: str) -> None:
        with _asking(f"remove the alias {alias!r}"):
            self._client.delete_registered_model_alias(name, alias)


class UnityCatalog(Registry):
    """Databricks' registry. It ignores letter case in names and aliases, and limits tags."""

    tag_prefix = "certmark_"  # A key may hold no dot.
    _TAG_CHARACTERS = 256

    def _search(self, name: str, token: str | None) -> tuple[list[ModelVersion], str]:
        """It takes no order, and needs the filter."""
        query = f"name = '{name}'"
        page = self._client.search_model_versions(query, max_results=1000, page_token=token)
        return list(page), page.token or ""

    def with_tags(self, listed: ModelVersion) -> ModelVersion:
        """Its search returns none."""
        return self.version(uri_of(listed))

    def _source(self, version: ModelVersion) -> str:
        """Only this address comes with credentials for the storage behind it."""
        return uri_of(version)

    def tag(self, version: ModelVersion, tags: Mapping[str, str | None]) -> None:
        """A long value is split between words, and goes on in `KEY_2`, `KEY_3` and so on."""
        parts: dict[str, str | None] = {}
        for key, value in tags.items():
            parts |= {
                old: None for old in self.tags(version) if re.fullmatch(rf"{key}(_\d+)?", old)
            }
            for number, part in enumerate(textwrap.wrap(value or "", self._TAG_CHARACTERS), 1):
                parts[key if number == 1 else f"{key}_{number}"] = part
        super().tag(version, parts)

    def holder(self, name: str, alias: str) -> int | None:
        holders = {each.lower(): int(number) for each, number in self._aliases(name).items()}
        return holders.get(alias.lower())


def open_registry() -> Registry:
    """The one that MLflow's own settings name. With no tracking URI, its server is that too."""
    is_tracked = mlflow.is_tracking_uri_set()
    # Left to itself, MLflow would make an empty registry in the current folder.
    if not (is_tracked or os.environ.get("MLFLOW_REGISTRY_URI")):
        detail = "No registry is named. Set MLFLOW_TRACKING_URI or MLFLOW_REGISTRY_URI."
        raise RegistryError("no_registry", detail)
    with _asking("open the registry"):
        uri = mlflow.get_registry_uri()
    scheme = uri.partition(":")[0]
    if scheme == "uc":
        raise RegistryError(
            "unsupported_registry",
            "MLflow's client sets no tags or aliases in the open-source Unity Catalog. Download "
            "the version with `mlflow artifacts download`, and gate that folder.",
        )
    tracking = (
        mlflow.get_tracking_uri() if is_tracked else re.sub("^databricks-uc", "databricks", uri)
    )
    return (UnityCatalog if scheme == "databricks-uc" else Registry)(tracking)
