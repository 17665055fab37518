"""Smoothing over inputs, from training to the gate, through a real server."""

import numpy as np
import onnx
import onnxruntime
import pytest

from certmark import Policy, SmoothedModel
from support.gating import onnx_model

pytestmark = pytest.mark.slow

CHECK = """
[[check]]
kind = "certify_inputs"
dataset = "{owner}/ordinary.npz"
norm = 2
epsilon = 0.02
require = {{ accuracy = 0.9 }}
"""
SMOOTHING = 'method = "smoothing"\nnoise_std = 0.05\n'


def test_a_gate_passes_the_smoothed_model_only_where_its_policy_asks_for_that(
    embedded, owner, tmp_path
):
    def policy(more):
        (tmp_path / "policy.toml").write_text(CHECK.format(owner=owner) + more)
        return Policy.load(tmp_path / "policy.toml")

    onnx.save(onnx_model(owner / "unmarked.safetensors"), model := tmp_path / "model.onnx")
    client = embedded.client
    decision = policy(SMOOTHING).gate(model, client)
    [outcome] = decision.outcomes
    signed, offline = outcome.statement.predicate, ([outcome.envelope], client.public_keys(), model)

    assert decision.passed
    assert (signed["guarantee"], signed["method"]) == ("probabilistic", "smoothing")
    assert "ONNX Runtime" in signed["model"]["read_as"]["compared_with"][0]
    assert policy(f"{SMOOTHING}samples = 1000\n").check(*offline).passed
    for bounds in ("", 'method = "bounds"\n'):
        [refused] = policy(bounds).check(*offline).outcomes
        assert not refused.passed
        assert "its `method` is smoothing" in refused.notes[0]

    report = embedded.http.get(f"/v1/certificates/{outcome.certificate}/report").text
    assert "The requirement was proved, for the smoothed model" in report
    assert "as deployed" not in report
    assert "no sampling" not in report

    session = onnxruntime.InferenceSession(model)
    deployed = SmoothedModel(lambda x: session.run(None, {"x": x})[0], 0.05)
    with np.load(owner / "ordinary.npz") as data:
        assert [deployed.predict(x) for x in data["x"][:10]] == data["y"][:10].tolist()


def test_commands_train_under_noise_and_certify_with_the_same_draws_each_time(
    embedded, owner, tmp_path
):
    data, noise = owner / "ordinary.npz", ("--noise-std", "0.25")
    trained = embedded.command(
        *("train-robust", "--architecture", "mlp", "--dataset", data, "--recipe", "gaussian"),
        *(*noise, "--epochs", "30", "--seed", "0", "--out", f"{tmp_path}/"),
    )
    assert "--method smoothing --noise-std 0.25" in " ".join(trained.stdout.split())

    line = ("certify-inputs", tmp_path / "model.safetensors", data, "--architecture", "mlp")
    line += ("--method", "smoothing", *noise, "--norm", "2", "--epsilon", "0.25")
    for _ in range(2):
        assert "the smoothed model gets" in " ".join(embedded.command(*line).stdout.split())
    jobs = list(embedded.client.jobs(kind="certify_inputs"))[:2]
    second, first = (embedded.client.job(job.id).result for job in jobs)
    assert first == second
    assert first["certified_accuracy"] > 0.9
