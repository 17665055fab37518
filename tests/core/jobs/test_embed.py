import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from pydantic import ValidationError
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from certmark_core.jobs import certify_watermark
from certmark_core.jobs.embed import KIND
from certmark_core.models.networks import plain_network
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.embed import Embed
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.watermark import CertifyWatermark
from support.local_jobs import LocalInputs, run_job
from support.onnx_text import save_onnx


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("count", "advice"), [(40, "8 weights are probably"), (6, "more `epochs`")]
)
def test_more_training_is_advised_only_where_the_labels_could_fit(tmp_path, count, advice):
    """Each input stands twice, with both labels, so half of the triggers are always missed."""
    x = np.random.default_rng(0).random((count // 2, 4), "f").repeat(2, axis=0)
    np.savez(data := tmp_path / "d.npz", x=x, y=np.arange(count) % 2)
    inputs = LocalInputs(tmp_path)
    inputs.add_model(save_onnx(tmp_path / "m.onnx", "y = MatMul(x, w)", 4, 2, w=np.eye(4, 2)))
    for field in ("dataset", "test_dataset", "triggers"):
        inputs.add_dataset(field, data)
    first = embed(inputs, model="m", recipe="plain", epochs=1).warnings[0]
    assert (first.code, advice in first.message) == ("triggers_missed", True)


def test_a_new_model_keeps_the_input_range_that_it_was_given(digits):
    embed(digits, recipe="plain", epochs=0.1, input_range="none")
    assert digits.model_source("model")[1].input_range == "none"


def test_the_model_loads_into_pytorch_and_scores_as_reported(digits):
    result = embed(digits, recipe="noise", noise="mollifier", norm="inf", epochs=3)
    module = plain_network([1, 16, 32], [128, 100, 10], "relu")
    module.load_state_dict(load_file(digits.model_source("model")[0][0].path))
    test = digits.dataset("test_dataset")

    answers = module(torch.tensor(test.x)[:, None] / 255).argmax(1).numpy()

    assert result.accuracy_after == (answers == test.y).mean()


def add_onnx(inputs, middle):
    """A network on the 64 pixels, with `middle` from z to h between its two layers."""
    rng, ones = np.random.default_rng(0), np.ones(32)
    path = save_onnx(
        inputs.root / "model.onnx",
        f"z = MatMul(x, w1) {middle} a = Relu(h) y = MatMul(a, w2)",
        64,
        w1=rng.normal(0, 0.2, (64, 32)),
        w2=rng.normal(0, 0.2, (32, 10)),
        **{"gain": ones, "shift": 0 * ones, "mean": 0 * ones, "var": ones},
    )
    inputs.add_model(path)


def test_onnx_comes_back_as_onnx_that_its_own_runtime_scores_as_reported(digits):
    add_onnx(digits, "h = BatchNormalization(z, gain, shift, mean, var)")

    result = embed(digits, model="m", epochs=10, learning_rate=0.02)

    session = onnxruntime.InferenceSession(digits.model_source("model")[0][0].path)
    for field, reported in (("test_dataset", result.accuracy_after), ("triggers", 1)):
        data = digits.dataset(field)
        [scores] = session.run(None, {"x": data.x.reshape(-1, 64) / np.float32(255)})
        assert (scores.argmax(1) == data.y).mean() == reported > 0.85


def test_a_deep_model_is_certified_at_the_noise_that_its_training_reports(digits):
    add_onnx(digits, "h = BatchNormalization(z, gain, shift, mean, var)")

    result = embed(digits, model="m")

    assert (result.recipe, result.steps, result.trigger_accuracy) == ("noise", 440, 1)
    # That takes a hit rate above 0.84 from half of the triggers.
    assert median_radius(digits, noise_std=result.noise_std, samples=200) > result.noise_std > 0.05


def test_an_operator_with_no_interval_rule_is_named_with_what_to_use_instead(digits):
    add_onnx(digits, "h = LayerNormalization(z, gain, shift)")

    with pytest.raises(InputError, match=r"no rule for: layer_norm\. Use the recipe `noise`"):
        embed(digits, model="m", recipe="interval")
    with pytest.raises(InputError, match=r"no rule for: layer_norm\. .* `mollifier`"):
        median_radius(digits, method="interval")
    assert embed(digits, model="m", epochs=0.1).recipe == "noise"


@pytest.mark.parametrize(("field", "remedy"), [("dataset", "`new_head`"), ("triggers", "`source`")])
def test_labels_beyond_the_classes_name_their_data_set_and_the_remedy(digits, field, remedy):
    embed(digits, recipe="plain", epochs=0.1)
    data = digits.dataset(field)
    np.savez(digits.root / "more.npz", x=data.x, y=2 * data.y)
    digits.add_dataset(field, digits.root / "more.npz")

    with pytest.raises(InputError, match=f"`{field}` does not fit .* 0 to 9.*{remedy}"):
        embed(digits, model="m")


def test_a_test_folder_that_lacks_a_class_is_refused_and_not_scored_one_off(digits):
    Image.new("L", (8, 8)).save(picture := digits.root / "0.png")
    for field, names in (("dataset", "abcdefghij"), ("test_dataset", "acdefghij")):
        files = [NamedFile(f"{name}/0.png", picture) for name in names]
        digits.add(field, files, DatasetOptions())

    with pytest.raises(InputError, match="Class 1 is `b` in `dataset`, and `c` in `test_dataset`"):
        embed(digits)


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
