"""The losses that make a model robust to changed inputs.

Attacks and bounds see BatchNorm in evaluation mode, as a certificate does. Each step makes one
pass in training mode, before its bounds, which keeps the running statistics current.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.intervals import margin_bounds
from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import (
    MARGIN,
    Planes,
    margin_columns,
    margin_planes,
    planes_of,
)
from certmark_core.bounds.regions import Ball, Box, Region, dual_exponent, length
from certmark_core.graph.graph import Graph
from certmark_core.robustness.input_attacks import pgd
from certmark_core.robustness.plane_distance import signed_distance
from certmark_core.training.parts import Tensors
from certmark_core.training.recipe import Step, Task, cross_entropy, fastest_layout
from certmark_core.training.schedule import ramp

# The envelope penalty divides by the radius, so the ramp starts above 0, where Liu et al. do.
_FIRST_SHARE = 1 / 16
_ENTROPY_WEIGHT = 0.5
# The share of the neurons that MMR counts as near, at the first step and at the last.
_FIRST_NEURONS, _LAST_NEURONS = 0.2, 0.05
# Added to a gradient's norm, so that a value which the input does not move has a distance too.
_LEVEL = 1e-6


@dataclass(frozen=True)
class Threat:
    """A ball whose radius grows linearly to its own over the share `span` of the training."""

    ball: Ball
    span: float

    def grown(self, done: float) -> float:
        return ramp(done, 0.0, self.span) if self.span else 1.0

    def at(self, done: float) -> Ball:
        share = 1 - (1 - _FIRST_SHARE) * (1 - self.grown(done))
        return replace(self.ball, epsilon=self.ball.epsilon * share)


@dataclass(frozen=True)
class PgdLoss:
    """The task's loss at the points that PGD finds (Madry et al.)."""

    task: Task
    threat: Threat
    steps: int

    def attacked(self, step: Step) -> Tensor:
        graph, ball = self.task.graph, self.threat.at(step.done)

        def attack(_: Tensors, x: Tensor, y: Tensor, uniform: Tensor) -> Tensor:
            return pgd(graph, x, y, ball, steps=self.steps, uniform=uniform, tensors=step.tensors)

        uniform = torch.rand(len(step.x), step.x[0].numel(), generator=step.generator)
        return step.parts.map(attack, {}, step.x.contiguous(), step.y, uniform)

    def __call__(self, step: Step) -> Tensor:
        return self.task(replace(step, x=self.attacked(step)))


def with_noise(x: Tensor, std: float, generator: torch.Generator) -> Tensor:
    """Not clipped to the input range, since smoothing does not clip either."""
    return x + std * torch.randn(x.shape, generator=generator).to(x)


@dataclass(frozen=True)
class GaussianLoss:
    """The task's loss on inputs with Gaussian noise of deviation `std` (Cohen et al.).

    With a `consistency` (λ), each input gets two noisy copies. The loss adds λ times the divergence
    of their mean answer from each one's, and half the mean's entropy, which keeps the two from
    agreeing on a guess (Jeong and Shin). A radius needs nearly all copies to agree.
    """

    task: Task
    std: float
    consistency: float

    def __call__(self, step: Step) -> Tensor:
        copies = 2 if self.consistency else 1
        x, y = (each.repeat_interleave(copies, 0) for each in (step.x, step.y))
        noisy = fastest_layout(with_noise(x, self.std, step.generator))
        scores = self.task.logits(replace(step, x=noisy, y=y))
        if not self.consistency:
            return cross_entropy(scores, y)
        log_each = scores.log_softmax(1).unflatten(0, (-1, copies))
        log_mean: Tensor = log_each.logsumexp(1) - math.log(copies)
        excess: Tensor = (
            self.consistency * (log_mean - log_each.mean(1)) - _ENTROPY_WEIGHT * log_mean
        )
        return cross_entropy(scores, y) + (log_mean.exp() * excess).sum(1).mean()


def _worst_logits(
    graph: Graph, ball: Ball, bounds: str, tensors: Tensors, x: Tensor, labels: Tensor
) -> Tensor:
    """Logits (N, K) whose cross-entropy is at least that of any point in the ball."""
    if bounds == "ibp" and ball.norm == math.inf:
        # The set is a box, so plain intervals give the same bound without building planes.
        down, up = (side.view(x.shape) for side in ball.reach(x))
        return -margin_bounds(graph, Box.between(x - down, x + up), labels, tensors)
    floor = margin_planes(Network(graph, tensors), Region(x, ball), labels, bounds).lowest()
    rivals = margin_columns(labels, graph.classes)[..., 1]
    return floor.new_zeros(len(x), graph.classes).scatter(1, rivals, -floor)


@dataclass(frozen=True)
class WorstCaseLoss:
    """The cross-entropy of the worst logits that `bounds` allow, on the first `subsample` inputs.

    That is Wong and Kolter's loss for `fastlin`, and that of Gowal et al. for `ibp`. The clean
    loss's share (κ) falls from 1 to `clean_share` as the radius grows. `crown_ibp` hands over to
    `ibp` at the same pace (Zhang et al.).
    """

    task: Task
    threat: Threat
    bounds: str
    subsample: int
    clean_share: float

    def __call__(self, step: Step) -> Tensor:
        clean = self.task(step)
        grown, ball = self.threat.grown(step.done), self.threat.at(step.done)
        x, labels = step.x[: self.subsample].contiguous(), step.y[: self.subsample]
        mix = {self.bounds: 1.0}
        if self.bounds == "crown_ibp":
            mix = {"crown_ibp": 1 - grown, "ibp": grown}
        bound = partial(_worst_logits, self.task.graph, ball)
        worst = [
            share * step.parts.map(partial(bound, bounds), step.tensors, x, labels)
            for bounds, share in mix.items()
            if share
        ]
        robust = F.cross_entropy(torch.stack(worst).sum(0), labels)
        return clean.lerp(robust, grown * (1 - self.clean_share))


def _shortfalls(planes: Planes) -> Tensor:
    """max(0, 1 − d/ε) as (N, K − 1), for the signed distance d from each input to each plane."""
    with torch.no_grad():
        # A plane that is positive throughout the ball is farther than ε. NaN must not pass as one.
        place = (~(planes.lowest() > 0)).nonzero(as_tuple=True)
    result = torch.zeros_like(planes.value)
    if not len(place[0]):
        return result
    near = planes.picked(*place)
    share = signed_distance(near)[:, 0] / near.region.ball.radii(near.region.x)
    return result.index_put(place, (1 - share).relu())


@dataclass(frozen=True)
class EnvelopeLoss:
    """The task's loss, plus `weight` (γ) times a penalty on the first `subsample` inputs.

    The penalty (PER, Liu et al.) sums `_shortfalls` over an input's `planes` (T) nearest planes.
    With an `adversary`, every second input moves to its PGD point for both terms, while its planes
    stay centred on the clean input.
    """

    task: Task
    threat: Threat
    bounds: str
    subsample: int
    weight: float
    planes: int
    adversary: PgdLoss | None = None

    def __call__(self, step: Step) -> Tensor:
        points = step.x
        if self.adversary is not None:
            half, points = replace(step, x=step.x[::2], y=step.y[::2]), points.clone()
            points[::2] = self.adversary.attacked(half)
        task = self.task(replace(step, x=points))
        rows = (each[: self.subsample].contiguous() for each in (step.x, step.y, points))
        found = step.parts.map(partial(self.penalties, step.done), step.tensors, *rows)
        return task + self.weight * found.mean()

    def penalties(
        self, done: float, tensors: Tensors, x: Tensor, labels: Tensor, points: Tensor
    ) -> Tensor:
        """One for each input, as (N,)."""
        network, region = Network(self.task.graph, tensors), Region(x, self.threat.at(done))
        found = _shortfalls(margin_planes(network, region, labels, self.bounds).seen_from(points))
        return found.topk(self.planes, dim=1).values.sum(1)


class RegionLoss(EnvelopeLoss):
    """The same, with MMR (Croce et al.), which widens the regions where a ReLU network is linear.

    Near a point, each neuron and each margin is linear, and reaches 0 at its value over the dual
    norm of its gradient. The penalty is the mean of max(0, 1 − distance/γ) over the nearest
    neurons, plus that over the `planes` nearest classes. γ is the threat's radius.
    """

    def penalties(
        self, done: float, tensors: Tensors, x: Tensor, labels: Tensor, points: Tensor
    ) -> Tensor:
        network, ball = Network(self.task.graph, tensors), self.threat.at(done)
        # Around a ball of no size, the planes are the network's own linear pieces.
        point = Region(points, Ball.within("none", ball.norm, 0.0))
        forward = ForwardPass(network, point, self.bounds)
        operands = {str(node.inputs[0]) for node in network.activations if node.op == "relu"}
        neurons = torch.cat(
            [
                (forward.centres[name].abs() / (forward.steepness(name) + _LEVEL)).flatten(1)
                for name in sorted(operands)
            ],
            dim=1,
        )
        rivals = planes_of(forward, MARGIN, 0.0, margin_columns(labels, network.classes))
        classes = rivals.value / (length(rivals.slope, dual_exponent(ball.norm)) + _LEVEL)
        share = _FIRST_NEURONS + done * (_LAST_NEURONS - _FIRST_NEURONS)

        def nearest(distances: Tensor, count: int) -> Tensor:
            near = distances.topk(count, dim=1, largest=False).values
            return (1 - near / ball.epsilon).relu().mean(1)

        return nearest(neurons, math.ceil(share * neurons.shape[1])) + nearest(classes, self.planes)
