"""Who may see and do what: every route in the OpenAPI document, with every kind of key."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import schemathesis
from safetensors.numpy import save_file

from certmark import Client, JobFailedError, Requirement, ServiceError
from support import servers
from support.properties import save_property
from support.requests import job_body, problem, upload_tiny

OPEN = {"/v1/signing-keys", "/v1/revocations"}
OWNERS_ONLY = {
    "GET /v1/models/{id}/content",
    "GET /v1/datasets/{id}/content",
    "GET /v1/properties/{id}/content",
    "DELETE /v1/properties/{id}",
    "DELETE /v1/models/{id}",
    "DELETE /v1/datasets/{id}",
    "POST /v1/jobs/{id}/cancel",
    "DELETE /v1/jobs/{id}",
    "GET /v1/jobs/{id}/outputs/{name}",
    "POST /v1/certificates/{id}/revoke",
    "GET /v1/callback-secret",
    "GET /v1/fingerprints",
    "GET /v1/summaries/fingerprints",
    "POST /v1/fingerprints",
    "GET /v1/fingerprints/{id}/secret",
}


@pytest.fixture(scope="module")
def team(server, tiny, tmp_path_factory):
    """A project with one of everything, and four keys."""

    def key(project, role):
        return server.operate("keys", "create", "a key", "--project", project, "--role", role)

    keys = {"owner": key("team", "owner"), "pipeline": key("Team", "pipeline")}
    keys |= {"revoked": key("team", "owner"), "stranger": key("strangers", "owner")}
    server.operate("keys", "revoke", keys["revoked"])
    with Client(server.url, keys["owner"]) as owner, Client(server.url, keys["pipeline"]) as piped:
        ids = upload_tiny(owner, tiny)
        job = owner.certify_inputs(model=ids["model"], dataset=ids["triggers"], epsilon=0.4)
        weights = {"w": np.random.default_rng(0).normal(size=(40, 40))}
        save_file(weights, tensors := tmp_path_factory.mktemp("team") / "w.safetensors")
        made = owner.fingerprint(
            model=owner.upload_tensors(tensors).id, recipient="one", strength=1
        )
        secret = owner.export_fingerprint(made.result.fingerprint)
        known = {"ids": ids, "job": job, "fingerprint": made.result.fingerprint, "secret": secret}
        asked = save_property(tensors.with_name("p.vnnlib"), [(0, 1)], 1, "(<= Y_0 0)")
        known["property"] = owner.upload_property(asked).id
        yield SimpleNamespace(keys=keys, owner=owner, pipeline=piped, **known)


def walk(server, team, tiny, key):
    """Each route's name, and its answer to a request that would succeed for the owner."""
    ids = {"models": team.ids["model"], "datasets": team.ids["triggers"], "jobs": team.job.id}
    ids |= {"certificates": team.job.certificate, "fingerprints": team.fingerprint}
    ids["properties"] = team.property
    files = {"files": {"file": (tiny / "data.npz").read_bytes()}}
    bodies = {"models": files, "datasets": files, "jobs": {"json": job_body(team.ids)}}
    bodies["properties"] = files
    bodies["revoke"] = {"json": {"reason": "a test"}}
    bodies["fingerprints"] = {"json": team.secret.model_dump()}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    assert {f"{method} {path}" for method, path in routes} > OWNERS_ONLY
    with httpx.Client(base_url=server.url, headers=headers) as http:
        for method, path in routes:
            row = ids[path.split("/")[2]] if "{id}" in path else None
            url = path.format(id=row, name=team.job.outputs[0].name)
            body = bodies.get(path.rpartition("/")[2], {}) if method == "POST" else {}
            yield method, path, http.request(method, url, **body)


def needs_a_key(path):
    return path.startswith("/v1/") and path not in OPEN


@pytest.mark.parametrize("key", [None, "wrong", "revoked"])
def test_without_a_good_key_only_the_public_routes_answer(server, team, tiny, key):
    for _, path, answer in walk(server, team, tiny, team.keys.get(key, key)):
        assert (answer.status_code == 401) == needs_a_key(path), path
        assert not re.search("(job|model|dataset|property|project)_[0-9a-f]{28}", answer.text), path


def test_another_project_finds_nothing(server, team, tiny):
    ours = [*team.ids.values(), team.job.id, team.job.certificate, team.fingerprint, team.property]
    for method, path, answer in walk(server, team, tiny, team.keys["stranger"]):
        if "{id}" in path or (method, path) == ("POST", "/v1/jobs"):
            problem(answer, 404)
        else:
            assert answer.is_success, path
            assert not any(row in answer.text for row in ours), path


def test_a_pipeline_has_every_route_but_the_owners_and_gets_what_the_schema_says(
    server, team, tiny
):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    for method, path, answer in walk(server, team, tiny, team.keys["pipeline"]):
        if f"{method} {path}" in OWNERS_ONLY:
            assert "owner's key" in problem(answer, 403)
        else:
            assert answer.is_success, (path, answer.text)
            answer.request.read()
            schema[path][method].validate_response(answer)


def test_a_pipeline_reads_a_verdict_but_nothing_in_the_datas_order(team):
    job = team.pipeline.certify_watermark(
        **team.ids, noise_std=0.3, samples=300, require=Requirement(accuracy=0.1, radius=0.01)
    )
    ordered = [each["hits"] for each in team.owner.job(job.id).result["triggers"]]
    assert job.result.verdict == "pass"
    assert [each.hits for each in job.result.triggers] == sorted(ordered) != ordered

    radii = [each["radius"] for each in team.pipeline.job(team.job.id).result["inputs"]]
    assert radii == sorted(each.radius for each in team.job.result.inputs)
    assert team.job.outputs
    assert not team.pipeline.job(team.job.id).outputs


def test_a_pipeline_neither_submits_nor_sees_the_other_kinds(team):
    made = team.owner.make_triggers(model=team.ids["model"], scheme="pattern")
    kinds = {job.kind for job in team.pipeline.jobs()}
    assert kinds == {job.kind for job in team.owner.jobs()} - {"make_triggers", "fingerprint"}
    secret = {"model": team.ids["model"], "dataset": made.result.dataset}
    for attempt in (
        lambda: team.pipeline.job(made.id),
        lambda: team.pipeline.inspect(**secret),
        lambda: team.pipeline.verify_ownership(**team.ids),
        lambda: team.pipeline.certify_inputs(**secret, epsilon=0.1, limit=1),
    ):
        with pytest.raises(ServiceError, match="pipeline's key cannot"):
            attempt()


def test_a_pipeline_cannot_step_through_uploaded_triggers_with_a_limit(team, tmp_path):
    np.savez(tmp_path / "own.npz", x=np.eye(4, dtype=np.float32), y=np.arange(4))
    model, data = team.ids["model"], team.owner.upload_dataset(tmp_path / "own.npz").id
    assert team.pipeline.certify_inputs(model=model, dataset=data, epsilon=0.1, limit=1).certificate
    team.owner.certify_watermark(model=model, triggers=data, noise_std=0.1, samples=20)
    with pytest.raises(ServiceError, match="cannot set a `limit`"):
        team.pipeline.certify_inputs(model=model, dataset=data, epsilon=0.1, limit=1)


def test_an_error_quotes_no_data_to_a_pipeline(team, tmp_path):
    np.savez(tmp_path / "far.npz", x=np.full((4, 4), 77.5, np.float32), y=np.arange(4))
    far = team.owner.upload_dataset(tmp_path / "far.npz").id
    for client, is_quoted in ((team.owner, True), (team.pipeline, False)):
        with pytest.raises(JobFailedError, match="input_range") as failure:
            client.certify_inputs(model=team.ids["model"], dataset=far, epsilon=0.1)
        assert ("77.5" in str(failure.value)) == is_quoted


def test_keys_are_listed_but_kept_only_as_hashes(server, team):
    listed = server.operate("keys", "list")
    roles = [line.split()[2] for line in listed.splitlines() if line.split()[3] == "team"]
    assert roles == ["owner", "pipeline", "revoked"]
    stored = b"".join(file.read_bytes() for file in server.settings["data"].glob("certmark.db*"))
    assert not any(key in listed or key.encode() in stored for key in team.keys.values())


def test_an_operators_command_is_not_run_on_a_laptops_own_folder_by_mistake(server):
    done = servers.command("keys", "revoke", servers.API_KEY, url=server.url)
    assert (done.returncode, "where the API runs" in done.stderr) == (2, True)


@pytest.mark.slow
def test_schemathesis_finds_no_fault_and_no_answer_outside_the_schema(new_cluster, tmp_path):
    """On Postgres, which takes fewer values than SQLite."""
    checks = "not_a_server_error", "status_code_conformance", "content_type_conformance"
    with new_cluster() as server:
        # With no worker nothing settles, so no request may wait.
        (tmp_path / "schemathesis.toml").write_text('parameters = { "query.wait" = 0 }')
        line = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        line += ["--checks", ",".join([*checks, "response_schema_conformance"])]
        line += ["--header", f"Authorization: Bearer {servers.API_KEY}"]
        line += ["--max-examples", "20", "--seed", "1", "--suppress-health-check", "all"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500
