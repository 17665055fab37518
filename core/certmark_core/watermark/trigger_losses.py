"""The losses that put a watermark into a model.

Each step's loss is the task's on a batch, plus a weight times a loss on the triggers. Triggers
pass through BatchNorm in evaluation mode, as they do when they are certified.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.intervals import margin_bounds
from certmark_core.bounds.regions import Box
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits
from certmark_core.noise.law import Noise
from certmark_core.smoothing import sampler
from certmark_core.smoothing.selection import Selection
from certmark_core.training.recipe import Batch, Task, Tensors, fastest_layout
from certmark_core.training.schedule import ramp

NOISE_SHARE, LEAST_NOISE_SHARE = "%noise_share", 0.001

# `Paced` holds the triggers' misses at this share of a guessing model's. With no miss at all, it
# reaches the whole noise in `_FASTEST_RISE` of the steps.
_MISSES_BESIDE_CHANCE = 0.4
_FASTEST_RISE, _LAST_RISE = 0.15, 0.8

_INTERVAL_WEIGHT = 0.1
# Triggers end up proved at about the radius that they were trained for, some a little short of it.
_INTERVAL_OVERSHOOT = 1.05


@dataclass(frozen=True)
class TriggerStep:
    """One step's triggers, with the arguments of `Recipe.loss`."""

    graph: Graph
    triggers: Batch
    tensors: Tensors
    done: float
    generator: torch.Generator

    def scores(self, changes: Tensors) -> Tensor:
        """The triggers' logits, with `changes` added to the weights."""
        moved = {name: self.tensors[name] + change for name, change in changes.items()}
        return logits(self.graph, self.triggers.x, {**self.tensors, **moved})

    def loss(self, changes: Tensors) -> Tensor:
        return F.cross_entropy(self.scores(changes), self.triggers.y)

    def draw(self, noise: Noise, share: float) -> Tensors:
        """One draw of `noise`, times `share`."""
        key = int(torch.randint(2**62, (), generator=self.generator))
        draw = np.empty(noise.dimension)
        sampler.fill(noise, sampler.generator(key, "embedding", 0), draw)
        draw *= share
        change = torch.from_numpy(draw).to(self.triggers.x.device, torch.float32)
        return Selection.of(self.graph).unflatten(change)


TriggerLoss = Callable[[TriggerStep], Tensor]


def plain(step: TriggerStep) -> Tensor:
    """At the weights as they are (Zhang et al.)."""
    return step.loss({})


@dataclass(frozen=True)
class Noisy:
    """At one draw of `noise`, which grows over the first half (Bansal et al., Ren et al.)."""

    noise: Noise

    def __call__(self, step: TriggerStep) -> Tensor:
        return step.loss(step.draw(self.noise, ramp(step.done, 0.0, 0.5)))


@dataclass(frozen=True)
class Paced:
    """At one draw of as large a share of `noise` as the triggers can stand so far.

    Under noise that washes the triggers out, their gradient is noise too, and they are never
    learnt. So the share, kept in `tensors[NOISE_SHARE]`, rises while most triggers hit and falls
    while they do not. Late in the `steps` it may only fall, so that the training can settle.
    """

    noise: Noise
    steps: int

    def __call__(self, step: TriggerStep) -> Tensor:
        share = step.tensors[NOISE_SHARE]
        scores = step.scores(step.draw(self.noise, float(share)))
        misses = float((scores.argmax(1) != step.triggers.y).float().mean())
        allowed = _MISSES_BESIDE_CHANCE * (1 - 1 / step.graph.classes)
        rise = min(1 - misses / allowed, float(step.done < _LAST_RISE))
        share.add_(rise / (_FASTEST_RISE * self.steps)).clamp_(LEAST_NOISE_SHARE, 1)
        return F.cross_entropy(scores, step.triggers.y)


@dataclass(frozen=True)
class Adversarial:
    """After one step of ascent, whose l2 length grows to `radius` (Gan et al.)."""

    radius: float

    def __call__(self, step: TriggerStep) -> Tensor:
        scores = step.scores({})
        # The log-odds of a miss. Its gradient has the cross-entropy's direction for each trigger,
        # and does not round to 0 once the triggers are well learnt.
        label = step.triggers.y[:, None]
        odds = scores.scatter(1, label, -torch.inf).logsumexp(1) - scores.gather(1, label)[:, 0]
        weights = {name: step.tensors[name] for name in step.graph.weights}
        slopes = torch.autograd.grad(odds.logsumexp(0), [*weights.values()], materialize_grads=True)
        length = torch.nn.utils.get_total_norm(slopes).clamp(min=1e-12)
        scale = self.radius * ramp(step.done, 0.0, 0.5) / length
        changes = {name: scale * slope for name, slope in zip(weights, slopes, strict=True)}
        return step.loss(changes)


@dataclass(frozen=True)
class WithIntervals:
    """`noisy`, plus the loss of the worst margins while every weight moves by up to `radius`.

    The radius grows slowly and late: intervals alone, or too soon, leave nothing to learn from.
    """

    noisy: TriggerLoss
    radius: float

    def __call__(self, step: TriggerStep) -> Tensor:
        loss = self.noisy(step)
        radius = _INTERVAL_OVERSHOOT * self.radius * ramp(step.done, 0.2, 0.75) ** 2
        if radius == 0:
            return loss
        boxes = {name: Box.around(step.tensors[name], radius) for name in step.graph.weights}
        x, y = step.triggers.x, step.triggers.y
        bounds = margin_bounds(step.graph, x, y, {**step.tensors, **boxes})
        return loss + _INTERVAL_WEIGHT * F.cross_entropy(-bounds, y)


@dataclass(frozen=True)
class Embedding:
    """The whole loss. Each step takes `per_step` of the triggers at random, or all if fewer."""

    task: Task
    triggers: Batch
    trigger_loss: TriggerLoss
    weight: float
    per_step: int

    def loss(
        self, batch: Batch, tensors: Tensors, done: float, generator: torch.Generator
    ) -> Tensor:
        task = self.task.loss(batch, tensors, done, generator)
        rows = torch.randperm(len(self.triggers.y), generator=generator)[: self.per_step]
        chosen = Batch(fastest_layout(self.triggers.x[rows]), self.triggers.y[rows])
        mark = self.trigger_loss(TriggerStep(self.task.graph, chosen, tensors, done, generator))
        return task + self.weight * mark
