"""A project's usage, and its quota."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from certmark import ServiceError
from certmark_core.schemas.train_robust import TrainRobust
from certmark_store import api_keys
from certmark_store.settings import Settings
from support import servers
from support.requests import finished, job_body, problem, upload_tiny
from support.stored import transaction


@pytest.fixture
def own(server):
    with server.new_project() as project:
        yield project


def set_quota(server, size):
    server.operate("quota", "set", server.project, size)


def send(server, size):
    return server.http.post("/v1/models", files={"file": bytes(size)})


def bytes_on_disk(server):
    with transaction(server) as session:
        folder = Settings(**server.settings).blob_place / api_keys.find_project(
            session, server.project
        )
    return sum(path.stat().st_size for path in folder.glob("*/*/*") if "scratch" not in path.parts)


def test_usage_is_what_lies_on_the_disk_and_falls_with_each_deletion(own, tiny):
    client, ids = own.client, upload_tiny(own.client, tiny)
    job = client.make_triggers(model=ids["model"])
    used = client.usage()
    assert (used.total, used.outputs, used.quota) == (bytes_on_disk(own), job.outputs[0].size, None)
    assert json.loads(own.command("usage", "--json").stdout) == used.model_dump()

    client.delete_job(job.id)
    assert client.usage().total == bytes_on_disk(own) == used.models + used.datasets
    for upload in (*client.models(), *client.datasets()):
        client.delete(upload)
    assert client.usage().total == bytes_on_disk(own) == 0


def test_an_upload_may_fill_the_quota_but_not_pass_it(own, server):
    set_quota(own, "10kB")
    assert "quota of 10,000 bytes" in problem(send(own, 10_001), 413)
    assert bytes_on_disk(own) == 0
    filling = send(own, 10_000).raise_for_status().json()["id"]
    assert send(own, 1).json()["code"] == "over_quota"
    assert send(server, 10_001).is_success  # Another project.
    assert own.command("usage").stdout.split()[-6:] == [
        "total",
        "10.0",
        "KB",
        "quota",
        "10.0",
        "KB",
    ]
    own.client.delete(own.client.model(filling))
    assert send(own, 1).is_success


def test_a_full_project_can_mend_an_upload(own, tiny):
    data = own.client.upload_dataset(tiny / "data.npz")
    set_quota(own, own.client.usage().total)
    blobs = Path(own.settings.get("blob_url") or own.settings["data"] / "blobs")
    for path in blobs.glob(f"*/uploads/{data.id}/*"):
        path.unlink()
    problem(own.http.get(f"/v1/datasets/{data.id}/content"), 500)

    assert own.client.upload_dataset(tiny / "data.npz").id == data.id
    assert own.http.get(f"/v1/datasets/{data.id}/content").is_success
    assert send(own, 1).json()["code"] == "over_quota"


def test_uploads_that_race_share_the_room(own):
    set_quota(own, 2500)
    with ThreadPoolExecutor(6) as pool:
        statuses = [answer.status_code for answer in pool.map(send, [own] * 6, [1000] * 6)]
    assert (sorted(statuses), bytes_on_disk(own)) == ([201] * 2 + [413] * 4, 2000)


def test_the_refusal_comes_before_a_large_body(own, tmp_path):
    set_quota(own, "1MB")
    with socket.create_connection(("127.0.0.1", httpx.URL(own.url).port), 60) as connection:
        connection.sendall(
            f"POST /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {own.key}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\n"
            "Content-Length: 9999999\r\n\r\n".encode()
        )
        assert b"over_quota" in connection.makefile("rb").read()
    (tmp_path / "large.npz").write_bytes(bytes(20 << 20))
    with pytest.raises(ServiceError, match="certmark usage"):
        own.client.upload_dataset(tmp_path / "large.npz")


def test_a_job_keeps_what_it_made_and_a_full_project_starts_none_that_stores_files(own, tiny):
    client, ids = own.client, upload_tiny(own.client, tiny)
    set_quota(own, client.usage().total + 1)

    def make_triggers(key):
        body = {"kind": "make_triggers", "model": ids["model"]}
        return own.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": key})

    made = client.wait(make_triggers("first").json()["id"])
    assert (made.status, client.usage().total > client.usage().quota) == ("succeeded", True)
    assert "over its quota" in problem(make_triggers("second"), 413)
    assert make_triggers("first").json()["id"] == made.id
    assert finished(own, job_body(ids))["certificate"]
    assert len([*client.jobs()]) == 2


def test_an_unfinished_job_reserves_room_for_its_model(own, tiny):
    client, ids = own.client, upload_tiny(own.client, tiny)
    used = client.usage()
    set_quota(own, used.total + used.models * 3 // 2)
    long = {"epochs": 10_000, "batch_size": 2, "recipe": "plain"}
    spec = TrainRobust(model=ids["model"], dataset=ids["triggers"], **long)
    first = client.submit(spec)
    try:
        assert client.usage().reserved == used.models
        with pytest.raises(ServiceError, match="over its quota"):
            client.submit(spec)
    finally:
        client.cancel(first.id)
    assert client.usage().total == used.total


@pytest.mark.parametrize("size", ["lots", "1,500GB", "5 GB of it", "9999999PB", ""])
def test_a_size_that_cannot_be_read_is_refused(embedded, size):
    done = servers.command("quota", "set", embedded.project, size, **embedded.settings)
    assert (done.returncode, "is no size" in done.stderr) == (2, True)


def test_a_quota_makes_no_project(embedded):
    done = servers.command("quota", "set", "mistyped", "1GB", **embedded.settings)
    assert (done.returncode, "no project 'mistyped'" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_project_has_the_default_quota_unless_it_has_its_own(tmp_path):
    with servers.serving(data=tmp_path, max_project_bytes="1kB") as server:
        problem(send(server, 1001), 413)
        for size, quota, listed in (
            ("2 KiB", 2048, "2.0 KB own"),
            ("None", None, "none own"),
            ("default", 1000, "1.0 KB default"),
        ):
            server.operate("quota", "set", "Default", size)
            assert server.client.usage().quota == quota
            assert " ".join(server.operate("quota", "list").split()) == f"0 B {listed} default"
