"""A classifier as data: operators in order, and the tensors that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import Tensor

# Names that we make up start with "%", so that none can clash with a name from a user's file.
INPUT = "%input"

# What the file applies to the logits. A graph leaves it out.
Head = Literal["none", "softmax", "log_softmax", "sigmoid"]


@dataclass(frozen=True)
class Node:
    """`name = op(*inputs, **attrs)`. An absent operand is None; `attrs` holds only JSON values."""

    name: str
    op: str
    inputs: tuple[str | None, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Graph:
    """From raw inputs (N, *input_shape) to logits (N, classes), which the last node yields.

    `weights` are the trainable tensors, a shared one held once, and `buffers` the other tensors
    of the model's file; both keep the file's names. `constants` are ours, such as the mean that
    normalisation subtracts. Floating-point tensors are float32.
    """

    nodes: tuple[Node, ...]
    input_shape: tuple[int, ...]
    classes: int
    weights: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    head: Head = "none"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.constants, **self.buffers, **self.weights}

    @cached_property
    def last_uses(self) -> tuple[tuple[str, ...], ...]:
        """For each node, the values that no later node reads."""
        last = {name: at for at, node in enumerate(self.nodes) for name in node.inputs if name}
        return tuple(
            tuple({name for name in node.inputs if name and last[name] == at})
            for at, node in enumerate(self.nodes)
        )

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        """The same model on `device`, with its floating-point tensors as `dtype`."""

        def moved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
                for name, tensor in tensors.items()
            }

        return replace(
            self,
            weights=moved(self.weights),
            buffers=moved(self.buffers),
            constants=moved(self.constants),
        )
