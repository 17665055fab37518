"""What the training loop minimises."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits

Tensors = Mapping[str, Tensor]

# Chance is ln(classes), about 7 for a thousand classes. Nothing that is learning comes near this.
_HOPELESS_LOSS = 1e4


@dataclass(frozen=True)
class Batch:
    """Raw inputs (N, *input_shape) and their labels (N,), on the training's device."""

    x: Tensor
    y: Tensor


class Recipe(Protocol):
    """A recipe holds its graph on the training's device, and keeps state only in `tensors`."""

    def loss(
        self, batch: Batch, tensors: Tensors, done: float, generator: torch.Generator
    ) -> Tensor:
        """One step's loss, differentiable in the weights among `tensors`.

        `tensors` also holds the buffers, which a pass with `training=True` updates in place: make
        that pass before any other. `done` is the share of the steps already taken. `generator`
        is on the CPU, belongs to this step, and must be the only source of chance.
        """


@dataclass(frozen=True)
class Task:
    """Plain training: the cross-entropy of the batch."""

    graph: Graph
    freeze_buffers: bool = False

    def logits(self, x: Tensor, tensors: Tensors) -> Tensor:
        return logits(self.graph, x, tensors, training=not self.freeze_buffers)

    def loss(
        self, batch: Batch, tensors: Tensors, done: float, generator: torch.Generator
    ) -> Tensor:
        return cross_entropy(self.logits(batch.x, tensors), batch.y)


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    """A hopeless loss counts as infinite, since clipped steps can diverge without overflowing."""
    loss = F.cross_entropy(scores, targets)
    return torch.where(loss < _HOPELESS_LOSS, loss, torch.inf)


def fastest_layout(x: Tensor) -> Tensor:
    """The same values. Colour images go channels-last, where convolutions train a third faster."""
    colour = x.ndim == 4 and x.shape[1] == 3
    return x.contiguous(memory_format=torch.channels_last) if colour else x
