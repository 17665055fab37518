"""The watcher's webhook, with no server, so that `make test-floors` covers its verifier."""

import asyncio
import base64
import hmac
import time

import httpx
import pytest
from fastapi import FastAPI

from certmark.registry.watcher import _webhook_routes


@pytest.mark.parametrize(("secret", "status"), [(b"shared", 204), (b"guessed", 401)])
def test_only_a_signed_webhook_wakes_the_watcher(secret, status):
    app, woken, now = FastAPI(), [], str(int(time.time()))
    app.include_router(_webhook_routes("shared", lambda: woken.append(True)))
    signature = base64.b64encode(hmac.digest(secret, f"1.{now}.body".encode(), "sha256"))
    fields = {"delivery-id": "1", "timestamp": now, "signature": f"v1,{signature.decode()}"}
    headers = {f"x-mlflow-{name}": value for name, value in fields.items()}

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
    answer = asyncio.run(client.post("/hooks/mlflow", content=b"body", headers=headers))

    assert (answer.status_code, bool(woken)) == (status, status == 204)
