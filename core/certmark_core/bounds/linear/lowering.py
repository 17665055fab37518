"""Spell out quotients, softmax and LayerNorm, as steps that are affine or have a relaxation.

The allowances for the steps' rounding add up to more than one kernel for the whole could err.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from certmark_core.graph.graph import Node

LOWERED = ("softmax", "log_softmax", "layer_norm", "standardise")


@dataclass
class Lowering:
    """The `nodes` of the steps, and the `numbers` that they read.

    A value in `wholes` is also the result of that one node, whose interval rule is tighter than
    those of the steps. A value in `floors` is a variance plus that number. `operators` names what
    each step is a part of, as a user knows it.
    """

    nodes: list[Node] = field(default_factory=list)
    numbers: dict[str, float] = field(default_factory=dict)
    wholes: dict[str, Node] = field(default_factory=dict)
    floors: dict[str, float] = field(default_factory=dict)
    operators: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, op: str, *inputs: str | None, **attrs: Any) -> str:
        self.nodes.append(Node(name, op, inputs, attrs))
        return name

    def log_softmax(self, name: str, x: str | None, dim: int) -> str:
        self.wholes[name] = Node(name, "log_softmax", (x,), {"dim": dim})
        return self.add(name, "sub", x, self.add(f"{name}.total", "logsumexp", x, dim=dim))

    def standardise(self, name: str, x: str | None, dim: Sequence[int], eps: float) -> str:
        self.wholes[name] = Node(name, "standardise", (x,), {"dim": dim, "eps": eps})
        self.numbers[f"{name}.eps"] = self.floors[f"{name}.padded"] = eps
        mean = self.add(f"{name}.mean", "mean", x, dim=dim, keepdim=True)
        centred = self.add(f"{name}.centred", "sub", x, mean)
        squares = self.add(f"{name}.squares", "pow", centred, exponent=2)
        variance = self.add(f"{name}.variance", "mean", squares, dim=dim, keepdim=True)
        padded = self.add(f"{name}.padded", "add", variance, f"{name}.eps")
        scale = self.add(f"{name}.scale", "pow", padded, exponent=-0.5)
        return self.add(name, "mul", centred, scale)

    def layer_norm(self, node: Node) -> None:
        (x, gain, bias), name = node.inputs, node.name
        dim = list(range(-len(node.attrs["shape"]), 0))
        x = self.standardise(f"{name}.plain" if gain or bias else name, x, dim, node.attrs["eps"])
        if gain:
            x = self.add(f"{name}.gained" if bias else name, "mul", x, gain)
        if bias:
            self.add(name, "add", x, bias)


def lowered(nodes: Iterable[Node], varying: set[str]) -> Lowering:
    """For `nodes` that depend on the input. The last step of each takes its name."""
    steps = Lowering()
    for node in nodes:
        name, x, done = node.name, node.inputs[0], len(steps.nodes)
        if node.op == "div" and node.inputs[1] in varying:
            inverse = steps.add(f"{name}.inverse", "pow", node.inputs[1], exponent=-1)
            steps.add(name, "mul", x, inverse)
        elif node.op == "softmax":
            steps.add(name, "exp", steps.log_softmax(f"{name}.log", x, **node.attrs))
        elif node.op == "log_softmax":
            steps.log_softmax(name, x, **node.attrs)
        elif node.op == "standardise":
            steps.standardise(name, x, **node.attrs)
        elif node.op == "layer_norm":
            steps.layer_norm(node)
        else:
            steps.nodes.append(node)
        known_as = "layer_norm" if node.op == "standardise" else node.op
        steps.operators.update({step.name: known_as for step in steps.nodes[done:]})
    return steps
