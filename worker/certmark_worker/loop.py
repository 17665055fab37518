"""Claim a shard, call the core, store the answer. Embedded and Celery workers both run this."""

import errno
import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from sqlalchemy.exc import OperationalError

from certmark_core.jobs.kinds import KINDS
from certmark_core.jobs.protocol import Finished, Round
from certmark_core.schemas.errors import InputError, Problem
from certmark_store import queue
from certmark_store.queue import Claim, LeaseLostError
from certmark_store.store import Store
from certmark_worker.devices import usable_devices
from certmark_worker.endings import store_ending
from certmark_worker.inputs import StoredInputs

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database
        self._devices = usable_devices(store.settings.device)
        self._lease = store.settings.lease_seconds

    def work(self) -> bool:
        """Do one shard. False if there was none, or if the database is out of reach."""
        try:
            claim = queue.claim(self._database, self._devices, self._lease)
            if claim is not None:
                with suppress(LeaseLostError), self._renewing(claim):
                    self._settle(claim)
        except OperationalError as error:
            # The lease runs out, and the shard is done again.
            log.warning("The database is out of reach: %s", error.orig)
            return False
        return claim is not None

    def _settle(self, claim: Claim) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="certmark-") as folder:
                self._call(claim, Path(folder))
        except (LeaseLostError, OperationalError):
            raise
        except Exception as error:
            queue.fail(self._database, claim, _problem(error))
            if not isinstance(error, InputError):
                log.exception("%s failed", claim.job)

    def _call(self, claim: Claim, folder: Path) -> None:
        kind = KINDS[claim.spec["kind"]]
        spec = kind.spec.model_validate(claim.spec)
        inputs = StoredInputs(self._store, claim, spec, folder)
        if not claim.is_advance:
            queue.answer(self._database, claim, kind.run(spec, claim.payload or {}, inputs))
            return
        step = kind.advance(spec, inputs, Finished(**claim.payload) if claim.payload else None)
        if isinstance(step, Round):
            queue.start_round(
                self._database, claim, step.shards, step.state, step.progress, step.stage
            )
            for key in step.discard:
                self._store.blobs.remove(key)
        else:
            queue.finish(self._database, claim, store_ending(self._store.blobs, claim.job, step))

    @contextmanager
    def _renewing(self, claim: Claim) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(self._lease / 4):
                with suppress(OperationalError):
                    queue.renew(self._database, claim, self._lease)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _problem(error: Exception) -> Problem:
    if isinstance(error, InputError):
        return error.problem
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error):
        return Problem(
            code="out_of_memory",
            detail="The worker ran out of memory. Give it more, or use a smaller model or batch.",
        )
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return Problem(code="disk_full", detail="The worker's disk is full. Free some space.")
    # Its message could hold a path or a secret, so that stays in the log.
    return Problem(
        code="internal_error",
        detail=f"The worker failed with {type(error).__name__}, which is a fault in certmark. "
        "The worker's log has the details, under this job's id.",
    )
