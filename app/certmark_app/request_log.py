"""An id and a line in the log for each request, and an answer for each error."""

import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from certmark_app.problems import answer_to
from certmark_app.service import CALLER
from certmark_store.logs import about
from certmark_store.rows import ID_PATTERN

log = logging.getLogger(__name__)

_HEADER = "x-request-id"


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
