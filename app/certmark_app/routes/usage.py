"""How much of its quota a project uses."""

from fastapi import APIRouter

from certmark_app.routes.dependencies import TheProject, TheService
from certmark_core.schemas.usage import Usage
from certmark_store import quotas

router = APIRouter(prefix="/v1", tags=["usage"])


@router.get("/usage")
def get_usage(project: TheProject, service: TheService) -> Usage:
    """The bytes that the project stores, beside its quota."""
    with service.store.database.read() as session:
        return quotas.usage(session, service.store.settings, project)
