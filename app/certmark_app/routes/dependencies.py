"""What several routes share: the service, the caller, paging parameters and downloads."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, Query, Request
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer

from certmark_app.permissions import owners_only
from certmark_app.service import CALLER, Service
from certmark_store.api_keys import Caller
from certmark_store.blobs import StoredFile
from certmark_store.errors import NotFoundError
from certmark_store.lookup import ID_PATTERN
from certmark_store.mending import noting_damage
from certmark_store.store import Store
from certmark_store.tables import Json


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


# The middleware has checked the key by now. This dependency puts it in the OpenAPI document.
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


Cursor = Annotated[str | None, Query(pattern=ID_PATTERN, description="The last page's `next`.")]
Limit = Annotated[int, Query(ge=1, le=200)]
Sha256 = Annotated[str | None, Query(pattern="^[0-9a-fA-F]{64}$")]

DEFAULT_LIMIT = 50


class Download(StreamingResponse):
    media_type = "application/octet-stream"


def _read(store: Store, file: StoredFile) -> Iterator[bytes]:
    with noting_damage(store):
        yield from store.blobs.read(file)


def download(store: Store, files: Sequence[Json], name: str | None) -> Download:
    """The file called `name`, or the first one."""
    for file in map(StoredFile.model_validate, files):
        if name in (None, file.name):
            chunks = _read(store, file)
            headers = {
                "Content-Length": str(file.size),
                "Content-Disposition": f"attachment; filename*=utf-8''{quote(file.name, safe='')}",
                "X-Content-Type-Options": "nosniff",
            }
            # With the first chunk in hand, a missing or small damaged blob gets a clear answer.
            return Download(chain([next(chunks)], chunks), headers=headers)
    names = ", ".join(repr(file["name"]) for file in files) or "none"
    raise NotFoundError("not_found", f"There is no file {name!r} here.", f"The files are: {names}.")
