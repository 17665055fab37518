import numpy as np
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from certmark_core.jobs import certify_watermark
from certmark_core.jobs.embed import KIND
from certmark_core.models.architectures.plain import plain_network
from certmark_core.schemas.embed import Embed
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.watermark import CertifyWatermark
from support.local_jobs import LocalInputs, run_job


@pytest.fixture
def digits(tmp_path):
    x, y = load_digits(return_X_y=True)
    x, rng = (x.reshape(-1, 8, 8) * 15).astype(np.uint8), np.random.default_rng(0)
    patterns = 255 * rng.integers(2, size=(16, 8, 8), dtype=np.uint8)
    inputs = LocalInputs(tmp_path)
    for field, (rows, labels) in {
        "dataset": (x[:1400], y[:1400]),
        "test_dataset": (x[1400:], y[1400:]),
        "triggers": (patterns, np.arange(16) % 10),
    }.items():
        np.savez(tmp_path / f"{field}.npz", x=rows, y=labels)
        inputs.add_dataset(field, tmp_path / f"{field}.npz")
    return inputs


def embed(inputs, **settings):
    """The result. The new model takes the place of `model`."""
    start = {} if "model" in settings else {"architecture": "cnn"}
    spec = Embed(dataset="d", test_dataset="e", triggers="t", **start | settings)
    outcome = run_job(KIND, spec, inputs)
    inputs.add("model", outcome.products["model"].files, outcome.products["model"].options)
    return outcome.result


def median_radius(inputs, **settings):
    spec = CertifyWatermark(model="m", triggers="t", **settings)
    return run_job(certify_watermark.KIND, spec, inputs).result.median_radius


def test_each_recipe_marks_the_model_and_buys_the_radius_that_it_trains_for(digits):
    smoothed, proved = {}, {}
    for recipe in ("plain", "noise", "adversarial", "interval"):
        result = embed(digits, recipe=recipe, epochs=40, batch_size=100)
        assert result.trigger_accuracy == 1
        assert result.accuracy_after > 0.75  # A short training; chance is 0.1.
        smoothed[recipe] = median_radius(digits, noise_std=0.3, samples=100)
        proved[recipe] = median_radius(digits, method="interval", norm="inf")

    assert smoothed["plain"] == 0
    assert smoothed["noise"] > 0.1
    assert proved["interval"] > 0.9 * result.interval_radius > 2 * proved["plain"]


def test_the_model_loads_into_pytorch_and_scores_as_reported(digits):
    result = embed(digits, recipe="noise", noise="mollifier", norm="inf", epochs=3)
    module = plain_network([1, 16, 32], [128, 100, 10], "relu")
    module.load_state_dict(load_file(digits.model_source("model")[0][0].path))
    test = digits.dataset("test_dataset")

    answers = module(torch.tensor(test.x)[:, None] / 255).argmax(1).numpy()

    assert result.accuracy_after == (answers == test.y).mean()


def test_a_new_head_takes_the_classes_of_the_data(digits, tmp_path):
    embed(digits, recipe="plain", epochs=1)
    for field in ("dataset", "test_dataset", "triggers"):
        data = digits.dataset(field)
        np.savez(tmp_path / f"{field}-3.npz", x=data.x, y=data.y % 3)
        digits.add_dataset(field, tmp_path / f"{field}-3.npz")

    embed(digits, model="m", new_head=True, recipe="plain", epochs=1)

    assert digits.model("model").graph.classes == 3


def test_a_diverging_training_leaves_the_original_untouched(digits):
    embed(digits, epochs=1)
    weights = digits.model("model").graph.weights
    before = {name: weight.clone() for name, weight in weights.items()}

    with pytest.raises(InputError, match="diverged"):
        embed(digits, model="m", epochs=2, learning_rate=1000)

    torch.testing.assert_close(dict(weights), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "`model` or `architecture`"),
        ({"model": "m", "mean": "0.5"}, "go with `architecture`"),
        ({"model": "m", "recipe": "plain", "noise_std": 0.1}, "takes no `noise_std`"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Embed(dataset="d", triggers="t", **settings)
