"""The Celery worker. Importing this needs a cluster's settings in the environment."""

import os
import threading
import time
from functools import cache
from typing import TYPE_CHECKING

from celery.signals import worker_process_init

from certmark_store.broker import LOOK_FOR_WORK, celery_app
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


app.task(name=LOOK_FOR_WORK)(_look_for_work)
worker_process_init.connect(_start_child)
