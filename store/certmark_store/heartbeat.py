"""Which workers are alive, and the running totals that they report."""

from collections.abc import Mapping, Sequence

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from certmark_store.database import insert
from certmark_store.tables import Now, Tally, Worker

DRAWS, SHARD_SECONDS = "draws", "shard_seconds"

# Upper ends, in seconds, of the histogram of shard times.
SHARD_BUCKETS = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 30.0, 120.0, float("inf"))


def shard_bucket(seconds: float) -> str:
    """The name of the tally that counts shards of about this length."""
    return f"shards_up_to_{next(end for end in SHARD_BUCKETS if seconds <= end)}"


def announce(session: Session, worker: str, device: str, seconds: float) -> None:
    """Count the worker as alive for the next `seconds`."""
    session.execute(delete(Worker).where((Worker.id == worker) | (Worker.alive_until < Now())))
    session.add(Worker(id=worker, device=device, alive_until=Now() + seconds))


def live_devices(session: Session) -> Sequence[str]:
    """The best device of each live worker. Every worker can also use its processor."""
    return session.scalars(select(Worker.device).where(Worker.alive_until > Now())).all()


def add_tallies(session: Session, amounts: Mapping[tuple[str, str], float]) -> None:
    """`amounts` is keyed by a tally's name and a kind of job."""
    for (name, kind), amount in sorted(amounts.items()):  # One order, so no two writers deadlock.
        new = insert(session, Tally).values(name=name, kind=kind, total=amount)
        more = {"total": Tally.total + amount}
        session.execute(new.on_conflict_do_update(index_elements=["name", "kind"], set_=more))
