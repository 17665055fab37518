"""Claim a shard, call the core, store the answer. Embedded and Celery workers both run this."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch
from sqlalchemy.exc import OperationalError

from certmark_core.jobs.protocol import SHARD_SECONDS, Finished, Round, load_job
from certmark_core.schemas.errors import InputError, Problem
from certmark_core.smoothing import sampler
from certmark_core.smoothing.sampler import UnknownSamplerError
from certmark_core.solver import SolverKilledError
from certmark_store import queue
from certmark_store.blobs import BlobsUnreachableError
from certmark_store.errors import is_disk_full
from certmark_store.heartbeat import DRAWS, Heartbeat
from certmark_store.logs import about
from certmark_store.mending import noting_damage
from certmark_store.queue import Claimant, ClaimedShard, LeaseLostError
from certmark_store.store import Store, require_marker
from certmark_worker.calls import Calls
from certmark_worker.devices import is_broken, usable_devices
from certmark_worker.stand_in import StandIn
from certmark_worker.stored_inputs import StoredInputs
from certmark_worker.upload_cache import UploadCache
from certmark_worker.watchdog import Watchdog
from certmark_worker.work_folder import WorkFolder

log = logging.getLogger(__name__)

# A job keeps its worker while another shard like the last would fit in this time. So its quick
# steps do not each wait behind a long job's shard.
_TURN_SECONDS = 1.5 * SHARD_SECONDS
_OUTAGE_SECONDS = 3
_CLAIM_SECONDS = 1
_FAILOVER_SECONDS = 60
# Of the limit on memory, the most that recent models may take.
_CACHE_SHARE = 1 / 4


class Worker:
    """A stand-in is given its `calls`. In a cluster, `is_heard` says if the API can wake it."""

    def __init__(
        self,
        store: Store,
        *,
        calls: Calls | None = None,
        is_heard: Callable[[], bool] = lambda: True,
    ) -> None:
        self._store, self._database = store, store.database
        self._calls, self._is_stand_in, self._is_heard = calls or Calls(), bool(calls), is_heard
        self._claimant = Claimant(usable_devices(store.settings.device), sampler.VERSION)
        self._lease = store.settings.lease_seconds
        self._watchdog = dog = Watchdog(store, calls)
        self._stand_in = StandIn(store, self._claimant, self._calls, dog.held_bytes, dog.most_bytes)
        self._work_folder = WorkFolder(store)
        cache_bytes = min(store.settings.model_cache_bytes, int(_CACHE_SHARE * dog.most_bytes))
        self._uploads = UploadCache(store, self._work_folder, cache_bytes)
        device = self._claimant.devices[0]
        self._heartbeat = Heartbeat(self._database, device, sampler.VERSION, self._lease)
        self._in_hand: ClaimedShard | None = None
        self._working, self._claiming = threading.Lock(), threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._beat_and_tidy, daemon=True).start()

    def _beat_and_tidy(self) -> None:
        while not self._stopped.is_set():
            self._heartbeat.beat(is_alive=not self._is_stand_in and self._is_heard())
            if self._working.acquire(blocking=False):
                with suppress(OperationalError):
                    self._tidy()
                self._working.release()
            self._stopped.wait(self._lease / 4)

    def _tidy(self) -> None:
        self._work_folder.tidy()
        self._uploads.drop_deleted()

    def stop(self) -> None:
        """Call this just before the process ends. The shard in hand is free for others at once."""
        # No shard may start in a folder that has been removed, nor be claimed and left.
        self._stopped.set()
        is_settled = self._claiming.acquire(timeout=_CLAIM_SECONDS)
        if (claim := self._in_hand) is not None:
            with suppress(OperationalError):
                queue.release(self._database, claim)
        elif is_settled:
            self._work_folder.close()
        if is_settled:
            self._claiming.release()
        self._heartbeat.stop()
        self._stand_in.close()

    def work_when(self, woken: threading.Event) -> NoReturn:
        while True:
            woken.wait()
            woken.clear()
            while self.work():
                pass

    def work(self) -> bool:
        """Give one job its turn. False if none waited, or if the database is out of reach."""
        end, job = time.monotonic() + _TURN_SECONDS, None
        try:
            with self._working:
                self._tidy()
                while claim := self._claim(only=job):
                    job = claim.job
                    self._settle(claim)
                    if time.monotonic() + claim.seconds > end:
                        break
        except OperationalError as error:
            # The lease runs out, and the shard is done again.
            log.warning("The database is out of reach: %s", error.orig)
            return False
        return job is not None

    def _claim(self, only: str | None) -> ClaimedShard | None:
        with self._claiming:
            if self._stopped.is_set() or not self._calls.is_wanted:
                return None
            claimant = replace(self._claimant, beside=self._calls.last.beside)
            self._in_hand = queue.claim(self._database, claimant, self._lease, only)
            return self._in_hand

    def _settle(self, claim: ClaimedShard) -> None:
        watching = self._watchdog.watching(claim, self._stand_in.attend)
        try:
            with about(job=claim.job), suppress(LeaseLostError), watching:
                if problem := self._watchdog.overrun(claim) or self._attempt(claim):
                    self._watchdog.fail(claim, problem)
        finally:
            self._in_hand = None
            self._heartbeat.count_shard(claim.spec["kind"], claim.seconds)
        self._watchdog.restart_if_swollen()

    def _attempt(self, claim: ClaimedShard) -> Problem | None:
        try:
            with noting_damage(self._store), self._work_folder.empty_folder() as folder:
                self._call(claim, folder)
        except (LeaseLostError, OperationalError):
            raise
        except BlobsUnreachableError as error:
            log.warning("The blobs are out of reach: %s", error)
            queue.release(self._database, claim, _OUTAGE_SECONDS)
        except SolverKilledError:
            queue.release(self._database, claim, is_strike=True)
        except UnknownSamplerError as error:
            if not queue.leave_to_sampler(self._database, claim, error.version):
                return error.problem
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("The shard raised an error.")
            if is_broken(error):
                self._watchdog.restart_for_gpu(claim)
            return _problem(error)
        return None

    def _call(self, claim: ClaimedShard, folder: Path) -> None:
        spec, kind = load_job(claim.spec)
        inputs = StoredInputs(self._store, self._work_folder, self._uploads, claim, spec, folder)
        if not claim.is_advance:
            answer = kind.run(spec, claim.payload or {}, inputs)
            ends = kind.ends_round is not None and kind.ends_round(answer)
            _patiently(lambda: queue.answer(self._database, claim, answer, ends_round=ends))
            log.debug("A shard is done.", extra={"seconds": claim.seconds})
            return
        if not claim.payload:
            inputs.require_intact()
        step = kind.advance(spec, inputs, Finished(**claim.payload) if claim.payload else None)
        if isinstance(step, Round):
            planned = step.shards, step.state, step.progress, step.stage
            _patiently(lambda: queue.start_round(self._database, claim, *planned))
            inputs.discard(step.discard)
        else:
            require_marker(self._store)
            inputs.require_intact()
            ending = inputs.store_ending(step)
            _patiently(lambda: queue.finish(self._database, claim, ending))
            self._heartbeat.count(DRAWS, spec.kind, ending.result.get("samples") or 0)
            log.info("The job's work is done.", extra={"kind": spec.kind})


def _patiently(write: Callable[[], None]) -> None:
    """A shard may have taken an hour, so its one write outwaits a failover."""
    for _ in range(_FAILOVER_SECONDS):
        with suppress(OperationalError):
            return write()
        time.sleep(1)
    write()


def _problem(error: Exception) -> Problem:
    if isinstance(error, InputError):
        return error.problem
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error):
        return Problem(
            code="out_of_memory",
            detail="The worker ran out of memory. Give it more, or use a smaller model or batch.",
        )
    if is_disk_full(error):
        return Problem(code="disk_full", detail="The worker's disk is full. Free some space.")
    # Its message could hold a path or a secret, so that stays in the log.
    return Problem(
        code="internal_error",
        detail=f"The worker failed with {type(error).__name__}, which is a fault in certmark. "
        "The worker's log has the details, under this job's id.",
    )
