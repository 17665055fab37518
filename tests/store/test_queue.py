"""The queue's rules, on SQLite and on Postgres."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from certmark_core.schemas.reading import ReadUpload
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store import api_keys, jobs, queue
from certmark_store.heartbeat import Heartbeat
from certmark_store.tables import Base, Job

EXPIRED = -1


def new_job(database, project=None):
    with database.write() as session:
        return jobs.enqueue(session, project or api_keys.ensure_project(session), ReadUpload()).id


def claim(database, lease=600, devices=("cpu",), **more):
    return queue.claim(database, queue.Claimant(devices, **more), lease)


def fan_out(database, shards, **options):
    advance = claim(database, **options)
    queue.start_round(database, advance, [{"n": n} for n in range(shards)], {"s": 1}, 1, "work")


def row(database, job):
    with database.read() as session:
        return session.get_one(Job, job)


def test_the_migrations_build_exactly_the_tables(empty_database):
    empty_database.migrate("0001")  # Or a new SQLite would be made from the tables themselves.
    empty_database.migrate()
    with empty_database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_an_answer_that_ends_its_round_drops_the_shards_that_nobody_has(database):
    new_job(database)
    fan_out(database, 5)
    slow, deciding = claim(database), claim(database)

    queue.answer(database, deciding, deciding.payload, ends_round=True)
    assert claim(database) is None
    queue.answer(database, slow, slow.payload)

    assert claim(database).payload["answers"] == [{"n": 0}, {"n": 1}]


def test_racing_workers_do_each_shard_once_and_queue_one_advance(database):
    new_job(database)
    fan_out(database, 60)
    advances = []

    def work(_):
        done = []
        while not advances:
            if (got := claim(database)) and got.is_advance:
                advances.append(got)
            elif got:
                done.append(got.payload["n"])
                queue.answer(database, got, got.payload)
        return done

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for done in pool.map(work, range(4)) for n in done) == list(range(60))
    expected = {"state": {"s": 1}, "answers": [{"n": n} for n in range(60)]}
    assert [each.payload for each in advances] == [expected]
    assert claim(database) is None


def test_a_worker_that_wakes_late_changes_nothing(database):
    new_job(database)
    fan_out(database, 1)
    late, current = claim(database, EXPIRED), claim(database)
    with pytest.raises(queue.LeaseLostError):
        queue.answer(database, late, {"from": "late"})
    queue.answer(database, current, {"from": "current"})
    with pytest.raises(queue.LeaseLostError):
        queue.answer(database, current, {"from": "twice"})
    assert claim(database).payload["answers"] == [{"from": "current"}]


def test_a_renewed_lease_is_kept(database):
    new_job(database)
    queue.renew(database, claim(database, EXPIRED), 600)
    assert claim(database) is None


def test_a_shard_that_keeps_losing_its_worker_fails_the_job(database):
    job = new_job(database)
    attempts = [each.attempt for each in iter(lambda: claim(database, EXPIRED), None)]
    assert attempts == [1, 2, 3, 4]
    assert (row(database, job).status, row(database, job).error["code"]) == (
        "failed",
        "worker_lost",
    )


def test_a_cancelled_job_takes_no_answer(database):
    job = new_job(database)
    advance = claim(database)
    with database.write() as session:
        jobs.cancel(session, session.get_one(Job, job))
    with pytest.raises(queue.LeaseLostError):
        queue.finish(database, advance, jobs.Ending(result={}))
    assert row(database, job).status == "cancelled"


def test_projects_take_turns_and_then_their_jobs_do(database):
    with database.write() as session:
        other = api_keys.ensure_project(session, "other")
    made = []
    for project in (None, None, other):
        made.append(new_job(database, project))
        fan_out(database, 9)
    a, b, c = made
    assert [claim(database).job for _ in range(8)] == [a, c, b, c, a, c, b, c]


def test_a_job_stays_on_its_class_of_device(database):
    new_job(database)
    fan_out(database, 1, devices=("cuda", "cpu"))
    assert claim(database) is None
    assert claim(database, devices=("cuda", "cpu")).device == "cuda"


def start_worker(database, device="cpu", sampler=2):
    (heartbeat := Heartbeat(database, device, sampler, 600)).beat()
    return heartbeat


def test_heavy_work_is_left_to_a_live_gpu_unless_it_names_a_device(database):
    def submit(spec):
        with database.write() as session:
            return jobs.enqueue(session, api_keys.ensure_project(session), spec).id

    gpu, fields = start_worker(database, "cuda"), {"model": "m", "triggers": "t"}
    first, second, on_cpu, on_gpu = (
        submit(CertifyWatermark(**fields, device=device)) for device in (None, None, "cpu", "cuda")
    )
    light = new_job(database)
    assert [each.job for each in iter(lambda: claim(database), None)] == [on_cpu, light]
    assert claim(database, devices=("cuda", "cpu")).job == first
    gpu.stop()
    assert [each.job for each in iter(lambda: claim(database), None)] == [second]
    assert claim(database, devices=("cuda", "cpu")).job == on_gpu


def test_a_job_is_left_to_a_worker_with_its_sampler_while_one_lives(database):
    job, old = new_job(database), claim(database, sampler=2)
    assert not queue.leave_to_sampler(database, old, 3)
    newer = start_worker(database, sampler=3)
    assert queue.leave_to_sampler(database, old, 3)
    assert claim(database, sampler=2) is None
    taken = claim(database, sampler=3)
    assert taken.strikes == 1

    queue.release(database, taken)
    newer.stop()
    assert claim(database, sampler=2).job == job


def test_a_stand_in_takes_only_jobs_that_nobody_serves(database):
    long = new_job(database)
    fan_out(database, 3)
    held = claim(database)
    beside = [(long, held.project)]
    assert claim(database, beside=beside) is None
    short = new_job(database)
    assert claim(database, beside=[*beside, ("another", held.project)]) is None
    assert claim(database, beside=[*beside, ("another", "project")]).job == short

    with database.write() as session:
        other = api_keys.ensure_project(session, "other")
    new_job(database, other)
    claim(database)  # That project is now the most recently served.
    _, theirs = new_job(database), new_job(database, other)
    assert claim(database, beside=beside).job == theirs
