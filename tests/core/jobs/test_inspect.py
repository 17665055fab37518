import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from certmark_core.bounds.linear import ration
from certmark_core.jobs.inspect import KIND
from certmark_core.schemas.inspection import Inspect
from support.local_jobs import LocalInputs, run_job

CIFAR = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


@pytest.fixture(scope="module")
def cifar(shared):
    with np.load(shared / "data" / "cifar10-test.npz") as data:
        return data["x"], data["y"]


@pytest.fixture
def inspect(tmp_path):
    def inspect(model, x, y, limit=10_000, **options):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        inputs = LocalInputs(tmp_path).add_model(model, **options)
        inputs.add_dataset("dataset", tmp_path / "data.npz")
        return run_job(KIND, Inspect(model="m", dataset="d", limit=limit), inputs).result

    return inspect


@pytest.fixture
def resnet(shared):
    return shared / "models" / "onnx" / "resnet_2b.onnx"


@pytest.fixture
def linear(tmp_path):
    def linear(weight, bias):
        tensors = {"fc.weight": weight, "fc.bias": bias}
        path = tmp_path / "linear.safetensors"
        save_file({k: torch.tensor(v, dtype=torch.float32) for k, v in tensors.items()}, path)
        return path

    return linear


def warned(result):
    return {warning.code: warning.message for warning in result.warnings}


def test_a_model_read_rightly_gets_its_known_count_and_no_hint(inspect, resnet, cifar):
    result = inspect(resnet, *cifar, **CIFAR)

    assert (result.correct, result.tried, result.warnings) == (690, 1000, ())


def test_a_missing_normalisation_is_named(inspect, resnet, cifar):
    assert list(warned(inspect(resnet, *cifar))) == ["normalisation"]


def test_a_normalisation_that_does_not_belong_is_named(inspect, shared, cifar):
    result = inspect(shared / "models" / "onnx" / "cifar10_small.onnx", *cifar, **CIFAR)

    assert "`mean` 0 and `std` 1:" in warned(result)["normalisation"]


def test_swapped_red_and_blue_are_named(inspect, resnet, cifar):
    x, y = cifar

    assert "red and blue" in warned(inspect(resnet, x[..., ::-1], y, **CIFAR))["channel_order"]


def test_rows_stored_pixel_by_pixel_are_named(inspect, resnet, cifar):
    x, y = cifar

    result = inspect(resnet, x.reshape(len(x), -1), y, **CIFAR)

    assert "pixel by pixel" in warned(result)["channel_order"]


def test_a_flat_model_trained_pixel_by_pixel_is_named_and_the_remedy_works(inspect, linear):
    patterns = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), dtype=np.uint8)
    model = linear(patterns.reshape(10, -1) / 255 - 0.5, np.zeros(10))
    y = np.arange(10)
    x = patterns[y]
    x, y = np.tile(x, (10, 1, 1, 1)), np.tile(y, 10)

    hints = warned(inspect(model, x, y, architecture="mlp"))

    assert list(hints) == ["colour_flattened", "channel_order"]
    assert inspect(model, x.reshape(len(x), -1), y, architecture="mlp").accuracy == 1


def test_another_class_order_is_named(inspect, resnet, cifar):
    x, y = cifar

    assert list(warned(inspect(resnet, x, (y + 3) % 10, **CIFAR))) == ["class_order"]


@pytest.mark.parametrize("count", [2, 12, 400])
def test_random_labels_are_blamed_on_nothing(inspect, resnet, cifar, count):
    y = np.random.default_rng(count).integers(0, 10, count)

    assert set(warned(inspect(resnet, cifar[0][:count], y, **CIFAR))) <= {"near_chance"}


def test_a_model_with_one_answer_is_not_blamed_on_class_order(inspect, linear):
    model = linear(np.zeros((10, 4)), np.arange(10))
    y = np.arange(200) % 2

    result = inspect(model, np.ones((200, 4), "f"), y, architecture="mlp")

    assert list(warned(result)) == ["near_chance"]


@pytest.mark.parametrize("arrange", [np.asarray, np.sort], ids=["in turn", "sorted"])
def test_a_limit_samples_every_class(inspect, linear, arrange):
    model = linear(np.zeros((2, 4)), [1, 0])
    y = arrange(np.arange(2000) % 2)

    result = inspect(model, np.ones((2000, 4), "f"), y, limit=500, architecture="mlp")

    assert (result.tried, result.accuracy) == (500, pytest.approx(0.5, abs=0.07))


@pytest.mark.parametrize("is_too_large", [False, True])
def test_exact_says_that_the_bounds_take_a_model_only_if_they_do(
    tmp_path, monkeypatch, is_too_large
):
    if is_too_large:
        monkeypatch.setattr(ration, "MAX_WORK", 1)
    tensors = {f"fc{at}.weight": torch.eye(4) for at in (1, 2)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    inputs = LocalInputs(tmp_path).add_model(path, architecture="mlp", activation="tanh")

    result = run_job(KIND, Inspect(model="m"), inputs).result
    obstacles = {row.method: row.obstacle for row in result.methods if row.kind == "certify_inputs"}

    assert obstacles.pop("smoothing") is None
    assert result.input_method == ("smoothing" if is_too_large else "bounds")
    assert ("`smoothing`" in (obstacles["best"] or "")) == is_too_large
    assert ("take this model" in obstacles.pop("exact")) == (not is_too_large)
    assert {each is not None for each in obstacles.values()} == {is_too_large}
