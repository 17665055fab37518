"""The API key and the body's size, both checked before any of the body is read."""

from dataclasses import dataclass

from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from certmark_app.problems import database_unreachable, problem_response
from certmark_app.service import Service

MAX_JSON_BYTES = 4 << 20

_OPEN_PATHS = ("/v1/signing-keys",)
_UPLOAD_PATHS = ("/v1/models", "/v1/datasets")


@dataclass(frozen=True)
class Gate:
    app: ASGIApp
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or not path.startswith("/v1/") or path in _OPEN_PATHS:
            await self.app(scope, receive, send)
            return
        is_upload = path in _UPLOAD_PATHS
        limit = self.service.store.settings.max_upload_bytes if is_upload else MAX_JSON_BYTES
        too_large = f"The body is over the limit of {limit:,} bytes. " + (
            "Upload less, or raise CERTMARK_MAX_UPLOAD_BYTES." if is_upload else "Send less."
        )
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise HTTPException(413, too_large)
            return message

        refusal = await self._identify(scope, headers)
        if refusal is None and int(headers.get("content-length", 0)) > limit:
            refusal = problem_response(413, "too_large", too_large)
        await (refusal or self.app)(scope, receive_within_limit, send)

    async def _identify(self, scope: Scope, headers: Headers) -> Response | None:
        """Note the caller's project in the scope, or return the refusal."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        try:
            project = await run_in_threadpool(self.service.project_of, key.strip())
        except (OperationalError, PoolTimeoutError):
            return database_unreachable()
        if project is None or scheme.lower() != "bearer":
            detail = (
                f"The API key is {'not known' if key else 'missing'}. Send `Authorization: Bearer "
                "KEY`, with the key that `certmark serve` was given or made."
            )
            return problem_response(401, "unauthorized", detail, **{"WWW-Authenticate": "Bearer"})
        scope["certmark.project"] = project
        return None
