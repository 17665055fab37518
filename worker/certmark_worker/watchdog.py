"""Watch over the shard in hand: keep its lease, and hold it to the limits on memory and time.

A computation cannot be interrupted from another thread, so the watchdog ends the process. The
supervisor or Celery starts a new one.
"""

import ctypes
import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path

import psutil
from sqlalchemy.exc import OperationalError

from certmark_core import solver
from certmark_core.schemas.errors import Problem
from certmark_store import queue
from certmark_store.queue import ClaimedShard, LeaseLostError
from certmark_store.store import Store
from certmark_worker.calls import Calls

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_MEMORY_SHARE = 0.8
# Up to here, freed memory is worth keeping for the next shard.
_SPARE_BYTES = 1 << 30
_OOM_SCORE = Path("/proc/self/oom_score_adj")
# How long a shard that nobody wants any more may run on. Most end sooner than a restart would.
_GRACE_SECONDS = 2
# A renewal is also how a worker hears that its job was cancelled.
_RENEW_SECONDS = 1
_CROWDED_SECONDS = 60
_TRIES_FOR_MEMORY = queue.MOST_STRIKES - 1
_GPU_FAILED = Problem(
    code="gpu_failed",
    detail="The GPU failed in this job, and a worker had been lost in the same part of it before. "
    "The worker's log has the details. Check the card, or stop the workers that use it.",
)

Duty = Callable[[ClaimedShard, threading.Event], None]


def _held_bytes(process: psutil.Process) -> int:
    """Mapped files count as shared, and the system can take their pages back."""
    try:
        memory = process.memory_info()
    except psutil.NoSuchProcess:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))


def _release_freed_memory() -> None:
    """glibc keeps what each thread has freed. After a large model that is several gigabytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class Watchdog:
    """A stand-in's limit covers what its `calls` say that others hold, and its own growth."""

    def __init__(self, store: Store, calls: Calls | None = None) -> None:
        self._database, self._settings = store.database, store.settings
        share = int(_MEMORY_SHARE * psutil.virtual_memory().total)
        self.most_bytes = store.settings.max_memory_bytes or share
        self._calls, self._process = calls, psutil.Process()
        self._start_bytes = _held_bytes(self._process)
        self._first_job: str | None = None
        self._has_served_others = False
        with suppress(OSError):  # If Linux must kill for memory, let it be this process.
            _OOM_SCORE.write_text("1000")

    def held_bytes(self) -> int:
        ours = sum(map(_held_bytes, [self._process, *solver.processes()]))
        return ours + (self._calls.last.held_bytes - self._start_bytes if self._calls else 0)

    def _is_swollen(self) -> bool:
        return self.held_bytes() > self.most_bytes

    def restart_if_swollen(self) -> None:
        """Call this between shards. What one job left behind would fail each one after it."""
        if _held_bytes(self._process) > self._start_bytes + _SPARE_BYTES:
            _release_freed_memory()
        if self._is_swollen():
            log.warning("The worker is over its limit of memory, so it restarts.")
            os._exit(1)

    def overrun(self, claim: ClaimedShard) -> Problem | None:
        """The limit that the job has passed, if any."""
        most_seconds = self._settings.max_job_seconds
        if self._is_swollen():
            return Problem(
                code="out_of_memory",
                detail=f"The job needed more than a worker's limit of {self.most_bytes:,} bytes "
                "of memory. Use a smaller model or batch, or raise CERTMARK_MAX_MEMORY_BYTES.",
            )
        if claim.spent + claim.seconds > most_seconds:
            return Problem(
                code="time_limit",
                detail=f"The job passed its limit of {most_seconds:,g} seconds of workers' time. "
                "Ask for less work, or raise CERTMARK_MAX_JOB_SECONDS.",
            )
        return None

    def fail(self, claim: ClaimedShard, problem: Problem) -> None:
        """Fail the job, unless it may only have lacked the memory that other jobs hold.

        Then the shard is given back, and a new process is to try it.
        """
        is_beside = self._calls is not None
        is_crowded = is_beside or (self._has_served_others and claim.strikes < _TRIES_FOR_MEMORY)
        if problem.code == "out_of_memory" and is_crowded:
            log.warning("Memory ran out, so the worker restarts and the shard is tried again.")
            with suppress(OperationalError):
                rest = _CROWDED_SECONDS * is_beside  # Or it would end the next stand-in too.
                queue.release(self._database, claim, rest, is_strike=not is_beside)
            os._exit(1)
        queue.fail(self._database, claim, problem)
        log.info("The job failed.", extra={"code": problem.code})

    def restart_for_gpu(self, claim: ClaimedShard) -> None:
        """A broken CUDA context would fail every later job. The shard gets one more try."""
        log.error("The GPU can no longer be used, so the worker restarts.")
        with suppress(LeaseLostError, OperationalError):
            if claim.strikes == 1:
                queue.release(self._database, claim, is_strike=True)
            else:
                queue.fail(self._database, claim, _GPU_FAILED)
        os._exit(1)

    @contextmanager
    def watching(self, claim: ClaimedShard, *duties: Duty) -> Iterator[None]:
        """Each of `duties` runs beside the shard too, until its event says that that is done."""
        self._first_job = self._first_job or claim.job
        self._has_served_others |= claim.job != self._first_job
        done = threading.Event()
        # A thread each, so that a slow database never delays the look at memory.
        for duty in (self._keep_lease, self._keep_limits, *duties):
            arguments = duty, claim, done
            threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _keep_lease(self, claim: ClaimedShard, done: threading.Event) -> None:
        lease = self._settings.lease_seconds
        while not done.wait(min(lease / 4, _RENEW_SECONDS)):
            with suppress(OperationalError):
                if queue.renew(self._database, claim, lease) or done.is_set():
                    continue
                solver.stop()  # That spares a restart, which would end the stand-in's shard too.
                if not done.wait(_GRACE_SECONDS):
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
                self.fail(claim, problem)
            if is_out_of_memory:
                os._exit(1)
            time.sleep(1)
