"""The weights that a certificate covers, as one vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.schemas.errors import InputError


@dataclass(frozen=True)
class Selection:
    """The chosen tensors, sorted by name, so that a draw does not depend on the file's order."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, graph: Graph, patterns: Sequence[str] | None = None) -> Self:
        chosen = set() if patterns else set(graph.weights)
        for pattern in patterns or ():
            matched = {name for name in graph.weights if fnmatchcase(name, pattern)}
            if not matched:
                raise InputError(
                    "no_such_parameter",
                    f"The pattern {pattern!r} matches none of the model's weights.",
                    f"Use names such as {', '.join(list(graph.weights)[:4])}, or `*` wildcards.",
                )
            chosen |= matched
        selection = cls({name: graph.weights[name] for name in sorted(chosen)})
        if selection.dimension == 0:
            raise InputError(
                "no_weights", "The model has no weights to perturb.", "Upload a trained network."
            )
        return selection

    @property
    def dimension(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def rms(self) -> float:
        squares = (float(tensor.double().square().sum()) for tensor in self.tensors.values())
        return math.sqrt(sum(squares) / self.dimension)

    def flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self.tensors.values()])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of `vector`, shaped and named like the chosen tensors."""
        parts = vector.split([tensor.numel() for tensor in self.tensors.values()])
        return {
            name: part.view(tensor.shape)
            for (name, tensor), part in zip(self.tensors.items(), parts, strict=True)
        }
