"""Everything that a training needs in order to go on, as one safetensors file."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from certmark_core.graph.graph import Graph


@dataclass(frozen=True)
class Checkpoint:
    """The state after `step` steps, whose losses add up to `loss_sum`.

    `optimizer` is keyed `PLACE/KEY`, where PLACE counts the weights that are being trained.
    `buffers` also holds the recipe's own, from the first step on.
    """

    weights: dict[str, Tensor]
    buffers: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    step: int = 0
    loss_sum: float = 0.0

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
            f"{group}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        tensors["step"] = torch.tensor(self.step)
        tensors["loss_sum"] = torch.tensor(self.loss_sum, dtype=torch.float64)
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
        return cls(weights, buffers, optimizer, int(tensors["step"]), float(tensors["loss_sum"]))
