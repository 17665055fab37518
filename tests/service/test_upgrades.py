"""What was stored stays readable: after an upgrade, and after a restore."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from sqlalchemy import LargeBinary, MetaData, text

from certmark import CheckError, Client, check_certificate, check_claim, check_trace
from certmark_core.schemas.errors import InputError
from certmark_store.database import Database
from certmark_store.settings import Settings
from support import manual, servers
from support.requests import finished, job_body, upload_tiny

pytestmark = pytest.mark.slow

FORMATS = sorted(path.parent for path in Path(__file__).parents[1].glob("formats/*/rows.json"))


@pytest.fixture(params=["sqlite", "postgres"])
def settings(request, tmp_path):
    if request.param == "sqlite":
        yield {"data": tmp_path}
        return
    with servers.redis() as broker:
        url = request.getfixturevalue("new_postgres_database")()
        yield {"data": tmp_path, "database_url": url, "broker_url": broker}


def load(record, settings):
    """Put the rows into the tables as that release made them."""
    rows, database = json.loads((record / "rows.json").read_text()), Database(Settings(**settings))
    database.migrate(rows.pop("alembic_version")[0]["version_num"])
    (tables := MetaData()).reflect(database.engine)
    with database.engine.begin() as connection:
        for name, found in rows.items():
            table = tables.tables[name]
            raw = [column.name for column in table.c if isinstance(column.type, LargeBinary)]
            for row in found:
                row |= {column: base64.b64decode(row[column]) for column in raw}
                given = {column: value for column, value in row.items() if value is not None}
                connection.execute(table.insert().values(given))
    shutil.unpack_archive(record / "blobs.zip", settings["data"] / "blobs")
    return rows


@pytest.mark.parametrize("record", FORMATS, ids=lambda path: path.name)
def test_each_released_format_opens_whole(record, settings, tmp_path):
    rows, keys = load(record, settings), (record / "public-keys.pem").read_bytes()
    revocations = (record / "revocations.json").read_bytes()
    assert check_claim(record / "evidence.zip", keys, revocations=revocations)[0].p_value

    with servers.serving(**settings) as server, Client(server.url, "key-of-the-record") as client:
        assert keys in client.public_keys()
        listed = [job for job in rows["jobs"] if not job["reads"] and job["status"] != "deleted"]
        assert len([*client.jobs()]) == len(listed)
        for row in rows["uploads"]:
            upload = getattr(client, row["kind"])(row["id"])
            content = client.download(upload, tmp_path / "content").read_bytes()
            assert hashlib.sha256(content).hexdigest() == row["sha256"]
        assert next(client.datasets(name="triggers")).labels == "committed"
        for row in rows["certificates"]:
            assert client.envelope(row["id"]) == row["envelope"]
            assert check_certificate(row["envelope"], keys).verdict == row["verdict"]
            if row["revoked"]:
                with pytest.raises(CheckError, match="was revoked"):
                    check_certificate(row["envelope"], keys, revocations=revocations)

        if "broker_url" not in settings:
            for row in rows.get("fingerprints", ()):
                job = client.job(row["job_id"])
                copy = client.download(client.model(job.result["model"]), tmp_path / "copy")
                assert check_trace(record / "trace.zip", keys, copy, revocations=revocations).named
                found = client.trace(model=job.result["model"], original=job.settings["model"])
                assert found.result.matches[0].scores["values"] == pytest.approx(
                    job.result["score"]
                )
                assert client.certify_fingerprint(model=job.result["model"]).result.is_issued_copy

            stated = client.certificate(rows["certificates"][0]["id"]).predicate
            again = {name: stated[name] for name in ("seed", "sampler")}
            replay = client.certify_watermark(**stated["settings"] | again)
            assert list(replay.result.histogram) == stated["histogram"]

            ids = [row["id"] for row in rows["certificates"]]
            ids[0] = tmp_path / "saved.json"
            ids[0].write_bytes(rows["certificates"][0]["envelope"])
            done = servers.command("recheck", *ids, url=server.url, api_key="key-of-the-record")
            assert (done.returncode, done.stdout.count(": stands")) == (0, len(ids) - 1)


def test_recheck_finds_what_was_never_compared_and_cannot_be_read_again(tmp_path):
    rows = load(FORMATS[0], {"data": tmp_path})
    with (
        servers.serving(data=tmp_path) as server,
        Client(server.url, "key-of-the-record") as client,
    ):
        model, data = next(client.models()), next(client.datasets(name="data"))
        new = client.certify_inputs(model=model.id, dataset=data.id, epsilon=0.1).certificate
        client.delete(data, force=True)

        done = servers.command("recheck", url=server.url, api_key="key-of-the-record")

    assert (done.returncode, done.stdout.count("IN DOUBT")) == (1, len(rows["certificates"]) - 1)
    assert new not in done.stdout


def test_processes_that_start_together_migrate_once(settings):
    code = (
        "from certmark_store.database import Database, Settings; import alembic.command;"
        "database = Database(Settings()); print(flush=True); input(); database.migrate()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = servers.environment(**settings)
    racers = [subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) for _ in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write("go\n")
    assert [(racer.communicate(), racer.returncode)[1] for racer in racers] == [0] * 4

    database = Database(Settings(**settings))
    with database.write() as session:
        assert (
            session.execute(text("UPDATE alembic_version SET version_num = '9999'")).rowcount == 1
        )
    with pytest.raises(InputError, match="newer certmark"):
        database.migrate()


def test_the_manuals_backup_restores_a_cluster(new_cluster, new_postgres_database, tiny, tmp_path):
    backup, restore = manual.blocks("reference/operations.md", "Backup and restore")
    programs = Path(servers.postgres_program("pg_dump")).parent

    def run(script, settings):
        env = servers.environment(**settings)
        env["PATH"] = f"{programs}:{env['PATH']}"
        subprocess.run(["bash", "-euc", script], env=env, cwd=tmp_path, check=True)

    with new_cluster() as old, servers.working(old):
        body = job_body(upload_tiny(old.client, tiny))
        certificate, keys = finished(old, body)["certificate"], old.client.public_keys()
        envelope = old.client.envelope(certificate)
        unfinished = old.http.post("/v1/jobs", json=body | {"samples": 100_000}).json()["id"]
        save_file({"w": np.random.default_rng(0).normal(size=(30, 30))}, tmp_path / "w.safetensors")
        original = old.client.upload_tensors(tmp_path / "w.safetensors").id
        copy = old.client.fingerprint(model=original, recipient="someone", strength=1).result.model
        run(backup, old.settings)
    shutil.rmtree(old.settings["blob_url"])

    places = {"data": tmp_path / "data", "blob_url": tmp_path / "blobs"}
    run(restore, places := places | {"database_url": new_postgres_database()})
    with new_cluster(**places) as new, servers.working(new):
        assert new.client.envelope(certificate) == envelope
        assert new.client.trace(model=copy, original=original).result.decision == "detected"
        for job in (new.client.wait(unfinished).certificate, finished(new, body)["certificate"]):
            assert check_certificate(new.client.envelope(job), keys).statement.subject
