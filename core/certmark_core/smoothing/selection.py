"""The weights that a certificate covers, as one vector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.schemas.errors import InputError

# The bulk, (Σ|w|)² / Σw², is 0.64 of the number of normally distributed weights.
_MOST_TIMES_THE_BULK = 8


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
        return self.unpadded_rms({}, norm=2)

    def unpadded_rms(self, read: Mapping[str, Tensor], norm: float) -> float:
        """`rms`, the unit of relative radii, such that idle weights cannot make those look larger.

        `read` marks the elements that count, in tensors of which the model reads only some. Above
        l2, weights that are nearly all zero count as no more than a few times their bulk.

        Leaving elements out never lowers the result, so a `read` that misses some cannot make a
        relative radius larger than it is over all the weights.
        """
        return max(self._rms_of(read, norm), self._rms_of({}, norm) if read else 0.0)

    def _rms_of(self, read: Mapping[str, Tensor], norm: float) -> float:
        parts = [
            t[read[name].to(t.device)] if name in read else t for name, t in self.tensors.items()
        ]
        squares = sum(float(part.double().square().sum()) for part in parts)
        count: float = sum(part.numel() for part in parts)
        if squares and norm > 2:
            bulk = sum(float(part.double().abs().sum()) for part in parts) ** 2 / squares
            count = min(count, _MOST_TIMES_THE_BULK * bulk)
        return math.sqrt(squares / count) if squares else 0.0

    def flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self.tensors.values()])

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of `vector`, shaped and named like the chosen tensors."""
        parts = vector.split([tensor.numel() for tensor in self.tensors.values()])
        return {
            name: part.view(tensor.shape)
            for (name, tensor), part in zip(self.tensors.items(), parts, strict=True)
        }
