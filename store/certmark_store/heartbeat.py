"""Which workers are alive, and the running totals that they report."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import delete, select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from certmark_store.database import Database, insert
from certmark_store.tables import LiveWorker, Now, Tally

DRAWS, SHARD_SECONDS = "draws", "shard_seconds"

# Upper ends, in seconds, of the histogram of shard times.
SHARD_BUCKETS = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 30.0, 120.0, float("inf"))


def shard_bucket(seconds: float) -> str:
    """The name of the tally that counts shards of about this length."""
    return f"shards_up_to_{next(end for end in SHARD_BUCKETS if seconds <= end)}"


def live_devices(session: Session) -> Sequence[str]:
    """The best device of each live worker. Every worker can also use its processor."""
    return session.scalars(select(LiveWorker.device).where(LiveWorker.alive_until > Now())).all()


class Heartbeat:
    """Each beat counts one worker as alive for the next `seconds`, and sends its counts."""

    def __init__(self, database: Database, device: str, sampler: int, seconds: float) -> None:
        self._database, self._seconds = database, seconds
        self._abilities = {"device": device, "sampler": sampler}
        self._id = secrets.token_hex(8)
        self._unsent: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counting, self._sending = threading.Lock(), threading.Lock()

    def count(self, name: str, kind: str, amount: float) -> None:
        with self._counting:
            self._unsent[name, kind] += amount

    def count_shard(self, kind: str, seconds: float) -> None:
        self.count(SHARD_SECONDS, kind, seconds)
        self.count(shard_bucket(seconds), kind, 1)

    def beat(self, *, is_alive: bool = True) -> None:
        """Counts that cannot be sent are dropped: they are for the metrics alone."""
        with self._sending:
            with self._counting:
                amounts, self._unsent = self._unsent, defaultdict(float)
            with suppress(OperationalError), self._database.write() as session:
                stale = (LiveWorker.id == self._id) | (LiveWorker.alive_until < Now())
                session.execute(delete(LiveWorker).where(stale))
                if is_alive and self._seconds:
                    until = Now() + self._seconds
                    session.add(LiveWorker(id=self._id, alive_until=until, **self._abilities))
                # In one order, so that no two writers deadlock.
                for (name, kind), amount in sorted(amounts.items()):
                    new = insert(session, Tally).values(name=name, kind=kind, total=amount)
                    more = {"total": Tally.total + amount}
                    session.execute(
                        new.on_conflict_do_update(index_elements=["name", "kind"], set_=more)
                    )

    def stop(self) -> None:
        self._seconds = 0
        self.beat()
