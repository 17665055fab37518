"""The HTTP contract, as a client with no library of ours sees it."""

import hashlib
import re
import socket

import httpx
import pytest

from support import servers
from support.requests import finished, job_body, problem, upload


def test_a_job_may_name_pending_uploads_and_ends_in_a_certificate(server, tiny):
    file = tiny / "model.safetensors"
    model = upload(server, "models", file, architecture="MLP", mean="0", input_range="0, 1").json()
    triggers = upload(server, "datasets", tiny / "data.npz").json()
    assert (model["status"], triggers["status"]) == ("pending", "pending")
    ids = {"model": model["id"], "triggers": triggers["id"]}
    job = finished(server, job_body(ids, require={"accuracy": 1, "radius": 0.02}))
    assert (job["status"], job["progress"], job["result"]["verdict"]) == ("succeeded", 1, "pass")

    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    certificate = server.http.get(f"/v1/certificates/{job['certificate']}").json()
    assert [subject["digest"] for subject in certificate["subject"]] == [{"sha256": digest}]
    assert certificate["predicate"]["model"]["read_as"]["activation"] == "relu"
    assert certificate["predicate"]["datasets"]["triggers"]["sha256"] == triggers["sha256"]
    assert server.http.get(f"/v1/models/{model['id']}").json()["dimension"] == 40
    assert server.http.get(f"/v1/models/{model['id']}/content").content == file.read_bytes()

    def listed(**query):
        items = server.http.get("/v1/certificates", params=query).json()["items"]
        return job["certificate"] in [item["id"] for item in items]

    assert listed(sha256=digest.upper(), verdict="pass")
    assert not listed(verdict="fail")
    assert not listed(sha256="0" * 64)

    assert "force" in problem(server.http.delete(f"/v1/models/{model['id']}"), 409)
    assert server.http.delete(f"/v1/models/{model['id']}?force=true").status_code == 204
    problem(server.http.get(f"/v1/models/{model['id']}"), 404)
    assert not list(server.settings.get("blob_url", server.settings["data"]).rglob(model["id"]))
    assert listed()


@pytest.mark.parametrize(("key", "status"), [("wrong", b"401"), (servers.API_KEY, b"413")])
def test_a_refusal_comes_before_any_of_the_body(server, key, status):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as connection:
        connection.sendall(
            f"POST /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\n"
            "Content-Length: 999999999999\r\n\r\n".encode()
        )
        assert connection.recv(100).split()[1] == status


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    chunks = iter([b" " * (1 << 20)] * 5)
    response = server.http.post("/v1/jobs", content=chunks)
    assert "4,194,304 bytes" in problem(response, 413)


def test_an_idempotency_key_stands_for_one_request(server, tiny_ids):
    def post(**fields):
        body = job_body(tiny_ids, **fields)
        return server.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "once"})

    assert post().json()["id"] == post().json()["id"]
    assert "Idempotency-Key" in problem(post(norm=3), 409)


@pytest.mark.slow
def test_a_long_job_neither_blocks_a_short_one_nor_outlives_its_cancellation(server, tiny_ids):
    long = server.http.post("/v1/jobs", json=job_body(tiny_ids, samples=10**7)).json()["id"]
    servers.until(lambda: server.client.job(long).progress)
    assert finished(server, job_body(tiny_ids))["status"] == "succeeded"
    assert server.client.job(long, wait=0.2).status == "running"
    assert server.client.cancel(long).status == "cancelled"
    assert finished(server, job_body(tiny_ids))["status"] == "succeeded"
    assert (server.client.job(long).status, server.client.job(long).result) == ("cancelled", None)


def test_lists_are_paged_newest_first(server, tiny):
    made = [upload(server, "models", tiny / "model.safetensors", name="paged") for _ in range(5)]
    seen, query = [], {"name": "paged", "limit": 2}
    for _ in range(3):
        page = server.http.get("/v1/models", params=query).json()
        seen += [item["id"] for item in page["items"]]
        query["cursor"] = page["next"]
    assert (seen, query["cursor"]) == ([each.json()["id"] for each in reversed(made)], None)


def test_a_data_sets_name_is_unique_but_a_rejected_one_does_not_hold_it(server, tiny):
    wrong = upload(server, "datasets", tiny / "model.safetensors", name="mine").json()["id"]
    assert server.http.get(f"/v1/datasets/{wrong}?wait=200").json()["status"] == "rejected"
    assert upload(server, "datasets", tiny / "data.npz", name="mine").status_code == 201
    assert "'mine'" in problem(upload(server, "datasets", tiny / "data.npz", name="mine"), 409)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"sample": 5}, "`sample`: there is no such field"),
        ({"norm": 0.5}, "`norm`: a norm is a number from 1"),
        ({"sigma": 1}, "`noise_std` or `sigma`, not both"),
        ({"noise_std": -1}, "`noise_std`: Input should be greater"),
        ({"require": {"radius": 1}}, "`require`: `accuracy` goes with"),
        ({"samples": 10**9}, "`samples`: Input should be less than or equal to 10000000"),
        ({"kind": "certify"}, "'certify_watermark'"),
        ({"model": "a\x00b"}, "`model`"),
    ],
)
def test_a_faulty_request_names_its_field(server, tiny_ids, fields, named):
    assert named in problem(server.http.post("/v1/jobs", json=job_body(tiny_ids, **fields)), 422)


def test_faulty_forms_and_ids_are_named(server, tiny, tiny_ids):
    file = tiny / "model.safetensors"
    assert "`arch`: there is no such" in problem(upload(server, "models", file, arch="mlp"), 422)
    assert "`std.0`" in problem(upload(server, "models", file, std="0"), 422)
    assert "`file`" in problem(server.http.post("/v1/models", data={"name": "x"}), 422)
    swapped = job_body({"model": tiny_ids["triggers"], "triggers": tiny_ids["model"]})
    assert "has no" in problem(server.http.post("/v1/jobs", json=swapped), 404)
    problem(server.http.get("/v1/jobs/a%00b"), 404)
    problem(server.http.get("/nowhere"), 404)


def test_the_reference_loads_nothing_from_elsewhere(server):
    sources = re.findall(r'(?:src|href)="([^"]+)"', httpx.get(f"{server.url}/docs").text)
    assert sources
    assert all(httpx.get(f"{server.url}/{source}").is_success for source in sources)
    assert httpx.get(f"{server.url}/healthz").is_success
    assert httpx.get(f"{server.url}/readyz").is_success
