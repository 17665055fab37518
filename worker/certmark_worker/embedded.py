"""A worker's own process, and the supervisor that keeps the embedded one alive from the API's."""

import gc
import logging
import os
import sys
import threading
import time
from contextlib import ExitStack

from certmark_store.logs import die_with_any_thread, log_as_json
from certmark_store.settings import Settings
from certmark_worker import TORCH_ENVIRONMENT
from certmark_worker.calls import CALL_SECONDS, FLAG, Calls
from certmark_worker.child import Child

log = logging.getLogger(__name__)

_LEAST_SECONDS_BETWEEN_STARTS = 2
_IDLE_STAND_IN_SECONDS = 60


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._environment = os.environ | TORCH_ENVIRONMENT | settings.worker_environment()
        self._start()

    def _start(self) -> None:
        self._started, self._child = time.monotonic(), Child(self._environment)

    def is_ready(self) -> bool:
        return self._child.is_alive()

    def wake(self, waiting: int, installation: str) -> None:
        """Replace the worker if it has died, and tell it if there is work."""
        if not self.is_ready() and time.monotonic() > self._started + _LEAST_SECONDS_BETWEEN_STARTS:
            log.warning("The worker ended with status %s; restarting it.", self._child.close())
            self._start()
        if waiting:
            self._child.tell()

    def close(self) -> None:
        self._child.close()


def main() -> None:
    settings, woken, stopping = Settings(), threading.Event(), ExitStack()
    calls = Calls() if FLAG in sys.argv else None
    log_as_json(settings)
    die_with_any_thread()
    stopping.callback(os._exit, 0)  # A half-done shard is safe to drop.

    def listen() -> None:
        with stopping, open(0, "rb", closefd=False) as lines:
            for line in lines:
                if calls:
                    calls.hear(line)
                woken.set()

    threading.Thread(target=listen, daemon=True).start()
    # These take seconds, so listen first. What they make lasts, so the collector need not visit it.
    gc.disable()
    from certmark_store.store import Store
    from certmark_worker.loop import Worker

    gc.freeze()
    gc.enable()
    worker = Worker(Store.open(settings), calls=calls)
    stopping.callback(worker.stop)
    if calls is None:
        worker.work_when(woken)
    woken.wait()
    worked = time.monotonic()
    while time.monotonic() < worked + _IDLE_STAND_IN_SECONDS:
        if worker.work():
            worked = time.monotonic()
        else:
            time.sleep(CALL_SECONDS)
    stopping.close()


if __name__ == "__main__":
    main()
