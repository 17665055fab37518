"""A training whose batches are taken in parts, beside the same training with whole ones."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.fingerprint.views.answers import fitting
from certmark_core.noise.gaussian import Gaussian
from certmark_core.robustness.robust_recipes import choose_recipe, make_recipe
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.train_robust import RobustRecipeName, TrainRobust
from certmark_core.smoothing.selection import Selection
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.parts import Parts
from certmark_core.training.recipe import Task
from certmark_core.training.schedule import Schedule
from certmark_core.watermark import trigger_losses as losses
from certmark_core.watermark.removal_attacks import distillation
from support.fake_cuda import fake_cuda
from support.model_files import capture

ROWS, STEPS = 101, 4
SCHEDULE = Schedule(ROWS, STEPS, ROWS, 0.1, seed=3, optimizer="sgd", one_cycle=False)


@pytest.fixture(scope="module")
def setting():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)
    )
    info = DatasetInfo(format="npz", count=ROWS, shape=(4,), dtype="float32", classes=3)
    return (
        module,
        capture(module, (4,)),
        Dataset(torch.rand(ROWS, 4).numpy(), np.arange(ROWS) % 3, info),
    )


def embedding(loss):
    def recipe(graph):
        noise = Gaussian(0.1, 2, Selection.of(graph).dimension)
        triggers = torch.linspace(0, 9, 28).view(7, 4).sin(), torch.arange(7) % 3
        return losses.Embedding(Task(graph), triggers, loss(noise), 0.5, 5)

    return recipe


def robust(name, graph):
    used = choose_recipe(TrainRobust(model="m", dataset="d", recipe=name), graph, ROWS)
    return make_recipe(used, Task(graph), Ball(math.inf, 0.1))


RECIPES = {
    "noisy": embedding(lambda noise: partial(losses.noisy, noise)),
    "paced": embedding(lambda noise: partial(losses.paced, noise, 200)),
    "adversarial": embedding(lambda _: partial(losses.adversarial, 0.3)),
    "intervals": embedding(lambda _: partial(losses.with_intervals, losses.plain, 0.01)),
    "distillation": lambda graph: partial(distillation, Task(graph), 2.0),
    **{name: partial(robust, name) for name in get_args(RobustRecipeName)},
}


def trained(graph, data, recipe, parts=None, steps=STEPS):
    kept = {losses.NOISE_SHARE: torch.tensor(0.5)}
    training = Training(graph, data, recipe, SCHEDULE, clip=math.inf, recipe_buffers=kept)
    return training.run(replace(Checkpoint.start(graph), parts=parts or Parts()), steps)


def assert_same(found, expected, **tolerance):
    found, expected = (
        {name: each.cpu() for name, each in (c.weights | c.buffers | c.optimizer).items()}
        | {"loss": torch.tensor(c.loss_sum)}
        for c in (found, expected)
    )
    torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("name", RECIPES)
def test_parts_add_up_to_the_whole_batch_with_the_same_draws(setting, name):
    """The parts are uneven, and more than there are triggers."""
    _, graph, data = setting
    recipe = RECIPES[name](graph)
    # An attack follows a gradient's sign, so in time a rounding of 1e-6 can change its result.
    steps = 2 if name == "mmr+at" else STEPS
    found, expected = (trained(graph, data, recipe, Parts(count), steps) for count in (8, 1))
    assert_same(found, expected, atol=1e-4, rtol=1e-4)  # Float32 sums in another order.


def test_a_traces_fit_takes_less_memory_in_parts_and_ends_the_same(setting):
    _, graph, data = setting
    wanted, ends, peaks = torch.linspace(0, 9, 3 * ROWS).view(-1, 3).sin(), [], []
    for count in (4, 1):
        with fake_cuda() as card:
            fit = fitting(graph.to("cuda"), ["3.weight"], data, wanted.cuda())
            ends.append(fit.run(replace(Checkpoint.start(fit.graph), parts=Parts(count)), 2))
        peaks.append(card.peak)
    assert peaks[0] < peaks[1]
    assert_same(*ends)


def test_batch_norm_in_parts_is_a_plain_loop_that_adds_up_gradients(setting):
    module, graph, data = setting
    expected = copy.deepcopy(module).train()
    expected[1].momentum = 1 - 0.9 ** (1 / 4)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.9)
    for rows in map(SCHEDULE.rows_at, range(STEPS)):
        optimizer.zero_grad()
        for part in np.array_split(rows, 4):
            x, y = torch.tensor(data.x[part]), torch.tensor(data.y[part])
            (F.cross_entropy(expected(x), y, reduction="sum") / ROWS).backward()
        optimizer.step()

    end = trained(graph, data, Task(graph), Parts(2, 4))

    for name, tensor in (end.weights | end.buffers).items():
        if name in graph.tensors and tensor.is_floating_point():
            torch.testing.assert_close(tensor, expected.state_dict()[name])


@pytest.mark.parametrize("failing", [1, 3])
def test_a_step_that_runs_out_of_memory_leaves_no_trace(setting, failing):
    """By then it has moved the running statistics and the noise's share, and drawn its noise."""
    _, graph, data = setting
    recipe, calls = RECIPES["paced"](graph), iter(range(1, 99))

    def fails_once(step):
        loss = recipe(step)
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return loss

    found = trained(graph, data, fails_once)

    assert found.parts == Parts(2)
    assert_same(found, trained(graph, data, recipe, Parts(2)), atol=0, rtol=0)


def on_a_card(setting, name, capacity=math.inf):
    _, graph, data = setting
    with fake_cuda(capacity) as card:
        graph = graph.to("cuda")
        return trained(graph, data, RECIPES[name](graph), steps=1), card.peak


def test_bounds_that_need_the_memory_leave_batch_norm_whole(setting):
    expected, peak = on_a_card(setting, "ibp")
    found, _ = on_a_card(setting, "ibp", peak / 3)
    assert found.parts.plain > 2
    assert found.parts.normalised == 1
    assert_same(found, expected)


def test_a_training_fails_once_no_part_can_be_smaller(setting):
    _, graph, data = setting
    tried = []

    def never_fits(step):
        tried.append(step.parts.normalised)
        Task(graph)(step)
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        trained(graph, data, never_fits)
    assert tried == [1, 1, 2, 4, 8, 16, 32, 64]


def test_a_checkpoint_keeps_its_parts_and_an_earlier_one_has_none(setting, tmp_path):
    replace(Checkpoint.start(setting[1]), parts=Parts(8, 2)).save(path := tmp_path / "new")
    save_file({k: v for k, v in load_file(path).items() if k != "parts"}, tmp_path / "old")
    assert [Checkpoint.load(tmp_path / name).parts for name in ("new", "old")] == [
        Parts(8, 2),
        Parts(),
    ]
