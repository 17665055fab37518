"""Callbacks, delivered to a receiver that the test runs."""

import base64
import hmac
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from certmark_core.schemas.errors import InputError
from certmark_store.hosts import allowed_callback
from certmark_store.settings import Settings
from support import servers
from support.requests import job_body, problem, upload_tiny


@contextmanager
def receiver(statuses):
    """Answers with `statuses` in turn. Yields its host and port, and the requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.append((self.path, self.headers, body))
            self.send_response(statuses[len(seen) - 1])
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


@pytest.mark.slow
def test_a_signed_callback_follows_no_redirect_and_is_retried_after_a_restart(tiny, tmp_path):
    with receiver([307, 204, 410]) as (host, seen):
        url = f"http://{host}/hook?token=only-for-the-receiver"
        with servers.serving(data=tmp_path, callback_hosts=host) as server:
            client, ids = server.client, upload_tiny(server.client, tiny)
            job = client.certify_watermark(**ids, noise_std=0.05, samples=100, callback_url=url)
            statement = client.certificate(job.certificate).model_dump_json()
            assert "only-for" not in statement + job.model_dump_json()
            servers.until(lambda: seen)
            server.process.terminate()
            server.process.wait()
        with servers.serving(data=tmp_path, callback_hosts=host) as server:
            servers.until(lambda: server.client.job(job.id).callback == "delivered")
            secret = server.command("callback-secret").stdout.strip()

            body = job_body(ids, samples=10**7, callback_url=url)
            gone = server.client.cancel(server.http.post("/v1/jobs", json=body).json()["id"]).id
            servers.until(lambda: server.client.job(gone).callback == "failed")

    assert [path for path, _, _ in seen] == ["/hook?token=only-for-the-receiver"] * 3
    assert [headers["webhook-id"] for _, headers, _ in seen] == [job.id, job.id, gone]
    events = [json.loads(body) for _, _, body in seen]
    assert [event["type"] for event in events] == ["job.succeeded"] * 2 + ["job.cancelled"]
    assert events[1]["data"]["certificate"] == job.certificate
    for _, headers, body in seen:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        digest = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
        assert headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_no_host_is_allowed_by_default(server, tiny_ids):
    with receiver([204]) as (host, seen):
        body = job_body(tiny_ids, callback_url=f"http://{host}/")
        assert "CERTMARK_CALLBACK_HOSTS" in problem(server.http.post("/v1/jobs", json=body), 422)
    assert not seen


HOSTS = Settings(callback_hosts="CI.example, hooks.example:8443; plain.example:443")


@pytest.mark.parametrize(
    "url",
    [
        "https://ci.example/a",
        "http://Ci.Example:80",
        "https://hooks.example:8443",
        "https://plain.example",
    ],
)
def test_an_allowed_host_in_any_spelling(url):
    assert allowed_callback(url, HOSTS).host.endswith(".example")


@pytest.mark.parametrize(
    "url",
    [
        "https://ci.example:8443",
        "https://hooks.example",
        "http://plain.example",
        "https://ci.example.other.example",
        "https://ci.example@other.example",
        "https://other.example/ci.example",
        "https://other.example#@ci.example",
    ],
)
def test_a_host_that_only_looks_allowed(url):
    with pytest.raises(InputError, match="has not allowed"):
        allowed_callback(url, HOSTS)
