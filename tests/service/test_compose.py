"""The container files, as far as they can be tried with no Docker engine."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from certmark.serving import _STOP_SECONDS
from certmark_store.settings import Settings
from support import servers

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "p@ss/word", "CERTMARK_API_KEY": servers.API_KEY}


@pytest.fixture
def config(tmp_path):
    """What Compose makes of its file, in a folder with these settings in `.env`."""

    def config(settings):
        (tmp_path / ".env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        command = [servers.program("docker-compose"), "--file", ROOT / "docker-compose.yml"]
        command += ["--project-directory", tmp_path, "--profile", "gpu"]
        return subprocess.run(
            [*command, "config", "--format", "json"], env={}, capture_output=True, text=True
        )

    return config


def settings_of(service):
    with patch.dict(os.environ, service["environment"], clear=True):
        return Settings()


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(config, missing):
    done = config({name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


def test_every_service_is_checked_and_no_worker_sees_a_key(config):
    keys = ("SIGNING_KEY", "WATCH_API_KEY", "MLFLOW_WEBHOOK_SECRET")
    given = SECRETS | {f"CERTMARK_{name}": "/data/private" for name in keys}
    services = json.loads(config(given).stdout)["services"]
    api = settings_of(services["api"])
    assert api.api_key.get_secret_value() == servers.API_KEY
    assert api.signing_key == Path("/data/private")
    assert services.keys() == {"api", "worker", "gpu-worker", "postgres", "redis"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    for name in ("worker", "gpu-worker"):
        assert [volume["source"] for volume in services[name]["volumes"]] == ["blobs"]
        assert not {servers.API_KEY, "/data/private"} & {*services[name]["environment"].values()}
        worker = settings_of(services[name])
        assert (worker.api_key, worker.signing_key) == (None, None)
        stage = (
            (ROOT / "Dockerfile").read_text().split(f"AS {services[name]['build']['target']}\n")[1]
        )
        assert "USER 10001" in stage.split("FROM")[0]


def test_any_setting_reaches_the_api_and_the_workers(config):
    passed = {
        "CERTMARK_MAX_QUEUED_JOBS": "7",
        "CERTMARK_BLOB_URL": "s3://bucket/prefix",
        "CERTMARK_BROKER_URL": "redis://redis/3",
        "CERTMARK_NOT_YET_INVENTED": "1",
        "AWS_SECRET_ACCESS_KEY": "secret",
    }
    fixed = {"CERTMARK_DATA": "/elsewhere", "CERTMARK_DEVICE": "auto"}
    services = json.loads(config(SECRETS | passed | fixed).stdout)["services"]
    for name, device in (("api", "auto"), ("worker", "cpu"), ("gpu-worker", "cuda")):
        assert services[name]["environment"].items() >= passed.items()
        found = settings_of(services[name])
        assert (found.max_queued_jobs, found.data, found.device) == (7, Path("/data"), device)
    assert not passed.keys() & services["postgres"]["environment"]


def test_the_api_has_the_time_to_stop_that_it_gives_requests(config):
    api = json.loads(config(SECRETS).stdout)["services"]["api"]
    assert int(api["stop_grace_period"].removesuffix("s")) > _STOP_SECONDS


def test_the_health_checks_work_outside_a_container(config, new_cluster):
    services = json.loads(config(SECRETS).stdout)["services"]
    with new_cluster() as server:
        _, _, _, code = services["api"]["healthcheck"]["test"]
        probe = code.replace("http://127.0.0.1:8000", server.url)
        assert subprocess.run([sys.executable, "-c", probe]).returncode == 0

        _, _, *check = services["worker"]["healthcheck"]["test"]
        assert servers.command(*check, **server.settings).returncode == 1
        with servers.working(server, TORCH_DISABLE_NATIVE_JIT="0") as worker:
            servers.until(lambda: servers.command(*check, **server.settings).returncode == 0)
            # The image has no compiler, so the child that loads PyTorch must not need one.
            children = psutil.Process(worker.pid).children()
            [child] = (each for each in children if "spawn_main" in " ".join(each.cmdline()))
            assert child.environ()["TORCH_DISABLE_NATIVE_JIT"] == "1"
