"""The routes that need no API key: what verifies a certificate, the probes and the metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select

from certmark_app.metrics import Metrics
from certmark_app.problems import Refusal
from certmark_app.routes.dependencies import TheService
from certmark_core.certificates.revocations import sign_revocations
from certmark_core.schemas.views import Readiness, SigningKeys, SigningKeyView
from certmark_store import heartbeat, public_keys
from certmark_store.database import require_writable
from certmark_store.store import require_marker
from certmark_store.tables import Now

router = APIRouter()


@router.get("/v1/signing-keys", tags=["signing"])
def list_signing_keys(service: TheService) -> SigningKeys:
    """Every key that this service has signed with, retired ones included, but no revoked one."""
    with service.store.database.read() as session:
        own = [key for key in public_keys.own(session) if not key.revoked_at]
    return SigningKeys(keys=tuple(SigningKeyView(id=key.id, pem=key.pem) for key in own))


@router.get("/v1/revocations", tags=["signing"])
def download_revocations(service: TheService) -> Response:
    """The signed list of revoked keys and certificates, for `certmark check --revocations`."""
    with service.store.database.write() as session:
        key = service.signer.key(session)
        now = session.scalars(select(Now())).one()
        # In this order, a key that is revoked between the two queries hides no certificate.
        jobs = public_keys.revoked_jobs(session)
        own = public_keys.own(session)
        keys = [row.id for row in own if row.revoked_at]
        signed = sign_revocations(key, now, keys, jobs, [row.id for row in own])
    return Response(signed, media_type="application/json", headers={"Cache-Control": "no-store"})


@router.get("/healthz", tags=["health"])
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz", tags=["health"])
def readyz(service: TheService) -> Readiness:
    """The database, the blobs, the signing key and the broker or embedded worker can be used."""
    with service.store.database.read() as session:
        service.signer.require_usable(session)
        workers = len(heartbeat.live_devices(session))
        if service.store.settings.is_cluster:
            require_writable(session)
    service.store.blobs.backend.probe()
    require_marker(service.store)
    if not service.workers.is_ready():
        detail = "The service cannot reach its workers. Check the broker, or the worker's log."
        raise Refusal(503, "unavailable", detail)
    return Readiness(workers=workers)


@router.get("/metrics", tags=["health"], response_class=PlainTextResponse)
def metrics(service: TheService) -> PlainTextResponse:
    """For Prometheus. They cover the whole installation, whichever process is asked."""
    with service.store.database.read() as session:
        return PlainTextResponse(generate_latest(Metrics(session)), media_type=CONTENT_TYPE_LATEST)
