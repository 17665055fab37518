"""What the routes and the housekeeping share."""

import threading
from typing import Annotated, Protocol

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from certmark_app.credentials import signing_key
from certmark_app.waiting import Watcher
from certmark_store import keys
from certmark_store.store import Store


class Workers(Protocol):
    """The embedded worker's supervisor, or the cluster's broker."""

    def wake(self, waiting: int) -> None: ...

    def is_ready(self) -> bool: ...


class Service:
    """`passing_key` is an API key that is never stored, for a command's private server."""

    def __init__(self, store: Store, workers: Workers, passing_key: str | None = None) -> None:
        self.store, self.workers = store, workers
        self.signing_key = signing_key(store)
        self.watcher = Watcher(store.database)
        self.has_new_work = threading.Event()
        with store.database.write() as session:
            project = keys.default_project(session)
        self._passing = {keys.key_hash(passing_key): project} if passing_key else {}

    def project_of(self, key: str) -> str | None:
        with self.store.database.read() as session:
            return self._passing.get(keys.key_hash(key)) or keys.project_of(session, key)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


# The gate has checked the key by now. This dependency puts it in the OpenAPI document.
async def _project(request: Request, _: Annotated[object, Depends(HTTPBearer())]) -> str:
    return str(request.scope["certmark.project"])


TheService = Annotated[Service, Depends(_service)]
Project = Annotated[str, Depends(_project)]
