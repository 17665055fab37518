"""Facts about a graph's values, from which to choose how to evaluate it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.operators import RULES


def downstream(nodes: Sequence[Node], sources: Iterable[str]) -> set[str]:
    """The sources, and every value that depends on one."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.add(node.name)
    return reached


def use_counts(nodes: Sequence[Node]) -> Counter[str | None]:
    return Counter(name for node in nodes for name in node.inputs)


def sole_weights(graph: Graph) -> dict[str, str]:
    """For each linear layer whose weight nothing else reads, the name of the stored tensor."""
    uses, found = use_counts(graph.nodes), {}
    # Files that multiply from the right store the weight transposed.
    transposed = {node.name: node.inputs[0] for node in graph.nodes if node.op == "permute"}
    for node in graph.nodes:
        if node.op == "linear":
            weight = str(node.inputs[1])
            stored = str(transposed.get(weight, weight))
            if stored in graph.weights and uses[stored] == uses[weight] == 1:
                found[node.name] = stored
    return found


@dataclass(frozen=True)
class Survey:
    """For a batch of one: each value's shape, and the most numbers that are held at once.

    `varying` values depend on the input. `peak` counts only those.
    """

    shapes: dict[str | None, tuple[int, ...]]
    varying: set[str]
    peak: int

    @classmethod
    def of(cls, graph: Graph, x: Tensor) -> Self:
        varying = downstream(graph.nodes, [INPUT])
        values: dict[str | None, Tensor] = {INPUT: x[:1]}
        values.update(graph.tensors.items())
        shapes = {name: tuple(value.shape) for name, value in values.items()}
        held = peak = x[0].numel()
        with torch.inference_mode():
            for node, spent in zip(graph.nodes, graph.last_uses, strict=True):
                value = RULES[node.op](*map(values.get, node.inputs), **node.attrs)
                values[node.name], shapes[node.name] = value, tuple(value.shape)
                held += value.numel() if node.name in varying else 0
                peak = max(peak, held)
                for name in spent:
                    held -= values.pop(name).numel() * (name in varying)
        return cls(shapes, varying, peak)

    def size(self, name: str | None) -> int:
        return math.prod(self.shapes[name])
