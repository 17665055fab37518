import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from certmark_core.jobs.attack import KIND
from certmark_core.schemas.attack import Attack
from certmark_core.schemas.errors import InputError
from support.local_jobs import LocalInputs, run_job

# For 64 triggers and ten classes, at the default significance.
THRESHOLD = 27


def some_rows(inputs, field, path, count):
    data = np.load(path)
    np.savez(inputs.root / f"{field}.npz", x=data["x"][:count], y=data["y"][:count])
    inputs.add_dataset(field, inputs.root / f"{field}.npz")


@pytest.fixture
def robust(shared, tmp_path):
    inputs = LocalInputs(tmp_path)
    inputs.add_model(shared / "models/watermarked/robust.safetensors", architecture="cnn")
    inputs.add_dataset("triggers", shared / "models/watermarked/triggers.npz")
    some_rows(inputs, "dataset", shared / "data/mnist-test.npz", 512)
    return inputs


def attack(inputs, certified=None, read_as=None, **settings):
    """The result, and the last model's tensors. `certified` changes fields of a certificate."""
    if certified is not None:
        settings["certificate"] = "c"
        read_as = inputs.model("model").info.model_dump(mode="json") | (read_as or {})
        inputs.certificates["certificate"] = {
            "model": {"sha256": inputs.model_sha256("model"), "read_as": read_as},
            "guarantee": "deterministic",
            "norm": "inf",
            "perturbed": list(inputs.model("model").graph.weights),
            "median_radius": 0.0318,
            "ownership_radius": 0.0318,
        } | certified
    outcome = run_job(KIND, Attack(model="m", triggers="t", **settings), inputs)
    return outcome.result, load_file(outcome.products["model"].files[0].path)


def change(inputs, tensors):
    weights = inputs.model("model").graph.weights
    return torch.cat([(tensors[name].double() - w).flatten() for name, w in weights.items()])


def test_gradient_removes_the_mark_far_outside_the_certificate(robust):
    result, tensors = attack(robust, {}, attack="gradient", radius=0.15)

    assert result.before.matches == 64
    assert result.steps[-1].matches < THRESHOLD
    assert not result.steps[-1].inside_certificate
    assert result.steps[-1].distance == change(robust, tensors).abs().max() < 0.15


@pytest.mark.parametrize(("norm", "radius"), [("inf", 0.0316), (2, 0.69), (1, 0.81), (3, 0.093)])
def test_gradient_fills_a_certified_ball_and_loses_no_trigger(robust, norm, radius):
    certified = {"norm": norm, "ownership_radius": radius}

    result, tensors = attack(robust, certified, attack="gradient", iterations=20)

    assert 0.98 * radius < torch.linalg.vector_norm(change(robust, tensors), float(norm)) < radius
    assert [(step.inside_certificate, step.matches) for step in result.steps] == [(True, 64)] * 4


@pytest.mark.parametrize("name", ["finetune", "distill_hard", "distill_soft"])
def test_retraining_reports_each_epoch_and_how_far_it_moved(robust, name):
    result, tensors = attack(robust, {}, attack=name, dataset="d", epochs=2)

    assert [(step.epoch, step.inside_certificate) for step in result.steps] == [
        (1, True),
        (2, True),
    ]
    assert result.steps[-1].distance_l2 == pytest.approx(float(change(robust, tensors).norm()))
    assert result.steps[-1].test_accuracy > 0.95


def test_a_short_move_of_a_fixed_weight_is_outside_the_certificate(robust):
    certified, settings = {"perturbed": ["fc2.weight"]}, {"dataset": "d", "epochs": 1}

    [outside] = attack(robust, certified, **settings)[0].steps
    [inside] = attack(robust, certified, parameters=["fc2.weight"], **settings)[0].steps

    assert 0 < outside.distance < outside.certified_radius
    assert (outside.inside_certificate, inside.inside_certificate) == (False, True)


def test_changed_buffers_are_outside_the_certificate_unless_frozen(shared, tmp_path):
    inputs = LocalInputs(tmp_path)
    inputs.add_model(shared / "models/cifar10-resnet20.th", architecture="resnet20")
    for field in ("dataset", "triggers"):
        some_rows(inputs, field, shared / "data/cifar10-test.npz", 8)

    free, _ = attack(inputs, {}, dataset="d", epochs=1)
    frozen, _ = attack(inputs, {}, dataset="d", epochs=1, freeze_buffers=True)

    assert 0 < free.steps[0].distance < free.certified.radius
    assert (free.steps[0].inside_certificate, frozen.steps[0].inside_certificate) == (False, True)
    assert "buffers_changed" in [warning.code for warning in free.warnings]


def test_pruning_zeroes_the_smallest_share_of_the_matrices(robust):
    result, tensors = attack(robust, attack="prune", sparsity="0.9,0.5")
    weights = {n: w for n, w in robust.model("model").graph.weights.items() if w.ndim > 1}
    before, after = (torch.cat([t[n].flatten() for n in weights]) for t in (weights, tensors))

    assert [step.sparsity for step in result.steps] == [0.9, 0.5]
    assert (after == 0).sum() == len(after) / 2
    assert before[after == 0].abs().max() <= after[after != 0].abs().min()


def test_quantizing_moves_no_weight_more_than_half_a_level(robust):
    result, tensors = attack(robust, attack="quantize", bits=3)
    largest = max(w.abs().max() for w in robust.model("model").graph.weights.values())

    assert len(tensors["fc1.weight"].unique()) <= 7
    assert 0 < result.steps[0].distance_linf <= largest / 6


@pytest.mark.parametrize(
    ("certified", "settings", "complaint"),
    [
        ({"model": {"sha256": "0" * 64}}, {}, "another model"),
        ({"datasets": {"triggers": {"files": [{"sha256": "0" * 64}]}}}, {}, "another trigger set"),
        ({}, {"read_as": {"mean": [0.5]}}, "read with another `mean`"),
        ({}, {"read_as": {"activation": "tanh"}}, "read with another `activation`"),
        ({"norm": 2}, {"norm": math.inf}, "certificate is for l2"),
        ({"ownership_radius": 0.0}, {}, "radius is 0"),
        ({}, {"target_class": 10}, "classes are 0 to 9"),
    ],
)
def test_what_does_not_fit_is_refused(robust, certified, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        attack(robust, certified, attack="gradient", **settings)
