"""A real MLflow server on a free loopback port."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from support import servers

_SETTINGS = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http",
    "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
    "MLFLOW_WEBHOOK_CACHE_TTL": "0",
}


@contextmanager
def mlflow_server(folder):
    port = servers.free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    options = {"cwd": folder, "env": servers.environment() | _SETTINGS}
    with servers.running(command, stdout=subprocess.DEVNULL, **options) as process:

        def answers():
            assert process.poll() is None, "MLflow's server has stopped"
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        servers.until(answers)
        yield url
