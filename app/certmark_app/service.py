"""What the routes and the housekeeping share."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from sqlalchemy.orm import Session

from certmark_app.long_polls import LongPolls
from certmark_app.problems import Refusal
from certmark_app.signers import CommandSigner, Signer
from certmark_core.schemas.errors import InputError
from certmark_store import api_keys, heartbeat
from certmark_store.api_keys import COMMAND, WATCHER, Caller
from certmark_store.store import Store, probing_blobs, set_marker

CALLER = "certmark.caller"

# The embedded worker starts with the API, and says that it is there only once torch has loaded.
_WORKER_START_SECONDS = 60


class Workers(Protocol):
    """The embedded worker's supervisor, or the cluster's broker."""

    def wake(self, waiting: int, installation: str) -> None: ...

    def is_ready(self) -> bool: ...


class Service:
    """`certmark serve`, or with `is_private` the server that a command runs for itself.

    `passing_key` is an owner's key that is never stored, for that command or the registry watcher.
    """

    def __init__(
        self,
        store: Store,
        workers: Workers,
        passing_key: str | None = None,
        *,
        is_private: bool = False,
    ) -> None:
        self.store, self.workers, self.is_private = store, workers, is_private
        self.signer = (CommandSigner if is_private else Signer)(store.settings)
        self.long_polls = LongPolls(store.database)
        self.has_new_work = threading.Event()
        self._began = time.monotonic()
        with probing_blobs(store), store.database.write() as session:
            project = api_keys.ensure_project(session)
            set_marker(store, session)
            self.signer.start(session)
        self.installation = project
        operator = Caller(project, "owner", COMMAND if is_private else WATCHER)
        self._passing = {api_keys.key_hash(passing_key): operator} if passing_key else {}

    def caller(self, key: str) -> Caller:
        if passing := self._passing.get(api_keys.key_hash(key)):
            return passing
        with self.store.database.read() as session:
            row = api_keys.find(session, key) if key else None
        if row is not None and row.revoked_at is None:
            return Caller(row.project_id, row.role, row.id)
        detail = (
            f"The API key is {'revoked' if row else 'not known' if key else 'missing'}. Send "
            "`Authorization: Bearer KEY`, with a key from `certmark serve` or `certmark keys`."
        )
        raise Refusal(401, "unauthorized", detail, **{"WWW-Authenticate": "Bearer"})

    def live_devices(self, session: Session) -> Sequence[str]:
        is_young = time.monotonic() < self._began + _WORKER_START_SECONDS
        is_starting = is_young and not self.store.settings.is_cluster
        return heartbeat.live_devices(session) or ["cpu"] * is_starting

    def require_device(self, session: Session, device: str | None) -> None:
        """A cluster may yet get a GPU, and an embedded service whose worker has none never will."""
        is_alone = not self.store.settings.is_cluster
        if device == "cuda" and is_alone and heartbeat.live_devices(session) == ["cpu"]:
            raise InputError("no_gpu", "This service's worker has no GPU.", "Leave `device` out.")
