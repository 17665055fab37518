"""Claim a shard, call the core, store the answer. Embedded and Celery workers both run this."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from sqlalchemy.exc import OperationalError

from certmark_core.jobs.protocol import SHARD_SECONDS, Finished, Round, load_job
from certmark_core.schemas.errors import InputError, Problem
from certmark_store import queue
from certmark_store.blobs import BlobsUnreachableError
from certmark_store.errors import is_disk_full
from certmark_store.heartbeat import DRAWS, Heartbeat
from certmark_store.logs import about
from certmark_store.queue import ClaimedShard, LeaseLostError
from certmark_store.store import Store, confirming_damage, require_marker
from certmark_worker.devices import usable_devices
from certmark_worker.stored_inputs import StoredInputs
from certmark_worker.upload_cache import UploadCache
from certmark_worker.watchdog import Watchdog
from certmark_worker.work_folder import WorkFolder

log = logging.getLogger(__name__)

# A job keeps its worker while another shard like the last would fit in this time. So its quick
# steps do not each wait behind a long job's shard.
_TURN_SECONDS = 1.5 * SHARD_SECONDS
_OUTAGE_SECONDS = 3


class Worker:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database
        self._devices = usable_devices(store.settings.device)
        self._lease = store.settings.lease_seconds
        self._work_folder = WorkFolder(store)
        self._uploads = UploadCache(store, self._work_folder)
        self._watchdog = Watchdog(store)
        self._heartbeat = Heartbeat(self._database, self._devices[0], self._lease)
        self._in_hand: ClaimedShard | None = None
        self._working = threading.Lock()
        threading.Thread(target=self._beat_and_tidy, daemon=True).start()

    def _beat_and_tidy(self) -> None:
        while True:
            self._heartbeat.beat()
            if self._working.acquire(blocking=False):
                self._work_folder.tidy()
                self._working.release()
            time.sleep(self._lease / 4)

    def stop(self) -> None:
        """Call this just before the process ends. The shard in hand is free for others at once."""
        if (claim := self._in_hand) is not None:
            with suppress(OperationalError):
                queue.release(self._database, claim)
        else:
            self._work_folder.close()
        self._heartbeat.stop()

    def work(self) -> bool:
        """Give one job its turn. False if none waited, or if the database is out of reach."""
        end, job = time.monotonic() + _TURN_SECONDS, None
        try:
            with self._working:
                self._work_folder.tidy()
                while claim := queue.claim(self._database, self._devices, self._lease, only=job):
                    job = claim.job
                    self._settle(claim)
                    if time.monotonic() + claim.seconds > end:
                        break
        except OperationalError as error:
            # The lease runs out, and the shard is done again.
            log.warning("The database is out of reach: %s", error.orig)
            return False
        return job is not None

    def _settle(self, claim: ClaimedShard) -> None:
        self._in_hand = claim
        try:
            with about(job=claim.job), suppress(LeaseLostError), self._watchdog.watching(claim):
                if problem := self._watchdog.overrun(claim) or self._attempt(claim):
                    queue.fail(self._database, claim, problem)
                    log.info("The job failed.", extra={"code": problem.code})
        finally:
            self._in_hand = None
            self._heartbeat.count_shard(claim.spec["kind"], claim.seconds)
        self._watchdog.restart_if_swollen()

    def _attempt(self, claim: ClaimedShard) -> Problem | None:
        try:
            with confirming_damage(self._store), self._work_folder.empty_folder() as folder:
                self._call(claim, folder)
        except (LeaseLostError, OperationalError):
            raise
        except BlobsUnreachableError as error:
            log.warning("The blobs are out of reach: %s", error)
            queue.release(self._database, claim, _OUTAGE_SECONDS)
        except Exception as error:
            if not isinstance(error, InputError):
                log.exception("The shard raised an error.")
            return _problem(error)
        return None

    def _call(self, claim: ClaimedShard, folder: Path) -> None:
        spec, kind = load_job(claim.spec)
        inputs = StoredInputs(self._store, self._work_folder, self._uploads, claim, spec, folder)
        if not claim.is_advance:
            queue.answer(self._database, claim, kind.run(spec, claim.payload or {}, inputs))
            log.debug("A shard is done.", extra={"seconds": claim.seconds})
            return
        step = kind.advance(spec, inputs, Finished(**claim.payload) if claim.payload else None)
        if isinstance(step, Round):
            queue.start_round(
                self._database, claim, step.shards, step.state, step.progress, step.stage
            )
            inputs.discard(step.discard)
        else:
            require_marker(self._store)
            ending = inputs.store_ending(step)
            queue.finish(self._database, claim, ending)
            self._heartbeat.count(DRAWS, spec.kind, ending.result.get("samples") or 0)
            log.info("The job's work is done.", extra={"kind": spec.kind})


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
