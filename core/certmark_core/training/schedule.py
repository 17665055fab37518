"""Which rows each step sees, and at what learning rate. Both follow from the step's number."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from certmark_core.graph.graph import Graph
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.training import MAX_STEPS, OptimizerName, SettingsUsed, TrainingSettings
from certmark_core.smoothing import sampler

TEXT_BATCH_SIZE = 16

_WARM_UP_SHARE = 0.3
_FIRST_RATE_SHARE = 0.04


def highest_rate(graph: Graph) -> float:
    """The most that a trained transformer takes without forgetting: 5e-5 at BERT's width of 768.

    Adam moves each weight by about the rate, so a layer's output moves in step with its width.
    """
    widths = [node.attrs["shape"][-1] for node in graph.nodes if node.op == "layer_norm"]
    attends = any(node.op == "softmax" for node in graph.nodes)
    return 0.04 / max(widths) if widths and attends else math.inf


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """An epoch is cut into equal batches. None has one row alone, which BatchNorm cannot take."""
    return max(1, min(math.ceil(rows / batch_size), rows // 2))


@dataclass(frozen=True)
class Schedule:
    """With `one_cycle` the rate rises to `learning_rate` and falls to 0; otherwise it stays."""

    rows: int
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    optimizer: OptimizerName = "adam"
    one_cycle: bool = True

    @classmethod
    def of(
        cls,
        settings: TrainingSettings,
        rows: int,
        *,
        epochs: float,
        batch_size: int,
        learning_rate: float,
        seed: int,
        one_cycle: bool = True,
    ) -> Self:
        """The user's `settings`, with the keywords standing in for those left out."""
        if rows < 2:
            raise InputError(
                "too_little_data", "The training data has one row.", "Upload more of it."
            )
        size = settings.batch_size or batch_size
        steps = max(1, round((settings.epochs or epochs) * steps_per_epoch(rows, size)))
        if steps > MAX_STEPS:
            raise InputError(
                "too_many_steps",
                f"The training would take {steps:,} steps; the limit is {MAX_STEPS:,}.",
                "Lower `epochs`, or raise `batch_size`.",
            )
        rate = settings.learning_rate or learning_rate
        chosen = seed if settings.seed is None else settings.seed
        return cls(rows, steps, size, rate, chosen, settings.optimizer, one_cycle)

    @property
    def steps_per_epoch(self) -> int:
        return steps_per_epoch(self.rows, self.batch_size)

    @property
    def used(self) -> SettingsUsed:
        return SettingsUsed(
            steps=self.steps,
            epochs=self.steps / self.steps_per_epoch,
            batch_size=self.batch_size,
            optimizer=self.optimizer,
            learning_rate=self.learning_rate,
            seed=self.seed,
        )

    def epoch_ends(self, most: int) -> list[int]:
        """Up to `most` step counts at evenly spaced ends of epochs. The last is `steps`."""
        stride = self.steps_per_epoch * math.ceil(self.steps / self.steps_per_epoch / most)
        return [*range(stride, self.steps, stride), self.steps]

    def rows_at(self, step: int) -> NDArray[np.int64]:
        epoch, place = divmod(step, self.steps_per_epoch)
        start, stop = (at * self.rows // self.steps_per_epoch for at in (place, place + 1))
        return _order(self.seed, epoch, self.rows)[start:stop]

    def rate_at(self, step: int) -> float:
        if not self.one_cycle:
            return self.learning_rate
        done = (step + 0.5) / self.steps
        if done < _WARM_UP_SHARE:
            rise = math.sin(math.pi / 2 * done / _WARM_UP_SHARE) ** 2
            return self.learning_rate * (_FIRST_RATE_SHARE + (1 - _FIRST_RATE_SHARE) * rise)
        fall = (done - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE)
        return self.learning_rate * math.cos(math.pi / 2 * fall) ** 2

    def generator_at(self, step: int) -> torch.Generator:
        """On the CPU, so that every device sees the same draws."""
        key = sampler.generator(self.seed, "training step", step).integers(2**63)
        return torch.Generator().manual_seed(int(key))


@lru_cache(maxsize=1)
def _order(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    return sampler.generator(seed, "training order", epoch).permutation(rows)


def ramp(done: float, start: float, end: float) -> float:
    """0 until the share `start` of the training is done, 1 from `end` on, and linear between."""
    return min(1.0, max(0.0, (done - start) / (end - start)))
