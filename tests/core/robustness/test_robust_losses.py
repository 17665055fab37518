"""On a linear model every bound and attack is exact, so each loss has a closed form."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence

from certmark_core.bounds.regions import Ball
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.robust_losses import (
    EnvelopeLoss,
    GaussianLoss,
    PgdLoss,
    RegionLoss,
    Threat,
    WorstCaseLoss,
)
from certmark_core.training.recipe import Step, Task
from support.model_files import Files, mlp, read
from support.small_networks import CLASSES, dense, examples, residual

EPSILON = 0.3
NORMS = [(math.inf, 1), (2, 2), (1, math.inf)]


class Batch(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


def linear_case(norm, span=0.0):
    """The task, a threat with no input range, and a batch that is partly misclassified."""
    graph = dense(0, widths=())
    x, y = examples(graph, 12)
    y[:3] = (y[:3] + 1) % CLASSES
    return Task(graph), Threat(Ball.within("none", norm, EPSILON), span), Batch(x, y)


def margins_and_slopes(graph, batch, dual):
    weight, scores = graph.weights["w0"], logits(graph, batch.x)
    slopes = (weight[batch.y][:, None] - weight).norm(dual, dim=2)
    return scores.gather(1, batch.y[:, None]) - scores, slopes


def loss_of(recipe, batch, done=1.0, tensors=None):
    tensors = tensors or recipe.task.graph.tensors
    return recipe(Step(*batch, tensors, done, torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("consistency", [0, 3])
def test_the_gaussian_loss_is_that_of_unclipped_noisy_copies(consistency):
    task, _, batch = linear_case(2)
    x, y = (each.repeat_interleave(2 if consistency else 1, 0) for each in batch)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    scores = logits(task.graph, x + 2 * noise)
    expected = F.cross_entropy(scores, y)
    if consistency:
        pair = [Categorical(logits=scores[at::2]) for at in (0, 1)]
        mean = Categorical((pair[0].probs + pair[1].probs) / 2)
        apart = sum(kl_divergence(mean, each) for each in pair) / 2
        expected += (consistency * apart + mean.entropy() / 2).mean()

    torch.testing.assert_close(loss_of(GaussianLoss(task, 2, consistency), batch), expected)


def test_the_radius_grows_from_a_sixteenth_and_then_stays():
    threat = Threat(Ball(math.inf, 0.32), span=0.5)

    radii = [threat.at(done).epsilon for done in (0, 0.25, 0.5, 1)]

    assert radii == pytest.approx([0.02, 0.17, 0.32, 0.32])
    assert Threat(threat.ball, span=0).at(0).epsilon == 0.32


@pytest.mark.parametrize(("norm", "dual"), NORMS)
@pytest.mark.parametrize("bounds", ["ibp", "crown_ibp", "fastlin"])
def test_the_worst_case_loss_lowers_each_margin_by_its_dual_norm(bounds, norm, dual):
    task, threat, batch = linear_case(norm, span=0.5)
    margin, slope = margins_and_slopes(task.graph, batch, dual)
    halfway = EPSILON * 17 / 32
    worst = F.cross_entropy((halfway * slope - margin)[:8], batch.y[:8])
    expected = 0.625 * F.cross_entropy(-margin, batch.y) + 0.375 * worst

    found = loss_of(WorstCaseLoss(task, threat, bounds, 8, clean_share=0.25), batch, done=0.25)

    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("norm", "dual"), NORMS)
@pytest.mark.parametrize("bounds", ["fastlin", "crown", "ibp_linear"])
def test_per_and_its_gradient_are_those_of_the_hinged_distances(bounds, norm, dual):
    task, threat, batch = linear_case(norm)
    weight = task.graph.weights["w0"].requires_grad_()
    margin, slope = margins_and_slopes(task.graph, batch, dual)
    rival = F.one_hot(batch.y, CLASSES) == 0
    nearest = (margin[rival] / slope[rival]).view(12, -1).sort(1).values[:8, :2]
    assert nearest.min() < 0 < EPSILON < nearest.max()
    penalty = (1 - nearest / EPSILON).relu().sum(1).mean()
    expected = F.cross_entropy(-margin, batch.y) + 0.7 * penalty

    found = loss_of(EnvelopeLoss(task, threat, bounds, 8, weight=0.7, planes=2), batch)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in (found, expected)))


def test_attacked_points_are_the_worst_corners_and_per_measures_from_them():
    task, threat, batch = linear_case(math.inf)
    # With two classes in play, the worst point lowers their one margin by ε‖a‖₁.
    task.graph.weights["w1"][2:] = -1e3
    batch = Batch(batch.x, batch.y % 2)
    margin, slope = (each[:, :2].sum(1) for each in margins_and_slopes(task.graph, batch, 1))
    half = margin - EPSILON * slope * (torch.arange(12) % 2 == 0)
    adversary = PgdLoss(task, threat, steps=5)

    alone = loss_of(adversary, batch)
    both = loss_of(EnvelopeLoss(task, threat, "fastlin", 12, 1.0, 1, adversary), batch)

    torch.testing.assert_close(alone, F.softplus(EPSILON * slope - margin).mean())
    torch.testing.assert_close(
        both, (F.softplus(-half) + (1 - half / slope / EPSILON).relu()).mean()
    )


@pytest.mark.parametrize("bounds", ["ibp", "crown_ibp", "fastlin"])
def test_the_worst_case_loss_is_at_least_the_attacked_one(bounds):
    graph = residual(1)
    task, threat = Task(graph, freeze_buffers=True), Threat(Ball(math.inf, 0.05), 0.0)
    batch = Batch(*examples(graph, 6))

    attacked = loss_of(PgdLoss(task, threat, steps=10), batch)

    assert task(Step(*batch, {}, 1.0, None)) < attacked
    assert attacked <= loss_of(WorstCaseLoss(task, threat, bounds, 6, 0.0), batch)


@pytest.mark.parametrize(("norm", "dual"), [(math.inf, 1), (2, 2)])
def test_mmr_is_the_papers_penalty_with_autograds_gradients(tmp_path, norm, dual):
    module = mlp(6, 10, 10, 4)
    graph = read(Files(tmp_path).safetensors(module.state_dict()), architecture="mlp").graph
    x, labels, gamma = (
        torch.rand(5, 6, generator=torch.Generator().manual_seed(0)),
        torch.arange(5) % 4,
        0.5,
    )
    layers = [layer for layer in module if isinstance(layer, torch.nn.Linear)]

    def values(row, label):
        first = layers[0](row)
        second = layers[1](first.relu())
        last = layers[2](second.relu())
        return torch.cat([first, second, (last[label] - last)[torch.arange(4) != label]])

    wanted = []
    for row, label in zip(x, labels, strict=True):
        slopes = torch.autograd.functional.jacobian(lambda at, label=label: values(at, label), row)
        distances = values(row, label) / slopes.norm(dual, dim=1)
        # A fifth of the 20 neurons, and two classes.
        near = distances[:20].abs().sort().values[:4], distances[20:].sort().values[:2]
        wanted.append(sum((1 - each / gamma).relu().mean() for each in near))

    loss = RegionLoss(Task(graph), Threat(Ball(norm, gamma), 0), "fastlin", 5, 1.0, 2)
    found = loss.penalties(0.0, graph.tensors, x, labels, x)
    torch.testing.assert_close(found, torch.stack(wanted), rtol=1e-3, atol=1e-4)
