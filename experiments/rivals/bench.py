"""What a rival is given: a trained model and its data, in this process."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import examples_for
from certmark_core.graph.graph import Graph
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.recipe import Recipe
from certmark_core.training.schedule import Schedule

# The share of the mark that a suspect shows, from 0 to 1.
Test = Callable[[Graph], float]


@dataclass(frozen=True)
class Bench:
    """`steps` is how long a rival may train. `independent` models were made without `graph`."""

    graph: Graph
    train: Dataset
    test: Dataset
    independent: list[Graph]
    steps: int
    device: torch.device

    def examples(self, data: Dataset, count: int) -> tuple[Tensor, Tensor]:
        rows = np.unique(np.arange(count) * len(data) // count)
        return examples_for(self.graph, data, rows, self.device)

    def trained(
        self, graph: Graph, recipe: Recipe, rate: float = 1e-3, **settings: object
    ) -> Graph:
        schedule = Schedule(len(self.train), self.steps, 64, rate, seed=0)
        training = Training(graph, self.train, recipe, schedule, **settings)
        return training.run(Checkpoint.start(graph), self.steps).applied_to(graph)

    @property
    def largest_layer(self) -> str:
        return max(self.graph.weights, key=lambda name: self.graph.weights[name].numel())

    def secret(self, *shape: int) -> Tensor:
        """Standard normal numbers, which are the same for the same shape."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(
            self.device
        )
