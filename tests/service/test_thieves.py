"""Shuffled classes, extraction, the mark in the scores, and an audit of them all."""

import json
import zipfile
from typing import get_args

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from sqlalchemy import select

from certmark import CheckError, JobFailedError, ModelOptions, audit, check_claim, check_scores
from certmark_core.models.networks import cifar_resnet
from certmark_core.schemas.attack import AttackName
from certmark_store.tables import Job
from support import digits
from support.hub_folders import timm_folder
from support.model_files import Files, mlp
from support.onnx_text import save_onnx
from support.stored import transaction

pytestmark = pytest.mark.slow

LAYERS = "fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"


@pytest.fixture(scope="module")
def owner(embedded, tmp_path_factory):
    found = digits.owner_of_digits(client := embedded.client, tmp_path_factory.mktemp("thieves"))
    found.triggers = client.make_triggers(model=found.model).result.dataset
    asked = {"triggers": found.triggers, "noise_std": 0.02}
    found.embedding = client.embed(
        model=found.model, recipe="noise", epochs=20, **asked, **found.data
    ).result
    found.marked = found.embedding.model
    found.certificate = client.certify_watermark(
        model=found.marked, samples=100, **asked
    ).certificate
    found.waved = client.mark_scores(model=found.marked, probes=found.data["dataset"]).result
    return found


def evidence_of(owner, job):
    return owner.client.download_output(job.id, "evidence.zip", owner.folder / f"{job.id}.zip")


def codes(result):
    return [each.code for each in result.warnings]


def test_shuffled_classes_are_noticed_and_then_detected(owner):
    client, order = owner.client, (3, 4, 5, 6, 7, 8, 9, 0, 2, 1)
    asked = {"triggers": owner.triggers, "certificate": owner.certificate}
    suspect = digits.with_classes_shuffled(owner, owner.marked, order)
    plain = client.verify_ownership(model=suspect, **asked).result
    assert (plain.decision, codes(plain)[0]) == ("not_detected", "classes_shuffled")

    job = client.verify_ownership(model=suspect, any_class_order=True, **asked)
    evidence, _ = check_claim(evidence_of(owner, job), client.public_keys())
    assert (evidence.decision, evidence.smoothed.matches) == ("detected", 64)
    assert evidence.p_value == pytest.approx(10_801 * 64 * 3_628_800 * 1e-64)
    with np.load(client.download(client.dataset(owner.triggers), owner.folder / "t.npz")) as arrays:
        assert all(evidence.class_order[label] == order[label] for label in arrays["y"])

    innocent = client.verify_ownership(model=owner.innocent, any_class_order=True, **asked).result
    assert (innocent.decision, codes(innocent)[0]) == ("not_detected", "no_watermark")


def test_the_marked_file_serves_the_papers_scores_in_onnx_runtime(owner):
    client, made = owner.client, owner.waved
    x = (np.load(owner.folder / "test.npz")["x"][:, None] / 255 - 0.3) / 0.2
    files = (
        digits.as_onnx(owner, owner.marked),
        client.download(client.model(made.model), owner.folder / "w"),
    )
    logits, served = (
        onnxruntime.InferenceSession(path).run(None, {"input": x.astype("f")})[0] for path in files
    )
    gain = 1.1 * served - np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    height = gain[:, made.target_class] / 0.05 - 1
    assert -0.991 < height.min() < -0.9 < 0.9 < height.max() < 0.991
    others = np.delete(gain, made.target_class, axis=1)
    assert others == pytest.approx(np.tile(0.05 * (1 - height)[:, None] / 9, 9), abs=1e-5)
    assert made.agreement > 0.99
    assert client.dataset(made.mark).labels == "uploaded"
    assert "untrusted_commitment" not in codes(client.dataset(made.mark))


@pytest.fixture(scope="module")
def stolen(owner):
    asked = {"triggers": owner.triggers, "student": "cnn", "epochs": 100, "seed": 0}
    return owner.client.attack(
        model=owner.waved.model, attack="extract", **asked, **owner.data
    ).result


def test_a_student_keeps_the_accuracy_and_the_wave_and_loses_the_triggers(owner, stolen):
    client, last = owner.client, stolen.steps[-1]
    assert stolen.before.matches == 64
    assert (last.test_accuracy > 0.85, last.matches < 27, last.distance) == (True, True, None)
    for model, decision in ((stolen.model, "detected"), (owner.marked, "not_detected")):
        job = client.verify_scores(model=model, mark=owner.waved.mark)
        evidence, commitment = check_scores(evidence_of(owner, job), client.public_keys())
        assert (evidence.decision, evidence.model.id) == (decision, model)
        assert commitment.model.id == owner.marked


def test_a_student_that_normalises_for_itself_gets_the_same_score(owner, stolen):
    client, mark = owner.client, owner.waved.mark
    whole = client.upload_model(digits.as_onnx(owner, stolen.model, normalises_itself=True)).id
    ours, theirs = (client.verify_scores(model=m, mark=mark).result for m in (stolen.model, whole))
    assert (theirs.decision, theirs.score) == ("detected", pytest.approx(ours.score, abs=1e-3))


def test_the_evidence_is_checked_offline_and_none_of_it_can_be_changed(embedded, owner, stolen):
    folder, keys = owner.folder, owner.client.public_keys()
    (folder / "key.pem").write_bytes(keys)
    line = "verify-scores", stolen.model, "--mark", owner.waved.mark, "--out", "scores.zip"
    assert embedded.command(*line, cwd=folder).returncode == 0
    done = embedded.command("check-claim", "scores.zip", "--public-key", "key.pem", cwd=folder)
    assert (done.returncode, "Mark detected" in done.stdout) == (0, True), done.stderr
    for changed in ("scores.npy", "mark.npz"):
        with (
            zipfile.ZipFile(folder / "scores.zip") as old,
            zipfile.ZipFile(folder / "new.zip", "w") as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name) + b" " * (name == changed))
        with pytest.raises(CheckError, match="tested"):
            check_scores(folder / "new.zip", keys)


def test_a_claimant_can_choose_no_reading_and_no_mark_of_their_own(owner):
    client, mark = owner.client, owner.waved.mark
    path = client.download(client.model(owner.innocent), owner.folder / "innocent.safetensors")

    def tested(mark=mark, **options):
        model = client.upload_model(path, ModelOptions(architecture="mlp", **options)).id
        return client.verify_scores(model=model, mark=mark).result

    assert tested(mean=np.linspace(0, 1, 64).tolist()).score == tested(**digits.SCALING).score
    with pytest.raises(JobFailedError, match="activation was not fixed"):
        tested(activation="tanh")
    for other in (owner.triggers, owner.data["dataset"]):
        with pytest.raises(JobFailedError, match="not a mark"):
            tested(mark=other)
    assert client.verify_ownership(model=owner.marked, triggers=mark).result.p_value is None


def test_the_originals_idle_output_option_buys_no_second_reading(embedded, tmp_path):
    client, rng = embedded.client, np.random.default_rng(0)
    np.savez(tmp_path / "probes.npz", x=rng.random((200, 8), "f"), y=np.arange(200) % 2)
    two, one = (
        save_onnx(tmp_path / f"{n}.onnx", "y = MatMul(x, w)", 8, n, w=rng.normal(size=(8, n)))
        for n in (2, 1)
    )
    stated = ModelOptions(output="probability")
    probes = client.upload_dataset(tmp_path / "probes.npz").id
    mark = client.mark_scores(model=client.upload_model(two, stated).id, probes=probes).result.mark
    assert client.verify_scores(model=client.upload_model(one).id, mark=mark).result.p_value > 0
    with pytest.raises(JobFailedError, match="output was not fixed"):
        client.verify_scores(model=client.upload_model(one, stated).id, mark=mark)


@pytest.mark.parametrize("outputs", [1, 2])
def test_weights_are_read_in_one_network_only(embedded, tmp_path, outputs):
    def network(width=8, outputs=outputs):
        return torch.nn.Sequential(
            torch.nn.Linear(6, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs)
        )

    client, x = embedded.client, np.random.default_rng(0).random((200, 6), "f")
    np.savez(tmp_path / "probes.npz", x=x, y=np.arange(200) % 2)
    save_file(network().state_dict(), weights := tmp_path / "innocent.safetensors")
    program = Files(tmp_path).pt2(network(), (6,)).path.rename(tmp_path / "own.pt2")
    probes = client.upload_dataset(tmp_path / "probes.npz").id
    mark = client.mark_scores(model=client.upload_model(program).id, probes=probes).result.mark
    bare = client.upload_model(weights, ModelOptions(architecture="mlp")).id
    pair = client.upload_model([program, weights]).id

    assert client.verify_scores(model=pair, mark=mark).result.decision == "not_detected"
    with pytest.raises(JobFailedError, match="beside the original's"):
        client.verify_scores(model=bare, mark=mark)
    if outputs == 1:
        save_file(network(outputs=2).state_dict(), weights)
        with pytest.raises(JobFailedError, match="pt2 was not fixed"):
            client.verify_scores(model=client.upload_model([program, weights]).id, mark=mark)
    save_file(network(width=9).state_dict(), weights)
    wider = client.upload_model(weights, ModelOptions(architecture="mlp")).id
    missed = client.verify_scores(model=wider, mark=mark).result
    assert missed.decision == "not_detected"
    assert "network_assumed" in {warning.code for warning in missed.warnings}
    torch.save(network().state_dict(), checkpoint := tmp_path / "innocent.pth")
    typed = client.upload_model(checkpoint, ModelOptions(architecture="mlp", activation="tanh"))
    with pytest.raises(JobFailedError, match="takes safetensors"):
        client.verify_scores(model=typed.id, mark=mark)


def test_a_folders_weights_are_tested_as_the_refusal_advises(embedded, tmp_path):
    client, x = embedded.client, np.random.default_rng(0).random((100, 3, 32, 32), "f")
    np.savez(tmp_path / "probes.npz", x=x, y=np.arange(100) % 3)
    timm_folder(folder := tmp_path / "own")
    probes = client.upload_dataset(tmp_path / "probes.npz").id
    mark = client.mark_scores(model=client.upload_model(folder).id, probes=probes).result.mark
    weights, named = folder / "model.safetensors", ModelOptions(architecture="timm:test_resnet")

    with pytest.raises(JobFailedError, match=r"original's config\.json, as model\.safetensors"):
        client.verify_scores(model=client.upload_model(weights, named).id, mark=mark)
    beside = client.upload_model([weights, folder / "config.json"]).id
    assert client.verify_scores(model=beside, mark=mark).result.decision == "not_detected"


def test_a_file_that_takes_two_shapes_is_read_only_in_the_originals(embedded, tmp_path):
    client, rng = embedded.client, np.random.default_rng(0)
    np.savez(tmp_path / "probes.npz", x=rng.random((200, 4, 4, 3), "f"), y=np.arange(200) % 2)
    flat, w = "f = Flatten(x) y = MatMul(f, w)", rng.normal(size=(48, 2))
    last, first, either = (
        save_onnx(tmp_path / f"{at}.onnx", flat, axes, 2, w=w)
        for at, axes in enumerate(("4,4,3", "3,H,W", "A,B,C"))
    )
    probes = client.upload_dataset(tmp_path / "probes.npz").id
    mark = client.mark_scores(model=client.upload_model(last).id, probes=probes).result.mark

    def tested(file, shape):
        model = client.upload_model(file, ModelOptions(input_shape=shape)).id
        return client.verify_scores(model=model, mark=mark).result

    assert tested(first, (3, 4, 4)).decision == tested(either, (4, 4, 3)).decision == "not_detected"
    with pytest.raises(JobFailedError, match="input_shape was not fixed"):
        tested(either, (3, 4, 4))


def test_bare_weights_that_take_two_shapes_are_read_only_in_the_originals(embedded, tmp_path):
    client, rng = embedded.client, np.random.default_rng(0)
    np.savez(tmp_path / "probes.npz", x=rng.random((200, 64, 1), "f"), y=np.arange(200) % 2)
    w = rng.normal(size=(64, 2))
    original = save_onnx(tmp_path / "m.onnx", "f = Flatten(x) y = MatMul(f, w)", "1,8,8", 2, w=w)
    probes = client.upload_dataset(tmp_path / "probes.npz").id
    mark = client.mark_scores(model=client.upload_model(original).id, probes=probes).result.mark
    save_file(
        cifar_resnet("resnet20", 1, 2).state_dict(), weights := tmp_path / "innocent.safetensors"
    )
    options = ModelOptions(architecture="resnet20", input_shape=(1, 64, 1))

    with pytest.raises(JobFailedError, match="input_shape was not fixed"):
        client.verify_scores(model=client.upload_model(weights, options).id, mark=mark)


def test_an_audit_runs_every_attack_and_tests_each_mark(embedded, owner):
    client, folder = owner.client, owner.folder
    copy = client.fingerprint(model=owner.marked, recipient="Acme", strength=0.1).result
    certificate = client.certify_watermark(
        model=copy.model, triggers=owner.triggers, noise_std=0.02, samples=100
    ).certificate
    name = "<script>alert(1)</script>"
    path = client.download(view := client.model(copy.model), folder / "copy.safetensors")
    client.upload_model(path, view.options, name=name)
    line = ["audit", name, "--triggers", owner.triggers, "--fingerprint", copy.fingerprint]
    line += ["--certificate", certificate, "--dataset", "train.npz", "--test-dataset", "test.npz"]
    done = embedded.command(*line, "--student-epochs", "10", "--out", "audit", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr

    rows = json.loads(done.stdout)["rows"]
    assert {row["attack"] for row in rows} == {None, *get_args(AttackName)}
    for row in rows:
        lost = {mark for mark, found in row["findings"].items() if not found["detected"]}
        assert (row["obstacle"], lost & set(row["covered_by"])) == (None, set())
        if row["attack"] == "extract":
            assert (lost, row["accuracy"] > 0.8) == ({"triggers", "fingerprint"}, True)
    by_setting = {row["setting"]: row for row in rows}
    assert by_setting["knows the key"]["distance"] == pytest.approx(1.01 * copy.radius, rel=1e-3)
    assert "fingerprint" in by_setting["1 epoch, statistics fixed"]["covered_by"]
    page = (folder / "audit" / "audit.html").read_text()
    assert ("<script>" not in page, "&lt;script&gt;" in page) == (True, True)
    assert "Triggers: lost" in page


def test_an_audit_of_a_model_without_its_mark_stops_at_once(embedded, owner):
    line = "audit", owner.innocent, "--triggers", owner.triggers, "--dataset", owner.data["dataset"]
    done = embedded.command(*line)
    assert (done.returncode, "no attack was run" in done.stderr) == (2, True)


def test_embedding_states_its_cost_as_certificates_would(owner):
    client, cost = owner.client, owner.embedding.input_cost
    with np.load(owner.folder / "test.npz") as arrays:
        rows = np.arange(cost.inputs) * len(arrays["y"]) // cost.inputs
        np.savez(owner.folder / "rows.npz", x=arrays["x"][rows], y=arrays["y"][rows])
    asked = {
        "dataset": client.upload_dataset(owner.folder / "rows.npz").id,
        "epsilon": cost.epsilon,
    }
    for model, stated in (
        (owner.model, cost.certified_before),
        (owner.marked, cost.certified_after),
    ):
        path = client.download(view := client.model(model), owner.folder / f"{model}.safetensors")
        free = client.upload_model(path, view.options.model_copy(update={"input_range": "none"})).id
        proved = client.certify_inputs(model=free, bounds="crown", attack="none", **asked).result
        assert stated == pytest.approx(proved.counts["certified"], abs=1)
    has_fallen = cost.certified_after < 0.9 * cost.certified_before
    assert ("robustness_fell" in codes(owner.embedding)) == has_fallen


def test_an_audit_of_a_pt2_promises_only_what_its_certificate_proves(owner):
    client = owner.client
    network = mlp(64, 1024, 10)
    weights = digits.graph_of(owner, owner.marked).weights
    network.load_state_dict(dict(zip(network.state_dict(), map(weights.get, LAYERS), strict=True)))
    file = Files(owner.folder).pt2(torch.nn.Sequential(torch.nn.Flatten(), network), (1, 8, 8))
    model = client.upload_model(file.path, ModelOptions(**digits.SCALING)).id
    asked = {"model": model, "triggers": owner.triggers}
    # The ownership test does not take a noise of three digits.
    certified = client.certify_watermark(**asked, noise_std=0.0201, samples=100)
    found = audit(
        client, **asked, **owner.data, certificate=certified.certificate, student_epochs=1
    )
    tuned = found.rows[1]
    assert tuned.findings["triggers"].detected
    assert [row.covered_by for row in found.rows if row.covered_by] == []


def test_a_checker_pays_for_every_mark_that_came_before(embedded, owner):
    client, folder = owner.client, owner.folder
    later = client.mark_scores(model=owner.model, probes=owner.data["dataset"]).result
    marks = len(list(client.jobs(kind="mark_scores")))
    assert owner.waved.mark_number < later.mark_number == marks
    (folder / "key.pem").write_bytes(client.public_keys())
    path = evidence_of(owner, client.verify_scores(model=later.model, mark=later.mark))
    paid = marks * (marks + 1) * 1e-5
    for significance, status in ((1.01 * paid, 0), (0.99 * paid, 1)):
        line = "check-claim", path, "--public-key", "key.pem", "--significance", significance
        assert embedded.command(*line, cwd=folder).returncode == status

    line = "mark-scores", owner.model, "--probes", owner.data["dataset"], "--out", "third"
    said = " ".join(embedded.command(*line, cwd=folder).stdout.split())
    assert f"no less than p = {(marks + 1) * (marks + 2) * 1e-5:.2g}" in said

    client.delete(client.dataset(later.mark), force=True)
    with transaction(embedded) as session:
        made = select(Job.seed).filter_by(kind="mark_scores").order_by(Job.id.desc())
        assert [bool(seed) for seed in session.scalars(made.limit(3))] == [True, False, True]
