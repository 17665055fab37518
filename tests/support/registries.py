"""A real MLflow server on a free loopback port, and models in S3."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from unittest.mock import patch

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


def boto3_variables(s3):
    """The variables of `servers.s3`, with which boto3 asks no other host."""
    return s3 | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "MLFLOW_S3_ENDPOINT_URL": s3["AWS_ENDPOINT_URL"],
    }


def copy_to_s3(folder, prefix, s3):
    """Returns the folder's `s3://` address."""
    import boto3

    with patch.dict(os.environ, boto3_variables(s3)):
        bucket = boto3.Session().resource("s3", endpoint_url=s3["AWS_ENDPOINT_URL"]).Bucket("blobs")
        for path in folder.iterdir():
            bucket.put_object(Key=f"{prefix}/{path.name}", Body=path.read_bytes())
    return f"s3://blobs/{prefix}"
