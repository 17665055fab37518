from typing import get_args

import numpy as np
import pytest
import torch

from certmark_core.jobs import certify_inputs, training_rounds
from certmark_core.jobs.train_robust import KIND
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.schemas.train_robust import RobustRecipeName, TrainRobust
from support.local_jobs import LocalInputs, run_job, stored


def with_data(folder, x, y):
    np.savez(folder / "data.npz", x=x, y=y)
    return LocalInputs(folder).add_dataset("dataset", folder / "data.npz")


def spec(**fields):
    usual = {"architecture": "mlp", "dataset": "d", "batch_size": 20, "epochs": 6, "seed": 0}
    return TrainRobust(**usual | fields)


def certified(outcome, inputs, epsilon):
    product = outcome.products["model"]
    inputs.add("model", product.files, product.options)
    job = CertifyInputs(model="m", dataset="d", epsilon=epsilon, bounds="fastlin", attack="none")
    return run_job(certify_inputs.KIND, job, inputs).result.certified_accuracy


@pytest.fixture
def tempting(tmp_path):
    """One feature leaves a gap of 0.4 between the classes. Thirty leave one of 0.16.

    So a model can be wholly robust at ε = 0.1, but only if it leans on the first.
    """
    rng, y = np.random.default_rng(0), np.arange(100) % 2
    x = 0.5 + (2 * y[:, None] - 1) * np.array([0.22] + [0.08] * 30)
    x[:, 0] += rng.uniform(-0.02, 0.02, 100)
    return with_data(tmp_path, x.astype(np.float32), y)


@pytest.mark.parametrize("recipe", sorted({*get_args(RobustRecipeName)} - {"gaussian"}))
def test_each_recipe_lowers_its_own_loss_at_the_full_radius(tempting, recipe):
    result = run_job(KIND, spec(recipe=recipe), tempting).result
    first, last = result.history[0], result.history[-1]

    assert last.probe_loss < first.probe_loss
    assert (first.epoch, first.loss, last.epoch) == (0, None, 6)
    assert last.epsilon == pytest.approx(0 if recipe == "plain" else 0.1 * (result.overshoot or 1))
    assert (last.certified_accuracy is None) == (recipe in ("plain", "at"))
    assert all((each.certified_accuracy or 0) <= each.attacked_accuracy for each in result.history)
    assert type(result).model_validate(stored(result.model_dump(mode="json"))) == result


def test_gaussian_training_nears_the_best_accuracy_that_its_noise_allows(tempting):
    fields = {"recipe": "gaussian", "norm": 2, "epsilon": 0.4, "epochs": 40}
    result = run_job(KIND, spec(**fields), tempting).result
    first, last = result.history[0], result.history[-1]

    assert result.noise_std == 0.4
    assert last.probe_loss < first.probe_loss
    # The classes lie 0.49 from the best plane, so it gets Φ(0.49 / 0.4) of noisy inputs, ± 0.03.
    assert last.noisy_accuracy == pytest.approx(0.89, abs=0.08)
    assert (last.accuracy, last.attacked_accuracy) == (1, None)


def test_per_finds_the_robust_feature_and_plain_training_does_not(tempting):
    robust = run_job(KIND, spec(epochs=40, learning_rate=0.01), tempting)
    plain = run_job(KIND, spec(recipe="plain"), tempting)

    assert certified(robust, tempting, 0.1) == robust.result.history[-1].certified_accuracy == 1
    assert certified(plain, tempting, 0.1) == 0


def test_a_published_model_starts_at_its_published_figures(tmp_path, shared):
    with np.load(shared / "data/mnist-test.npz") as data:
        inputs = with_data(tmp_path, data["x"][:200], data["y"][:200])
    [path] = (shared / "models/envelope").glob("mnist-mlp-relu-per.*")
    inputs.add_model(path, architecture="mlp")

    result = run_job(KIND, spec(architecture=None, model="m", epochs=0.1), inputs).result

    # Fast-Lin leaves 23 of the first 200 images uncertified.
    assert result.history[0].certified_accuracy == pytest.approx(177 / 200, abs=0.016)


def test_the_weights_do_not_depend_on_where_shards_end(tempting, monkeypatch):
    def weights():
        product = run_job(KIND, spec(recipe="c-per+at", epochs=4), tempting).products["model"]
        return read_model(product.files, product.options).graph.weights

    whole = weights()
    monkeypatch.setattr(training_rounds, "_TRAINING_SECONDS", 0)
    monkeypatch.setattr(training_rounds, "_CHECKPOINT_WEIGHTS_PER_SECOND", 1e18)

    torch.testing.assert_close(weights(), whole, rtol=0, atol=0)


def test_data_outside_the_range_is_refused_until_the_range_is_widened(tmp_path):
    x = np.full((20, 3), 0.5, np.float32)
    x[7, 1] = -2
    inputs = with_data(tmp_path, x, np.arange(20) % 2)

    with pytest.raises(InputError, match=r"Row 7 .*`input_range`") as refusal:
        KIND.advance(spec(), inputs.fresh(), None)
    outcome = run_job(KIND, spec(input_range="-2,2", epochs=1), inputs)

    assert refusal.value.code == "outside_input_range"
    assert outcome.products["model"].options.input_range == (-2, 2)


def test_a_radius_that_covers_both_classes_ends_in_warnings(tmp_path):
    inputs = with_data(tmp_path, np.full((20, 3), 0.5, np.float32), np.arange(20) % 2)

    result = run_job(KIND, spec(recipe="ibp", epochs=2), inputs).result

    assert {"near_chance", "no_test_data"} <= {warning.code for warning in result.warnings}
