"""The watchdog over a real SQLite store. Its exits are recorded, and end only their thread."""

import gc
import mmap
import threading
from types import SimpleNamespace

import psutil
import pytest

from certmark_core import solver
from certmark_core.schemas.reading import ReadUpload
from certmark_store import api_keys, jobs, queue
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Job, Now, Shard
from certmark_worker import watchdog
from support.servers import until

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


class Watched:
    """One claimed shard, of a job that has had `spent` seconds, and a watchdog for it."""

    def __init__(self, folder, spent=0, **settings):
        # Copied in, since a lease this short is refused.
        settings = Settings(data=folder, **settings).model_copy(update={"lease_seconds": 0.2})
        store = Store.open(settings)
        self.database, self.dog = store.database, watchdog.Watchdog(store)
        self.database.migrate()
        with self.database.write() as session:
            jobs.enqueue(session, api_keys.ensure_project(session), ReadUpload()).seconds = spent
        self.claim = queue.claim(self.database, queue.Claimant(["cpu"]), settings.lease_seconds)

    def read(self, column):
        with self.database.read() as session:
            return session.query(column).scalar()

    def cancel(self):
        with self.database.write() as session:
            jobs.cancel(session, session.get_one(Job, self.claim.job))


@pytest.fixture(autouse=True)
def exits(monkeypatch, tmp_path):
    statuses, threads = [], set(threading.enumerate())

    def record(status):
        statuses.append(status)
        raise SystemExit(status)

    monkeypatch.setattr(watchdog, "os", SimpleNamespace(_exit=record))
    monkeypatch.setattr(watchdog, "_OOM_SCORE", tmp_path / "oom_score_adj")
    yield statuses
    # None of them may reach the real exit.
    for thread in set(threading.enumerate()) - threads:
        thread.join()


def test_it_keeps_a_lease_beyond_its_end_and_only_while_it_watches(tmp_path, exits):
    shard = Watched(tmp_path)
    first_end = shard.read(Shard.leased_until)

    with shard.dog.watching(shard.claim):
        until(lambda: shard.read(Shard.leased_until) > first_end + 0.4)

    assert shard.read(Shard.attempt) == 1
    assert until(lambda: queue.claim(shard.database, queue.Claimant(["cpu"]), 600)).attempt == 2
    assert (exits, shard.read(Job.error)) == ([], None)


def test_growing_past_the_memory_limit_fails_the_job_and_ends_the_process(tmp_path, exits):
    for earlier in solver.processes():  # Another test's solver would count towards the limit.
        solver.stop()
        earlier.wait()
    gc.collect()
    memory = psutil.Process().memory_info()
    limit = memory.rss - memory.shared + (40 << 20)
    shard = Watched(tmp_path, max_memory_bytes=limit)
    assert shard.dog.overrun(shard.claim) is None

    # New pages, where `bytes` might reuse some that the process already holds.
    with shard.dog.watching(shard.claim), mmap.mmap(-1, 80 << 20, mmap.MAP_PRIVATE) as ballast:
        ballast.write(b"x" * len(ballast))
        until(lambda: exits and shard.read(Job.error))

    assert (exits[0], shard.read(Job.status)) == (1, "failed")
    assert shard.read(Job.error)["code"] == "out_of_memory"
    assert f"{limit:,} bytes" in shard.read(Job.error)["detail"]


def test_between_shards_only_a_worker_over_its_limit_restarts(tmp_path, exits):
    Watched(tmp_path / "roomy").dog.restart_if_swollen()
    assert exits == []

    tight = Watched(tmp_path / "tight", max_memory_bytes=1)
    with pytest.raises(SystemExit):
        tight.dog.restart_if_swollen()
    assert (exits, tight.read(Job.error)) == ([1], None)


def test_the_time_limit_counts_earlier_shards_and_this_one(tmp_path, exits):
    fresh = Watched(tmp_path / "fresh", max_job_seconds=1000)
    assert fresh.dog.overrun(fresh.claim) is None
    shard = Watched(tmp_path / "old", spent=999.8, max_job_seconds=1000)

    with shard.dog.watching(shard.claim):
        error = until(lambda: shard.read(Job.error))

    assert (error["code"], shard.read(Job.status), exits) == ("time_limit", "failed", [])
    assert shard.read(Job.seconds) > 1000


@pytest.mark.parametrize("how", ["cancelled", "given to another worker"])
def test_a_shard_that_is_no_longer_wanted_ends_the_process(tmp_path, exits, monkeypatch, how):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.01)
    shard = Watched(tmp_path)
    if how == "cancelled":
        shard.cancel()
    else:
        until(lambda: queue.claim(shard.database, queue.Claimant(["cpu"]), 600))

    with shard.dog.watching(shard.claim):
        until(lambda: exits)

    assert (exits, shard.read(Job.error)) == ([1], None)
    assert how == "cancelled" or shard.read(Shard.leased_until - Now()) > 300


def test_an_unwanted_shard_that_ends_within_its_grace_costs_no_restart(
    tmp_path, exits, monkeypatch
):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 600)
    renewals, renew = [], queue.renew
    monkeypatch.setattr(queue, "renew", lambda *a: renewals.append(renew(*a)) or renewals[-1])
    shard, threads = Watched(tmp_path), set(threading.enumerate())
    shard.cancel()

    with shard.dog.watching(shard.claim):
        until(lambda: renewals)
    until(lambda: set(threading.enumerate()) <= threads)

    assert (renewals, exits) == ([False], [])
