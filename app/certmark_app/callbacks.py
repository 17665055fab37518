"""Tell a job's `callback_url` that it has ended, by the Standard Webhooks specification."""

import asyncio
import json
import logging
import re
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
from standardwebhooks import Webhook

from certmark_core.schemas.errors import InputError
from certmark_store import callbacks
from certmark_store.callbacks import Delivery
from certmark_store.logs import about
from certmark_store.settings import Settings
from certmark_store.store import Store

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_AT_ONCE = 32


def allowed_url(url: str, settings: Settings) -> httpx.URL:
    """Parsed by the library that will send to it, so the two cannot differ about the host."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(
            "invalid_request", "`callback_url` is not a URL.", "Correct it."
        ) from error
    # Without its port, an entry stands for 80 and 443 alone.
    place = parsed.netloc.decode()
    spellings = (
        {place} if parsed.port else {place, f"{place}:{443 if parsed.scheme == 'https' else 80}"}
    )
    if spellings.isdisjoint(re.findall(r"[^,;\s]+", settings.callback_hosts.lower())):
        raise InputError(
            "callback_not_allowed",
            f"The operator has not allowed callbacks to {place!r}.",
            "Have it added to CERTMARK_CALLBACK_HOSTS, or poll the job.",
        )
    return parsed


def _request(delivery: Delivery) -> tuple[str, dict[str, str]]:
    """Each attempt has the same id and body, and a fresh time and signature."""
    event = {
        "type": f"job.{delivery.facts['status']}",
        "timestamp": datetime.fromtimestamp(delivery.finished_at, UTC).isoformat(),
        "data": delivery.facts,
    }
    body, now = json.dumps(event), datetime.now(UTC)
    return body, {
        "content-type": "application/json",
        "webhook-id": delivery.job,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(delivery.secret).sign(delivery.job, now, body),
    }


async def _attempt(store: Store, http: httpx.AsyncClient, delivery: Delivery) -> None:
    body, headers = _request(delivery)
    status: int | None = None
    with about(job=delivery.job):
        try:
            url = allowed_url(delivery.url, store.settings)
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                http.stream("POST", url, content=body, headers=headers) as response,
            ):
                status = response.status_code
            log.info("A callback was answered.", extra={"status": status})
        except (InputError, httpx.HTTPError, TimeoutError) as error:
            # Only its kind, since the message may hold the URL and a token in it.
            log.warning("A callback was not delivered.", extra={"error": type(error).__name__})
    delivered = status is not None and httpx.codes.is_success(status)
    callbacks.settle(store.database, delivery, delivered=delivered, retry=status != HTTPStatus.GONE)


def deliver_due(store: Store) -> bool:
    """One attempt at each callback that is due. False if there was none."""
    due = callbacks.claim(store.database, _AT_ONCE, 1.5 * _TIMEOUT_SECONDS)

    async def deliver() -> None:
        async with httpx.AsyncClient(follow_redirects=False, timeout=None) as http:
            await asyncio.gather(*(_attempt(store, http, delivery) for delivery in due))

    if due:
        asyncio.run(deliver())
    return bool(due)
