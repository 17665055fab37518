"""What an operator sees: logs, metrics, probes, and a clean stop."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from certmark import check_certificate
from certmark_app.metrics import Metrics
from certmark_app.secret_files import ensure_api_key
from certmark_core.schemas.errors import InputError, Problem
from certmark_core.schemas.reading import ReadUpload
from certmark_store import api_keys, jobs
from certmark_store.broker import Broker
from certmark_store.database import Database
from certmark_store.settings import Settings, warn_of_unknown_settings
from certmark_store.store import Store
from certmark_store.tables import Job, Now, Shard
from support import manual, servers
from support.requests import finished, job_body, problem, upload, upload_tiny

pytestmark = pytest.mark.slow

PASSWORD = "password-of-the-database"


def metrics(server):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_a_clusters_life_as_its_operator_sees_it(
    new_cluster, new_postgres_database, tiny, tmp_path
):
    database = new_postgres_database().replace("@", f":{PASSWORD}@")
    with (
        (tmp_path / "log").open("a") as log,
        new_cluster(log=log, database_url=database, log_level="debug") as server,
        servers.serving(log=log, **server.settings) as twin,
    ):
        model = upload(server, "models", tiny / "model.safetensors", architecture="mlp").json()
        triggers = upload(twin, "datasets", tiny / "data.npz").json()
        body = job_body({"model": model["id"], "triggers": triggers["id"]})
        submitted = twin.http.post("/v1/jobs", json=body)
        job = submitted.json()["id"]
        assert "No worker is alive" in server.client.job(job).waiting
        assert server.http.get("/readyz").json()["workers"] == 0
        assert metrics(server)["certmark_queue_depth",] == 2  # The job waits for its uploads.
        assert metrics(server)["certmark_queue_age_seconds",] > 0

        with servers.working(server, log) as worker:
            assert (server.client.wait(job).status, twin.client.job(job).waiting) == (
                "succeeded",
                None,
            )
            assert twin.http.get("/readyz").json()["workers"] == 1
            swapped = finished(twin, body | {"parameters": ["nothing"]})
            worker.terminate()
            assert worker.wait(60) == 0

        seen = metrics(twin)
        assert seen == metrics(server)
        assert (seen["certmark_draws_total",], seen["certmark_workers", "cpu"]) == (100, 0)
        assert seen["certmark_failures_total", swapped["error"]["code"]] == 1
        assert seen["certmark_shard_seconds_count", "read_upload"] >= 2
        assert seen["certmark_queue_depth",] == seen["certmark_queue_age_seconds",] == 0

        server.http.get(f"/v1/jobs/{servers.API_KEY}?key={servers.API_KEY}")
        httpx.get(f"{server.url}/v1/jobs", headers={"Authorization": "Bearer a-mistyped-key"})
        Redis.from_url(server.settings["broker_url"]).shutdown(nosave=True)
        assert "broker" in problem(server.http.get("/readyz"), 503)
        assert server.http.get("/healthz").is_success
        exposed = httpx.get(f"{server.url}/metrics").text

    text = (tmp_path / "log").read_text()
    for secret in (servers.API_KEY, "a-mistyped-key", PASSWORD):
        assert secret not in text + exposed
    about_job = [line for line in map(json.loads, text.splitlines()) if line.get("job") == job]
    assert submitted.headers["x-request-id"] in [line.get("request") for line in about_job]
    assert {"certmark_worker.loop", "certmark_app.signing"} <= {
        line["logger"] for line in about_job
    }


def test_it_is_not_ready_without_its_blobs_or_its_signing_key(embedded):
    for name, cause in (("blobs", "keeps files"), ("signing-key.pem", "signing key")):
        path = embedded.settings["data"] / name
        away = path.rename(path.with_name("away"))
        path.write_text("something else")
        try:
            assert cause in problem(embedded.http.get("/readyz"), 503)
        finally:
            path.unlink()
            away.rename(path)
        assert embedded.http.get("/readyz").is_success


def test_sigterm_answers_waiting_requests_and_loses_no_job(tiny, tmp_path):
    with servers.serving(data=tmp_path, lease_seconds=3600) as server, ThreadPoolExecutor() as pool:
        body = job_body(upload_tiny(server.client, tiny), samples=10**7)
        job = server.http.post("/v1/jobs", json=body).json()["id"]
        poll = pool.submit(server.http.get, f"/v1/jobs/{job}?wait=600")
        reached = servers.until(lambda: server.client.job(job).progress)
        worker = server.embedded_worker()
        server.process.terminate()
        assert poll.result().json()["status"] == "running"
        assert server.process.wait(60) == 0
        assert not worker.is_running()
    with Store.open(Settings(data=tmp_path)).database.read() as session:
        assert session.get_one(Job, job).progress >= reached
        held = session.query(Shard).filter(Shard.answer.is_(None), Shard.leased_until > Now())
        assert held.count() == 0


@pytest.mark.parametrize("command", [("serve", "--port", 0), ("worker",), ("keys", "list")])
def test_a_database_that_is_away_at_the_start_is_named(command, tmp_path):
    with servers.redis() as broker, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://certmark:{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}/certmark"
        done = servers.command_in_new_process(
            *command, data=tmp_path, database_url=url, broker_url=broker
        )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "refused. Check CERTMARK_DATABASE_URL" in done.stderr
    assert PASSWORD not in done.stderr


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "certmark.db").write_text("something else" * 100)
    with pytest.raises(InputError, match=r"not a database.*certmark\.db"):
        Database(Settings(data=tmp_path)).migrate()


@pytest.mark.parametrize(
    ("user", "url"),
    [
        (Database, "postgresql://certmark:p@hidden@db.example/certmark"),
        (Database, "postgresql://certmark:hidden/certmark"),
        (Database, "host=db.example password=hidden"),
        (Database, "mysql://certmark:hidden@db.example/certmark"),
        (Broker, "redis://:hidden/1@redis.example"),
        (Broker, "redis://:123#hidden@redis.example"),
        (Broker, "redis://:hidden@redis.example/certmark"),
        (Broker, "redis.example:6379"),
    ],
)
def test_a_malformed_url_is_refused_and_not_repeated(user, url):
    with pytest.raises(InputError, match="_URL is not of the form") as refusal:
        user(Settings(database_url=url, broker_url=url))
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    "setting",
    [
        {"blob_url": "s3:/bucket"},
        {"blob_url": "s3://"},
        {"callback_hosts": "https://ci.example"},
        {"callback_hosts": "*.example"},
    ],
)
def test_a_setting_that_could_never_work_is_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Settings(**setting)


def test_a_misspelt_setting_is_named_with_the_right_one(monkeypatch, caplog):
    for name in ("MAX_UPLOAD_BYTE", "MAX_JOB_SECONDS", "WATCH"):
        monkeypatch.setenv(f"CERTMARK_{name}", "1")
    warn_of_unknown_settings()
    assert "_BYTE is no setting, and is ignored. Is it CERTMARK_MAX_UPLOAD_BYTES?" in caplog.text
    assert "CERTMARK_MAX_JOB" not in caplog.text
    assert "CERTMARK_WATCH" not in caplog.text


def test_a_revoked_first_key_stays_revoked_and_the_log_says_so(tmp_path, caplog):
    store = Store.open(Settings(data=tmp_path, api_key="leaked"))
    store.database.migrate()
    ensure_api_key(store)
    assert not caplog.text
    with store.database.write() as session:
        api_keys.revoke(session, "leaked")
    ensure_api_key(store)
    assert "CERTMARK_API_KEY was revoked" in caplog.text


def test_an_error_that_quotes_odd_bytes_leaves_the_metrics_readable(new_postgres_database):
    url = new_postgres_database()
    database = Database(Settings(database_url=url, broker_url=url))
    database.migrate()
    with database.write() as session:
        job = jobs.enqueue(session, api_keys.ensure_project(session), ReadUpload())
        jobs.fail(session, job, Problem(code="odd", detail="a\0b\udc80"))
        samples = [sample for family in Metrics(session).collect() for sample in family.samples]
    database.engine.dispose()
    assert [sample.value for sample in samples if sample.labels == {"code": "odd"}] == [1]


def test_the_manuals_requests(embedded, watermarked, tmp_path):
    shutil.copy(watermarked / "robust.safetensors", tmp_path / "model.safetensors")
    shutil.copy(watermarked / "triggers.npz", tmp_path)
    (script,) = manual.blocks("reference/http.md")
    servers.shell(script, tmp_path, url=embedded.url, api_key=embedded.key)
    envelope, keys = (tmp_path / "certificate.json").read_bytes(), embedded.client.public_keys()
    assert check_certificate(envelope, keys, tmp_path / "model.safetensors").model_checked


def test_a_worker_starts_with_the_kernels_that_need_a_compiler_turned_off(embedded):
    assert embedded.embedded_worker().environ()["TORCH_DISABLE_NATIVE_JIT"] == "1"
