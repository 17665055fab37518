"""What an operator sees: logs, metrics, probes, and a clean stop."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families
from redis import Redis

from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Job, Now, Shard
from support import servers
from support.requests import finished, job_body, problem, upload, upload_tiny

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
    assert {"certmark_worker.loop", "certmark_app.notary"} <= {line["logger"] for line in about_job}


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
