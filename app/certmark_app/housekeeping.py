"""What the API does between requests: wake workers, sign, call back and sweep up."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from sqlalchemy import select

from certmark_app import retention
from certmark_app.callbacks import deliver_due
from certmark_app.service import Service
from certmark_app.signing import sign_next
from certmark_store import queue
from certmark_store.cleanup import collect_orphans, sweep_scratch
from certmark_store.jobs import LIVE
from certmark_store.tables import Job

log = logging.getLogger(__name__)

_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 1.0
# While so many shards wait, no worker runs short, and looking often would only take its time.
_BACKLOG, _BACKLOG_SECONDS = 8, 0.4
_SWEEP_SECONDS = 30.0
_COLLECT_SECONDS = 3600.0
_LIVE_STATUSES = select(Job.status).where(Job.status.in_(LIVE)).distinct()


@contextmanager
def housekeeping(service: Service) -> Iterator[None]:
    """Each chore has a thread of its own, so that a frozen broker holds up no signature."""
    stop, has_unsigned = threading.Event(), threading.Event()

    def wake() -> None:
        service.has_new_work.clear()
        with service.store.database.read() as session:
            live = session.scalars(_LIVE_STATUSES).all()
            waiting = queue.waiting(session) if live else 0
        if "signing" in live:
            has_unsigned.set()
        service.workers.wake(waiting, service.installation)
        if live:
            import_module("scipy.special")  # Rechecking a draft needs it: load it while we wait.
        busy = _BACKLOG_SECONDS if waiting >= _BACKLOG else _BUSY_SECONDS
        service.has_new_work.wait(busy if live else _IDLE_SECONDS)

    def sign() -> None:
        has_unsigned.wait(_IDLE_SECONDS)
        has_unsigned.clear()
        while sign_next(service):
            pass

    def sweep() -> None:
        sweep_scratch(service.store)
        stop.wait(_SWEEP_SECONDS)

    def collect() -> None:
        if not stop.wait(_SWEEP_SECONDS):  # A short command's server never gets here.
            log.info("Orphans are collected.", extra={"blobs": collect_orphans(service.store)})
            stop.wait(_COLLECT_SECONDS)

    def expire() -> None:
        retention.expire(service.store, stop)

    def call_back() -> None:
        if not deliver_due(service.store):
            stop.wait(_IDLE_SECONDS / 2)

    def repeat(chore: Callable[[], None]) -> None:
        while not stop.is_set():
            try:
                chore()
            except Exception as error:
                cause = getattr(error, "orig", error)
                log.warning("Could not %s, and will try again: %s", chore.__name__, cause)
                stop.wait(_IDLE_SECONDS)

    chores = [wake, sign, sweep, collect]
    if service.store.settings.callback_hosts:
        chores.append(call_back)
    # A command would race with it for the uploads that it has just looked up.
    if service.store.settings.retention_days and not service.is_private:
        chores.append(expire)
    threads = [threading.Thread(target=repeat, args=[chore], daemon=True) for chore in chores]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for event in (stop, service.has_new_work, has_unsigned):
            event.set()
        for thread in threads:
            thread.join(2 * _IDLE_SECONDS)
