"""Keeps the embedded worker alive, from the API's process. It never loads torch."""

import logging
import os
import subprocess
import sys
import time
from contextlib import suppress

from certmark_store.settings import Settings

log = logging.getLogger(__name__)

_LEAST_SECONDS_BETWEEN_STARTS = 2
_STOP_SECONDS = 3


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._environment = os.environ | settings.worker_environment()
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
