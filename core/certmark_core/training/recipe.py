"""What the training loop minimises."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.training.parts import Parts, Tensors

# Chance is ln(classes), about 7 for a thousand classes. Nothing that is learning comes near this.
_HOPELESS_LOSS = 1e4


@dataclass(frozen=True)
class Step:
    """One step's raw inputs `x` (N, *input_shape) and labels `y` (N,), on the training's device.

    `tensors` holds the weights and the buffers, which a pass with `training=True` updates in place:
    make that pass before any other. `done` is the share of the steps already taken. `generator`
    is on the CPU, belongs to this step, and must be the only source of chance. Every pass through
    the model goes through `parts`, so that it can be split when memory is short.
    """

    x: Tensor
    y: Tensor
    tensors: Tensors
    done: float
    generator: torch.Generator
    parts: Parts = field(default_factory=Parts, kw_only=True)


# A step's loss, differentiable in the weights among its `tensors`. A recipe holds its graph on the
# training's device, and keeps state only in those tensors.
Recipe = Callable[[Step], Tensor]


@dataclass(frozen=True)
class Task:
    """Plain training: the cross-entropy of the batch."""

    graph: Graph
    freeze_buffers: bool = False

    def logits(self, step: Step) -> Tensor:
        return step.parts.logits(self.graph, step.x, step.tensors, training=not self.freeze_buffers)

    def __call__(self, step: Step) -> Tensor:
        return cross_entropy(self.logits(step), step.y)


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    """A hopeless loss counts as infinite, since clipped steps can diverge without overflowing."""
    loss = F.cross_entropy(scores, targets)
    return torch.where(loss < _HOPELESS_LOSS, loss, torch.inf)


def fastest_layout(x: Tensor) -> Tensor:
    """The same values. Colour images go channels-last, where convolutions train a third faster."""
    colour = x.ndim == 4 and x.shape[1] == 3
    return x.contiguous(memory_format=torch.channels_last) if colour else x
