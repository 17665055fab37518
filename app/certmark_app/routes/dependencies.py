"""What a route can ask for: the service, its caller, and the caller's project."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from certmark_app.roles import owners_only
from certmark_app.service import CALLER, Service
from certmark_store.api_keys import Caller


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


# The door has checked the key by now. This dependency puts it in the OpenAPI document.
async def _caller(request: Request, _: Annotated[object, Depends(HTTPBearer())]) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


TheService = Annotated[Service, Depends(_service)]
TheCaller = Annotated[Caller, Depends(_caller)]


async def _project(caller: TheCaller) -> str:
    return caller.project


async def _owned_project(caller: TheCaller) -> str:
    owners_only(caller, "use this route")
    return caller.project


TheProject = Annotated[str, Depends(_project)]
OwnedProject = Annotated[str, Depends(_owned_project)]
