"""What a migration does to rows that an earlier revision made, on SQLite and on Postgres."""

import itertools
import re
import subprocess
import sys

import pytest
from sqlalchemy import select

from certmark_store import api_keys, queue
from certmark_store.database import Database
from certmark_store.jobs import LIVE
from certmark_store.settings import Settings
from certmark_store.tables import Job, Shard, StoredSize, Upload, UsedAsTriggers
from support.old_databases import add_later_columns, drop_later_columns
from support.servers import environment

RESTARTED = ("certify_watermark", "certify_inputs", "verify_ownership")
KINDS = (*RESTARTED, "make_triggers", "embed", "read_upload")
STATUSES = (*LIVE, "succeeded", "failed", "cancelled")
MIDWAY = {
    "state": {"counts": 3},
    "ending": {"result": {}},
    "stage": "drawing noise",
    "progress": 0.5,
    "step": 0.1,
    "seconds": 9.0,
}
AT_THE_START = dict.fromkeys(MIDWAY) | {"status": "queued", "progress": 0, "step": 0, "seconds": 0}


def rows(database, table):
    with database.read() as session:
        return {row["id"]: dict(row) for row in session.execute(select(table.__table__)).mappings()}


def test_0002_restarts_the_live_jobs_that_sign_for_a_model_and_no_others(empty_database):
    database = empty_database
    database.migrate("0001")
    add_later_columns(database, "jobs", "workers")
    with database.write() as session:
        usual = MIDWAY | {"project_id": api_keys.ensure_project(session), "device": "cpu"}
        for seed, (kind, status) in enumerate(itertools.product(KINDS, STATUSES)):
            job = f"{kind} {status}"
            session.add(Job(id=job, kind=kind, status=status, seed=str(seed), spec={}, **usual))
            session.flush()
            if status == "queued":
                session.add(Shard(job_id=job, is_advance=True))
            if status == "running":
                session.add(Shard(job_id=job, is_advance=False, payload={}, answer={"hits": 1}))
                session.add(Shard(job_id=job, is_advance=False, payload={}, strikes=2))
    held = queue.claim(database, queue.Claimant(["cpu"]), 600, only="certify_watermark running")
    old_jobs, old_shards = rows(database, Job), rows(database, Shard)

    database.migrate("0002")

    restarted = {f"{kind} {status}" for kind in RESTARTED for status in LIVE}
    assert rows(database, Job) == {
        job: row | AT_THE_START if job in restarted else row for job, row in old_jobs.items()
    }
    shards = rows(database, Shard)
    kept = {n: row for n, row in old_shards.items() if row["job_id"] not in restarted}
    assert {n: row for n, row in shards.items() if n in old_shards} == kept
    assert len(shards) == len(kept) + len(restarted)
    with pytest.raises(queue.LeaseLostError):
        queue.answer(database, held, {"hits": 1})
    for job in restarted:
        first = queue.claim(database, queue.Claimant(["cpu"]), 600, only=job)
        assert (first.is_advance, first.payload, first.attempt) == (True, None, 1)
        assert first.seed == int(old_jobs[job]["seed"])


def test_0004_notes_triggers_and_sizes_and_drops_what_deleted_data_left(empty_database):
    database, files = empty_database, [{"size": 3}, {"size": 40}]
    database.migrate("0003")
    add_later_columns(database, "jobs", "uploads")
    with database.write() as session:
        usual = {"project_id": api_keys.ensure_project(session)}
        for name, cache in (("triggers", {"files": [{"size": 500}]}), ("data", None)):
            read = {"kind": "dataset", "status": "ready", "sha256": "", "options": {}}
            session.add(Upload(id=name, files=files, cache=cache, **usual | read))
        usual |= {"status": "succeeded", "seed": "7", "outputs": files}
        for data in ("triggers", "deleted"):
            for kind, spec, result in (
                ("make_triggers", {}, {"dataset": data}),
                ("certify_inputs", {"dataset": data}, {}),
                ("verify_ownership", {"triggers": data}, {}),
            ):
                session.add(Job(id=f"{kind} {data}", kind=kind, spec=spec, result=result, **usual))
    expected = rows(database, Job)
    expected["make_triggers deleted"] |= {"outputs": [], "seed": ""}
    drop_later_columns(database, "jobs", "uploads")

    database.migrate("0004")

    assert rows(database, Job) == expected
    with database.read() as session:
        assert session.scalars(select(UsedAsTriggers.upload_id)).all() == ["triggers"]
        sizes = {row.owner_id: row.size for row in session.scalars(select(StoredSize))}
    with_outputs = [job for job, row in expected.items() if row["outputs"]]
    assert sizes == {"triggers": 543, "data": 43} | dict.fromkeys(with_outputs, 43)


def test_a_new_sqlite_database_is_what_the_migrations_would_make(tmp_path):
    def contents(folder, *revisions):
        database = Database(Settings(data=folder))
        for revision in revisions:
            database.migrate(revision)
        with database.engine.connect() as connection:
            made = connection.exec_driver_sql("SELECT name, type, sql FROM sqlite_master").all()
            return {
                name: (
                    # Columns and constraints may come in any order.
                    sorted(re.findall(r"[^\s,()][^,()]*(?<! )", " ".join((sql or "").split()))),
                    sort == "table" and connection.exec_driver_sql(f"SELECT * FROM {name}").all(),
                )
                for name, sort, sql in made
                if name != "sqlite_sequence"
            }

    assert contents(tmp_path / "new", "head") == contents(tmp_path / "migrated", "0001", "head")


def test_neither_a_first_nor_a_later_start_imports_alembic(tmp_path):
    code = (
        "import sys; from certmark_store.database import Database, Settings;"
        "[Database(Settings()).migrate() for _ in range(2)]; sys.exit('alembic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], env=environment(data=tmp_path), check=True)
