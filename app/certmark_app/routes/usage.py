"""Whose key is calling, and how much of its quota that project uses."""

from fastapi import APIRouter

from certmark_app.routes.dependencies import TheCaller, TheProject, TheService
from certmark_core.schemas.usage import Usage
from certmark_core.schemas.views import CallerView
from certmark_store import quotas
from certmark_store.tables import Project

router = APIRouter(prefix="/v1", tags=["project"])


@router.get("/caller")
def get_caller(caller: TheCaller, service: TheService) -> CallerView:
    """The project and the role of this key."""
    with service.store.database.read() as session:
        name = session.get_one(Project, caller.project).name
    return CallerView(project=name, role="owner" if caller.is_owner else "pipeline")


@router.get("/usage")
def get_usage(project: TheProject, service: TheService) -> Usage:
    """The bytes that the project stores, beside its quota."""
    with service.store.database.read() as session:
        return quotas.usage(session, service.store.settings, project)
