"""Ways to remove a watermark without knowing its triggers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits
from certmark_core.training.checkpoint import Checkpoint
from certmark_core.training.recipe import Batch, Task, Tensors, cross_entropy


@dataclass(frozen=True)
class Distillation:
    """The student starts from the stolen weights, and learns the stolen model's answers.

    With a `temperature` those are probabilities, and without one its top classes.
    """

    task: Task
    temperature: float | None

    def loss(
        self, batch: Batch, tensors: Tensors, done: float, generator: torch.Generator
    ) -> Tensor:
        student = self.task.logits(batch.x, tensors)
        with torch.no_grad():
            teacher = logits(self.task.graph, batch.x)
        if self.temperature is None:
            return cross_entropy(student, teacher.argmax(1))
        targets = (teacher / self.temperature).softmax(1)
        # The square keeps the gradient's size from depending on the temperature.
        return self.temperature**2 * cross_entropy(student / self.temperature, targets)


def pruned(weights: Tensors, sparsity: float) -> dict[str, Tensor]:
    """With that share of all their elements set to 0, the smallest first."""
    flat = torch.cat([weight.reshape(-1) for weight in weights.values()])
    flat[flat.abs().argsort(stable=True)[: round(sparsity * len(flat))]] = 0
    parts = flat.split([weight.numel() for weight in weights.values()])
    return {name: part.view_as(weights[name]) for name, part in zip(weights, parts, strict=True)}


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
