"""What was changed, assumed or chosen shows in every claim, and no gate passes it unasked."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from certmark import CheckError, InputError, ModelOptions, Policy, Prediction, check_claim
from certmark_core.claims.ownership import evidence
from support import servers
from support.onnx_text import save_onnx

CHECK = """
[[check]]
kind = "certify_inputs"
dataset = "data.npz"
epsilon = 0.01
require = { accuracy = 1 }
"""
TRAINING = (
    "on = Constant <value = bool {1}> () d = Dropout(x, ratio, on) y = MatMul(d, w)",
    {"ratio": 0.5},
)


@pytest.fixture
def here(tmp_path, tiny, embedded):
    (tmp_path / "data.npz").write_bytes((tiny / "data.npz").read_bytes())
    (tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    save_onnx(tmp_path / "honest.onnx", "y = MatMul(x, w)", 4, 4, w=np.eye(4))
    save_onnx(tmp_path / "training.onnx", TRAINING[0], 4, 4, w=np.eye(4), **TRAINING[1])
    return tmp_path


def policy_of(here, text):
    (here / "policy.toml").write_text(text)
    return Policy.load(here / "policy.toml")


def test_only_a_file_that_was_run_as_it_is_is_called_deployed(embedded, here, tiny):
    models = {
        "honest.onnx": [],
        "training.onnx": [],
        str(tiny / "model.safetensors"): ["--architecture", "mlp"],
    }
    for model, options in models.items():
        job = "certify-inputs", model, "data.npz", "--epsilon", 0.01, "--out", "c.json", *options
        made = embedded.command(*job, cwd=here)
        checked = servers.command("check", "c.json", "--public-key", "key.pem", cwd=here)
        texts = made.stdout, checked.stdout, (here / "c.report.html").read_text()

        assert made.returncode == checked.returncode == 0, made.stderr + checked.stderr
        for text in (" ".join(each.split()) for each in texts):
            assert ("as deployed" in text) == (model == "honest.onnx")
            assert ("run in evaluation mode" in text) == (model == "training.onnx")
            assert ("holds only weights" in text) == bool(options)
        assert ("ONNX Runtime" in checked.stdout) == (model == "honest.onnx")


def test_a_gate_takes_a_repair_only_if_its_policy_allows_it(embedded, here):
    model, client = here / "training.onnx", embedded.client

    failed = policy_of(here, CHECK).gate(model, client)

    [outcome] = failed.outcomes
    assert (failed.passed, outcome.statement.predicate["verdict"]) == (False, "pass")
    assert outcome.statement.predicate["format"] == 2  # Format 1 would call it deployed.
    assert 'allow_repairs = ["evaluation_mode"]' in outcome.objections[0]
    assert policy_of(here, CHECK).gate(here / "honest.onnx", client).passed
    for allowed, passes in (("precision_changed", False), ("evaluation_mode", True)):
        policy = policy_of(here, f'allow_repairs = ["{allowed}"]\n{CHECK}')
        assert policy.check([outcome.envelope], client.public_keys(), model).passed == passes
    with pytest.raises(InputError, match="Did you mean `evaluation_mode`"):
        policy_of(here, f'allow_repairs = ["evaluation-mode"]\n{CHECK}')


def test_a_sample_answers_only_a_policy_that_asks_for_it(embedded, here):
    model, client = here / "honest.onnx", embedded.client

    sampled = policy_of(here, CHECK + "sample = 12\n").gate(model, client)

    assert sampled.passed
    assert len(sampled.outcomes[0].statement.predicate["inputs"]) == 12
    whole = policy_of(here, CHECK).check(
        [sampled.outcomes[0].envelope], client.public_keys(), model
    )
    assert "its `sample` is 12" in whole.outcomes[0].notes[0]


def test_a_pipeline_is_not_told_which_labels_a_limit_took(embedded, here, as_pipeline):
    job = "certify-inputs", "honest.onnx", "data.npz", "--epsilon", 0.01, "--limit", 2, "--json"

    owners, pipelines = (
        embedded.command(*job, cwd=here),
        servers.command(*job, cwd=here, **as_pipeline),
    )

    seen = [json.loads(each.stdout)["result"]["coverage"] for each in (owners, pipelines)]
    assert [(each["labels_taken"], each["classes_taken"]) for each in seen] == [
        ([0, 1], 2),
        (None, 2),
    ]


@pytest.fixture
def tuned(embedded, here):
    """A `std` under which an innocent model gives the triggers their labels.

    The labels are secret, so no seed fixes them. With this many features, any draw can be fitted.
    """
    client, weight = embedded.client, np.random.default_rng(0).normal(size=(1000, 10))
    file = save_onnx(here / "innocent.onnx", "y = MatMul(x, w)", 1000, w=weight)
    triggers = client.make_triggers(model=client.upload_model(file).id).result.dataset
    with np.load(client.download(client.dataset(triggers), here / "t.npz")) as secret:
        x, y = secret["x"], secret["y"]
    log_scale, (x, y, weight) = (
        torch.zeros(1000, requires_grad=True),
        map(torch.tensor, (x, y, weight)),
    )
    optimizer = torch.optim.Adam([log_scale], 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        scores = (x - 0.5) / log_scale.exp() @ weight.float()
        torch.nn.functional.cross_entropy(3 * scores / scores.std(), y).backward()
        optimizer.step()
    options = ModelOptions(mean=[0.5], std=log_scale.exp().tolist())
    return triggers, client.upload_model(file, options).id, options


def test_a_normalisation_fitted_to_the_labels_frames_nobody(embedded, here, tuned):
    (triggers, model, options), client = tuned, embedded.client

    job = client.verify_ownership(model=model, triggers=triggers)

    assert job.result.matches >= 27  # Enough, if the options were free.
    assert (job.result.decision, job.result.p_value) == ("not_detected", 1)
    path = client.download_output(job.id, "evidence.zip", here / "evidence.zip")
    shown = servers.command("check-claim", path, "--public-key", here / "key.pem")
    assert shown.returncode == 1
    assert all(repr(value) in shown.stdout for value in options.std)
    certified = client.certify_watermark(model=model, triggers=triggers, method="interval").result
    assert certified.ownership_radius is None
    assert "reading_paid" in {warning.code for warning in certified.warnings}

    signed = check_claim(path, client.public_keys())[0].model_dump(mode="json")
    assert signed["noise_settings"] == 2700
    with pytest.raises(CheckError, match="upgrade"):
        evidence.recheck(signed | {"noise_settings": 3240})
    with pytest.raises(CheckError, match="does not say"):
        evidence.recheck(signed | {"log10_reading_price": None})


def test_a_network_written_to_fit_the_labels_frames_nobody(embedded, here):
    client, innocent = embedded.client, here / "innocent.safetensors"
    own = client.upload_model(
        save_onnx(here / "own.onnx", "y = MatMul(x, w)", 300, w=np.eye(300, 10))
    )
    triggers = client.make_triggers(model=own.id).result.dataset
    with np.load(client.download(client.dataset(triggers), here / "t.npz")) as secret:
        x, y = torch.tensor(secret["x"]), torch.tensor(secret["y"])

    class Framing(torch.nn.Linear):
        fitted = 100 * x.pinverse() @ torch.eye(10)[y]

        def forward(self, x):
            return super().forward(x) + x @ self.fitted

    torch.export.save(torch.export.export(Framing(300, 10).eval(), (x,)), here / "framing.pt2")
    save_file(torch.nn.Linear(300, 10).state_dict(), innocent)
    suspect = client.upload_model([here / "framing.pt2", innocent])

    job = client.verify_ownership(model=suspect.id, triggers=triggers)

    assert (job.result.matches, job.result.decision) == (len(y), "not_detected")
    assert "network_not_fixed" in {warning.code for warning in job.result.warnings}
    path = client.download_output(job.id, "evidence.zip", here / "evidence.zip")
    assert check_claim(path, client.public_keys())[0].p_value == 1

    asked = {"model": suspect.id, "method": "interval", "norm": "inf", "parameters": ["*"]}
    proved = client.certify_watermark(triggers=triggers, **asked).result
    assert (proved.trigger_accuracy, proved.threshold, proved.proves_ownership) == (1, None, False)
    assert "network_not_fixed" in {warning.code for warning in proved.warnings}
    # Labels that are drawn after the same `.pt2` pay nothing for it.
    later = client.make_triggers(model=suspect.id).result.dataset
    assert client.certify_watermark(triggers=later, **asked).result.log10_reading_price is None


def test_check_claim_says_first_that_answers_are_the_claimants_word(embedded, here):
    client = embedded.client
    triggers = client.make_triggers(model=client.upload_model(here / "honest.onnx").id).result
    with np.load(client.download(client.dataset(triggers.dataset), here / "t.npz")) as secret:
        typed = [Prediction(id=row, label=label) for row, label in enumerate(secret["y"].tolist())]
    job = client.verify_ownership(triggers=triggers.dataset, predictions=typed)
    path = client.download_output(job.id, "evidence.zip", here / "evidence.zip")

    shown = servers.command("check-claim", path, "--public-key", here / "key.pem")

    assert shown.stdout.startswith("THE ANSWERS ARE ONLY THE CLAIMANT'S WORD")
