"""Past a limit, or with a full disk, comes a clear refusal, and the service carries on."""

import os
import socket

import httpx
import numpy as np
import pytest

from certmark import JobFailedError, ServiceError, UploadRejectedError
from support import servers
from support.requests import finished, job_body, problem, upload, upload_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    limits = {"max_upload_bytes": "3MB", "max_body_seconds": 3, "max_queued_jobs": 2}
    limits["max_job_seconds"] = 12
    with servers.serving(data=tmp_path_factory.mktemp("strict"), **limits) as server:
        yield server


def test_too_large_an_upload(strict):
    answer = strict.http.post("/v1/models", files={"file": bytes(3_000_001)})
    assert "3,000,000 bytes. Send less, or raise CERTMARK_MAX_UPLOAD" in problem(answer, 413)


def test_too_many_files(strict):
    files = [("file", (str(number), b"")) for number in range(1001)]
    assert "1000" in problem(strict.http.post("/v1/datasets", files=files), 413)


def test_the_client_names_the_limit_of_an_upload_that_it_could_not_finish_sending(strict, tmp_path):
    (tmp_path / "large.npz").write_bytes(bytes(100 << 20))
    with pytest.raises(ServiceError, match="CERTMARK_MAX_UPLOAD_BYTES"):
        strict.client.upload_dataset(tmp_path / "large.npz")


def test_too_slow_a_body(strict):
    with socket.create_connection(("127.0.0.1", httpx.URL(strict.url).port), 60) as connection:
        connection.sendall(
            f"POST /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {servers.API_KEY}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 99\r\n\r\n".encode()
        )
        answer = connection.makefile("rb").read()
    assert answer.split()[1] == b"413"
    assert b"limit of 3 seconds" in answer


def test_too_many_epochs(strict):
    body = {"kind": "train_robust", "architecture": "mlp", "dataset": "d", "epochs": 10**9}
    answer = strict.http.post("/v1/jobs", json=body | {"epsilon": 0.1})
    assert "`epochs`: Input should be less than or equal to" in problem(answer, 422)


def test_too_many_jobs_and_too_long_a_one(strict, tiny):
    body = job_body(upload_tiny(strict.client, tiny), samples=10**7)
    first, second, third = (strict.http.post("/v1/jobs", json=body) for _ in range(3))
    assert "limit of 2 unfinished jobs" in problem(third, 429)
    assert third.headers["retry-after"]
    strict.client.cancel(second.json()["id"])
    error = strict.client.wait(first.json()["id"]).error
    assert (error.code, "limit of 12 seconds" in error.detail) == ("time_limit", True)
    assert finished(strict, body | {"samples": 100})["status"] == "succeeded"


def test_a_job_that_exhausts_memory_takes_nothing_else_down(tiny, tmp_path):
    x = np.zeros((2000, 3, 64, 64), np.uint8)
    np.savez_compressed(tmp_path / "images.npz", x=x, y=np.arange(len(x)) % 2)
    training = {"architecture": "resnet20", "recipe": "plain", "batch_size": 2000}
    with servers.serving(data=tmp_path / "data", max_memory_bytes="1200MB") as server:
        client, body = server.client, job_body(upload_tiny(server.client, tiny))
        images = client.upload_dataset(tmp_path / "images.npz").id
        with pytest.raises(JobFailedError, match="1,200,000,000 bytes of memory") as failure:
            client.train_robust(dataset=images, **training)
        assert failure.value.code == "out_of_memory"
        assert finished(server, body)["status"] == "succeeded"


def test_a_worker_that_stays_over_its_memory_limit_is_replaced(tiny, tmp_path):
    with servers.serving(data=tmp_path, max_memory_bytes="1MB") as server:
        worker = server.embedded_worker()
        with pytest.raises(UploadRejectedError, match="CERTMARK_MAX_MEMORY_BYTES"):
            server.client.upload_dataset(tiny / "data.npz")
        servers.until(lambda: not worker.is_running())


def test_a_full_disk_refuses_an_upload_and_keeps_none_of_it(tiny, tmp_path):
    with servers.serving(under=servers.with_disk(tmp_path, "8m"), data=tmp_path) as server:
        disk = servers.seen_by(server, tmp_path)
        two = [("file", ("small", b"fits")), ("file", ("large", os.urandom(9 << 20)))]
        assert "disk is full" in problem(server.http.post("/v1/models", files=two), 507)

        # Now the blob fits, and the database's row does not.
        servers.fill(disk / "filler", leaving=4096)
        assert "disk is full" in problem(upload(server, "datasets", tiny / "data.npz"), 507)

        assert not [*server.client.models(), *server.client.datasets()]
        assert not [path for path in (disk / "blobs").glob("*/uploads/**/*") if path.is_file()]
        (disk / "filler").unlink()
        assert finished(server, job_body(upload_tiny(server.client, tiny)))["certificate"]
