"""Probes for whatever runs the service."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from sqlalchemy import select

from certmark_app.problems import problem_response
from certmark_app.service import TheService
from certmark_store.tables import Project

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
def readyz(service: TheService) -> Response:
    """The database answers, and so does the broker or the embedded worker."""
    with service.store.database.read() as session:
        session.execute(select(Project.id).limit(1))
    if not service.workers.is_ready():
        detail = "The service cannot reach its workers. Check the broker, or the worker's log."
        return problem_response(503, "unavailable", detail)
    return JSONResponse({"status": "ok"})
