"""Start a cluster worker in this process."""

import os
import secrets
import socket
import tempfile

from certmark_core.schemas.errors import InputError
from certmark_store import blob_marker, public_keys
from certmark_store.broker import celery_app
from certmark_store.logs import log_as_json
from certmark_store.settings import Settings, warn_of_unknown_settings
from certmark_store.store import Store

_PING_SECONDS = 3


def _require_cluster(settings: Settings) -> None:
    if not settings.is_cluster:
        raise InputError(
            "not_a_cluster",
            "A separate worker needs CERTMARK_DATABASE_URL and CERTMARK_BROKER_URL.",
            "Set both, or use `certmark serve` alone, which has a worker of its own.",
        )


def _require_store(settings: Settings) -> None:
    store = Store.open(settings)
    store.database.migrate()
    with blob_marker.starting(store), store.database.read() as session:
        if any(key.is_own for key in public_keys.listed(session)):  # An API has started.
            blob_marker.require_mark(store)


def answers_here(settings: Settings) -> bool:
    """Whether a worker on this host answers through the broker."""
    _require_cluster(settings)
    replies = celery_app(settings).control.ping(timeout=_PING_SECONDS)
    return any(name.endswith(f"@{socket.gethostname()}") for reply in replies for name in reply)


def run_worker(settings: Settings) -> None:
    """One pool child, which uses every core or one GPU. Returns when told to stop."""
    _require_cluster(settings)
    log_as_json(settings)
    os.environ.update(settings.worker_environment())
    warn_of_unknown_settings()
    _require_store(settings)

    from certmark_worker.cluster import app

    if settings.device == "cuda":
        from certmark_worker.devices import usable_devices

        usable_devices(settings.device)  # Refuse now, and not in a child that Celery restarts.
    # Celery imports from the current folder, so make that an empty one.
    with tempfile.TemporaryDirectory(prefix="certmark-") as empty:
        os.chdir(empty)
        app.conf.imports = ["certmark_worker.cluster"]
        app.worker_main(
            [
                "--quiet",
                "worker",
                "--concurrency=1",
                f"--hostname={secrets.token_hex(4)}@%h",
                "--without-gossip",
                "--without-mingle",
                "--without-heartbeat",
            ]
        )
