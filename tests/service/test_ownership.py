"""From an unmarked model to a claim that a third party checks."""

import io
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import certmark
from certmark import CheckError, JobFailedError, ModelOptions, check_claim
from support import servers
from support.onnx_text import save_onnx

pytestmark = pytest.mark.slow

MLP = ModelOptions(architecture="mlp")


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))


@pytest.fixture(scope="module")
def owner(server, tmp_path_factory):
    folder, client = tmp_path_factory.mktemp("owner"), server.client
    torch.manual_seed(0)
    save_file(network().state_dict(), folder / "unmarked.safetensors")
    rng, y = np.random.default_rng(0), np.arange(500) % 10
    x = rng.integers(0, 200, (10, 8, 8))[y] + rng.integers(0, 50, (500, 8, 8))
    np.savez(folder / "data.npz", x=x.astype(np.uint8), y=y)
    unmarked = client.upload_model(folder / "unmarked.safetensors", MLP).id
    data = client.upload_dataset(folder / "data.npz").id

    made = client.make_triggers(source=data)
    triggers = made.result.dataset
    client.download(client.dataset(triggers), folder / "triggers.npz")
    marked = client.embed(
        model=unmarked, dataset=data, triggers=triggers, recipe="noise", noise_std=0.05, epochs=60
    ).result.model
    certified = client.certify_watermark(
        model=marked, triggers=triggers, noise_std=0.05, samples=200
    )
    with np.load(folder / "triggers.npz") as arrays:
        return SimpleNamespace(**locals(), inputs=arrays["x"], labels=arrays["y"])


def evidence_of(owner, job):
    return owner.client.download_output(job.id, "evidence.zip", owner.folder / f"{job.id}.zip")


def test_the_marked_model_loads_in_the_owners_own_code(owner):
    file = owner.client.download(owner.client.model(owner.marked), owner.folder / "marked")
    module = network()
    module.load_state_dict(load_file(file))
    answers = module(torch.tensor(owner.inputs).flatten(1) / 255).argmax(1)
    assert answers.tolist() == owner.labels.tolist()
    assert (
        owner.certified.result.labels == owner.client.dataset(owner.triggers).labels == "committed"
    )


def test_a_fine_tuned_copy_is_detected_and_an_innocent_model_is_not(owner):
    client, known = (
        owner.client,
        {"triggers": owner.triggers, "certificate": owner.certified.certificate},
    )
    attack = client.attack(model=owner.marked, dataset=owner.data, epochs=1, **known).result
    assert attack.steps[-1].inside_certificate
    for model, decision in ((attack.model, "detected"), (owner.unmarked, "not_detected")):
        job = client.verify_ownership(model=model, **known)
        assert (job.result.decision, sum(job.result.smoothed.histogram)) == (decision, 256)
        evidence, commitment = check_claim(evidence_of(owner, job), client.public_keys())
        assert (evidence.decision, evidence.model.id) == (decision, model)
        assert commitment.issued_at < evidence.issued_at
    assert evidence.tests == len(list(client.jobs(kind="verify_ownership", status="succeeded")))


def test_a_certificate_for_tuned_buffers_does_not_frame_the_innocent_weights(embedded, tmp_path):
    """The claimant knows the labels, fits BatchNorm's variances to them, and lets `auto` search.

    All that such a certificate lends to a test is its noise setting. tests/core/watermark counts
    what the best choice of that is worth, over thousands of label draws.
    """
    client, ones = embedded.client, torch.ones(1000)
    weight = torch.randn(1000, 10, generator=torch.Generator().manual_seed(0))

    def upload(name, variance):
        body = "z = BatchNormalization(x, gain, shift, mean, variance) y = MatMul(z, weight)"
        tensors = {"gain": ones, "shift": 0 * ones, "mean": ones / 2, "variance": variance}
        tensors = {name: each.numpy() for name, each in (tensors | {"weight": weight}).items()}
        return client.upload_model(save_onnx(tmp_path / name, body, 1000, **tensors)).id

    innocent = upload("innocent.onnx", ones)
    triggers = client.make_triggers(model=innocent).result.dataset
    with np.load(client.download(client.dataset(triggers), tmp_path / "t.npz")) as arrays:
        x, y = torch.tensor(arrays["x"]), torch.tensor(arrays["y"])
    log_variance = torch.zeros(1000, requires_grad=True)
    optimizer = torch.optim.Adam([log_variance], 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        scores = (x - 0.5) / (log_variance / 2).exp() @ weight
        nn.functional.cross_entropy(scores / scores.std(), y).backward()
        optimizer.step()
    tuned = upload("tuned.onnx", log_variance.detach().exp())
    certified = client.certify_watermark(model=tuned, triggers=triggers, samples=100)

    known = {"triggers": triggers, "certificate": certified.certificate}
    own, framed = (client.verify_ownership(model=m, **known).result for m in (tuned, innocent))

    assert certified.result.ownership_radius > 0
    assert (own.decision, framed.decision) == ("detected", "not_detected")
    assert framed.smoothed.noise_std == pytest.approx(certified.result.noise_std)


def test_answers_to_the_exported_inputs_are_the_claimants_word(server, owner):
    exported = owner.client.download_output(owner.made.id, "inputs.zip", owner.folder / "in.zip")
    with zipfile.ZipFile(exported) as archive:
        assert len(archive.namelist()) == 64 + 2
        assert np.array_equal(np.load(io.BytesIO(archive.read("inputs.npy"))), owner.inputs)
        assert archive.read("answers.csv").split()[1:] == [b"%d," % row for row in range(64)]

    def claim(right):
        rows = [f"{i}.png;{label if i < right else ''}" for i, label in enumerate(owner.labels)]
        (owner.folder / "answers.csv").write_text("\r\n".join(["Answers", "", "ID;Label", *rows]))
        out = owner.folder / f"claim-{right}.zip"
        flags = ["--triggers", owner.triggers, "--predictions", "answers.csv", "--out", out]
        return server.command("verify-ownership", *flags, cwd=owner.folder).returncode, out

    (owner.folder / "key.pem").write_bytes(owner.client.public_keys())
    for right, status in ((27, 0), (26, 1)):
        verified, out = claim(right)
        checked = server.command("check-claim", out, "--public-key", owner.folder / "key.pem")
        assert verified == checked.returncode == status
        assert "claimant's word" in checked.stdout
        assert f"matches {right} of 64" in checked.stdout


def test_the_checker_and_not_the_claimant_sets_the_significance(server, owner):
    answers = [
        {"id": i, "label": y if i < 18 else None} for i, y in enumerate(owner.labels.tolist())
    ]
    job = owner.client.verify_ownership(
        triggers=owner.triggers, predictions=answers, significance=0.9
    )
    (owner.folder / "key.pem").write_bytes(owner.client.public_keys())
    command = ["check-claim", evidence_of(owner, job), "--public-key", owner.folder / "key.pem"]
    assert job.result.decision == "detected"
    assert server.command(*command).returncode == 1
    assert server.command(*command, "--significance", "0.5").returncode == 0


def relabelled(owner):
    """The trigger file with one label changed, and its salt and commitment kept."""
    with np.load(owner.folder / "triggers.npz") as arrays:
        np.savez(
            owner.folder / "forged.npz",
            **dict(arrays) | {"y": np.r_[(owner.labels[0] + 1) % 10, owner.labels[1:]]},
        )
    return owner.folder / "forged.npz"


def test_evidence_with_other_labels_is_refused(owner):
    job = owner.client.verify_ownership(model=owner.marked, triggers=owner.triggers)
    forged = owner.folder / "forged.zip"
    with zipfile.ZipFile(evidence_of(owner, job)) as real, zipfile.ZipFile(forged, "w") as archive:
        archive.writestr("evidence.json", real.read("evidence.json"))
        archive.write(relabelled(owner), "triggers.npz")
    with pytest.raises(CheckError, match="not the one that was tested"):
        check_claim(forged, owner.client.public_keys())


def test_a_zip_with_a_password_is_refused_as_evidence(owner):
    with zipfile.ZipFile(locked := owner.folder / "locked.zip", "w") as archive:
        archive.writestr("evidence.json", "{}")
        archive.filelist[0].flag_bits |= 1
    with pytest.raises(CheckError, match="not an evidence"):
        check_claim(locked, owner.client.public_keys())


def test_changed_labels_get_matches_but_no_p_value(owner):
    forged = owner.client.upload_dataset(relabelled(owner))
    assert forged.labels == "uploaded"
    job = owner.client.verify_ownership(model=owner.marked, triggers=forged.id)
    assert (job.result.matches, job.result.p_value, job.result.decision) == (63, None, None)
    assert job.outputs == ()


def test_another_installation_believes_the_labels_only_while_it_trusts_the_key(owner, tmp_path):
    def trust(*arguments):
        return servers.command("trust", *arguments, data=tmp_path).stdout

    (tmp_path / "peer.pem").write_bytes(owner.client.public_keys())
    answers = [{"id": i, "label": label} for i, label in enumerate(owner.labels.tolist())]
    with certmark.embedded(tmp_path) as other:
        moved = other.upload_dataset(owner.folder / "triggers.npz")
        assert (moved.labels, moved.warnings[-1].code) == ("uploaded", "untrusted_commitment")
        key = trust("add", tmp_path / "peer.pem").split()[-1]
        job = other.verify_ownership(triggers=moved.id, predictions=answers)
        evidence = other.download_output(job.id, "evidence.zip", tmp_path / "evidence.zip")
        both = other.public_keys() + owner.client.public_keys()
        assert check_claim(evidence, both)[0].decision == "detected"
        with pytest.raises(CheckError, match="does not open a commitment"):
            check_claim(evidence, other.public_keys())
        trust("remove", key)
        assert other.verify_ownership(triggers=moved.id, predictions=answers).result.p_value is None


def test_too_few_triggers_are_refused_with_the_number_needed(owner):
    with pytest.raises(JobFailedError, match="at least 11 triggers"):
        owner.client.make_triggers(source=owner.data, count=10)
    with pytest.raises(JobFailedError, match="at least 85 triggers"):
        owner.client.verify_ownership(
            model=owner.marked, triggers=owner.triggers, significance=1e-80
        )


def test_a_cancelled_or_diverging_training_leaves_the_models_as_they_were(owner):
    client = owner.client
    before = [(model.id, model.sha256) for model in client.models()]
    fields = {"model": owner.unmarked, "dataset": owner.data, "triggers": owner.triggers}
    job = owner.server.http.post(
        "/v1/jobs", json={"kind": "embed", "epochs": 9999, **fields}
    ).json()
    servers.until(lambda: client.job(job["id"]).progress)
    client.cancel(job["id"])
    with pytest.raises(JobFailedError, match="learning_rate"):
        client.embed(**fields, recipe="plain", optimizer="sgd", learning_rate=1e6)
    assert [(model.id, model.sha256) for model in client.models()] == before
    again = client.download(client.model(owner.unmarked), owner.folder / "again")
    assert again.read_bytes() == (owner.folder / "unmarked.safetensors").read_bytes()
