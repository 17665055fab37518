"""What a worker tells the database while it lives: that it is there, and what it has done."""

import secrets
import threading
from collections import defaultdict
from contextlib import suppress

from sqlalchemy.exc import OperationalError

from certmark_store import presence
from certmark_store.store import Store


class Pulse:
    def __init__(self, store: Store, device: str) -> None:
        self._store, self._device, self._id = store, device, secrets.token_hex(8)
        self._unsent: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counting, self._sending = threading.Lock(), threading.Lock()
        self._seconds = store.settings.lease_seconds

    def count(self, name: str, kind: str, amount: float) -> None:
        with self._counting:
            self._unsent[name, kind] += amount

    def count_shard(self, kind: str, seconds: float) -> None:
        self.count(presence.SHARD_SECONDS, kind, seconds)
        self.count(presence.shard_bucket(seconds), kind, 1)

    def beat(self) -> None:
        """Counts that cannot be sent are dropped: they are for the metrics alone."""
        with self._sending:
            with self._counting:
                amounts, self._unsent = self._unsent, defaultdict(float)
            with suppress(OperationalError), self._store.database.write() as session:
                presence.announce(session, self._id, self._device, self._seconds)
                presence.add_tallies(session, amounts)

    def stop(self) -> None:
        self._seconds = 0
        self.beat()
