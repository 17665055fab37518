"""Watch over the shard in hand: keep its lease, and hold it to the limits on memory and time.

A computation cannot be interrupted from another thread, so the watchdog ends the process. The
supervisor or Celery starts a new one.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path

import psutil
from sqlalchemy.exc import OperationalError

from certmark_core.schemas.errors import Problem
from certmark_store import queue
from certmark_store.queue import ClaimedShard, LeaseLostError
from certmark_store.store import Store

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_MEMORY_SHARE = 0.8
_OOM_SCORE = Path("/proc/self/oom_score_adj")
# How long a shard that nobody wants any more may run on. Most end sooner than a restart would.
_GRACE_SECONDS = 5


class Watchdog:
    def __init__(self, store: Store) -> None:
        self._database, self._settings = store.database, store.settings
        share = int(_MEMORY_SHARE * psutil.virtual_memory().total)
        self._most_bytes = store.settings.max_memory_bytes or share
        self._process = psutil.Process()
        with suppress(OSError):  # If Linux must kill for memory, let it be this process.
            _OOM_SCORE.write_text("1000")

    def _is_swollen(self) -> bool:
        memory = self._process.memory_info()
        # Mapped files count as shared, and the system can take their pages back.
        return bool(memory.rss - getattr(memory, "shared", 0) > self._most_bytes)

    def restart_if_swollen(self) -> None:
        """Call this between shards. What one job left behind would fail each one after it."""
        if self._is_swollen():
            log.warning("The worker is over its limit of memory, so it restarts.")
            os._exit(1)

    def overrun(self, claim: ClaimedShard) -> Problem | None:
        """The limit that the job has passed, if any."""
        most_seconds = self._settings.max_job_seconds
        if self._is_swollen():
            return Problem(
                code="out_of_memory",
                detail=f"The job needed more than a worker's limit of {self._most_bytes:,} bytes "
                "of memory. Use a smaller model or batch, or raise CERTMARK_MAX_MEMORY_BYTES.",
            )
        if claim.spent + claim.seconds > most_seconds:
            return Problem(
                code="time_limit",
                detail=f"The job passed its limit of {most_seconds:,g} seconds of workers' time. "
                "Ask for less work, or raise CERTMARK_MAX_JOB_SECONDS.",
            )
        return None

    @contextmanager
    def watching(self, claim: ClaimedShard) -> Iterator[None]:
        done = threading.Event()
        # Two threads, so that a slow database never delays the look at memory.
        for duty in (self._keep_lease, self._keep_limits):
            arguments = duty, claim, done
            threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _keep_lease(self, claim: ClaimedShard, done: threading.Event) -> None:
        lease = self._settings.lease_seconds
        while not done.wait(lease / 4):
            with suppress(OperationalError):
                if not queue.renew(self._database, claim, lease) and not done.wait(_GRACE_SECONDS):
                    log.warning("The shard in hand is no longer wanted, so the worker restarts.")
                    os._exit(1)

    def _keep_limits(self, claim: ClaimedShard, done: threading.Event) -> None:
        while not done.wait(_TICK_SECONDS):
            if (problem := self.overrun(claim)) is None:
                continue
            log.warning(problem.detail)
            if is_out_of_memory := problem.code == "out_of_memory":
                # Memory may still be growing, so the database gets only a moment.
                threading.Timer(1, os._exit, [1]).start()
            with suppress(LeaseLostError, OperationalError):
                queue.fail(self._database, claim, problem)
            if is_out_of_memory:
                os._exit(1)
            time.sleep(1)
