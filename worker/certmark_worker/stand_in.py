"""While one shard runs long, a second process serves the jobs that wait behind it.

Some work cannot be cut into short shards, such as one solve, or one step on a huge model. So a
worker whose shard overstays calls a stand-in: another worker, in a child process, with which it
shares the cores and the limit on memory. A stand-in may need a stand-in in turn.
"""

import logging
import os
import threading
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
# A stand-in's libraries, about 350 MB, are outside the limit on memory, so a small one allows few.
_LIMIT_BYTES_FOR_EACH = 2 << 30
_MOST_STAND_INS = 7


@dataclass
class StandIn:
    """The caller's end."""

    store: Store
    claimant: Claimant
    calls: Calls
    held_bytes: Callable[[], int]
    most_bytes: int
    _child: Child | None = None

    def attend(self, claim: ClaimedShard, done: threading.Event) -> None:
        """Run this beside each shard."""
        done.wait(_OVERSTAY_SECONDS - CALL_SECONDS)
        while not done.wait(CALL_SECONDS):
            if not self.calls.is_wanted:
                continue
            call = Call((*self.calls.last.beside, (claim.job, claim.project)), self.held_bytes())
            if self._child is not None and not self._child.is_alive():
                self._child.close()
                self._child = None
            if self._child is None and self._is_needed(call):
                log.info("The shard in hand runs long, so a second process serves other jobs.")
                # Threads that spin while they wait would keep the other process off the cores.
                self._child = Child(os.environ | {"OMP_WAIT_POLICY": "passive"}, FLAG)
            if self._child is not None:
                self._child.tell(call.line())

    def _is_needed(self, call: Call) -> bool:
        allowed = max(1, self.most_bytes // _LIMIT_BYTES_FOR_EACH)
        if len(call.beside) > min(allowed, _MOST_STAND_INS):
            return False
        with suppress(OperationalError), self.store.database.read() as session:
            claimant = replace(self.claimant, beside=call.beside)
            return bool(queue.neglected(session, _NEGLECT_SECONDS, claimant))
        return False

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
