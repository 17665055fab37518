"""Bounds, attacks and robust losses follow their inputs to any device."""

import math
from typing import get_args

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.jobs import certify_inputs, train_robust
from certmark_core.robustness.certify import Prover
from certmark_core.robustness.counterexamples import falsify
from certmark_core.robustness.robust_recipes import choose_recipe, make_recipe
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.schemas.train_robust import RobustRecipeName, TrainRobust
from certmark_core.training.recipe import Step, Task
from support.devices import CUDA, on_each_device
from support.fake_cuda import fake_cuda
from support.local_jobs import LocalInputs, run_job
from support.small_networks import NETWORKS, examples

RECIPES = get_args(RobustRecipeName)
BALLS = [Ball(math.inf, 0.1), Ball(2, 0.5), Ball(1, 2)]


class NoStrayTensors(TorchFunctionMode):
    """Fails on a tensor made without a device, which a GPU's tensors could not be mixed with.

    Single numbers mix with any device, and seeded draws are made on the CPU on purpose.
    """

    FACTORIES = (
        *(torch.tensor, torch.as_tensor, torch.arange, torch.linspace, torch.eye, torch.full),
        *(torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn),
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs := kwargs or {}))
        if function in self.FACTORIES and not kwargs.keys() & {"device", "generator"}:
            assert result.ndim == 0, f"{function.__name__} was given no device"
        return result


def problem(name, device):
    graph = NETWORKS[name](0)
    return graph.to(device), *(each.to(device) for each in examples(graph, 4))


def radii(graph, x, labels, ball):
    network = Network(graph.to(x.device, torch.float64))
    prover = Prover(network, x.double(), labels, ball, tune_steps=1)
    proofs = [*(prover.at_epsilon([bounds]) for bounds in METHODS), prover.search(["fastlin"], 3)]
    return torch.stack([each.radius for each in proofs])


def attacked(graph, x, labels, ball):
    generator = torch.Generator().manual_seed(0)
    return falsify(graph, x, labels, ball, restarts=2, steps=2, generator=generator)


def gradients(recipe, graph, x, labels):
    used = choose_recipe(TrainRobust(model="m", dataset="d", recipe=recipe), graph, len(x))
    tensors = {name: weight.clone().requires_grad_() for name, weight in graph.weights.items()}
    loss = make_recipe(used, Task(graph), BALLS[0])(
        Step(x, labels, tensors, 0.25, torch.Generator().manual_seed(0))
    )
    return torch.autograd.grad(loss, list(tensors.values()))


def test_a_stray_tensor_is_caught():
    with NoStrayTensors(), pytest.raises(AssertionError, match="arange"):
        torch.arange(3)


@pytest.mark.parametrize("name", NETWORKS)
def test_bounds_and_attacks_name_the_device_of_every_tensor(name):
    setting = problem(name, "cpu")
    with NoStrayTensors():
        for ball in BALLS:
            radii(*setting, ball)
            attacked(*setting, ball)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_name_the_device_of_every_tensor(recipe):
    setting = problem("pooled", "cpu")
    with NoStrayTensors():
        gradients(recipe, *setting)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_a_stand_in_for_cuda_proves_the_same_radii(name):
    with fake_cuda():
        found = radii(*problem(name, "cuda"), BALLS[0]).cpu()
    torch.testing.assert_close(found, radii(*problem(name, "cpu"), BALLS[0]))


@pytest.mark.parametrize("other", [CUDA])
@pytest.mark.parametrize("name", NETWORKS)
def test_cuda_proves_the_same_radii(name, other):
    for ball in BALLS:
        found, expected = (radii(*problem(name, device), ball).cpu() for device in (other, "cpu"))
        # Both are float64, and a tie between two lines may break either way.
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


@on_each_device
def test_a_model_trained_and_certified_on_a_device_meets_the_closed_form(device, tmp_path):
    """The classes lie at 0.2 and 0.8 in each feature, so no model is robust at 0.3 for both."""
    y = np.arange(40) % 2
    np.savez(tmp_path / "data.npz", x=np.tile(0.2 + 0.6 * y[:, None], 3).astype("float32"), y=y)
    inputs = LocalInputs(tmp_path, device=device).add_dataset("dataset", tmp_path / "data.npz")
    training = TrainRobust(architecture="mlp", dataset="d", recipe="c-per+at", epochs=40, seed=0)
    model = run_job(train_robust.KIND, training, inputs).products["model"]
    inputs.add("model", model.files, model.options)

    near, far = (
        run_job(certify_inputs.KIND, job, inputs).result
        for job in (CertifyInputs(model="m", dataset="d", epsilon=e) for e in (0.1, 0.4))
    )

    assert (near.device, near.certified_accuracy) == (device, 1)
    assert far.counts["falsified"] >= 20
