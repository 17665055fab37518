"""What surrounds every request: its id and log line, its caller, and the limits on its body."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from certmark_app.problems import Refusal, answer_to
from certmark_app.service import CALLER, Service
from certmark_core.schemas.usage import Usage
from certmark_store import quotas
from certmark_store.errors import OverQuotaError
from certmark_store.logs import about
from certmark_store.lookup import ID_PATTERN

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 4 << 20
MAX_JSON_SECONDS = 60

OPEN_PATHS = ("/v1/signing-keys", "/v1/revocations")
_UPLOAD_PATHS = ("/v1/models", "/v1/datasets", "/v1/properties")
# A form's own lines take less than this. The exact check of the quota comes once it is parsed.
_FORM_BYTES = 1 << 20
_HEADER = "x-request-id"


class _Body:
    """Stands in for `receive`, and holds a request's body to the limits."""

    def __init__(self, receive: Receive, service: Service, is_upload: bool) -> None:
        settings = service.store.settings
        self._receive, self._is_upload, self._received = receive, is_upload, 0
        self._most_bytes = settings.max_upload_bytes if is_upload else MAX_JSON_BYTES
        self.usage: Usage | None = None
        self._most_seconds = settings.max_body_seconds
        if not is_upload:
            self._most_seconds = min(self._most_seconds, MAX_JSON_SECONDS)
        self._deadline: float | None = asyncio.get_running_loop().time() + self._most_seconds

    def _refusal(self, code: str, limit: str, setting: str) -> Refusal:
        remedy = f", or raise CERTMARK_{setting}" if self._is_upload else ""
        detail = f"The body is over the limit of {limit}. Send less{remedy}."
        return Refusal(413, code, detail, Connection="close")

    def require_room(self, size: int) -> None:
        if size > self._most_bytes:
            raise self._refusal("too_large", f"{self._most_bytes:,} bytes", "MAX_UPLOAD_BYTES")
        try:
            quotas.require_room(self.usage, max(size - _FORM_BYTES, 1))
        except OverQuotaError as error:
            raise Refusal(413, error.code, str(error), Connection="close") from error

    async def __call__(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError as error:
            limit = f"{self._most_seconds:,g} seconds to send it"
            raise self._refusal("too_slow", limit, "MAX_BODY_SECONDS") from error
        if not message.get("more_body"):
            self._deadline = None
        self._received += len(message.get("body", b""))
        self.require_room(self._received)
        return message


@dataclass(frozen=True)
class Admission:
    """Checks the API key and sets the body's limits before it is read. Refusals are raised."""

    app: ASGIApp
    service: Service

    def _usage(self, project: str) -> Usage | None:
        with self.service.store.database.read() as session:
            return quotas.if_limited(session, self.service.store.settings, project)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        body = _Body(receive, self.service, path in _UPLOAD_PATHS)
        if path.startswith("/v1/") and path not in OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            key = key.strip() if scheme.lower() == "bearer" else ""
            scope[CALLER] = await run_in_threadpool(self.service.caller, key)
        if path in _UPLOAD_PATHS and scope["method"] == "POST":
            body.usage = await run_in_threadpool(self._usage, scope[CALLER].project)
        body.require_room(int(headers.get("content-length", 0)))
        await self.app(scope, body if scope["method"] == "POST" else receive, send)


def _facts(scope: Scope, location: str) -> dict[str, str]:
    """Only the route and well-formed ids: a path or a query may hold anything, even a key."""
    facts = {"method": scope["method"], "route": getattr(scope.get("route"), "path", "")}
    if caller := scope.get(CALLER):
        facts |= {"project": caller.project, "key": caller.key}
    for part in (*scope["path"].split("/"), *location.split("/")):
        if re.fullmatch(ID_PATTERN, part) and part.startswith(("job_", "model_", "dataset_")):
            facts[part.partition("_")[0]] = part
    return facts


@dataclass(frozen=True)
class RequestLog:
    """Gives each request an id and a line in the log, and each error an answer."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        given = Headers(scope=scope).get(_HEADER, "")
        request = given if re.fullmatch(r"[0-9a-fA-F-]{8,64}", given) else secrets.token_hex(8)
        began, status, location = time.monotonic(), 0, ""

        async def send_with_id(message: Message) -> None:
            nonlocal status, location
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers[_HEADER] = request
                status, location = message["status"], headers.get("location", "")
            await send(message)

        with about(request=request):
            try:
                await self.app(scope, receive, send_with_id)
            except Exception as error:
                if status:
                    raise  # The server breaks the connection off, so the caller sees the loss.
                await answer_to(error)(scope, receive, send_with_id)
            finally:
                is_routine = status < 400 and not scope["path"].startswith("/v1/")
                seconds = round(time.monotonic() - began, 4)
                facts = _facts(scope, location) | {"status": status, "seconds": seconds}
                log.log(logging.DEBUG if is_routine else logging.INFO, "Answered.", extra=facts)
