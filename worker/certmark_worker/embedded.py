"""The embedded worker's process, and the supervisor that keeps it alive from the API's.

A byte on the worker's standard input wakes it, and the end of that input stops it.
"""

import gc
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

from certmark_store.logs import log_as_json
from certmark_store.settings import Settings
from certmark_worker import TORCH_ENVIRONMENT

log = logging.getLogger(__name__)

_LEAST_SECONDS_BETWEEN_STARTS = 2
_STOP_SECONDS = 3


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._environment = os.environ | TORCH_ENVIRONMENT | settings.worker_environment()
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        # -P keeps the current folder, which may hold anyone's files, off the import path.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "certmark_worker.embedded"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=self._environment,
            bufsize=0,
            start_new_session=True,
        )
        assert self._child.stdin is not None
        self._pipe = self._child.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def is_ready(self) -> bool:
        return self._child.poll() is None

    def wake(self, waiting: int) -> None:
        """Replace the worker if it has died, and tell it if there is work."""
        if not self.is_ready() and time.monotonic() > self._started + _LEAST_SECONDS_BETWEEN_STARTS:
            log.warning("The worker ended with status %s; restarting it.", self._child.returncode)
            self._pipe.close()
            self._start()
        if waiting:
            with suppress(BrokenPipeError):
                self._pipe.write(b".")

    def close(self) -> None:
        """The worker gets a moment to give its shard back."""
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_STOP_SECONDS)
        self._child.kill()
        self._child.wait()


def main() -> None:
    settings, woken, stopping = Settings(), threading.Event(), ExitStack()
    log_as_json(settings)
    stopping.callback(os._exit, 0)  # A half-done shard is safe to drop.

    def listen() -> None:
        with stopping:
            while os.read(0, 4096):
                woken.set()

    threading.Thread(target=listen, daemon=True).start()
    # These take seconds, so listen first. What they make lasts, so the collector need not visit it.
    gc.disable()
    from certmark_store.store import Store
    from certmark_worker.loop import Worker

    gc.freeze()
    gc.enable()
    worker = Worker(Store.open(settings))
    stopping.callback(worker.stop)
    while woken.wait():
        woken.clear()
        while worker.work():
            pass


if __name__ == "__main__":
    main()
