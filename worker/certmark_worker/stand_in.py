"""While one shard runs long, a second process serves the jobs that wait behind it.

Some work cannot be cut into short shards, such as one solve, or one step on a huge model. So a
worker whose shard overstays calls a stand-in: another worker, in a child process, with which it
shares the cores and the limit on memory. A stand-in may need a stand-in in turn.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy.exc import OperationalError

from certmark_store import queue
from certmark_store.queue import Claimant, ClaimedShard
from certmark_store.store import Store
from certmark_worker.calls import CALL_SECONDS, FLAG, Call, Calls
from certmark_worker.child import Child

log = logging.getLogger(__name__)

_OVERSTAY_SECONDS = 3
# A job that an idle worker would have taken by now.
_NEGLECT_SECONDS = 1
_MOST_DEPTH = 7
_START_BYTES = 300 << 20
_REST_SECONDS = 30


@dataclass
class StandIn:
    """The caller's end."""

    store: Store
    claimant: Claimant
    calls: Calls
    held_bytes: Callable[[], int]
    most_bytes: int
    _child: Child | None = None
    _rests_until: float = 0

    def attend(self, claim: ClaimedShard, done: threading.Event) -> None:
        """Run this beside each shard."""
        done.wait(_OVERSTAY_SECONDS - CALL_SECONDS)
        while not done.wait(CALL_SECONDS):
            if not self.calls.is_wanted:
                continue
            call = Call((*self.calls.last.beside, (claim.job, claim.project)), self.held_bytes())
            if self._child is not None and not self._child.is_alive():
                self._bury(self._child)
            if self._child is None and self._is_needed(call):
                log.info("The shard in hand runs long, so a second process serves other jobs.")
                # Threads that spin while they wait would keep the other process off the cores.
                self._child = Child(os.environ | {"OMP_WAIT_POLICY": "passive"}, FLAG)
            if self._child is not None:
                self._child.tell(call.line())

    def _bury(self, child: Child) -> None:
        if child.close() == os.EX_TEMPFAIL:
            self._rests_until = time.monotonic() + _REST_SECONDS
        self._child = None

    def _is_needed(self, call: Call) -> bool:
        has_room = call.held_bytes + _START_BYTES < self.most_bytes
        if not has_room or len(call.beside) > _MOST_DEPTH or time.monotonic() < self._rests_until:
            return False
        with suppress(OperationalError), self.store.database.read() as session:
            claimant = replace(self.claimant, beside=call.beside)
            return bool(queue.neglected(session, _NEGLECT_SECONDS, claimant))
        return False

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
