"""Every error as an RFC 9457 problem document."""

import errno
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from certmark_core.schemas.errors import InputError, Problem, invalid_fields
from certmark_store.errors import ConflictError, NotFoundError

MEDIA_TYPE = "application/problem+json"

_STATUSES: dict[type[Exception], int] = {NotFoundError: 404, ConflictError: 409}
_ADVICE = {
    404: "There is no such route. /docs lists them all.",
    405: "This route does not take that method. /docs lists them all.",
}


class ProblemDocument(Problem):
    type: str
    title: str
    status: int


def problem_response(status: int, code: str, detail: str, **headers: str) -> JSONResponse:
    document = ProblemDocument(
        type=f"urn:certmark:problem:{code}",
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=detail.encode(errors="replace").decode(),
    )
    return JSONResponse(document.model_dump(), status, headers, MEDIA_TYPE)


def database_unreachable() -> JSONResponse:
    detail = "The service cannot reach its database. Try again shortly."
    return problem_response(503, "unavailable", detail, **{"Retry-After": "2"})


def answer_with_problems(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    def refused(_: Request, error: InputError) -> JSONResponse:
        return problem_response(_STATUSES.get(type(error), 422), error.code, str(error))

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        if isinstance(error.body, bytes):
            detail = "The body was not sent as JSON. Add `Content-Type: application/json`."
            return problem_response(422, "invalid_request", detail)
        # A location starts with where the field was sent, and for a job then with its kind.
        skip = 2 if request.method == "POST" and request.url.path == "/v1/jobs" else 1
        errors = [each | {"loc": each["loc"][skip:]} for each in error.errors()]
        return refused(request, invalid_fields(errors))

    @app.exception_handler(HTTPException)
    def http_error(_: Request, error: HTTPException) -> JSONResponse:
        status = error.status_code
        code = "too_large" if status == 413 else HTTPStatus(status).name.lower()
        return problem_response(
            status, code, _ADVICE.get(status, error.detail), **error.headers or {}
        )

    @app.exception_handler(OperationalError)
    @app.exception_handler(PoolTimeoutError)
    def unavailable(_: Request, __: Exception) -> JSONResponse:
        return database_unreachable()

    @app.exception_handler(Exception)
    def crashed(_: Request, error: Exception) -> JSONResponse:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            detail = "The service's disk is full, and nothing was stored. Free some space."
            return problem_response(507, "disk_full", detail)
        detail = "This is a fault in certmark. The service's log has the details."
        return problem_response(500, "internal_error", detail)
