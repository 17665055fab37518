"""Deleting a job or an upload removes its files, and nothing that a statement rests on."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from sqlalchemy import select

from certmark import Client, ServiceError, check_certificate
from certmark_core.schemas.fingerprint import Fingerprint
from certmark_store.tables import Job
from support import servers
from support.requests import finished, job_body, problem, upload, upload_tiny
from support.stored import blobs_of, has_not_fallen, job_totals, transaction


@pytest.fixture
def own(server):
    with server.new_project() as project:
        yield project


@pytest.fixture
def ids(own, tiny):
    return upload_tiny(own.client, tiny)


def falsified(client, ids):
    job = client.certify_inputs(model=ids["model"], dataset=ids["triggers"], epsilon=0.4)
    assert [file.name for file in job.outputs] == ["counterexamples.npz"]
    return job


def test_a_job_goes_with_its_outputs_and_its_certificate_stays(own, ids, tmp_path):
    client = own.client
    job, totals = falsified(client, ids), job_totals(own)
    shown = client.certificate(job.certificate)
    assert blobs_of(own, job.id)

    assert own.command("delete", job.id).returncode == 0

    for path in ("", "/outputs/counterexamples.npz"):
        problem(own.http.get(f"/v1/jobs/{job.id}{path}"), 404)
    problem(own.http.delete(f"/v1/jobs/{job.id}"), 404)
    assert not [*client.jobs(), *blobs_of(own, job.id)]
    assert has_not_fallen(job_totals(own), totals)
    assert not [labels for labels in job_totals(own) if "deleted" in labels]
    assert client.certificate(job.certificate) == shown
    assert check_certificate(client.envelope(job.certificate), client.public_keys())
    assert job.certificate.encode() in client.report(job.certificate)
    assert job.certificate in problem(own.http.delete(f"/v1/models/{ids['model']}"), 409)
    assert "never deleted" in own.command("delete", job.certificate).stderr
    (saved := tmp_path / "certificate.json").write_bytes(client.envelope(job.certificate))
    assert job.certificate in own.command("revoke", saved, "--reason", "a test").stdout


def test_a_failed_job_leaves_no_row_and_still_counts(own, ids):
    job = finished(own, job_body(ids, parameters=["nothing"]))
    totals = job_totals(own)
    assert totals["certmark_failures_total", job["error"]["code"]] >= 1
    own.client.delete_job(job["id"])
    assert has_not_fallen(job_totals(own), totals)
    with transaction(own) as session:
        assert session.get(Job, job["id"]) is None


def test_an_unfinished_job_takes_force_and_its_worker_carries_on(own, ids):
    long = own.http.post("/v1/jobs", json=job_body(ids, samples=10**7)).json()["id"]
    servers.until(lambda: own.client.job(long).status == "running")
    assert "has not ended" in problem(own.http.delete(f"/v1/jobs/{long}"), 409)
    assert own.command("delete", long, "--force").returncode == 0
    problem(own.http.get(f"/v1/jobs/{long}"), 404)
    assert finished(own, job_body(ids))["status"] == "succeeded"


def test_asking_again_makes_a_new_job_with_the_first_seed(own, ids):
    def ask():
        body = job_body(ids, require={"accuracy": 1, "radius": 0.01})
        job = own.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "once"}).json()
        return own.client.wait(job["id"])

    own.client.delete_job((first := ask()).id)
    second = ask()
    assert (second.id != first.id, second.result["seed"]) == (True, first.result["seed"])


def test_an_ownership_test_counts_deleted_jobs_and_keeps_its_seed(own, ids):
    client = own.client
    made = [client.make_triggers(model=ids["model"]) for _ in range(2)]
    asked = {"model": ids["model"], "triggers": made[0].result.dataset}
    cited = client.certify_watermark(**asked, noise_std=0.1, samples=50)
    first = client.verify_ownership(**asked, certificate=cited.certificate)
    for job in (*made, cited, first):
        client.delete_job(job.id)

    second = client.verify_ownership(**asked, certificate=cited.certificate).result

    assert (second.trigger_sets, second.tests, second.labels) == (2, 2, "committed")
    assert second.smoothed == first.result.smoothed


def test_a_trace_outlasts_the_jobs_and_counts_the_deleted_ones(own, tmp_path):
    client = own.client
    save_file({"w": np.random.default_rng(0).normal(size=(40, 40))}, tmp_path / "w.safetensors")
    original = client.upload_tensors(tmp_path / "w.safetensors")
    # This strength is too low to issue a copy, but the job has drawn a serial number.
    unissued = client.submit(Fingerprint(model=original.id, recipient="nobody", strength=1e-4))
    assert client.wait(unissued.id).status == "failed"
    made = client.fingerprint(model=original.id, recipient="someone", strength=1)
    pair, listed = {"model": made.result.model, "original": original.id}, [*client.fingerprints()]
    for job in (unissued, made, client.trace(**pair)):
        client.delete_job(job.id)

    found = client.trace(**pair).result

    assert (found.decision, found.matches[0].recipient, found.traces) == ("detected", "someone", 2)
    assert [*client.fingerprints()] == listed
    with pytest.raises(ServiceError, match=f"Tracing the copy made by {made.id}"):
        client.delete(original)


def test_data_stays_triggers_to_a_pipeline_once_the_job_that_used_it_so_is_gone(own, ids):
    own.client.delete_job(finished(own, job_body(ids, parameters=["nothing"]))["id"])
    with (
        Client(own.url, own.new_key("pipeline")) as pipeline,
        pytest.raises(ServiceError, match="has served as `triggers`"),
    ):
        pipeline.certify_inputs(model=ids["model"], dataset=ids["triggers"], epsilon=0.1, limit=1)


def test_a_deleted_trigger_set_leaves_neither_its_inputs_nor_its_seed(own, ids):
    client = own.client
    gone, kept = (client.make_triggers(source=ids["triggers"], count=20) for _ in range(2))
    client.delete(client.dataset(ids["triggers"]))
    client.delete(client.dataset(gone.result.dataset))

    problem(own.http.get(f"/v1/jobs/{gone.id}/outputs/inputs.zip"), 404)
    assert not [*client.job(gone.id).outputs, *blobs_of(own, gone.id)]
    assert own.http.get(f"/v1/jobs/{kept.id}/outputs/inputs.zip").is_success
    with transaction(own) as session:
        assert [bool(session.get_one(Job, job.id).seed) for job in (gone, kept)] == [False, True]


def test_evidence_outlasts_its_trigger_set_and_goes_with_its_job(own, ids):
    client = own.client
    triggers = client.dataset(client.make_triggers(model=ids["model"]).result.dataset)
    test = client.verify_ownership(model=ids["model"], triggers=triggers.id)
    evidence = f"/v1/jobs/{test.id}/outputs/evidence.zip"
    client.delete(client.model(ids["model"]))
    client.delete(triggers)
    assert own.http.get(evidence).is_success

    client.delete_job(test.id)

    problem(own.http.get(evidence), 404)
    assert not blobs_of(own, test.id)


def test_counterexamples_go_with_their_data_set(own, ids):
    job = falsified(own.client, ids)
    own.client.delete(own.client.dataset(ids["triggers"]), force=True)
    assert not [*own.client.job(job.id).outputs, *blobs_of(own, job.id)]
    assert own.client.report(job.certificate)


def test_the_job_that_read_an_upload_goes_with_it(own, tiny):
    rejected = upload(own, "datasets", tiny / "model.safetensors").json()["id"]
    assert own.http.get(f"/v1/datasets/{rejected}?wait=200").json()["status"] == "rejected"
    totals = job_totals(own)
    own.client.delete(own.client.dataset(rejected))
    with transaction(own) as session:
        assert session.scalar(select(Job.id).filter_by(reads=rejected)) is None
    assert has_not_fallen(job_totals(own), totals)
