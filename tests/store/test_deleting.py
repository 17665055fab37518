"""A job may be deleted while a worker or a callback has it in hand. On SQLite and on Postgres."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from certmark_core.schemas.inspection import Inspect
from certmark_store import api_keys, callbacks, deleting, jobs, queue
from certmark_store.blobs import Blobs
from certmark_store.errors import ConflictError, NotFoundError
from certmark_store.settings import Settings
from certmark_store.store import Store
from support import servers


@pytest.fixture
def store(database, tmp_path):
    return Store(settings := Settings(data=tmp_path), database, Blobs(settings))


def new_job(store, *, has_ended=True, **columns):
    """Its project's id, and its own."""
    with store.database.write() as session:
        project = api_keys.ensure_project(session)
        job = jobs.enqueue(session, project, Inspect(model="m"), **columns)
        if has_ended:
            jobs.succeed(session, job, jobs.Ending(result={}))
    return project, job.id


def test_a_worker_finds_its_lease_lost(store):
    job = new_job(store, has_ended=False)
    claim = queue.claim(store.database, queue.Claimant(["cpu"]), 600)
    deleting.remove_job(store, *job, force=True)
    with pytest.raises(queue.LeaseLostError):
        queue.finish(store.database, claim, jobs.Ending(result={}))


def test_a_pending_callback_takes_force_and_is_then_not_tried_again(store):
    job = new_job(store, callback_url="http://127.0.0.1/", callback="pending")
    with pytest.raises(ConflictError, match="not delivered yet"):
        deleting.remove_job(store, *job, force=False)
    (delivery,) = servers.until(lambda: callbacks.claim(store.database, 10, -1))
    deleting.remove_job(store, *job, force=True)
    callbacks.settle(store.database, delivery, delivered=False, retry=True)
    assert callbacks.claim(store.database, 10, -1) == []


def test_racing_deletions_never_change_the_count_that_is_signed(store):
    made = [new_job(store) for _ in range(20)]

    def delete_and_count(job):
        with suppress(NotFoundError):
            deleting.remove_job(store, *job, force=False)
        with store.database.read() as session:
            return jobs.count_succeeded(session, job[0], "inspect")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(delete_and_count, sorted(2 * made))) == {20}
