"""The GPU's path, which is plain PyTorch and so runs on a CPU too."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from torch._subclasses.fake_tensor import FakeTensorMode

from certmark_core.graph.graph import INPUT
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.smoothing import batches
from certmark_core.smoothing.batches import Batches
from certmark_core.smoothing.counting import Trial, in_batches
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from support.devices import on_each_device
from support.small_networks import NETWORKS, Builder, dense, examples


def trial_of(graph, device="cpu", count=8):
    x, y = examples(graph, count)
    graph = graph.to(device)
    names = [name for name, tensor in graph.weights.items() if tensor.is_floating_point()]
    return Trial(graph, Selection.of(graph, names), x.to(device), y.to(device))


def batches_of(trial, free=1 << 30):
    return Batches(trial.graph, trial.selection, trial.x, trial.y, free)


def margins(rows):
    return np.array([found for found, _ in rows])


@on_each_device
@pytest.mark.parametrize("name", NETWORKS)
def test_draws_taken_together_give_the_margins_of_each_one_alone(name, device):
    trial = trial_of(NETWORKS[name](0), device)
    draws = Draws(Gaussian(0.05, 2, trial.selection.dimension), 1, "test", range(3, 13))
    runner = batches_of(trial)
    noisy = runner.noisy(draws, draws.indices)
    alone = np.array([trial.margins_at(trial.selection.unflatten(row)) for row in noisy])
    rows = runner.map(draws, lambda index, weights: (index, weights["w0"]))
    np.testing.assert_allclose(margins(rows), alone, atol=1e-4)  # Float32 sums in another order.
    assert [index for _, (index, _) in rows] == list(draws.indices)
    assert torch.equal(rows[4][1][1], trial.selection.unflatten(noisy[4])["w0"])


@on_each_device
@pytest.mark.parametrize("perturbed", ["w[0-2]", "w[4-8]", "w*"])
def test_batch_norm_takes_inputs_whose_channels_lie_last(perturbed, device):
    b = Builder(0, (6, 6, 3))
    x = b.batch_norm(b.op("permute", INPUT, dims=[0, 3, 1, 2]))
    whole = trial_of(b.head(b.batch_norm(b.op("relu", b.conv(x, 4, 3)))), device)
    trial = Trial(whole.graph, Selection.of(whole.graph, [perturbed]), whole.x, whole.y)
    draws = Draws(Gaussian(0.05, 2, trial.selection.dimension), 1, "test", range(5))
    runner = batches_of(trial)
    noisy = runner.noisy(draws, draws.indices)
    alone = np.array([trial.margins_at(trial.selection.unflatten(row)) for row in noisy])
    np.testing.assert_allclose(margins(runner.map(draws, None)), alone, atol=1e-4)


def test_batch_norm_avoids_the_cuda_kernel_that_fails_under_vmap():
    """Fake tensors have a device and strides but no values, so this needs no GPU."""
    rule = partial(batches._RULES["batch_norm"], eps=1e-5, momentum=0.1)
    with FakeTensorMode():
        x = torch.empty(4, 8, 6, 6, 3, device="cuda").permute(0, 1, 4, 2, 3)
        noisy, fixed = torch.empty(4, 3, device="cuda"), torch.empty(3, device="cuda")
        found = torch.vmap(rule, (0, 0, 0, None, None))(x, noisy, noisy, fixed, fixed)
    assert found.shape == x.shape


@on_each_device
def test_hits_do_not_depend_on_the_batches_even_at_a_tie(device):
    graph = dense(0, inputs=64, widths=(96,))
    # Two classes lead, and differ by less than float32 rounding.
    graph.weights["w2"][1], graph.weights["w3"][:2] = graph.weights["w2"][0], 5.0
    trial = trial_of(graph, device)
    draws = Draws(Gaussian(1e-8, 2, trial.selection.dimension), 1, "test", range(60))
    runners = [in_batches(trial, free) for free in (1, 1 << 20, 1 << 30)]
    assert 1 == runners[0].width < runners[1].width < 60 < runners[2].width
    one, some, whole = (margins(runner.run(draws)) > 0 for runner in runners)
    assert np.array_equal(one, some)
    assert np.array_equal(one, whole)
    assert 0 < one.mean() < 1


def test_the_batch_halves_when_memory_runs_out_and_no_draw_is_lost(monkeypatch):
    trial = trial_of(dense(0))
    draws = Draws(Gaussian(0.3, 2, trial.selection.dimension), 1, "test", range(40))
    wanted, room, margin_of = margins(batches_of(trial).map(draws, None)), 7, batches.margin_of

    def short_of_memory(scores, labels, head):
        if len(scores) > room * len(trial.y):
            raise torch.OutOfMemoryError
        return margin_of(scores, labels, head)

    monkeypatch.setattr(batches, "margin_of", short_of_memory)
    runner = batches_of(trial)
    assert np.array_equal(margins(runner.map(draws, None)) > 0, wanted > 0)
    assert runner.count == 5
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        runner.map(draws, None)


@on_each_device
@pytest.mark.parametrize("norm", [1, 2, 3, math.inf])
def test_hits_have_the_law_that_lanes_give(norm, device):
    here, there = trial_of(dense(0), count=3), trial_of(dense(0), device, count=3)
    draws = Draws(Mollifier.with_std(0.2, norm, here.selection.dimension), 1, "test", range(1500))
    hit = margins(in_batches(there, 1 << 30).run(draws)) > 0
    table = [np.bincount(hit.sum(1)), here.count(draws).histogram]
    assert stats.chi2_contingency(table).pvalue > 1e-4
