"""Every error as an RFC 9457 problem document."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from certmark_app.signing_key import SigningKeyError
from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.errors import InputError, Problem, invalid_fields
from certmark_store.blobs import BlobsUnreachableError, DamagedBlobError
from certmark_store.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    OverQuotaError,
    QueueFullError,
    is_disk_full,
)

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[Exception], int] = {
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    OverQuotaError: 413,
    QueueFullError: 429,
    DamagedBlobError: 500,
}
_OUTAGES: dict[type[Exception], str] = {
    OperationalError: "reach its database",
    PoolTimeoutError: "reach its database",
    BlobsUnreachableError: "reach the place where it keeps files",
    SigningKeyError: "use its signing key",
}
_ADVICE = {
    404: "There is no such route. /docs lists them all.",
    405: "This route does not take that method. /docs lists them all.",
}
# Starlette holds a form to its limits, and names each one, but answers 400.
_FORM_LIMITS = ("Too many files", "Too many fields")
_RETRY_AFTER = {429: "30", 503: "2"}


class ProblemDocument(Problem):
    type: str
    title: str
    status: int


class Refusal(HTTPException):
    """FastAPI lets only its own kind of exception out of the reading of a body."""

    def __init__(self, status: int, code: str, detail: str, **headers: str) -> None:
        super().__init__(status, detail, headers)
        self.code = code


def _as_refusal(error: Exception) -> Refusal:
    if is_disk_full(error):
        log.error("The disk is full.")
        detail = "The service's disk is full, and nothing was stored. Free some space."
        return Refusal(507, "disk_full", detail)
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException) and error.detail.startswith(_FORM_LIMITS):
        return Refusal(413, "too_large", f"{error.detail} Send fewer, or send one zip file.")
    if isinstance(error, HTTPException):
        status = error.status_code
        code, detail = HTTPStatus(status).name.lower(), _ADVICE.get(status, error.detail)
        return Refusal(status, code, detail, **error.headers or {})
    for kind, task in _OUTAGES.items():
        if isinstance(error, kind):
            log.warning("The service cannot %s: %s", task, getattr(error, "orig", error))
            return Refusal(503, "unavailable", f"The service cannot {task}. Try again shortly.")
    if isinstance(error, CheckError):
        detail = f"This version cannot read the certificate. {error}"
        return Refusal(422, "unreadable_certificate", detail)
    if isinstance(error, InputError):
        return Refusal(_STATUSES.get(type(error), 422), error.code, str(error))
    log.error("The request raised an error.", exc_info=error)
    detail = "This is a fault in certmark. The log has the details, under this X-Request-Id."
    return Refusal(500, "internal_error", detail)


def answer_to(error: Exception) -> JSONResponse:
    refusal = _as_refusal(error)
    status, headers = refusal.status_code, dict(refusal.headers or {})
    if status in _RETRY_AFTER:
        headers["Retry-After"] = _RETRY_AFTER[status]
    document = ProblemDocument(
        type=f"urn:certmark:problem:{refusal.code}",
        title=HTTPStatus(status).phrase,
        status=status,
        code=refusal.code,
        detail=refusal.detail.encode(errors="replace").decode(),
    )
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def answer_with_problems(app: FastAPI) -> None:
    """Replace FastAPI's own answers. Every other error rises to `RequestLog`."""

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        if isinstance(error.body, bytes):
            detail = "The body was not sent as JSON. Add `Content-Type: application/json`."
            return answer_to(Refusal(422, "invalid_request", detail))
        # A location starts with where the field was sent, and for a job then with its kind.
        is_job = request.method == "POST" and request.url.path == "/v1/jobs"
        errors = [
            each | {"loc": each["loc"][2 if is_job and each["loc"][0] == "body" else 1 :]}
            for each in error.errors()
        ]
        return answer_to(invalid_fields(errors))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> JSONResponse:
        return answer_to(error)
