"""The container files, as far as they can be tried with no Docker engine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import servers

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "p@ss/word", "CERTMARK_API_KEY": servers.API_KEY}


def config(secrets):
    command = [servers.program("docker-compose"), "--env-file", "/dev/null", "--profile", "gpu"]
    return subprocess.run(
        [*command, "config", "--format", "json"],
        cwd=ROOT,
        env=secrets,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("missing", SECRETS)
def test_there_is_no_default_secret(missing):
    done = config({name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


def test_every_service_is_checked_and_no_worker_sees_a_key():
    services = json.loads(config(SECRETS).stdout)["services"]
    assert services.keys() == {"api", "worker", "gpu-worker", "postgres", "redis"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    for name in ("worker", "gpu-worker"):
        assert [volume["source"] for volume in services[name]["volumes"]] == ["blobs"]
        assert "CERTMARK_API_KEY" not in services[name]["environment"]
        stage = (
            (ROOT / "Dockerfile").read_text().split(f"AS {services[name]['build']['target']}\n")[1]
        )
        assert "USER 10001" in stage.split("FROM")[0]


def test_the_health_checks_work_outside_a_container(new_cluster):
    services = json.loads(config(SECRETS).stdout)["services"]
    with new_cluster() as server:
        _, _, _, code = services["api"]["healthcheck"]["test"]
        probe = code.replace("http://127.0.0.1:8000", server.url)
        assert subprocess.run([sys.executable, "-c", probe]).returncode == 0

        _, _, *check = services["worker"]["healthcheck"]["test"]
        assert servers.command(*check, **server.settings).returncode == 1
        with servers.working(server):
            servers.until(lambda: servers.command(*check, **server.settings).returncode == 0)
