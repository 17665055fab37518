"""Files share their servers, and each file has an empty project on them."""

from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file

from support import browser, gating, registries, servers
from support.requests import upload_tiny


@pytest.fixture(scope="session")
def shared_embedded(tmp_path_factory):
    with servers.serving(data=tmp_path_factory.mktemp("embedded"), lease_seconds=4) as server:
        yield server


@pytest.fixture(scope="session")
def new_cluster(tmp_path_factory, new_postgres_database):
    """An API on Postgres and Redis, with no worker yet."""

    @contextmanager
    def new_cluster(**settings):
        with servers.redis() as broker:
            usual = {
                "data": tmp_path_factory.mktemp("keys"),
                "blob_url": tmp_path_factory.mktemp("blobs"),
                "database_url": new_postgres_database(),
                "broker_url": broker,
                "lease_seconds": 4,
            }
            with servers.serving(**usual | settings) as server:
                yield server

    return new_cluster


@pytest.fixture(scope="session")
def shared_cluster(new_cluster):
    with new_cluster() as server, servers.working(server):
        yield server


@pytest.fixture(scope="module")
def embedded(shared_embedded):
    with shared_embedded.new_project() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    with shared_cluster.new_project() as server:
        yield server


@pytest.fixture(
    scope="module", params=["embedded", pytest.param("cluster", marks=pytest.mark.slow)]
)
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A network that names the brightest of four features, and 40 inputs that it gets right."""
    folder = tmp_path_factory.mktemp("tiny")
    eye, zeros = np.eye(4, dtype=np.float32), np.zeros(4, np.float32)
    tensors = {"fc1.weight": eye, "fc1.bias": zeros, "fc2.weight": eye, "fc2.bias": zeros}
    save_file(tensors, folder / "model.safetensors")
    y = np.arange(40) % 4
    np.savez(
        folder / "data.npz", x=eye[y] * np.linspace(0.6, 1, 40, dtype=np.float32)[:, None], y=y
    )
    return folder


@pytest.fixture
def tiny_ids(server, tiny):
    return upload_tiny(server.client, tiny)


@pytest.fixture(scope="module")
def owner(embedded, tmp_path_factory):
    return gating.write_owners_files(embedded.client, tmp_path_factory.mktemp("owner"))


@pytest.fixture(scope="session")
def mlflow_url(tmp_path_factory):
    with registries.mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture
def registry(mlflow_url, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
    return MlflowClient()


@pytest.fixture(scope="module")
def as_pipeline(embedded):
    """The settings of a client that has only a pipeline's key."""
    return {"url": embedded.url, "api_key": embedded.new_key("pipeline")}


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running
