"""The one training loop.

A step depends on the checkpoint before it and on its own number alone. So on one kind of machine,
with one thread count, a training gives the same bits however it is cut into stretches, unless a
GPU runs out of memory. The stretch then starts again from its checkpoint, in smaller `Parts`.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import examples_for
from certmark_core.graph.graph import Graph
from certmark_core.graph.text_graph import token_table
from certmark_core.schemas.errors import InputError
from certmark_core.training.parts import Parts
from certmark_core.training.recipe import Recipe, Step, fastest_layout
from certmark_core.training.schedule import Schedule

MakeOptimizer = Callable[[list[Tensor]], Optimizer]

USUAL_REMEDY = "Lower `learning_rate`, and check that the data is scaled as the model expects."

_OPTIMIZERS: dict[str, MakeOptimizer] = {
    "adam": partial(Adam, fused=True),
    "adamw": partial(AdamW, fused=True),
    "sgd": partial(SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Checkpoint:
    """All that a training needs to go on after `step` steps, whose losses add up to `loss_sum`.

    `optimizer` is keyed `PLACE/KEY`, where PLACE counts the weights that are being trained.
    `buffers` also holds the recipe's own, from the first step on. `parts` is how finely steps have
    had to be split so far.
    """

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    step: int = 0
    loss_sum: float = 0.0
    parts: Parts = field(default_factory=Parts)

    @classmethod
    def start(cls, graph: Graph) -> Self:
        return cls(dict(graph.weights), dict(graph.buffers))

    def applied_to(self, graph: Graph) -> Graph:
        """`graph` with these tensors, in its own order."""
        return replace(
            graph,
            weights={name: self.weights[name] for name in graph.weights},
            buffers={name: self.buffers[name] for name in graph.buffers},
        )

    def save(self, path: Path) -> None:
        groups = {"weights": self.weights, "buffers": self.buffers, "optimizer": self.optimizer}
        tensors = {
            f"{group}/{name}": _alone(tensor.detach().cpu())
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        tensors["step"] = torch.tensor(self.step)
        tensors["loss_sum"] = torch.tensor(self.loss_sum, dtype=torch.float64)
        tensors["parts"] = torch.tensor([self.parts.plain, self.parts.normalised])
        save_file(tensors, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = load_file(path)
        weights, buffers, optimizer = (
            {
                name.removeprefix(prefix): tensor
                for name, tensor in tensors.items()
                if name.startswith(prefix)
            }
            for prefix in ("weights/", "buffers/", "optimizer/")
        )
        step, loss_sum = int(tensors["step"]), float(tensors["loss_sum"])
        parts = Parts(*tensors["parts"].tolist()) if "parts" in tensors else Parts()
        return cls(weights, buffers, optimizer, step, loss_sum, parts)


@dataclass(frozen=True)
class Training:
    """Train `graph` on its own device. Its tensors are the starting point, and never change.

    `trained` names the weights that may move, all by default. `clip` bounds each gradient's l2
    norm, `make_optimizer` overrides the schedule's, and `remedy` is for a loss that diverges.
    `recipe_buffers` are the starting values of what the recipe keeps from step to step.
    `after_step` may change the weights in place.
    """

    graph: Graph
    dataset: Dataset
    recipe: Recipe
    schedule: Schedule
    trained: Sequence[str] | None = None
    clip: float = 2.0
    make_optimizer: MakeOptimizer | None = None
    remedy: str = USUAL_REMEDY
    recipe_buffers: Mapping[str, Tensor] = field(default_factory=dict)
    after_step: Callable[[Mapping[str, Tensor]], None] | None = None

    def __post_init__(self) -> None:
        if not self.graph.weights:
            raise InputError(
                "no_weights", "The model has no weights to train.", "Upload a trainable network."
            )

    def run(self, start: Checkpoint, until: int, seconds: float = math.inf) -> Checkpoint:
        """Go on from `start` to step `until`, or until `seconds` have passed after some step."""
        parts = replace(start.parts)
        stretch = partial(self._stretch, start, until, time.monotonic() + seconds, parts)
        # Well-learnt inputs give subnormal gradients, which slow a CPU several times over. The
        # switch that flushes them belongs to a thread, so no certifier ever inherits it.
        with ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,)) as pool:
            return pool.submit(parts.until_it_fits, stretch).result()

    def _stretch(self, start: Checkpoint, until: int, deadline: float, parts: Parts) -> Checkpoint:
        """It works on copies, so one that fails leaves no trace in `start`."""
        device = next(iter(self.graph.weights.values())).device
        weights = {name: each.to(device, copy=True) for name, each in start.weights.items()}
        kept = {**self.recipe_buffers, **start.buffers}
        buffers = {name: each.to(device, copy=True) for name, each in kept.items()}
        moving = [weights[name].requires_grad_() for name in self.trained or self.graph.weights]
        optimizer = (self.make_optimizer or _OPTIMIZERS[self.schedule.optimizer])(moving)
        _restore(optimizer, start.optimizer)

        step, loss_sum = start.step, start.loss_sum
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            while step < until and (step == start.step or time.monotonic() < deadline):
                loss_sum += self._step(step, {**buffers, **weights}, moving, optimizer, parts)
                if self.after_step is not None:
                    self.after_step(weights)
                step += 1

        changed = [*moving, *(each for each in buffers.values() if each.is_floating_point())]
        if not all(each.isfinite().all() for each in changed):
            raise self._diverged(step)
        weights = {name: each.detach() for name, each in weights.items()}
        return Checkpoint(weights, buffers, _state(optimizer), step, loss_sum, parts)

    def _step(
        self,
        step: int,
        tensors: dict[str, Tensor],
        moving: list[Tensor],
        optimizer: Optimizer,
        parts: Parts,
    ) -> float:
        rows, device = self.schedule.rows_at(step), moving[0].device
        x, y = examples_for(self.graph, self.dataset, rows, device)
        done, generator = step / self.schedule.steps, self.schedule.generator_at(step)
        loss = self.recipe(Step(fastest_layout(x), y, tensors, done, generator, parts=parts))
        if not loss.requires_grad:
            raise InputError(
                "no_weights",
                "The model's output does not depend on the weights that are to be trained.",
                "Choose other `parameters`, or upload a trainable network.",
            )
        optimizer.zero_grad()
        loss.backward()
        if (tokens := self.graph.tokens) is not None:
            # As in PyTorch, the padding's row stays. A network may read it despite the mask.
            table = tensors.get(token_table(self.graph))
            if table is not None and table.grad is not None:
                table.grad[tokens.pad] = 0
        length = torch.nn.utils.clip_grad_norm_(moving, self.clip)
        if not (loss.isfinite() and length.isfinite()):
            raise self._diverged(step + 1)
        for group in optimizer.param_groups:
            group["lr"] = self.schedule.rate_at(step)
        optimizer.step()
        return loss.item()

    def _diverged(self, step: int) -> InputError:
        return InputError(
            "diverged",
            f"The loss diverged by step {step:,} of {self.schedule.steps:,}, with a learning rate "
            f"of {self.schedule.learning_rate:g}.",
            self.remedy,
        )


def _alone(tensor: Tensor) -> Tensor:
    """safetensors refuses a view. Copying every tensor would double a training's memory."""
    is_view = tensor.untyped_storage().nbytes() > tensor.nbytes or not tensor.is_contiguous()
    return tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor


def _state(optimizer: Optimizer) -> dict[str, Tensor]:
    return {
        f"{place}/{key}": value
        for place, entries in optimizer.state_dict()["state"].items()
        for key, value in entries.items()
    }


def _restore(optimizer: Optimizer, saved: dict[str, Tensor]) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for name, value in saved.items():
        place, _, key = name.partition("/")
        state.setdefault(int(place), {})[key] = value.clone()
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
