"""Probes and metrics, for whatever runs the service. They need no key."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from certmark_app.metrics import Metrics
from certmark_app.problems import Refusal
from certmark_app.routes.dependencies import TheService
from certmark_core.schemas.views import Readiness
from certmark_store import blob_marker, presence

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def readyz(service: TheService) -> Readiness:
    """The database, the blobs, the signing key and the broker or embedded worker can be used."""
    with service.store.database.read() as session:
        service.signer.require_usable(session)
        workers = len(presence.live_devices(session))
    service.store.blobs.backend.probe()
    blob_marker.require_mark(service.store)
    if not service.workers.is_ready():
        detail = "The service cannot reach its workers. Check the broker, or the worker's log."
        raise Refusal(503, "unavailable", detail)
    return Readiness(workers=workers)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService) -> PlainTextResponse:
    """For Prometheus. They cover the whole installation, whichever process is asked."""
    with service.store.database.read() as session:
        return PlainTextResponse(generate_latest(Metrics(session)), media_type=CONTENT_TYPE_LATEST)
