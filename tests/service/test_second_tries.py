"""Asking a question again draws no new noise."""

import shutil

import pytest
from sqlalchemy import text

from certmark import Client, JobFailedError, Policy
from certmark_core.certificates.envelope import read_unverified
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Job
from support import servers
from support.gating import WATERMARK_CHECK
from support.old_databases import drop_later_columns
from support.requests import finished, job_body, upload_tiny

pytestmark = pytest.mark.slow


def seed_of(server, job):
    database = Database(Settings(data=server.settings["data"]))
    with database.read() as session:
        seed = session.get_one(Job, job).seed
    database.engine.dispose()
    return seed


def test_neither_cancelling_nor_renaming_buys_a_gate_fresh_noise(embedded, owner, tmp_path):
    check = WATERMARK_CHECK.replace("0.005", "0.00321")
    (tmp_path / "policy.toml").write_text(f'[model]\narchitecture = "mlp"\n{check}')
    policy, model = Policy.load(tmp_path / "policy.toml"), owner / "marked.safetensors"
    client = embedded.client
    client.upload_model(model, policy.model)

    # A worker that is killed holds no lock, and takes seconds to come back.
    embedded.embedded_worker().kill()
    with Client(embedded.url, embedded.key) as watching:
        watching.on_progress = lambda job: client.cancel(job.id)
        with pytest.raises(JobFailedError, match="cancelled"):
            policy.gate(model, watching)
    first = seed_of(embedded, next(client.jobs(status="cancelled")).id)

    renamed = shutil.copy(model, tmp_path / "renamed.safetensors")
    again, copy, other = (
        policy.gate(file, client).outcomes[0].statement.predicate
        for file in (model, renamed, owner / "unmarked.safetensors")
    )
    assert again["model"]["id"] != copy["model"]["id"]
    assert again["seed"] == copy["seed"] == first != other["seed"]
    assert again["histogram"] == copy["histogram"]


def test_a_retry_on_a_new_database_keeps_its_seed_while_the_key_lasts(owner, tmp_path):
    check = f'[[check]]\nkind = "certify_inputs"\ndataset = "{owner}/ordinary.npz"\nsample = 8\n'
    asked = "epsilon = 0.01\nrequire = { accuracy = 0.5 }\n"
    (tmp_path / "policy.toml").write_text(f'[model]\narchitecture = "mlp"\n{check}{asked}')

    def seed(folder, **settings):
        line = "gate", "policy.toml", owner / "marked.safetensors"
        done = servers.command(*line, cwd=tmp_path, data=tmp_path / folder, **settings)
        assert done.returncode in (0, 1), done.stderr  # The verdict depends on the rows drawn.
        envelope = (tmp_path / "certificates/check-1.json").read_bytes()
        return read_unverified(envelope).predicate["seed"]

    assert seed("first") == seed("second", signing_key=tmp_path / "first/signing-key.pem")


def test_deleting_the_uploads_does_not_forget_the_seed(server, tiny):
    client, seeds = server.client, []
    for _ in range(2):
        ids = upload_tiny(client, tiny)
        job = finished(server, job_body(ids, require={"accuracy": 1, "radius": 0.0123}))
        seeds.append(job["result"]["seed"])
        client.delete(client.model(ids["model"]), force=True)
    assert seeds[0] == seeds[1]


def test_an_upgrade_computes_an_unsigned_job_again_with_its_seed(tiny, tmp_path):
    with servers.serving(data=tmp_path) as server:
        body = job_body(upload_tiny(server.client, tiny))
        (tmp_path / "signing-key.pem").write_text("something else")
        job = server.http.post("/v1/jobs", json=body).json()["id"]
        servers.until(lambda: server.client.job(job).stage == "signing")
    (tmp_path / "signing-key.pem").unlink()

    database = Database(Settings(data=tmp_path))
    with database.write() as session:
        for table in (
            "seeds",
            "fingerprints",
            "deleted_jobs",
            "used_as_triggers",
            "stored_sizes",
            "quotas",
        ):
            session.execute(text(f"DROP TABLE {table}"))
        session.execute(text("UPDATE alembic_version SET version_num = '0001'"))
        row = session.get_one(Job, job)
        # An older worker's result, for a request that lacks a newer optional setting.
        row.ending = row.ending | {"result": {"samples": "stale"}}
        row.spec = {name: value for name, value in row.spec.items() if name != "radii"}
    drop_later_columns(database, "jobs", "uploads", "workers")
    database.engine.dispose()

    with servers.serving(data=tmp_path) as server:
        done = server.client.wait(job)
    assert done.certificate, done.error
    assert (done.result["samples"], done.result["seed"]) == (100, row.seed)
