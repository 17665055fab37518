import copy
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from certmark_core.data.dataset import Dataset
from certmark_core.graph.hits import margins
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing.selection import Selection
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.recipe import Task
from certmark_core.training.schedule import Schedule
from certmark_core.watermark.trigger_losses import (
    NOISE_SHARE,
    Embedding,
    noisy,
    paced,
    with_intervals,
)
from support.model_files import capture

SCHEDULE = Schedule(rows=21, steps=12, batch_size=5, learning_rate=0.05, seed=3)
TRIGGERS = 3 * torch.eye(4), torch.tensor([0, 1, 2, 0])


@pytest.fixture(scope="module")
def parts():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3)
    )
    info = DatasetInfo(format="npz", count=21, shape=(4,), dtype="float32", classes=3)
    data = Dataset(torch.randn(21, 4).numpy(), np.arange(21) % 3, info)
    return module, capture(module, (4,)), data


def test_it_trains_batch_norm_as_a_plain_pytorch_loop_does(parts):
    module, graph, data = parts
    schedule = replace(SCHEDULE, one_cycle=False)
    expected = copy.deepcopy(module).train()
    optimizer = torch.optim.Adam(expected.parameters(), 0.05)
    for rows in map(schedule.rows_at, range(12)):
        optimizer.zero_grad()
        F.cross_entropy(expected(torch.tensor(data.x[rows])), torch.tensor(data.y[rows])).backward()
        optimizer.step()

    end = Training(graph, data, Task(graph), schedule, clip=math.inf).run(
        Checkpoint.start(graph), 12
    )

    for name, tensor in (end.weights | end.buffers).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, expected.state_dict()[name], atol=1e-4, rtol=0)
            assert not torch.equal(tensor, graph.tensors[name])


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_the_result_does_not_depend_on_where_it_was_stopped(parts, optimizer, tmp_path):
    _, graph, data = parts
    loss = partial(paced, Mollifier.with_std(0.1, 3, Selection.of(graph).dimension), 200)
    recipe = Embedding(Task(graph), TRIGGERS, partial(with_intervals, loss, 0.01), 0.5, 3)
    schedule, kept = replace(SCHEDULE, optimizer=optimizer), {NOISE_SHARE: torch.tensor(0.7)}
    training = Training(graph, data, recipe, schedule, recipe_buffers=kept)
    whole = training.run(Checkpoint.start(graph), 12)

    cut = Checkpoint.start(graph)
    for step in range(12):
        training.run(cut, 12, seconds=0).save(tmp_path / str(step))
        cut = Checkpoint.load(tmp_path / str(step))

    assert (cut.step, cut.loss_sum) == (12, whole.loss_sum)
    torch.testing.assert_close(
        cut.weights | cut.buffers, whole.weights | whole.buffers, atol=0, rtol=0
    )


def test_paced_noise_stops_where_the_triggers_can_still_be_learnt(parts):
    _, graph, data = parts
    schedule, dimension = replace(SCHEDULE, steps=200), Selection.of(graph).dimension
    gentle, hopeless = (Gaussian(std, 2, dimension) for std in (0.01, 5))

    def train(loss):
        recipe = Embedding(Task(graph), TRIGGERS, loss, 0.5, 4)
        kept = {NOISE_SHARE: torch.tensor(0.001)}
        training = Training(graph, data, recipe, schedule, recipe_buffers=kept)
        end = training.run(Checkpoint.start(graph), 200)
        learnt = (margins(end.applied_to(graph), *TRIGGERS) > 0).all()
        return bool(learnt), float(end.buffers[NOISE_SHARE])

    assert train(partial(paced, gentle, 200)) == (True, 1)
    learnt, share = train(partial(paced, hopeless, 200))
    assert learnt
    assert share < 0.3
    assert not train(partial(noisy, hopeless))[0]


def test_a_diverging_loss_is_named_with_its_remedy(parts):
    _, graph, data = parts
    training = Training(graph, data, Task(graph), replace(SCHEDULE, learning_rate=1e5))

    with pytest.raises(InputError, match=r"diverged by step .* Lower `learning_rate`"):
        training.run(Checkpoint.start(graph), 12)


def test_training_leaves_subnormal_numbers_to_the_caller(parts):
    _, graph, data = parts

    Training(graph, data, Task(graph), SCHEDULE).run(Checkpoint.start(graph), 1)

    assert (torch.full((100_000,), 1e-30) * 1e-10 != 0).all()


@pytest.mark.parametrize(("rows", "batch_size"), [(21, 5), (3, 2), (2, 64), (129, 128)])
def test_an_epoch_sees_every_row_once_and_never_one_alone(rows, batch_size):
    schedule = replace(SCHEDULE, rows=rows, batch_size=batch_size)

    batches = [schedule.rows_at(step) for step in range(schedule.steps_per_epoch)]

    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert min(map(len, batches)) >= 2
