"""The losses that put a watermark into a model.

Each step's loss is the task's on a batch, plus a weight times a loss on the triggers. Triggers
pass through BatchNorm in evaluation mode, as they do when they are certified.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.intervals import margin_bounds
from certmark_core.bounds.regions import Box
from certmark_core.graph.graph import Graph
from certmark_core.noise.law import Noise
from certmark_core.smoothing import sampler
from certmark_core.smoothing.selection import Selection
from certmark_core.training.parts import Tensors
from certmark_core.training.recipe import Step, Task, fastest_layout
from certmark_core.training.schedule import ramp

NOISE_SHARE, LEAST_NOISE_SHARE = "%noise_share", 0.001

# `paced` holds the triggers' misses at this share of a guessing model's. With no miss at all, it
# reaches the whole noise in `_FASTEST_RISE` of the steps.
_MISSES_BESIDE_CHANCE = 0.4
_FASTEST_RISE, _LAST_RISE = 0.15, 0.8

# Noise is drawn in float64, and this many values of that are held at a time.
_PIECE = 1 << 18

_INTERVAL_WEIGHT = 0.1
# Triggers end up proved at about the radius that they were trained for, some a little short of it.
_INTERVAL_OVERSHOOT = 1.05


@dataclass(frozen=True)
class TriggerStep(Step):
    """A step whose `x` and `y` are triggers."""

    graph: Graph

    def scores(self, changes: Tensors) -> Tensor:
        """The triggers' logits, with `changes` added to the weights."""
        moved = {name: self.tensors[name] + change for name, change in changes.items()}
        return self.parts.logits(self.graph, self.x, {**self.tensors, **moved})

    def loss(self, changes: Tensors) -> Tensor:
        return F.cross_entropy(self.scores(changes), self.y)

    def draw(self, noise: Noise, share: float) -> Tensors:
        """One draw of `noise`, times `share`."""
        key = int(torch.randint(2**62, (), generator=self.generator))
        draw = sampler.Draw(noise, sampler.generator(key, "embedding", 0))
        change, piece = torch.empty(noise.dimension), np.empty(min(noise.dimension, _PIECE))
        for part in change.split(_PIECE):
            draw.fill(values := piece[: len(part)])
            part.copy_(torch.from_numpy(values).mul_(share))
        return Selection.of(self.graph).unflatten(change.to(self.x.device))


TriggerLoss = Callable[[TriggerStep], Tensor]


def plain(step: TriggerStep) -> Tensor:
    """At the weights as they are (Zhang et al.)."""
    return step.loss({})


def noisy(noise: Noise, step: TriggerStep) -> Tensor:
    """At one draw of `noise`, which grows over the first half (Bansal et al., Ren et al.)."""
    return step.loss(step.draw(noise, ramp(step.done, 0.0, 0.5)))


def paced(noise: Noise, steps: int, step: TriggerStep) -> Tensor:
    """At one draw of as large a share of `noise` as the triggers can stand so far.

    Under noise that washes the triggers out, their gradient is noise too, and they are never
    learnt. So the share, kept in `tensors[NOISE_SHARE]`, rises while most triggers hit and falls
    while they do not. Late in the `steps` it may only fall, so that the training can settle.
    """
    share = step.tensors[NOISE_SHARE]
    scores = step.scores(step.draw(noise, float(share)))
    misses = float((scores.argmax(1) != step.y).float().mean())
    allowed = _MISSES_BESIDE_CHANCE * (1 - 1 / step.graph.classes)
    rise = min(1 - misses / allowed, float(step.done < _LAST_RISE))
    share.add_(rise / (_FASTEST_RISE * steps)).clamp_(LEAST_NOISE_SHARE, 1)
    return F.cross_entropy(scores, step.y)


def adversarial(radius: float, step: TriggerStep) -> Tensor:
    """After one step of ascent, whose l2 length grows to `radius` (Gan et al.)."""
    scores = step.scores({})
    # The log-odds of a miss. Its gradient has the cross-entropy's direction for each trigger,
    # and does not round to 0 once the triggers are well learnt.
    label = step.y[:, None]
    odds = scores.scatter(1, label, -torch.inf).logsumexp(1) - scores.gather(1, label)[:, 0]
    weights = {name: step.tensors[name] for name in step.graph.weights}
    slopes = torch.autograd.grad(odds.logsumexp(0), [*weights.values()], materialize_grads=True)
    length = torch.nn.utils.get_total_norm(slopes).clamp(min=1e-12)
    scale = radius * ramp(step.done, 0.0, 0.5) / length
    changes = {name: scale * slope for name, slope in zip(weights, slopes, strict=True)}
    return step.loss(changes)


def with_intervals(inner: TriggerLoss, radius: float, step: TriggerStep) -> Tensor:
    """`inner`, plus the loss of the worst margins while every weight moves by up to `radius`.

    The radius grows slowly and late: intervals alone, or too soon, leave nothing to learn from.
    """
    loss = inner(step)
    grown = _INTERVAL_OVERSHOOT * radius * ramp(step.done, 0.2, 0.75) ** 2
    if grown == 0:
        return loss

    def bound(tensors: Tensors, x: Tensor, y: Tensor) -> Tensor:
        boxes = {name: Box.around(tensors[name], grown) for name in step.graph.weights}
        return margin_bounds(step.graph, x, y, {**tensors, **boxes})

    bounds = step.parts.map(bound, step.tensors, step.x, step.y)
    return loss + _INTERVAL_WEIGHT * F.cross_entropy(-bounds, step.y)


@dataclass(frozen=True)
class Embedding:
    """The whole loss. Each step takes `per_step` of the triggers at random, or all if fewer."""

    task: Task
    triggers: tuple[Tensor, Tensor]
    trigger_loss: TriggerLoss
    weight: float
    per_step: int

    def __call__(self, step: Step) -> Tensor:
        task, (x, y) = self.task(step), self.triggers
        rows = torch.randperm(len(y), generator=step.generator)[: self.per_step]
        chosen = replace(step, x=fastest_layout(x[rows]), y=y[rows])
        mark = self.trigger_loss(TriggerStep(**vars(chosen), graph=self.task.graph))
        return task + self.weight * mark
