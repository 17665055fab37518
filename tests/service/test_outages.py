"""Failovers, poolers, odd databases and brokers, and disks that are too small."""

import subprocess
import sys
import zipfile

import numpy as np
import psycopg
import pytest
from safetensors.numpy import save_file

from certmark import JobFailedError, ModelOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.triggers import MakeTriggers
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store.broker import Broker
from certmark_store.settings import Settings
from support import servers
from support.requests import finished, job_body, problem, upload_tiny

pytestmark = pytest.mark.slow


def workers(server):
    return server.http.get("/readyz").json().get("workers")


def test_a_read_only_spell_gets_503_and_leaves_the_worker_whole(new_cluster, tiny):
    with (
        servers.postgres() as new_database,
        new_cluster(database_url=new_database(), lease_seconds=2) as server,
        servers.working(server) as worker,
    ):
        ids = upload_tiny(server.client, tiny)
        job = server.client.submit(CertifyWatermark(**ids, noise_std=0.3, samples=30_000)).id
        servers.until(lambda: server.client.job(job).status == "running")
        children = servers.descendants(worker)
        with new_database.read_only():
            assert "database" in problem(server.http.post("/v1/jobs", json=job_body(ids)), 503)
            assert "database" in problem(server.http.get("/readyz"), 503)
            servers.until(lambda: "No worker" in (server.client.job(job).waiting or ""))
        assert server.client.wait(job).certificate
        servers.until(lambda: workers(server) == 1)
        assert children <= servers.descendants(worker)


def test_a_thread_that_dies_takes_its_process_with_it():
    code = (
        "import threading, time; from certmark_store.logs import die_with_any_thread;"
        "die_with_any_thread(); threading.Thread(target=lambda: 1 / 0).start(); time.sleep(600)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (1, True)


def test_an_sql_ascii_database_behind_pgbouncer_with_celerys_own_variables_set(
    new_cluster, new_postgres_database, tiny, monkeypatch
):
    direct = new_postgres_database("ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", "no-such-scheme://")
    with (
        servers.pgbouncer(direct) as url,
        new_cluster(database_url=url) as server,
        servers.working(server),
    ):
        client, ids = server.client, upload_tiny(server.client, tiny)
        for _ in range(8):  # psycopg would prepare a statement at its fifth use.
            assert finished(server, job_body(ids))["certificate"]
        assert client.upload_dataset(tiny / "data.npz", name="Zoë 数").name == "Zoë 数"
        with pytest.raises(JobFailedError, match="数"):
            client.certify_watermark(**ids, parameters=["数"])
        assert "certmark_failures_total{" in server.http.get("/metrics").text
        with psycopg.connect(url, client_encoding="utf8") as borrowed:
            shown = borrowed.execute("SHOW idle_in_transaction_session_timeout").fetchone()
        assert shown == ("0",)


def test_a_worker_on_the_wrong_redis_is_not_alive_and_says_why(new_cluster, tiny, tmp_path):
    with new_cluster() as server, (tmp_path / "log").open("w") as log:
        elsewhere = server.settings["broker_url"] + "/1"
        with servers.working(server, log, CERTMARK_BROKER_URL=elsewhere):
            servers.until(lambda: "Check CERTMARK_BROKER_URL" in (tmp_path / "log").read_text())
            upload = server.http.post("/v1/datasets", files={"file": b"x"}).json()
            upload = server.http.get(f"/v1/datasets/{upload['id']}?wait=2").json()
            assert (workers(server), "No worker is alive" in upload["waiting"]) == (0, True)


def test_rediss_checks_the_certificate_and_its_name(tmp_path):
    def is_ready(url):
        return Broker(Settings(database_url=url, broker_url=url)).is_ready()

    with servers.redis_with_tls(tmp_path, "IP:127.0.0.1") as (url, certificate):
        assert not is_ready(url)
        # Celery would share one pool among URLs that differ only in their query.
        assert is_ready(f"{url}/1?ssl_ca_certs={certificate}")
        assert is_ready(f"{url}/2?ssl_cert_reqs=CERT_NONE")
        with pytest.raises(InputError, match="ssl_cert_reqs"):
            is_ready(f"{url}?ssl_cert_reqs=yes")
    with servers.redis_with_tls(tmp_path, "DNS:another.example") as (url, certificate):
        assert not is_ready(f"{url}?ssl_ca_certs={certificate}")


def wide_model(path, features, hidden=2, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"fc1.weight": (hidden, features), "fc1.bias": hidden}
    shapes |= {"fc2.weight": (4, hidden), "fc2.bias": 4}
    save_file({name: rng.random(shape, np.float32) for name, shape in shapes.items()}, path)
    return path


def noisy_triggers(server, folder):
    """The request for a trigger set of several MB, which the API must copy to sign."""
    options = ModelOptions(architecture="mlp", input_shape=(3, 64, 64))
    model = server.client.upload_model(
        wide_model(folder / "wide.safetensors", 3 * 64 * 64), options
    )
    return MakeTriggers(model=model.id, scheme="noise", count=400)


def test_signing_needs_no_room_in_tmpdir(tmp_path, monkeypatch):
    (small := tmp_path / "small").mkdir()
    monkeypatch.setenv("TMPDIR", str(small))
    with servers.serving(under=servers.with_disk(small, "1m"), data=tmp_path / "data") as server:
        job = server.client.wait(server.client.submit(noisy_triggers(server, tmp_path)).id)
        triggers = server.client.dataset(job.result["dataset"])
        saved = server.client.download(triggers, tmp_path / "triggers.npz")
        assert (saved.stat().st_size > 2 << 20, zipfile.ZipFile(saved).testzip()) == (True, None)
        assert triggers.labels == "committed"


def test_a_result_with_no_room_for_its_signature_holds_up_no_other(tiny, tmp_path):
    """The blobs' disk has room for what the worker writes, and not for the signed copy."""
    (blobs := tmp_path / "blobs").mkdir()
    settings = {"under": servers.with_disk(blobs, "64m"), "blob_url": blobs}
    with servers.serving(data=tmp_path / "data", **settings) as server:
        request = noisy_triggers(server, tmp_path)
        body, disk = job_body(upload_tiny(server.client, tiny)), servers.seen_by(server, blobs)
        key = tmp_path / "data" / "signing-key.pem"
        away = key.rename(tmp_path / "away")
        key.write_text("While this is here, nothing is signed.")
        job = server.client.submit(request).id
        servers.until(lambda: server.client.job(job).stage == "signing")
        servers.fill(disk / "filler", leaving=1 << 20)
        away.replace(key)

        servers.until(lambda: "no room" in (server.client.job(job).waiting or ""))
        assert finished(server, body)["certificate"]
        (disk / "filler").unlink()
        assert server.client.wait(job).status == "succeeded"


def test_models_that_came_before_cost_a_later_one_no_memory(tmp_path):
    with servers.serving(data=tmp_path / "data", max_memory_bytes="800MiB") as server:
        for seed in range(6):
            path = wide_model(tmp_path / "large.safetensors", 5000, 4000, seed)
            assert path.stat().st_size > 80e6
            model = server.client.upload_model(path, ModelOptions(architecture="mlp"))
            assert model.dimension == 4000 * 5005 + 4
            if seed < 3:
                server.client.delete(model)
