"""What the client raises."""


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
