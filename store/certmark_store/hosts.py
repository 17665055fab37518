"""The hosts that the operator lets the service call. None is allowed by default."""

import re

import httpx

from certmark_core.schemas.errors import InputError
from certmark_store.settings import Settings


def _allowed(url: str, hosts: str, field: str, refusal: tuple[str, str, str]) -> httpx.URL:
    """Parsed by the library that will send to it, so the two cannot differ about the host."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError("invalid_request", f"`{field}` is not a URL.", "Correct it.") from error
    # Without its port, an entry stands for 80 and 443 alone.
    place = parsed.netloc.decode()
    spellings = (
        {place} if parsed.port else {place, f"{place}:{443 if parsed.scheme == 'https' else 80}"}
    )
    if spellings.isdisjoint(re.findall(r"[^,;\s]+", hosts.lower())):
        code, calls, remedy = refusal
        raise InputError(code, f"The operator has not allowed {calls} to {place!r}.", remedy)
    return parsed


def allowed_callback(url: str, settings: Settings) -> httpx.URL:
    remedy = "Have it added to CERTMARK_CALLBACK_HOSTS, or poll the job."
    refusal = "callback_not_allowed", "callbacks", remedy
    return _allowed(url, settings.callback_hosts, "callback_url", refusal)


def allowed_endpoint(url: str, settings: Settings) -> httpx.URL:
    remedy = "Have it added to CERTMARK_ENDPOINT_HOSTS, for the API and for the workers."
    refusal = "endpoint_not_allowed", "queries", remedy
    return _allowed(url, settings.endpoint_hosts, "endpoint", refusal)
