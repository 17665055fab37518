"""Put back together the functions that exporters spell out, so that each is bounded as a whole.

Bounds on the parts are sound too, but looser: they forget that both factors of x·sigmoid(x) move
together. A fused graph is the same function in real arithmetic. A pattern has so few steps that
the fused operator's allowance for rounding covers them all.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.survey import downstream

# A longer chain of scalings would round too often, and a larger factor could overflow.
_MOST_SCALINGS, _LARGEST_FACTOR = 2, 16.0


class _Fuser:
    """Each pattern takes a node, and gives the nodes that replace it or None."""

    def __init__(self, graph: Graph) -> None:
        self.varying = downstream(graph.nodes, [INPUT])
        self.nodes: dict[str | None, Node] = {}
        self.constants = dict(graph.constants)
        real = (each for each in graph.tensors.values() if each.is_floating_point())
        self.like = next(real, torch.zeros(()))
        # The readers keep a single number as a constant unless it is a weight.
        self.numbers: dict[str | None, Tensor] = {
            name: each for name, each in graph.constants.items() if each.numel() == 1
        }

    def made_by(self, name: str | None, *ops: str) -> Node | None:
        node = self.nodes.get(name)
        return node if node and node.op in ops else None

    def with_number(self, name: str | None, op: str) -> tuple[str | None, float] | None:
        """x and c, if the value is `op` of x and a single constant c."""
        if node := self.made_by(name, op):
            for x, number in [node.inputs, node.inputs[::-1]][: 1 if op == "div" else 2]:
                if number in self.numbers:
                    return x, float(self.numbers[number])
        return None

    def unscaled(self, name: str | None) -> tuple[str | None, float]:
        """x and c, such that the value is c·x."""
        scale = 1.0
        for _ in range(_MOST_SCALINGS):
            times, over = (self.with_number(name, op) for op in ("mul", "div"))
            step = times or over
            if not step or not 1 / _LARGEST_FACTOR <= abs(step[1]) <= _LARGEST_FACTOR:
                break
            name, scale = step[0], scale * step[1] if times else scale / step[1]
        return name, scale

    def as_gate(self, name: str | None) -> tuple[str, str | None, float, float] | None:
        """f, x, k and c, such that the value is c·f(k·x) / (k·x)."""
        if node := self.made_by(name, "sigmoid"):
            return "silu", *self.unscaled(node.inputs[0]), 1.0
        shifted = self.with_number(name, "add")
        if shifted and shifted[1] == 1 and (node := self.made_by(shifted[0], "erf")):
            x, scale = self.unscaled(node.inputs[0])
            return "gelu", x, scale * math.sqrt(2), 2.0
        if (node := self.made_by(name, "clamp")) and node.attrs.get("min") == 0:
            top, shifted = node.attrs.get("max"), self.with_number(node.inputs[0], "add")
            if top in (1, 6) and shifted and shifted[1] == top / 2:
                x, scale = self.unscaled(shifted[0])
                return "hardswish", x, scale * 6 / top, top
        return None

    def gated(self, node: Node) -> list[Node] | None:
        """GELU, SiLU or hard swish, as a value times a gate of that value."""
        if node.op != "mul":
            return None
        factors = [self.unscaled(name) for name in node.inputs]
        for (x, left), (other, right) in (factors, factors[::-1]):
            if (gate := self.as_gate(other)) and gate[1] == x:
                op, _, inner, outer = gate
                before = self.scaled(f"{node.name}.operand", x, inner)
                after = self.scaled(node.name, f"{node.name}.{op}", left * right * outer / inner)
                name = f"{node.name}.{op}" if after else node.name
                return [*before, Node(name, op, (before[0].name if before else x,)), *after]
        return None

    def scaled(self, name: str, x: str | None, factor: float) -> list[Node]:
        if factor == 1:
            return []
        self.constants[f"{name}.factor"] = self.like.new_tensor(factor)
        return [Node(name, "mul", (x, f"{name}.factor"))]

    def centred(self, name: str | None, dim: Sequence[int]) -> str | None:
        """x, if the value is x less its mean over `dim`."""
        difference = self.made_by(name, "sub")
        mean = difference and self.made_by(difference.inputs[1], "mean")
        if difference and mean and mean.inputs[0] == difference.inputs[0]:
            return mean.inputs[0] if mean.attrs["dim"] == dim else None
        return None

    def standardised(self, node: Node) -> list[Node] | None:
        """(x − mean) / √(variance + eps)."""
        root = self.made_by(node.inputs[1], "sqrt") if node.op == "div" else None
        shifted = root and self.with_number(root.inputs[0], "add")
        mean = shifted and self.made_by(shifted[0], "mean")
        square = mean and self.made_by(mean.inputs[0], "pow")
        if not (shifted and mean and square and square.attrs["exponent"] == 2):
            return None
        dim = mean.attrs["dim"]
        x = self.centred(node.inputs[0], dim)
        if x is None or x != self.centred(square.inputs[0], dim):
            return None
        return [Node(node.name, "standardise", (x,), {"dim": dim, "eps": shifted[1]})]

    def squared(self, node: Node) -> list[Node] | None:
        if node.op == "mul" and node.inputs[0] == node.inputs[1]:
            return [Node(node.name, "pow", node.inputs[:1], {"exponent": 2})]
        return None


def fused(graph: Graph) -> Graph:
    """The graph, with each pattern that the input passes through as one operator."""
    fuser = _Fuser(graph)
    for node in graph.nodes:
        found = None
        if node.name in fuser.varying:
            found = fuser.squared(node) or fuser.gated(node) or fuser.standardised(node)
        fuser.nodes.update({each.name: each for each in found or [node]})
    # The parts of a pattern go, unless something else reads them.
    read = {name for node in graph.nodes for name in node.inputs}
    needed: set[str | None] = {node.name for node in graph.nodes if node.name not in read}
    kept = []
    for node in reversed(fuser.nodes.values()):
        if node.name in needed:
            needed.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)), constants=fuser.constants)
