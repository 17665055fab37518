"""Jobs on a GPU, with a network that has BatchNorm, shortcuts and colour images."""

from typing import get_args

import numpy as np
import pytest
from scipy import stats

from certmark_core.schemas.attack import TRAINING_ATTACKS
from certmark_core.schemas.embed import RecipeName
from certmark_core.schemas.train_robust import RobustRecipeName
from certmark_core.smoothing import counting
from certmark_worker.devices import usable_devices
from support.devices import NEEDS_CUDA
from support.local_jobs import LocalInputs, run_request

pytestmark = NEEDS_CUDA

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
MARK = {"model": "m", "triggers": "t"}
BRIEFLY = {"dataset": "d", "epochs": 1, "batch_size": 16, "seed": 0}


@pytest.fixture
def run(shared, tmp_path):
    usable_devices("cuda")
    with np.load(shared / "data/cifar10-test.npz") as data:
        for field, rows in (("triggers", slice(16)), ("dataset", slice(16, 48))):
            np.savez(tmp_path / f"{field}.npz", x=data["x"][rows], y=data["y"][rows])

    def run(kind, device="cuda", file="cifar10-resnet20.th", **fields):
        inputs = LocalInputs(tmp_path, device=device)
        options = {} if file.endswith(".onnx") else {"architecture": "resnet20"}
        inputs.add_model(shared / "models" / file, **IMAGENET, **options)
        inputs.add_dataset("triggers", tmp_path / "triggers.npz")
        for field in ("dataset", "control"):
            inputs.add_dataset(field, tmp_path / "dataset.npz")
        return run_request({"kind": kind} | fields, inputs)

    return run


def weights(outcome):
    return outcome.products["model"].files[0].path.read_bytes()


@pytest.mark.parametrize("file", ["cifar10-resnet20.th", "onnx/resnet_2b.onnx"])
def test_hit_rates_are_those_of_a_cpu(run, file):
    fields = MARK | {"file": file, "noise_std": 0.02, "samples": 200}
    here, there = (run("certify_watermark", device, **fields) for device in ("cpu", "cuda"))
    assert there.draft is not None
    assert there.result.device == "cuda"
    assert 0 < sum(each.hits for each in there.result.triggers) < 16 * 200
    for a, b in zip(here.result.triggers, there.result.triggers, strict=True):
        table = [[each.hits, 200 - each.hits] for each in (a, b)]
        assert stats.fisher_exact(table).pvalue > 1e-5


@pytest.mark.parametrize("norm", [1, 2, 3, "inf"])
def test_a_seed_gives_the_same_counts_whatever_the_free_memory(run, monkeypatch, norm):
    fields = MARK | {"norm": norm, "noise_std": 0.02, "samples": 100, "seed": 5, "control": "c"}
    results = []
    for free in (1, 1 << 27, 1 << 33):
        monkeypatch.setattr(counting, "free_bytes", lambda _, free=free: free)
        results.append(run("certify_watermark", **fields).result)
    assert results[0] == results[1] == results[2]


def test_the_pilot_chooses_a_noise_for_some_of_the_weights(run):
    result = run("certify_watermark", **MARK, parameters=["*layer3.*"], samples=100).result
    assert result.median_radius > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "interval", "norm": "inf", "file": "onnx/resnet_2b.onnx"},
        {"method": "approximate"},
    ],
    ids=lambda fields: fields["method"],
)
def test_radii_without_noise_are_those_of_a_cpu(run, fields):
    here, there = (
        [each.radius for each in run("certify_watermark", device, **MARK, **fields).result.triggers]
        for device in ("cpu", "cuda")
    )
    assert max(there) > 0
    np.testing.assert_allclose(there, here, rtol=0.01)  # A step of the search, or float32 slopes.


def test_inputs_get_the_statuses_that_a_cpu_gives(run):
    fields = {"model": "m", "dataset": "d", "file": "onnx/resnet_2b.onnx", "limit": 8}
    here, there = (
        run("certify_inputs", device, **fields, epsilon=0.002).result for device in ("cpu", "cuda")
    )
    assert there.counts == here.counts
    assert there.certified_accuracy > 0


def test_a_large_ball_is_falsified(run):
    result = run(
        "certify_inputs", model="m", dataset="d", limit=4, epsilon=0.1, bounds="ibp"
    ).result
    assert result.counts["falsified"] + result.counts["misclassified"] == 4


def test_inspection_and_the_ownership_test_count_what_a_cpu_counts(run):
    for kind, fields in (("inspect", {"model": "m", "dataset": "d"}), ("verify_ownership", MARK)):
        assert run(kind, **fields).result == run(kind, "cpu", **fields).result


@pytest.mark.parametrize("recipe", get_args(RecipeName))
def test_a_seed_repeats_an_embedding(run, recipe):
    fields = MARK | BRIEFLY | {"recipe": recipe}
    if recipe == "interval":  # Intervals overflow in a deep network.
        fields |= {"model": None, "architecture": "cnn"}
    assert weights(run("embed", **fields)) == weights(run("embed", **fields))


@pytest.mark.parametrize("recipe", get_args(RobustRecipeName))
def test_a_seed_repeats_a_robust_training(run, recipe):
    fields = BRIEFLY | {"model": "m", "recipe": recipe, "epsilon": 0.002}
    if recipe not in ("plain", "at"):
        fields |= {"file": "onnx/resnet_2b.onnx", "subsample": 2}
    assert weights(run("train_robust", **fields)) == weights(run("train_robust", **fields))


@pytest.mark.parametrize(
    "fields",
    [
        *({"attack": name} | BRIEFLY for name in TRAINING_ATTACKS),
        {"attack": "prune", "sparsity": 0.5},
        {"attack": "quantize", "bits": 4},
        *(
            {"attack": "gradient", "radius": 0.01, "iterations": 4, "norm": q}
            for q in (1, 2, "inf")
        ),
    ],
    ids=lambda fields: fields["attack"],
)
def test_an_attack_moves_the_weights_as_far_as_on_a_cpu(run, fields):
    here, there = (run("attack", device, **MARK, **fields).result for device in ("cpu", "cuda"))
    assert there.before == here.before
    # Adam's first steps follow the signs of gradients, and rounding flips some.
    assert there.steps[-1].distance_l2 == pytest.approx(here.steps[-1].distance_l2, rel=0.1)
