"""Follow a robust training on fixed inputs at the full radius.

While the radius grows, the steps' own losses may rise however well the model learns. These
figures keep one meaning from the first step to the last.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import examples
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margins
from certmark_core.graph.interpreter import ShrinkingBatches
from certmark_core.robustness.certify import Prover
from certmark_core.robustness.input_attacks import pgd
from certmark_core.robustness.robust_losses import with_noise
from certmark_core.robustness.robust_recipes import make_recipe
from certmark_core.schemas.train_robust import RobustRecipeUsed
from certmark_core.training.parts import Parts
from certmark_core.training.recipe import Step, Task

_MOST_ROWS = 500
_MOST_VALUES = 1 << 19
_MOST_WORK = 2 * 10**10
_ATTACK_STEPS = 10
_ATTACK_BATCH = 100


def _share(holds: Tensor) -> float:
    return float(holds.double().mean())


@dataclass(frozen=True)
class Probe:
    """`size` rows of `data`, evenly spread, since data sets are often sorted by class."""

    data: Dataset
    size: int
    used: RobustRecipeUsed
    ball: Ball
    device: torch.device

    @torch.no_grad()
    def measure(self, graph: Graph) -> dict[str, float | None]:
        """`graph` is on the device. The attacks start from the same points every time."""
        rows = np.arange(self.size) * len(self.data) // self.size
        x, y = examples(self.data, rows, graph.input_shape, self.device)
        parts = Parts()
        loss = parts.until_it_fits(lambda: self._loss_sum(graph, x, y, parts))
        figures = {
            "probe_loss": loss / self.size if math.isfinite(loss) else None,
            "attacked_accuracy": None,
            "certified_accuracy": None,
        }
        if self.used.noise_std is not None:
            # An attack on the model without noise would say nothing of the smoothed one.
            noisy = with_noise(x, self.used.noise_std, torch.Generator().manual_seed(0))
            return figures | {"noisy_accuracy": _share(margins(graph, noisy, y) > 0)}
        points = ShrinkingBatches(_ATTACK_BATCH).map(
            len(x), lambda at: pgd(graph, x[at], y[at], self.ball, steps=_ATTACK_STEPS)
        )
        survives = (margins(graph, x, y) > 0) & (margins(graph, torch.cat(points), y) > 0)
        figures["attacked_accuracy"] = _share(survives)
        if self.used.bounds is not None:
            prover = Prover(Network(graph), x, y, self.ball, rounding=0.0)
            methods = (
                ["ibp", "crown_ibp"] if self.used.bounds == "crown_ibp" else [self.used.bounds]
            )
            figures["certified_accuracy"] = _share(prover.at_epsilon(methods).certified)
        return figures

    def _loss_sum(self, graph: Graph, x: Tensor, y: Tensor, parts: Parts) -> float:
        recipe = make_recipe(self.used, Task(graph, freeze_buffers=True), self.ball)
        generator = torch.Generator().manual_seed(0)
        # No batch is larger than the subsample, so every input is bounded.
        size = self.used.subsample or _ATTACK_BATCH
        steps = (
            Step(rows, labels, graph.tensors, 1.0, generator, parts=parts)
            for rows, labels in zip(x.split(size), y.split(size), strict=True)
        )
        return sum(len(step.y) * float(recipe(step)) for step in steps)


def probe_size(graph: Graph, used: RobustRecipeUsed, rows: int) -> int:
    """As many rows as can be measured in some seconds."""
    size = min(rows, _MOST_ROWS, _MOST_VALUES // math.prod(graph.input_shape))
    if used.bounds is not None:
        size = min(size, _MOST_WORK // max(1, cost.work(Network(graph), used.bounds)))
    return max(1, size)
