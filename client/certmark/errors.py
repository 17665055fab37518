"""What the client raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class CertmarkError(Exception):
    """`code` is for programs. The message names the cause and the remedy."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class ServiceError(CertmarkError):
    """The service refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, code: str, detail: str, status: int | None = None) -> None:
        super().__init__(code, detail)
        self.status = status


class UploadRejectedError(CertmarkError):
    """A worker could not read a model or a data set."""


class JobFailedError(CertmarkError):
    """A job failed or was cancelled. A job whose verdict is `fail` has not failed."""


class RegistryError(CertmarkError):
    """MLflow refused a request, or could not be reached."""


@contextmanager
def full_package_needed() -> Iterator[None]:
    """Explain a failed import in the block, if only `certmark-client` is installed."""
    try:
        yield
    except ModuleNotFoundError as missing:
        if find_spec("certmark_store") is not None:
            raise
        raise CertmarkError(
            "needs_full_package",
            "This needs the full package `certmark`, and only `certmark-client` is installed. "
            "Install `certmark` in its place. To use a running service, set CERTMARK_URL.",
        ) from missing
