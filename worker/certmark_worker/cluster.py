"""The Celery worker. Importing this needs a cluster's settings in the environment."""

import os
import threading
import time
from functools import cache
from typing import TYPE_CHECKING

from celery.signals import setup_logging, worker_process_init, worker_process_shutdown

from certmark_store.broker import LOOK_FOR_WORK, celery_app
from certmark_store.logs import log_as_json
from certmark_store.settings import Settings
from certmark_store.store import Store

if TYPE_CHECKING:
    from certmark_worker.loop import Worker

# A task returns after about this long, so that a request to stop never waits for a whole job.
_STRETCH_SECONDS = 5

app = celery_app(Settings())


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


app.task(name=LOOK_FOR_WORK)(_look_for_work)
setup_logging.connect(_start_logging)
worker_process_init.connect(_start_child)
worker_process_shutdown.connect(_stop_child)
