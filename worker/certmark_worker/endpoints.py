"""One request to a suspect's endpoint: to an allowed host, bounded in time and in size."""

import asyncio
import ssl
import time
from functools import cache
from http import HTTPStatus

import httpx

from certmark_core.data.messages import printable
from certmark_core.schemas.errors import InputError
from certmark_store.hosts import allowed_endpoint
from certmark_store.settings import Settings

MAX_REPLY_BYTES = 16 << 20

# A request that is put off is tried again for this many times the limit on one try.
_PATIENCE = 5
_FIRST_WAIT_SECONDS = 0.5
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_OBJECTIONS = (400, 413, 422, 500)
_AGAIN = "Nothing was counted. Check the server, and submit the job again."


def request(settings: Settings, url: str, body: bytes | None) -> bytes:
    """As `Inputs.request`."""
    target = allowed_endpoint(url, settings)
    credentials = _credentials(settings, target)
    end, wait = time.monotonic() + _PATIENCE * settings.endpoint_seconds, _FIRST_WAIT_SECONDS
    while True:
        response, reply = asyncio.run(_try(target, body, credentials, settings.endpoint_seconds))
        if response.status_code == HTTPStatus.OK:
            return reply
        if response.status_code not in _BUSY:
            # A server may repeat the request's headers.
            raise _refusal(response, b"" if credentials else reply)
        asked = response.headers.get("retry-after", "")
        pause = max(wait, float(asked) if asked.isascii() and asked.isdigit() else 0)
        if time.monotonic() + pause > end:
            raise InputError(
                "endpoint_throttled",
                f"The endpoint puts requests off with the status {response.status_code}, for "
                f"longer than the {_PATIENCE * settings.endpoint_seconds:g} s that one may wait.",
                "Nothing was counted. Try later, or have CERTMARK_ENDPOINT_SECONDS raised.",
            )
        time.sleep(pause)
        wait *= 2


def _credentials(settings: Settings, target: httpx.URL) -> dict[str, str]:
    """Only those of the very origin, so that a token for https never travels in the clear."""
    for origin, headers in settings.headers_by_origin.items():
        known = httpx.URL(origin)
        if (known.scheme, known.netloc) == (target.scheme, target.netloc):
            return headers
    return {}


@cache
def _authorities() -> ssl.SSLContext:
    """Loading them takes longer than most requests do."""
    return httpx.create_ssl_context()


async def _try(
    url: httpx.URL, body: bytes | None, credentials: dict[str, str], seconds: float
) -> tuple[httpx.Response, bytes]:
    # Nothing is decompressed, so the limit on a reply is one on memory too.
    headers = {"content-type": "application/json", "accept-encoding": "identity", **credentials}
    method, reply = "GET" if body is None else "POST", bytearray()
    try:
        async with (
            asyncio.timeout(seconds),
            httpx.AsyncClient(follow_redirects=False, timeout=None, verify=_authorities()) as http,
            http.stream(method, url, content=body, headers=headers) as response,
        ):
            async for chunk in response.aiter_raw():
                reply += chunk
                if len(reply) > MAX_REPLY_BYTES:
                    cause = f"The endpoint's reply passes the limit of {MAX_REPLY_BYTES >> 20} MiB."
                    raise InputError("endpoint_nonsense", cause, _AGAIN)
    except TimeoutError:
        raise InputError(
            "endpoint_timeout",
            f"The endpoint did not finish a reply within {seconds:g} s.",
            "Nothing was counted. Try later, or have CERTMARK_ENDPOINT_SECONDS raised.",
        ) from None
    except httpx.HTTPError as error:
        # Only a failure to connect is in our own library's words.
        why = f": {error}" if isinstance(error, httpx.ConnectError) else ""
        cause = f"The endpoint gave no reply ({type(error).__name__}{printable(why)})."
        raise InputError("endpoint_unreachable", cause, _AGAIN) from None
    return response, bytes(reply)


def _refusal(response: httpx.Response, reply: bytes) -> InputError:
    said = f"The endpoint answered with the status {response.status_code}"
    if httpx.codes.is_redirect(response.status_code):
        remedy = "Give the URL that answers for itself."
        return InputError("endpoint_redirected", f"{said}, and no redirect is followed.", remedy)
    if response.status_code in _DENIED:
        remedy = "The operator can give credentials for it in CERTMARK_ENDPOINT_HEADERS."
        return InputError("endpoint_denied", f"{said}.", remedy)
    text = reply.decode(errors="replace").strip()
    cause = f"{said}: {printable(text, 300)}" if text else f"{said}."
    if response.status_code in _OBJECTIONS:
        remedy = "Nothing was counted. Check that it takes inputs of this shape."
        return InputError("endpoint_refused", cause, remedy)
    return InputError("endpoint_failed", cause, _AGAIN)
