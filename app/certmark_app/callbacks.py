"""Tell a job's `callback_url` that it has ended, by the Standard Webhooks specification."""

import asyncio
import json
import logging
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
from standardwebhooks import Webhook

from certmark_core.schemas.errors import InputError
from certmark_store import callbacks
from certmark_store.callbacks import Delivery
from certmark_store.hosts import allowed_callback
from certmark_store.logs import about
from certmark_store.store import Store

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_AT_ONCE = 32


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
            url = allowed_callback(delivery.url, store.settings)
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
