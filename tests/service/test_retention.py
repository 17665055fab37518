"""What a retention rule removes, and what it never does.

A project is filled with no rule in force, and its rows are made two days older. Then a second API
starts on the same database, and keeps one day.
"""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from sqlalchemy import select, update

from certmark import ModelOptions
from certmark_store.tables import Job, Upload
from support import servers
from support.requests import finished, job_body, upload, upload_tiny
from support.stored import blobs_of, job_totals, transaction

pytestmark = pytest.mark.slow

TWO_DAYS = 2 * 24 * 3600


def fill(server, tiny, folder):
    """The ids of what is to be kept, and of what is to go."""
    client, rng = server.client, np.random.default_rng(0)

    def data(features=4, **named):
        np.savez(folder / "data.npz", x=rng.random((40, features), "f"), y=np.arange(40) % 4)
        return client.upload_dataset(folder / "data.npz", **named).id

    ids = upload_tiny(client, tiny)
    model = ids["model"]
    certified = client.certify_inputs(model=model, dataset=data(), epsilon=0.4)
    made = client.make_triggers(model=model)
    test = client.verify_ownership(model=model, triggers=made.result.dataset)
    forgotten = client.make_triggers(model=model)
    client.delete_job(forgotten.id)
    failed = finished(server, job_body(ids, parameters=["nothing"]))["id"]
    trained = client.train_robust(model=model, dataset=data(), recipe="plain", epochs=1)
    calling = client.inspect(model=model, dataset=data())
    rejected = upload(server, "datasets", tiny / "model.safetensors", name="rejected").json()["id"]

    tensors = {"fc1.weight": rng.normal(size=(4, 400)).astype("f"), "fc1.bias": np.zeros(4, "f")}
    save_file(tensors, folder / "wide.safetensors")
    original = client.upload_model(folder / "wide.safetensors", ModelOptions(architecture="mlp"))
    unused, probes = data(), client.dataset(data(400))
    copy = client.fingerprint(model=original.id, probes=probes.id, recipient="someone", strength=1)
    client.download(client.model(copy.result.model), folder / "leak.safetensors")
    # Sent again, they are named by no job, as after an import. A trace finds them by digest.
    for each in (original, probes):
        client.delete(each, force=True)
    original = client.upload_tensors(folder / "wide.safetensors")
    probes = client.upload_dataset(folder / "data.npz")

    kept = [*ids.values(), certified.settings["dataset"], data(name="named")]
    kept += [made.id, made.result.dataset, forgotten.result.dataset, test.id]
    kept += [calling.id, calling.settings["dataset"], original.id, probes.id]
    gone = [certified.id, failed, trained.id, trained.result.model, trained.settings["dataset"]]
    gone += [rejected, unused, copy.id, copy.result.model]
    with transaction(server) as session:
        session.execute(update(Job).values(finished_at=Job.finished_at - TWO_DAYS))
        session.execute(update(Upload).values(created_at=Upload.created_at - TWO_DAYS))
        session.get_one(Job, calling.id).callback = "pending"
    kept += [data(), client.inspect(model=model).id]  # These are young.
    assert certified.outputs
    return SimpleNamespace(kept=kept, gone=gone, certificate=certified.certificate, **ids)


@pytest.fixture(scope="module", params=["embedded", "cluster"])
def expired(request, new_cluster, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retention")
    with ExitStack() as stack:
        if request.param == "cluster":
            server = stack.enter_context(new_cluster())
            stack.enter_context(servers.working(server))
        else:
            server = stack.enter_context(servers.serving(data=folder / "data"))
        found = fill(server, tiny, folder)
        found.server, found.folder, found.totals = server, folder, job_totals(server)
        with (
            (folder / "log").open("w") as log,
            servers.serving(log=log, retention_days=1, **server.settings),
        ):
            servers.until(lambda: "are removed" in (folder / "log").read_text())
        found.totals_after = job_totals(server)
        yield found


def test_only_what_is_old_and_needed_by_nothing_goes(expired):
    server = expired.server
    left = (*server.client.jobs(), *server.client.models(), *server.client.datasets())
    assert sorted(each.id for each in left) == sorted(expired.kept)
    assert not [folder for each in expired.gone for folder in blobs_of(server, each)]
    with transaction(server) as session:
        assert len(session.scalars(select(Job.id).filter_by(kind="read_upload")).all()) == 1


def test_no_total_changes(expired):
    assert expired.totals_after == expired.totals


def test_certificates_evidence_and_traces_still_work(expired):
    server, client = expired.server, expired.server.client
    assert client.report(expired.certificate)
    assert ": stands" in server.command("recheck", expired.certificate).stdout
    for job in client.jobs(kind="verify_ownership"):
        assert server.http.get(f"/v1/jobs/{job.id}/outputs/evidence.zip").is_success
    leak = client.upload_model(
        expired.folder / "leak.safetensors", ModelOptions(architecture="mlp")
    )
    original = next(model for model in client.models() if model.architecture == "none")
    found = client.trace(model=leak.id, original=original.id).result
    assert (found.decision, "answers" in found.matches[0].scores) == ("detected", True)


@pytest.mark.parametrize("days", ["0", "-1", "inf", "a month"])
def test_an_age_that_is_no_positive_number_is_refused(tmp_path, days):
    done = servers.command("keys", "list", data=tmp_path, retention_days=days)
    assert (done.returncode, "retention_days" in done.stderr.lower()) == (2, True)
