"""Ways to remove a watermark.

Distillation, pruning and quantising need no triggers. The gradient attack knows them, and takes
projected steps on the weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.regions import length, steepest
from certmark_core.data.dataset import Dataset
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import ShrinkingBatches, logits
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.selection import Selection
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.parts import Tensors
from certmark_core.training.recipe import Step, Task, cross_entropy
from certmark_core.training.schedule import Schedule

_MOMENTUM = 0.8
_BATCH_SIZE = 128
# With a rate that averages half its peak, the steps add up to five times the ball's radius.
_PEAK_TRAVEL = 10.0
_INSIDE = 1 - 1e-9


def distillation(task: Task, temperature: float | None, step: Step) -> Tensor:
    """The student starts from the stolen weights, and learns the stolen model's answers.

    With a `temperature` those are probabilities, and without one its top classes.
    """
    student = task.logits(step)
    with torch.no_grad():
        teacher = step.parts.logits(task.graph, step.x, {})
    if temperature is None:
        return cross_entropy(student, teacher.argmax(1))
    targets = (teacher / temperature).softmax(1)
    # The square keeps the gradient's size from depending on the temperature.
    return temperature**2 * cross_entropy(student / temperature, targets)


def pruned(weights: Tensors, sparsity: float) -> dict[str, Tensor]:
    """With that share of all their elements set to 0, the smallest first."""
    chosen = Selection(dict(weights))
    flat = chosen.flatten()
    flat[flat.abs().argsort(stable=True)[: round(sparsity * len(flat))]] = 0
    return chosen.unflatten(flat)


def quantized(weights: Tensors, bits: float) -> dict[str, Tensor]:
    """Each tensor rounded to 2^bits − 1 evenly spaced levels, from −max|w| to max|w|."""

    def rounded(weight: Tensor) -> Tensor:
        spacing = weight.abs().max() / (2 ** (bits - 1) - 1)
        return (weight / spacing).round() * spacing if spacing > 0 else weight

    return {name: rounded(weight) for name, weight in weights.items()}


@dataclass(frozen=True)
class Compression:
    """Step k is `compress` at the k-th of `levels`, always applied to the original weights.

    Of the `chosen` weights it takes the matrices and kernels, if there are any, and so leaves
    biases and normalisation alone, as deployment tools do.
    """

    graph: Graph
    chosen: Tensors
    compress: Callable[[Tensors, float], dict[str, Tensor]]
    levels: Sequence[float]

    def run(self, start: Checkpoint, until: int, seconds: float) -> Checkpoint:
        matrices = {name: weight for name, weight in self.chosen.items() if weight.ndim > 1}
        changed = self.compress(matrices or self.chosen, self.levels[until - 1])
        return replace(start, weights={**self.graph.weights, **changed}, step=until)


@dataclass(frozen=True)
class Replacement:
    """One step, which gives the model that `change` makes of it."""

    graph: Graph
    change: Callable[[Graph], Graph]

    def run(self, start: Checkpoint, until: int, seconds: float) -> Checkpoint:
        return replace(Checkpoint.start(self.change(self.graph)), step=until)


def gradient_attack(
    trial: Trial,
    triggers: Dataset,
    *,
    target: int,
    radius: float,
    norm: float,
    iterations: int,
    seed: int,
) -> Training:
    """Send every trigger to `target`, with the selected weights strictly inside the ball."""
    rate = radius * min(1.0, _PEAK_TRAVEL / iterations)
    centres = list(trial.selection.tensors.values())
    return Training(
        trial.graph,
        triggers,
        partial(_aimed_at, trial.graph, target),
        Schedule(len(triggers), iterations, _BATCH_SIZE, rate, seed),
        trained=list(trial.selection.tensors),
        clip=math.inf,
        make_optimizer=partial(BallDescent, centres=centres, radius=radius, norm=norm),
        remedy="The model overflows inside this ball: lower `radius`.",
    )


def easiest_target(trial: Trial) -> int:
    """Among the classes with the fewest triggers, the one that the others already lean to most."""
    with torch.no_grad():
        batches = ShrinkingBatches(_BATCH_SIZE)
        scores = torch.cat(batches.map(len(trial.x), lambda at: logits(trial.graph, trial.x[at])))
    counts = trial.y.bincount(minlength=trial.graph.classes)
    return int(scores.mean(0).masked_fill(counts > counts.min(), -torch.inf).argmax())


def _aimed_at(graph: Graph, target: int, step: Step) -> Tensor:
    """One class for all: lowering each trigger's own margin pulls the weights every way at once."""
    found = step.parts.logits(graph, step.x, step.tensors)
    return F.cross_entropy(found, torch.full_like(step.y, target))


class BallDescent(torch.optim.Optimizer):
    """Steepest descent with momentum, whose every iterate is nearer than `radius` to `centres`."""

    def __init__(
        self, weights: list[Tensor], *, centres: list[Tensor], radius: float, norm: float
    ) -> None:
        super().__init__(weights, {"lr": 0.0})
        self._centre, self._radius, self._norm = _flat(centres), radius * _INSIDE, norm

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        weights = group["params"]
        slope = _flat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
        state = self.state[weights[0]]
        momentum = _MOMENTUM * state.get("momentum", 0.0) + steepest(slope, 2).float()
        state["momentum"] = momentum
        # Below l2 a step would move few weights at a time, so l2's direction stands in.
        uphill = steepest(momentum.double(), max(self._norm, 2))
        wanted = _flat(weights) - self._centre - group["lr"] * uphill
        change = into_ball(wanted, self._radius, self._norm)
        moved = (self._centre + change).float()
        # Rounding to float32 must not leave the ball, so it goes towards the centre.
        too_far = (moved.double() - self._centre).abs() > change.abs()
        moved = torch.where(too_far, moved.nextafter(self._centre.float()), moved)
        for weight, part in zip(weights, moved.split([w.numel() for w in weights]), strict=True):
            weight.copy_(part.view_as(weight))


def into_ball(change: Tensor, radius: float, norm: float) -> Tensor:
    """The nearest point of the ball in l1, l2 and l∞. Other norms only shrink `change` to fit."""
    if norm == math.inf:
        return change.clamp(-radius, radius)
    if norm == 1 and length(change, 1) > radius:
        # Every size falls by the same amount, and stops at 0.
        sizes = change.abs().sort(descending=True).values
        counts = torch.arange(1, len(sizes) + 1, device=sizes.device)
        cut = ((sizes.cumsum(0) - radius) / counts).max()
        change = change.sign() * (change.abs() - cut).clamp(min=0)
    return change * (radius / max(radius, float(length(change, norm))))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).double()
