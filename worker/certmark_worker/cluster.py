"""A cluster's worker: Celery's parent process, and the one pool child that does the work."""

import os
import secrets
import socket
import tempfile
import threading
import time
from functools import cache
from typing import TYPE_CHECKING

from celery import shared_task
from celery.signals import setup_logging, worker_process_init, worker_process_shutdown

from certmark_core.schemas.errors import InputError
from certmark_store import public_keys
from certmark_store.broker import LOOK_FOR_WORK, celery_app
from certmark_store.logs import log_as_json
from certmark_store.settings import Settings, warn_of_unknown_settings
from certmark_store.store import Store, probing_blobs, require_marker
from certmark_worker import TORCH_ENVIRONMENT

if TYPE_CHECKING:
    from certmark_worker.loop import Worker

# A task returns after about this long, so that a request to stop never waits for a whole job.
_STRETCH_SECONDS = 5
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
    with probing_blobs(store), store.database.read() as session:
        if public_keys.own(session):  # An API has started.
            require_marker(store)


def answers_here(settings: Settings) -> bool:
    """Whether a worker on this host answers through the broker."""
    _require_cluster(settings)
    replies = celery_app(settings).control.ping(timeout=_PING_SECONDS)
    return any(name.endswith(f"@{socket.gethostname()}") for reply in replies for name in reply)


def run_worker(settings: Settings) -> None:
    """One pool child, which uses every core or one GPU. Returns when told to stop."""
    _require_cluster(settings)
    log_as_json(settings)
    os.environ.update(TORCH_ENVIRONMENT | settings.worker_environment())
    warn_of_unknown_settings()
    _require_store(settings)
    app = celery_app(settings)
    if settings.device == "cuda":
        from certmark_worker.devices import require_gpu

        require_gpu()  # Refuse now, and not in a child that Celery restarts.
    # Celery imports from the current folder, so make that an empty one.
    with tempfile.TemporaryDirectory(prefix="certmark-") as empty:
        os.chdir(empty)
        app.conf.imports = [__name__]
        options = ["--concurrency=1", f"--hostname={secrets.token_hex(4)}@%h"]
        unused = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        app.worker_main(["--quiet", "worker", *options, *unused])


@cache
def _worker() -> "Worker":
    """Only the pool child calls this, so Celery's parent process never loads torch."""
    from certmark_worker.loop import Worker

    return Worker(Store.open(Settings()))


def _look_for_work() -> None:
    deadline = time.monotonic() + _STRETCH_SECONDS
    while _worker().work() and time.monotonic() < deadline:
        pass


def _start_child(**_: object) -> None:
    """Warm up, and watch the parent: an orphan would keep its memory for ever."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    _worker()


def _stop_child(**_: object) -> None:
    if _worker.cache_info().currsize:
        _worker().stop()


def _start_logging(**_: object) -> None:
    log_as_json(Settings())


shared_task(name=LOOK_FOR_WORK)(_look_for_work)
setup_logging.connect(_start_logging)
worker_process_init.connect(_start_child)
worker_process_shutdown.connect(_stop_child)
