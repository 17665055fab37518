"""A cluster's worker: Celery's parent process, and the one pool child that does the work."""

import logging
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from celery import shared_task
from celery.signals import setup_logging, worker_process_init, worker_process_shutdown
from sqlalchemy.exc import OperationalError

from certmark_core.schemas.errors import InputError
from certmark_store import public_keys
from certmark_store.broker import LOOK_FOR_WORK, Broker, celery_app
from certmark_store.logs import die_with_any_thread, log_as_json
from certmark_store.settings import Settings, warn_of_unknown_settings
from certmark_store.store import Store, installation, probing_blobs, require_marker
from certmark_worker import TORCH_ENVIRONMENT

if TYPE_CHECKING:
    from certmark_worker.loop import Worker

log = logging.getLogger(__name__)

# A task only wakes the thread that works, so a request to stop waits for no shard. It keeps its
# slot for a moment, so that a busy worker leaves most messages to idle ones.
_TASK_SECONDS = 0.1
_PING_SECONDS = 3
_RETRY_SECONDS = 2

_woken = threading.Event()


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
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        log.warning("%s is ignored: a worker takes only the CERTMARK_ settings.", name)
        del os.environ[name]
    # Celery imports from the current folder, so make that an empty one.
    with tempfile.TemporaryDirectory(prefix="certmark-") as empty:
        os.chdir(empty)
        app.conf.imports = [__name__]
        options = ["--concurrency=1", f"--hostname={secrets.token_hex(4)}@%h"]
        unused = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        app.worker_main(["--quiet", "worker", *options, *unused])


def _hearing(store: Store) -> Callable[[], bool]:
    """Tells whether the API can wake this worker, and logs each new reason why it cannot."""
    broker, known = Broker(store.settings), None

    def is_heard() -> bool:
        nonlocal known
        with suppress(OperationalError):
            with store.database.read() as session:
                ours = installation(session)
            reason = broker.why_unheard(ours)
            if reason not in (None, known):
                log.warning("This worker gets no work. %s Check CERTMARK_BROKER_URL.", reason)
            known = reason
        return known is None

    return is_heard


@cache
def _worker() -> "Worker":
    """Only the pool child calls this, so Celery's parent process never loads torch."""
    from certmark_worker.loop import Worker

    store = Store.open(Settings())
    return Worker(store, is_heard=_hearing(store))


def _look_for_work() -> None:
    _woken.set()
    time.sleep(_TASK_SECONDS)


def _start_child(**_: object) -> None:
    """Warm up, and watch the parent: an orphan would keep its memory for ever."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    die_with_any_thread()
    threading.Thread(target=watch, daemon=True).start()
    try:
        worker = _worker()
    except Exception:  # Celery would log it, and keep a child that never works.
        log.exception("The worker could not start, and will try again.")
        time.sleep(_RETRY_SECONDS)
        os._exit(1)
    threading.Thread(target=worker.work_when, args=[_woken], daemon=True).start()


def _stop_child(**_: object) -> None:
    if _worker.cache_info().currsize:
        _worker().stop()


def _start_logging(**_: object) -> None:
    log_as_json(Settings())


shared_task(name=LOOK_FOR_WORK)(_look_for_work)
setup_logging.connect(_start_logging)
worker_process_init.connect(_start_child)
worker_process_shutdown.connect(_stop_child)
