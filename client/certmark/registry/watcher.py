"""Gate every version of some registered models, from inside `certmark serve`."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from certmark.client import Client
from certmark.errors import CertmarkError
from certmark.gating.rules import Rules
from certmark.registry.model_versions import ModelVersion, open_registry, uri_of
from certmark.registry.promotion import gate_version, is_gated
from certmark.registry.taking_back import RevokedCertificates, take_back_if_revoked
from certmark_core.schemas.errors import InputError

log = logging.getLogger(__name__)

_UNCHECKED = "was not checked for revocations"


class RegistryWatcher:
    """Polling finds all the work. A webhook only starts the next poll early, so one that is lost
    costs time, and one that is repeated costs nothing. The registry's tags say what is done.

    It is a client of the server that it runs in. With no `api_key`, that server is to accept its
    `passing_key`.
    """

    def __init__(
        self, policies: Sequence[Rules], poll_seconds: float, *, secret: str, api_key: str
    ) -> None:
        if not all(policy.mlflow.models for policy in policies):
            cause = "A watched policy must say which registered models it is for."
            raise InputError("bad_policy", cause, 'Add `models = ["NAME"]` under [mlflow].')
        names = Counter(name for policy in policies for name in set(policy.mlflow.models))
        if shared := [name for name, count in names.items() if count > 1]:
            cause = f"Several policies watch {shared[0]!r}, and a version holds one verdict."
            raise InputError("bad_policy", cause, "Put all of that model's checks in one policy.")
        self._policies = {name: policy for policy in policies for name in policy.mlflow.models}
        self._registry = open_registry()
        self._poll_seconds, self._secret = poll_seconds, secret
        self.passing_key = None if api_key else secrets.token_urlsafe(32)
        self._key = api_key or self.passing_key
        self._wake, self._stop = threading.Event(), threading.Event()

    @contextmanager
    def watching(self, app: Any, url: str) -> Iterator[None]:
        """A job in hand at the end is left running, and is found again after the next start."""
        if self._secret:
            app.include_router(_webhook_routes(self._secret, self._wake.set))
        url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        client = Client(url, self._key, use_proxies=False)
        threading.Thread(target=self._run, args=[client], daemon=True).start()
        # Gating one version can take hours, and a revocation does not wait for it.
        threading.Thread(target=self._watch_revocations, args=[url], daemon=True).start()
        try:
            yield
        finally:
            self._stop.set()
            self._wake.set()

    def _run(self, client: Client) -> None:
        with client:
            for name in self._policies:
                with _logged(name):
                    if not self._registry.versions(name):
                        log.warning("The registry has no version of %r yet.", name)
            while not self._stop.is_set():
                self._poll(client)
                self._wake.wait(self._poll_seconds)
                self._wake.clear()

    def _poll(self, client: Client) -> None:
        """Try each waiting version once. Models take turns, and the newest version goes first."""
        seen: set[str] = set()
        busy = list(self._policies)
        while busy and not self._stop.is_set():
            busy = [name for name in busy if self._gate_next(name, seen, client)]

    def _gate_next(self, name: str, seen: set[str], client: Client) -> bool:
        """False once nothing more can be done for this model until the next poll."""
        policy, registry = self._policies[name], self._registry
        with _logged(name):
            if version := self._next_waiting(name, seen, client):
                requests = policy.requests(client)
                with _logged(uri := uri_of(version)):
                    done = gate_version(
                        policy, requests, registry, version, client, may_go_back=False
                    )
                    log.info("%r: %s. %s", uri, done.verdict, done.registry_note)
                return True
        return False

    def _next_waiting(self, name: str, seen: set[str], client: Client) -> ModelVersion | None:
        """The newest version that is to be gated. Each one that it looks at is added to `seen`."""
        policy, registry = self._policies[name], self._registry
        for listed in registry.versions(name):
            if (uri := uri_of(listed)) in seen:
                continue
            seen.add(uri)
            with _logged(uri):
                if is_gated(policy, registry, version := registry.with_tags(listed)):
                    continue
                # A changed policy would certify it afresh, so no remembered answer will do.
                if not policy.mlflow.take_back_revoked or not take_back_if_revoked(
                    policy, registry, version, client, RevokedCertificates()
                ):
                    return version
        return None

    def _watch_revocations(self, url: str) -> None:
        names = [name for name, p in self._policies.items() if p.mlflow.take_back_revoked]
        known = RevokedCertificates()
        while names and not self._stop.is_set():
            # A client that has had an answer would wait a minute for a list that cannot be signed.
            with _logged(url, _UNCHECKED), Client(url, self._key, use_proxies=False) as client:
                known.refresh(client)
                for name in names:
                    self._take_back(name, client, known)
            self._stop.wait(self._poll_seconds)

    def _take_back(self, name: str, client: Client, known: RevokedCertificates) -> None:
        policy, registry = self._policies[name], self._registry
        with _logged(name, _UNCHECKED):
            for listed in registry.versions(name):
                with _logged(uri_of(listed), _UNCHECKED):
                    version = registry.with_tags(listed)
                    take_back_if_revoked(policy, registry, version, client, known)


@contextmanager
def _logged(subject: str, failure: str = "was not gated") -> Iterator[None]:
    """Nothing may end one of the watcher's threads."""
    try:
        yield
    except (CertmarkError, InputError, OSError) as error:
        log.warning("%r %s. %s", subject, failure, error)
    except Exception:
        log.exception("%r %s.", subject, failure)


# MLflow signs as Standard Webhooks do, under names of its own.
_HEADERS = {
    "webhook-id": "x-mlflow-delivery-id",
    "webhook-timestamp": "x-mlflow-timestamp",
    "webhook-signature": "x-mlflow-signature",
}


def _webhook_routes(secret: str, wake: Callable[[], None]) -> APIRouter:
    router, verifier = APIRouter(tags=["registry"]), Webhook(secret.encode())

    @router.post("/hooks/mlflow", status_code=204)
    async def mlflow_webhook(request: Request) -> Response:
        """Look at the watched registry now. It takes MLflow's signature in place of an API key."""
        headers = {ours: request.headers.get(theirs, "") for ours, theirs in _HEADERS.items()}
        try:
            verifier.verify(await request.body(), headers, json_parse=False)
        except WebhookVerificationError as error:
            detail = (
                "The signature is missing, wrong or over five minutes old. Give MLflow's webhook "
                "the secret in CERTMARK_MLFLOW_WEBHOOK_SECRET, and check both clocks."
            )
            raise HTTPException(401, detail) from error
        wake()
        return Response(status_code=204)

    return router
